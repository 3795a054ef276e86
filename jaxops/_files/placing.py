"""Where each loaded leaf goes: where `to` says, or else where its `like` is."""

import functools
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from .._jax.compat import is_tracer
from .._placement import PINNED_MEMORY, Placement, Policy, Target, is_concrete, pinned, resolve
from .._text.warn import warn
from .._text.wording import some_paths
from .._tree import Flat, Problem, PyTree, grouped, is_key
from .globs import NameIndex


def choose_shardings(
    to: Target | None, like: Flat, results: dict[int, Any]
) -> tuple[list[Any], dict[int, Problem]]:
    """A sharding for each leaf that has a result, with a shape and a dtype, and any problems."""
    placements = list(map(_placement_of, like.leaves))
    # What each leaf will become, for `resolve`, which may use its dtype and sharding.
    abstract = functools.cache(jax.ShapeDtypeStruct)
    expected: list[Any] = [None] * len(placements)
    for index, result in results.items():
        model = like.leaves[index] if is_key_leaf(like.leaves[index]) else result
        sharding = placements[index] if isinstance(placements[index], Sharding) else None
        expected[index] = abstract(model.shape, model.dtype, sharding=sharding)
    if isinstance(to, Policy):
        _warn_of_misspelt_rules(to, like)
    if to is None:
        return _resolve_each(placements, like.tree, expected)
    return resolve(to, like.tree, expected)


def is_key_leaf(leaf: Any) -> bool:
    return isinstance(leaf, (jax.ShapeDtypeStruct, jax.Array)) and is_key(leaf)


def _resolve_each(
    placements: list[Placement | None], like: PyTree, expected: list[Any]
) -> tuple[list[Any], dict[int, Problem]]:
    """What `resolve` gives when each leaf has a placement of its own."""
    shardings: list[Any] = [None] * len(expected)
    problems: dict[int, Problem] = {}
    for placement, indices in grouped(placements).items():
        group: list[Any] = [None] * len(expected)
        for index in indices:
            group[index] = expected[index]
        resolved, refused = resolve(placement, like, group)
        problems |= refused
        for index in indices:
            shardings[index] = resolved[index]
    return shardings, problems


def _placement_of(leaf: object) -> Placement | None:
    if isinstance(leaf, np.ndarray | np.generic):
        return "cpu"
    sharding = None if is_tracer(leaf) else getattr(leaf, "sharding", None)
    if sharding is None or is_concrete(sharding):
        return sharding
    if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
        # `jax.eval_shape` tells a mesh's axes but not its devices, which the ambient mesh supplies.
        return pinned(sharding.spec) if sharding.memory_kind == PINNED_MEMORY else sharding.spec
    return None


def _warn_of_misspelt_rules(policy: Policy, like: Flat) -> None:
    """A policy tells `.` from `/`, and a rule that misses by only that would replicate a model."""
    paths = NameIndex(path for paths in like.paths() for path in paths)
    for glob, _ in policy.rules:
        meant = sorted(paths.matching(glob))
        if meant and not any(fnmatchcase(path, glob) for path in meant):
            warn(
                f'The rule "{glob}" places nothing, as a policy tells "." from "/". '
                f"Spell it as the paths of the result are: {some_paths(meant)}."
            )
