"""Fill staging memory and send it, in a pipeline.

The staged copy frees the caller's array at once, and is pinned, which the GPU reads fastest. While
one transfer is on its way to the device, threads are filling the buffers of the next ones.
"""

import collections
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .blocks import MIB
from .fill import Finish, start_fill
from .pool import POOL
from .sources import LazyArray, Source
from .threads import TaskGroup

_FILLED_AHEAD = 2
_READ_AHEAD = 14  # For a file: a disk is fastest with many reads outstanding.
_QUICK_BYTES = MIB  # A buffer this small is full before the next transfer is planned.
_SLOW_SEND_SECONDS = 0.004  # A busy thread keeps the GIL for 5 ms at a time.

_last_send_seconds = 0.0


class Transfer(NamedTuple):
    """`sources` are laid end to end as `size` elements of `dtype`, and handed to `send`."""

    sources: Sequence[Source]
    size: int
    dtype: np.dtype
    device: jax.Device
    send: Callable[[np.ndarray], None]
    from_any_thread: bool = False  # Whether `send` may run on a worker thread, out of order.


def sends_are_slow() -> bool:
    """Whether the last send had to wait for the GIL. If so, sending in pieces waits for each."""
    return _last_send_seconds > _SLOW_SEND_SECONDS


def stage_and_send(transfers: Iterable[Transfer]) -> None:
    """Send `transfers`. Their sources have been read by the time this returns.

    A small transfer may overtake large ones. The pieces of an array keep their order, as they all
    have the same size.
    """
    filling: collections.deque[tuple[Transfer, np.ndarray, Finish]] = collections.deque()
    sending: list[TaskGroup] = []

    def send(transfer: Transfer, flat: np.ndarray) -> None:
        global _last_send_seconds
        if transfer.from_any_thread:  # XLA's allocations are slow, so a worker makes them.
            sending.append(TaskGroup([functools.partial(transfer.send, flat)], caller_is_busy=True))
            return
        start = time.perf_counter()
        transfer.send(flat)
        if len(transfer.sources) == 1:
            _last_send_seconds = time.perf_counter() - start

    def advance() -> None:
        if filling:
            transfer, flat, finish = filling.popleft()
            finish()
            send(transfer, flat)
        else:
            sending.pop().finish()

    def stage(transfer: Transfer) -> None:
        nbytes = transfer.size * transfer.dtype.itemsize
        lease = None
        # Waiting for the pool while holding unsent leases could deadlock with another thread.
        while lease is None and (filling or sending):
            lease = POOL.try_lease(nbytes, transfer.device)
            if lease is None:
                advance()
        if lease is None:
            lease = POOL.lease(nbytes, transfer.device)
        flat = lease.view(transfer.dtype)
        finish = start_fill(flat, transfer.sources, transfer.device)
        if finish and nbytes > _QUICK_BYTES:
            filling.append((transfer, flat, finish))
            return
        if finish:
            finish()
        send(transfer, flat)

    for transfer in transfers:
        stage(transfer)
        is_file = isinstance(transfer.sources[0], LazyArray)
        if len(filling) > (_READ_AHEAD if is_file else _FILLED_AHEAD):
            advance()
    while filling or sending:
        advance()
