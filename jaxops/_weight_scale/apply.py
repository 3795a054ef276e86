"""WeightScale as an operator on weights, with the bits of Caffe2's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from .._jax.compat import is_tracer
from .._jax.tracing import is_transformed
from .._placement import PINNED_MEMORY, describe_sharding
from .._tree import (
    Problem,
    PyTree,
    flatten,
    hidden_arrays,
    is_array,
    narrowing_problem,
    native_leaves,
    raise_leaf_errors,
    same_arrays,
)
from .arithmetic import Factor, is_weight, multiply, multiply_where
from .int64 import INT64_MAX, IterationLike, as_integer
from .rounding import NEAREST_KEEPS_PACE, coarse_weights
from .rule import Scale, make_rule


def apply_weight_scale(
    weights: PyTree,
    iteration: IterationLike,
    *,
    stepsize: int | jax.Array | None = None,
    upper_bound_iter: int | jax.Array | None = None,
    scale: Scale = 1.0,
    donate: bool = False,
) -> PyTree:
    """Multiply `weights` by `scale` if `iteration` is one that fires, as Caffe2's operator does.

    With `n = iteration + 1`, it fires when `n % stepsize == 0` and `n < upper_bound_iter`.
    Otherwise the weights keep their bits. Integer leaves, and leaves that are not arrays or
    numbers, are returned as they are. The call is pure and already jitted, and works under `jit`,
    `vmap`, `scan` and `grad`. It does not wait for its result. It does wait for a setting that is a
    JAX array, to check it, and with `donate` on a GPU for such an `iteration`, to branch on it.

    Args:
        weights: Any tree. Dtypes, shardings and ties are kept. A Python float is scaled, as it is
            under `jit`, unless it is an object's attribute or the tree holds something that `jit`
            refuses. Then it is taken for a setting, such as a dropout rate.
        iteration: `next(counter)`, or an integer: Python, NumPy, a one-element array or traced.
        stepsize: A positive integer. `None` is Caffe2's default, the largest int64.
        upper_bound_iter: Where firing stops. `None` is the largest int64.
        scale: A finite number, or an optax schedule, which gets the iteration as an int32 that
            saturates. A number within `3 * eps / 4` of 1 for a weight's dtype is refused: 0.0059 in
            bfloat16 and 0.00073 in float16. With a number, results round to the nearest. With a
            schedule or a traced scale, narrow weights round as in `weight_scale`.
        donate: Work in place, so that an idle iteration makes no pass over memory and, unless it is
            a JAX array, runs nothing. Use only the result afterwards: the arrays given are either
            deleted or returned. Under `jit` it asks for a branch, which XLA cannot fuse, and the
            outer `jit` decides what is donated. If false, the floating leaves are new arrays.

    Raises:
        ValueError: Lists the weights that are in pinned memory, on other devices than the rest,
            inside an object that is no container, masked, or too large for 32 bits. Nothing has
            been donated.

    Examples:
        >>> w = jnp.array([2.0, 4.0])
        >>> print(jaxops.apply_weight_scale(w, 8, stepsize=10, scale=0.5))
        [2. 4.]
        >>> print(jaxops.apply_weight_scale(w, 9, stepsize=10, scale=0.5))
        [1. 2.]
    """
    rule = make_rule(INT64_MAX if stepsize is None else stepsize, upper_bound_iter, scale)
    number = as_integer(iteration, "iteration")
    flat = flatten(weights, not_static=None)
    values = _with_floats_as_arrays(flat.tree, native_leaves(flat.tree))
    floating = [x if is_weight(x) else None for x in values]
    coarse = coarse_weights(floating, rule.scale, NEAREST_KEEPS_PACE)
    raise_leaf_errors(flat.tree, hidden_arrays(values) | coarse | _unusable_weights(values))
    # An array that is at several paths is scaled once: a buffer cannot be donated twice.
    firsts = same_arrays(flat.leaves)
    unique = {i: values[i] for i in firsts if floating[i] is not None}

    fires = rule.fires(number)
    if donate and fires is False and all(isinstance(x, jax.Array) for x in unique.values()):
        return weights
    arrays: list[Any] = [x if isinstance(x, jax.Array) else _snapshot(x) for x in unique.values()]
    # A constant scale has passed the check above, so its products are rounded to the nearest.
    factor = Factor(rule.scale) if isinstance(rule.scale, float) else rule.factor(number)
    if donate:
        branch = _branch if is_transformed() else _branch_in_place  # Eager `grad` must not donate.
        arrays = branch(arrays, None if fires is True else fires, factor)
    else:
        arrays = _select(arrays, fires, factor)
    results = dict(zip(unique, arrays, strict=True))
    return flat.rebuild(map(results.get, firsts, flat.leaves))


def _with_floats_as_arrays(tree: PyTree, leaves: list[Any]) -> list[Any]:
    """`leaves`, with an array for each Python float that is a weight rather than a setting."""
    numbers = [leaf for leaf in leaves if not is_array(leaf)]
    if not numbers or not all(isinstance(leaf, (int, float, complex)) for leaf in numbers):
        return leaves
    return [
        np.asarray(leaf)
        if isinstance(leaf, (float, complex)) and not (keys and isinstance(keys[-1], GetAttrKey))
        else leaf
        for (keys, _), leaf in zip(jax.tree.leaves_with_path(tree), leaves, strict=True)
    ]


def _snapshot(array: np.ndarray) -> np.ndarray:
    """JAX may read a NumPy argument after the call returns, and misreads a big-endian one."""
    return np.array(array, array.dtype.newbyteorder("="))


def _numpy_problem(weight: Any) -> Problem | None:
    if isinstance(weight, np.ma.MaskedArray):
        return Problem("cannot be scaled without losing a mask", "Pass array.filled(value).")
    return narrowing_problem(np.asarray(weight), weight.dtype)


def _unusable_weights(leaves: list[Any]) -> dict[int, Problem]:
    """Checked on idle iterations too, so that a bad tree does not wait for the first firing."""
    problems, first = {}, None
    for index, leaf in enumerate(leaves):
        is_numpy = isinstance(leaf, (np.ndarray, np.generic)) and is_weight(leaf)
        if is_numpy and (problem := _numpy_problem(leaf)):
            problems[index] = problem
        if not isinstance(leaf, jax.Array) or is_tracer(leaf) or not is_weight(leaf):
            continue
        if leaf.is_deleted():
            problems[index] = Problem(
                "cannot be scaled after being donated or deleted",
                "Keep the result of each call: weights = apply_weight_scale(weights, ...).",
            )
        elif leaf.sharding.memory_kind == PINNED_MEMORY:
            problems[index] = Problem(
                "cannot be scaled in pinned host memory", "Use jaxops.copy_to_device first."
            )
        elif leaf.committed:
            first = first or leaf.sharding
            if leaf.sharding.device_set != first.device_set:
                problems[index] = Problem(
                    f"cannot be scaled in one call with leaves on {describe_sharding(first)}",
                    "Scale them in a call of their own, or use jaxops.place first.",
                    describe_sharding(leaf.sharding),
                )
    return problems


@jax.jit
def _select(arrays: list[Any], fires: ArrayLike, factor: Factor) -> list[jax.Array]:
    return [multiply_where(fires, array, factor) for array in arrays]


def _branch(arrays: list[Any], fires: ArrayLike | None, factor: Factor) -> list[jax.Array]:
    """Scale `arrays` if `fires`. `None` is always, so a GPU need not report the decision back."""

    def fire(arrays: list[jax.Array]) -> list[jax.Array]:
        return [multiply(jnp.asarray(array), factor) for array in arrays]

    return fire(arrays) if fires is None else jax.lax.cond(fires, fire, lambda same: same, arrays)


_branch_in_place = jax.jit(_branch, donate_argnums=0)
