"""Which leaves WeightScale touches, and the arithmetic on each."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._leaves import Problem, PyTree, is_array, leaf_paths, refuse, signature

_LEAVES_SHOWN = 8


def is_weight(leaf: Any) -> bool:
    """Whether `leaf` is an array of floating or complex numbers."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _working_dtype(dtype: Any) -> np.dtype:
    """At least float32, so that the scale is not first rounded to 8 or 11 bits."""
    return np.dtype(dtype if dtype.itemsize >= 4 else np.float32)


def multiply(weight: jax.Array, factor: Any) -> jax.Array:
    """`weight * factor`, in the dtype of `weight`."""
    working = _working_dtype(weight.dtype)
    return (weight.astype(working) * jnp.asarray(factor).astype(working)).astype(weight.dtype)


def multiply_where(fires: Any, weight: jax.Array, factor: Any) -> jax.Array:
    """Selects, as multiplying by 1 would flush subnormals and `cond` would stop fusion."""
    return jnp.where(fires, multiply(weight, factor), weight)


def update_where(fires: Any, weight: jax.Array, update: jax.Array, factor: Any) -> jax.Array:
    """The update that takes `weight` to `(weight + update) * factor`, or else `update` itself."""
    working = jnp.promote_types(_working_dtype(weight.dtype), _working_dtype(update.dtype))
    old = weight.astype(working)
    change = multiply(old + update.astype(working), factor) - old
    # A wider dtype would round less, but `apply_if_finite` needs updates to keep theirs.
    return jnp.where(fires, change.astype(update.dtype), update)


def select(mask: Any, params: PyTree) -> PyTree:
    """A prefix of `params` that holds `bool`s, from a tree, a prefix or a function, as in optax."""
    if mask is None:
        return True
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):  # Not a module of bools.
        mask = mask(params)
    problem = Problem(
        "of mask cannot be read as True or False",
        "Give one Python bool for each leaf or subtree. Under inject_hyperparams, name mask in "
        "static_args.",
    )
    flags = jax.tree.leaves(mask)
    refuse(mask, {index: problem for index, flag in enumerate(flags) if not _is_flag(flag)})
    try:
        return jax.tree.broadcast(jax.tree.map(bool, mask), params)
    except ValueError as error:
        raise ValueError(
            "mask must have the structure of params, or of a prefix of it. It has "
            f"{leaf_paths(mask)}, and params has {leaf_paths(params)}."
        ) from error


def _is_flag(flag: Any) -> bool:
    if is_array(flag):
        return not isinstance(flag, jax.core.Tracer) and flag.shape == ()
    return isinstance(flag, int)


def map_selected(function: Callable[[Any], Any], selected: PyTree, tree: PyTree) -> PyTree:
    """Apply `function` to the weights of `tree` that lie under a `True` of `selected`."""

    def visit(flag: bool, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: function(x) if flag and is_weight(x) else x, subtree)

    return jax.tree.map(visit, selected, tree)


def is_too_coarse(dtype: Any, scale: Any) -> bool:
    """Whether every number of `dtype` rounds back to itself when multiplied by `scale`."""
    if not isinstance(scale, float) or scale == 1:
        return False
    # Half the gap between neighbours is at least eps / 4 of their size.
    return abs(_working_dtype(dtype).type(scale) - 1) <= float(jnp.finfo(dtype).eps) / 4


def warn_too_coarse(scale: float, leaves: Iterable[tuple[str, str]], stacklevel: int) -> None:
    """One warning for all of `leaves`, each a path and a type, that `scale` cannot change."""
    rows = [f"  {path or '(root)'}  {kind}" for path, kind in leaves]
    count = f"{len(rows)} {'leaf' if len(rows) == 1 else 'leaves'}"
    if len(rows) > _LEAVES_SHOWN:
        rows[_LEAVES_SHOWN:] = [f"  and {len(rows) - _LEAVES_SHOWN} more"]
    lines = [
        f"scale={scale} cannot change {count}, as each product rounds back to the old value:",
        *rows,
        "Keep them in a wider dtype, or scale by more and less often: scale**k with k * stepsize.",
    ]
    warnings.warn("\n".join(lines), stacklevel=stacklevel + 1)


def too_coarse_leaves(tree: PyTree, selected: PyTree, scale: Any) -> list[tuple[str, str]]:
    """The path and type of each selected weight that `scale` cannot change."""
    flags = jax.tree.leaves(jax.tree.broadcast(selected, tree))
    return [
        (path, signature(leaf))
        for path, leaf, flag in zip(leaf_paths(tree), jax.tree.leaves(tree), flags, strict=True)
        if flag and is_weight(leaf) and is_too_coarse(leaf.dtype, scale)
    ]
