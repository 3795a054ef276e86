"""Why an array cannot be copied. Every leaf is checked before any is moved."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from ._leaves import Problem
from ._upload import narrowed

_DELETED = Problem(
    "cannot be copied after being deleted or donated",
    "Use what the donating call returned, or copy before that call.",
)
_MASKED = Problem(
    "cannot be copied without losing a mask",
    "Pass array.filled(value), and np.ma.getmaskarray(array) as a leaf of its own.",
)
_UNSUPPORTED = Problem(
    "cannot go to a device, as JAX has no such dtype",
    "Convert them to numbers, or leave them out of the tree.",
)
_ELSEWHERE = Problem(
    "cannot be copied there, as part of the data is on another host",
    "On every host, first copy them to P() on their own mesh, or read their addressable_shards.",
)


def numpy_problem(array: np.ndarray) -> Problem | None:
    """Why `array` cannot become a JAX array with the same values."""
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        return _MASKED
    limits = _limits(array.dtype, jax.enable_x64.value)
    if not isinstance(limits, np.iinfo):
        return limits
    for value in (int(array.min()), int(array.max())) if array.size else ():
        if not limits.min <= value <= limits.max:
            return Problem(
                f"cannot be narrowed to {limits.dtype}",
                'Set jax.config.update("jax_enable_x64", True), or cast them yourself.',
                f"holds {value}",
            )
    return None


@functools.cache
def _limits(dtype: np.dtype, x64: bool) -> np.iinfo | Problem | None:
    """The range that values of `dtype` must keep to, if it is narrowed; or that JAX lacks it."""
    try:
        jax.typeof(np.empty((), narrowed(dtype)))
    except TypeError:
        return _UNSUPPORTED
    is_narrowed = dtype.kind in "iu" and dtype.itemsize == 8 and not x64
    return np.iinfo(narrowed(dtype)) if is_narrowed else None


def jax_problem(array: jax.Array, target: Sharding | None = None) -> Problem | None:
    """Why `array` cannot go to `target` or, without one, be read whole on this host."""
    if array.is_deleted():
        return _DELETED
    if array.is_fully_addressable or (array.is_fully_replicated and array.addressable_shards):
        return None
    same_devices = target is not None and target.device_set == array.sharding.device_set
    return None if same_devices else _ELSEWHERE


def readable_problem(array: Any) -> Problem | None:
    """Why `array` cannot become a NumPy array."""
    if isinstance(array, jax.Array):
        return jax_problem(array)
    return _MASKED if isinstance(array, np.ma.MaskedArray) else None
