"""Copy the sources of a transfer into staging memory, end to end, on several threads."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._text.warn import warn_once
from . import cuda, threads
from .blocks import MIB, SMALL, copy_tasks, cut, slots, task_bytes
from .pool import WORTH_PINNING
from .sources import Cast, Extent, LazyArray

try:
    from . import _gather
except ImportError:  # It is built only where there is a C compiler.
    _gather = None  # type: ignore[assignment]

Finish = Callable[[], object]  # Works on the fill too, and returns when the fill is over.

_BRIEF_BYTES = 4 * MIB  # One thread reads this much in about a millisecond.


def start_fill(flat: np.ndarray, sources: Sequence[Any], device: jax.Device) -> Finish | None:
    """Start to copy `sources`, of one dtype, to `flat`. Returns `None` if it has finished."""
    if isinstance(sources[0], LazyArray):
        return _start_reading(flat, sources)
    dtype = sources[0].dtype
    needs_no_cast = dtype == flat.dtype or (dtype.kind in "iu" and dtype.isnative)
    if flat.nbytes >= WORTH_PINNING and needs_no_cast and cuda.is_cuda(device):
        if _gather is not None:
            return _gather.start(flat, tuple(sources), threads.THREADS - 1, _keeps_gil(flat))
        warn_once(
            "jaxops was installed without its C module, so large uploads are slower. Install a C "
            "compiler and Python's headers, and then jaxops again, with pip's --no-cache-dir."
        )
    if flat.nbytes < SMALL * min(len(sources), 16):  # Small sources, and a few MiB in all.
        np.concatenate(sources, axis=None, out=flat, casting="unsafe")
        return None
    return _start_in_python(flat, sources)


def copied_quickly(target: np.ndarray, source: np.ndarray) -> bool:
    """Try `target[...] = source` in C, which takes a matrix or its transpose, and any `Cast`.

    It gives up if rounding would make a number infinite.
    """
    cast = Cast.between(source.dtype, target.dtype)
    if cast is None or not hasattr(_gather, "copy_matrix"):
        return False
    if source.itemsize > 4 or not (source.flags.aligned and source.size):
        return False
    axes: list[tuple[int, ...]] = []  # Each size and both its strides, merged where they can be.
    for size, *strides in zip(target.shape, target.strides, source.strides, strict=True):
        if axes and axes[-1][1:] == tuple(size * stride for stride in strides):
            axes[-1] = axes[-1][0] * size, *strides
        elif size > 1:
            axes.append((size, *strides))
    if len(axes) > 2:
        return False
    shape = [1] * (2 - len(axes)) + [axis[0] for axis in axes]
    matrices = [array.view(f"u{array.itemsize}").reshape(shape) for array in (target, source)]
    return _gather.copy_matrix(matrices[0], matrices[1], cast)


def surely_fits_int32(array: np.ndarray) -> bool:
    """Whether a quick pass in C shows that int64 values fit. If not, the caller must check them."""
    return (
        _gather is not None
        and array.dtype == np.int64
        and array.flags.c_contiguous
        and array.nbytes <= _BRIEF_BYTES
        and _gather.fits_int32(array)
    )


def _keeps_gil(flat: np.ndarray) -> bool:
    """Whether to fill without releasing the GIL, which a busy thread would then keep for 5 ms."""
    is_brief = flat.nbytes <= _BRIEF_BYTES * threads.THREADS
    return is_brief and threading.current_thread() is threading.main_thread()


def _start_reading(flat: np.ndarray, sources: Sequence[LazyArray]) -> Finish:
    """Start to read lazy sources, in C where possible: Python's threads would wait for the GIL."""
    extents = _extents(sources) if flat.nbytes >= MIB else None
    if extents is None:
        return _start_reading_in_python(flat, sources)
    finish_extents = _gather.start(flat, extents, threads.THREADS - 1)

    def finish() -> None:
        if finish_extents():
            for source in sources:
                source.note_read()
        else:  # This raises the error that names the file and the cause.
            _start_reading_in_python(flat, sources)()

    return finish


def _extents(sources: Sequence[LazyArray]) -> tuple[Extent, ...] | None:
    """All that is to be read, if the C module can read it."""
    longest_row = getattr(_gather, "LONGEST_ROW", 0)
    extents: list[Extent] = []
    for source in sources:
        if not longest_row or (found := source.extents()) is None:
            return None
        extents += found
    size = sources[0].dtype.itemsize
    for extent in extents:
        stored_size = {Cast.NONE: size, Cast.ROUND: 4, Cast.WIDEN: 2}[extent.cast]
        if extent.columns and (size > 4 or extent.columns * stored_size > longest_row):
            return None
    return tuple(extents)


def _start_reading_in_python(flat: np.ndarray, sources: Sequence[LazyArray]) -> Finish:
    """Start a job in which each task reads a block of a large source, or several small sources."""
    share = task_bytes(flat.nbytes)
    batches: list[list[tuple[LazyArray, np.ndarray]]] = [[]]
    filled = 0
    for slot, source in zip(slots(flat, sources), sources, strict=True):
        blocks = cut(source.shape, share // flat.itemsize, source.order)
        for block, target in zip(blocks.of(source), blocks.of(slot), strict=True):
            if filled + target.nbytes > share:
                batches.append([])
                filled = 0
            batches[-1].append((block, target))
            filled += target.nbytes
    return threads.TaskGroup([functools.partial(_read_batch, batch) for batch in batches]).finish


def _read_batch(batch: list[tuple[LazyArray, np.ndarray]]) -> None:
    for source, target in batch:
        source.read_into(target)


def _start_in_python(flat: np.ndarray, sources: Sequence[np.ndarray]) -> Finish:
    """Start a job for the large sources, and meanwhile copy the small ones. It can also cast."""
    share = task_bytes(flat.nbytes)
    tasks, small = [], []
    for slot, source in zip(slots(flat, sources), sources, strict=True):
        if source.nbytes < SMALL:
            small.append((slot, source))
        else:
            tasks += copy_tasks(slot, source, share)
    job = threads.TaskGroup(tasks, caller_is_busy=bool(small))
    for slot, source in small:
        # Through bytes: NumPy would release the GIL, and then queue for it behind the threads.
        slot.reshape(-1).view(np.uint8).data[:] = source.astype(slot.dtype, copy=False).tobytes()
    return job.finish
