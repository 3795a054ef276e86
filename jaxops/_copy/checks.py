"""Why an array cannot be copied. Every leaf is checked before any is moved."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from .._transfer import canonical_dtype, surely_fits_int32, threads
from .._tree import Problem, is_narrowed, narrowing_problem

_SMALL_BYTES = 2**20

DELETED = Problem(
    "cannot be copied after being deleted or donated",
    "Use what the donating call returned, or copy before that call.",
)
NO_DEVICES = Problem(
    "cannot go to an abstract mesh, which names no devices",
    "Call under jax.set_mesh, with a mesh of the same axes, or give a sharding on a real mesh.",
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


def numpy_problems(arrays: list[Any], indices: list[int]) -> dict[int, Problem]:
    """Why those of `arrays`, all of one type and dtype, cannot become JAX arrays."""
    first = arrays[indices[0]]
    if is_masked(first):
        return dict.fromkeys(indices, _MASKED)
    if not _is_supported(first.dtype):
        return dict.fromkeys(indices, _UNSUPPORTED)
    if not is_narrowed(first.dtype):
        return {}
    if first.dtype.kind in "iu":
        doubtful = [index for index in indices if not surely_fits_int32(arrays[index])]
    else:
        doubtful = indices if _may_overflow([arrays[index] for index in indices]) else []
    found = {index: narrowing_problem(arrays[index], first.dtype) for index in doubtful}
    return {index: problem for index, problem in found.items() if problem}


def _may_overflow(arrays: list[np.ndarray]) -> bool:
    """A quick check of floats, in which NumPy narrows them and reports the processor's flag."""
    dtype = canonical_dtype(arrays[0].dtype)
    large = [array for array in arrays if array.nbytes > _SMALL_BYTES]
    try:
        with np.errstate(all="ignore", over="raise"):
            for array in arrays:
                if array.nbytes <= _SMALL_BYTES:
                    array.astype(dtype)
        if large:
            parts = [part for array in large for part in _cut_for_threads(array)]
            threads.TaskGroup([functools.partial(_add_up, part, dtype) for part in parts]).finish()
    except FloatingPointError:
        return True
    return False


def _cut_for_threads(array: np.ndarray) -> list[np.ndarray]:
    if array.flags.forc:
        array = array.ravel("K")
    count = min(array.nbytes // _SMALL_BYTES, threads.THREADS)
    return np.array_split(array, count, axis=int(np.argmax(array.shape)))


def _add_up(array: np.ndarray, dtype: np.dtype) -> None:
    """A sum narrows each number without storing it. Its own overflow is only a false alarm."""
    with np.errstate(all="ignore", over="raise"):
        np.add.reduce(array, axis=None, dtype=dtype)


def is_masked(array: Any) -> bool:
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


@functools.cache
def _is_supported(dtype: np.dtype) -> bool:
    try:
        jax.typeof(np.empty((), canonical_dtype(dtype)))
    except TypeError:
        return False
    return True


def read_problems(
    arrays: list[Any], indices: list[int], target: Sharding | None = None
) -> dict[int, Problem]:
    """Why those of `arrays`, all of one type and sharding, cannot be read, or go to `target`."""
    first = arrays[indices[0]]
    if not isinstance(first, jax.Array):
        return dict.fromkeys(indices, _MASKED) if is_masked(first) else {}
    source = first.sharding
    is_here = source.is_fully_addressable or (
        source.is_fully_replicated and source.addressable_devices
    )
    if not (is_here or (target is not None and target.device_set == source.device_set)):
        return dict.fromkeys(indices, _ELSEWHERE)
    return {index: DELETED for index in indices if arrays[index].is_deleted()}
