"""Pinned memory as users meet it: arrays of their own, and the staging pool's controls."""

import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from . import cuda
from .host_memory import shared_memory, warn_not_pinned
from .loans import LOANS
from .pool import POOL


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """A writable NumPy array that uploads at the speed of the link. Its values are arbitrary.

    Copies from it, or from a contiguous slice of it, skip staging and so wait for the upload.
    Allocate it once and refill it: making one is slow, and freeing one waits for the GPU. It does
    not count against `set_pinned_limit`. Without an NVIDIA GPU it is ordinary memory.
    A forked child shares the array with its parent, and must not use a device.

    Examples:
        >>> batch = jaxops.pinned_empty((2, 3), np.float32)
        >>> batch[:] = 1
        >>> jaxops.copy_to_device(batch).sum()
        Array(6., dtype=float32)
    """
    ordinary = np.empty(shape, dtype)  # NumPy checks the arguments. Untouched pages cost nothing.
    if ordinary.dtype.hasobject:
        raise TypeError("pinned_empty holds numbers, not Python objects. Give a numeric dtype.")
    device = jax.local_devices()[0]
    if not (ordinary.nbytes and cuda.is_cuda(device)):
        return ordinary
    try:
        memory = shared_memory(ordinary.nbytes, device)
    except OSError as error:
        warn_not_pinned(error)
        return ordinary
    return np.ndarray(ordinary.shape, ordinary.dtype, memory)


def set_pinned_limit(nbytes: int) -> None:
    """Cap the pool of pinned staging memory, which grows on demand, by default to 1 GiB.

    An array larger than the cap goes through in pieces. With 0, nothing is pinned. Idle buffers
    are freed, as by `release_pinned`. This is the library's only global setting.

    A copy that finds the pool full waits. If the system refuses pinned memory, copies are slower,
    with one `RuntimeWarning`.

    Examples:
        >>> jaxops.set_pinned_limit(2**30)
    """
    if operator.index(nbytes) < 0:
        raise ValueError(f"The pinned limit is {nbytes} bytes. Give 0 or more.")
    POOL.limit = operator.index(nbytes)
    POOL.release()


def release_pinned() -> None:
    """Give the staging pool's idle buffers, and dropped pinned arrays, back to the system now.

    A large pinned array goes back by itself, within a second of being dropped.
    Freeing waits for the work that is queued on the GPU. The pool grows again when needed.

    XLA's own pinned memory is reused, but never freed or capped. It holds shards of under 1 MiB,
    results of `jit`, copies of up to 1 GiB of JAX arrays, and the snapshots that `to_numpy_async`
    takes, as does `to_numpy` outside the main thread.

    Examples:
        >>> jaxops.release_pinned()
    """
    POOL.release()
    LOANS.release()
