"""Get page-locked memory quickly. It is unlocked and freed with its last view."""

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable

import jax
import numpy as np

from .._text.warn import warn_once
from . import cuda, threads
from .blocks import HUGE_PAGE

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


def private_memory(nbytes: int, device: jax.Device) -> np.ndarray:
    """Page-locked bytes that a forked child does not get. Raises `OSError` if they are refused."""
    memory = cuda.HostMemory(-1, nbytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)  # A fork would copy it, or take its pages from the GPU.
    with contextlib.suppress(OSError):  # Only a hint, which some kernels do not know.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return _locked(memory, nbytes, device, _touch)


def shared_memory(nbytes: int, device: jax.Device) -> np.ndarray:
    """Like `private_memory`, but a forked child can read them too, as it can XLA's."""
    # Linux aligns only a private mapping to huge pages, so the shared one takes the place of one.
    memory = cuda.HostMemory(-1, nbytes + -nbytes % HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if (
        _libc().mmap(address, len(memory), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        != address
    ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return _locked(memory, nbytes, device, _touch_as_huge_pages)


def _locked(
    memory: cuda.HostMemory, nbytes: int, device: jax.Device, touch: Callable[[np.ndarray], None]
) -> np.ndarray:
    """Threads fault the pages in first, several times faster than the driver would."""
    whole = np.ndarray(nbytes, np.uint8, memory)
    share = HUGE_PAGE * max(-(-nbytes // (HUGE_PAGE * threads.THREADS)), 2)
    parts = [whole[start : start + share] for start in range(0, nbytes, share)]
    threads.TaskGroup([functools.partial(touch, part) for part in parts]).finish()
    memory.lock(nbytes, device)
    return whole


def _touch(part: np.ndarray) -> None:
    part[:: mmap.PAGESIZE].fill(0)


def _touch_as_huge_pages(part: np.ndarray) -> None:
    """Shared memory gets huge pages only by a collapse, and only where it has a page already."""
    part[::HUGE_PAGE].fill(0)
    # Where this fails, as before Linux 6.1, the pages are small, and slower to pin.
    _libc().madvise(part.ctypes.data, part.nbytes - part.nbytes % HUGE_PAGE, _MADV_COLLAPSE)
    _touch(part)


@functools.cache
def _libc() -> ctypes.CDLL:
    """Python's `mmap` cannot choose an address, and its `madvise` holds the GIL."""
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mmap.restype = pointer
    libc.madvise.argtypes = pointer, size, number
    return libc


def warn_not_pinned(error: OSError) -> None:
    """Say, once for each cause, that page-locked memory could not be had."""
    warn_once(
        f"jaxops could not get pinned memory ({error}), so copies take a slower way. "
        "Free some host memory, or lower jaxops.set_pinned_limit()."
    )
