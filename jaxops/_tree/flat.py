"""A tree as a list of leaves, in which tied leaves count once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from . import foreign
from .hidden import is_data
from .leaves import PyTree, grouped, has_shape, leaf_paths, native_leaves
from .nodes import Container
from .wrapping import Predicate, unwrapped, wrap


class Flat(NamedTuple):
    """What `flatten` gives."""

    tree: PyTree  # `wrapped`, so it serves `leaf_paths`, `raise_leaf_errors` and `resolve`.
    leaves: list[Any]
    structure: Any
    was_wrapped: bool

    def rebuild(self, leaves: Iterable[Any]) -> PyTree:
        """The tree that was flattened, with its types and ties, around other leaves."""
        tree = self.structure.unflatten(leaves)
        return unwrapped(tree) if self.was_wrapped else tree

    def paths(self) -> list[list[str]]:
        """Every path of each leaf. Only a tied leaf has several."""
        return every_path(self.tree)


def flatten(
    tree: PyTree,
    convert: Callable[[Any], Any] | None = None,
    *,
    wanted: Predicate = has_shape,
    not_static: Predicate | None = is_data,
) -> Flat:
    """The leaves of any tree, also from each container that holds a `wanted` one.

    `convert` is applied to each foreign array, as in `native_leaves`.

    Raises:
        ValueError: If the tree contains itself or is nested too deeply, or if a static field holds
            something that must be `not_static`.
    """
    plain, found = wrap(tree, wanted, not_static)
    leaves, structure = jax.tree_util.tree_flatten(plain)
    if convert and any(map(foreign.may_be_foreign, found.leaf_kinds)):
        leaves = native_leaves(plain, convert)
    return Flat(plain, leaves, structure, plain is not tree)


def every_path(tree: PyTree) -> list[list[str]]:
    """For each leaf of an `opened` or `wrapped` tree, its path and those that it is tied to."""
    full, positions = with_every_path(tree)
    paths = leaf_paths(full)
    return [[paths[position] for position in group] for group in positions]


def with_every_path(tree: PyTree) -> tuple[PyTree, list[list[int]]]:
    """A pytree with all paths of an `opened` or `wrapped` tree, and where each leaf is in that."""
    count = len(jax.tree.leaves(tree))
    plain, found = wrap(tree)
    if plain is tree and Container not in found.kinds:
        return tree, [[index] for index in range(count)]
    leaves, structure = jax.tree_util.tree_flatten(plain)
    full = unwrapped(jax.tree.unflatten(structure, range(len(leaves))), keep_containers=True)
    numbers = jax.tree.leaves(full)
    positions = grouped(numbers)
    return full, [positions[n] for n in (numbers if count == len(numbers) else range(count))]


def same_arrays(leaves: Sequence[Any]) -> list[int]:
    """For each leaf, the position of the first that is the same array. For most, that is its own.

    This is how a plain tree ties weights. Numbers are never the same array, however equal.
    """
    first: dict[Hashable, int] = {}
    return [
        first.setdefault(foreign.identity_of(leaf), index)
        if has_shape(leaf) and not isinstance(leaf, np.generic)
        else index
        for index, leaf in enumerate(leaves)
    ]
