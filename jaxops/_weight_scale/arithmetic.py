"""The arithmetic of WeightScale on one leaf. It is elementwise, so a leaf may be cut into rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._tree import is_native
from .rounding import NEAREST_IS_ACCURATE, is_narrow, is_near_one, round_with_dither


class Factor(NamedTuple):
    """What a firing multiplies by, and how it rounds a narrow weight if that is near 1."""

    value: ArrayLike
    dither: ArrayLike | None = None  # `None` always rounds to the nearest number.
    mildest: float | None = None  # If known, `value` is 1 or no nearer to 1 than this.


def is_weight(leaf: Any) -> bool:
    """Whether `leaf` is an array of floating or complex numbers."""
    return is_native(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _working_dtype(dtype: np.dtype) -> np.dtype:
    """At least float32, so that the scale is not first rounded to 8 or 11 bits."""
    return np.dtype(np.float32 if is_narrow(dtype) else dtype)


def _product(values: jax.Array, factor: Factor, dtype: np.dtype) -> jax.Array:
    """`values * factor` in the dtype of `values`, for a result that will be stored as `dtype`."""
    scale = jnp.asarray(factor.value).astype(values.dtype)
    exact = values * scale
    if factor.dither is None or not is_narrow(dtype):
        return exact
    if factor.mildest is not None and not is_near_one(factor.mildest, dtype, NEAREST_IS_ACCURATE):
        return exact  # The dither's arithmetic would slow every step, whether it fires or not.
    dithered = round_with_dither(exact.astype(np.float32), dtype, factor.dither)
    needs_dither = is_near_one(scale, dtype, NEAREST_IS_ACCURATE) & (scale != 1)
    return jnp.where(needs_dither, dithered.astype(exact.dtype), exact)


def multiply(weight: jax.Array, factor: Factor) -> jax.Array:
    """`weight * factor`, in the dtype of `weight`."""
    dtype = weight.dtype
    return _product(weight.astype(_working_dtype(dtype)), factor, dtype).astype(dtype)


def multiply_where(fires: ArrayLike, weight: jax.Array, factor: Factor) -> jax.Array:
    """`weight * factor` if `fires`, or else `weight`.

    This is a select: multiplying by 1 would flush subnormals, and a `cond` would stop fusion.
    """
    where = _where_by_bits if jnp.finfo(weight.dtype).bits in (8, 16) else jnp.where
    return where(fires, multiply(weight, factor), weight)


@jax.custom_jvp
def _where_by_bits(fires: ArrayLike, new: jax.Array, old: jax.Array) -> jax.Array:
    """XLA may widen a narrow float to select it, which rewrites the payload of a NaN."""
    new_bits, old_bits = (x.view(f"uint{8 * x.dtype.itemsize}") for x in (new, old))
    return jnp.where(fires, new_bits, old_bits).view(old.dtype)


@_where_by_bits.defjvp
def _where_by_bits_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _where_by_bits(*primals), jnp.where(primals[0], tangents[1], tangents[2])


def update_where(
    fires: ArrayLike, weight: jax.Array, update: jax.Array, factor: Factor
) -> jax.Array:
    """The update that takes `weight` to `(weight + update) * factor`, or else `update` itself."""
    working = jnp.promote_types(_working_dtype(weight.dtype), _working_dtype(update.dtype))
    old = weight.astype(working)
    updated = old + update.astype(working)
    change = _product(updated, factor, weight.dtype) - old
    # An infinite weight, as in an attention bias, would get inf - inf. It keeps its plain update.
    fires = fires & jnp.isfinite(updated)
    # A wider dtype would round less, but `apply_if_finite` needs updates to keep theirs.
    return jnp.where(fires, change.astype(update.dtype), update)
