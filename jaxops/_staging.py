"""Fill staging memory and send it, in a pipeline.

The fill is both the snapshot and, being pinned, what the link reads fastest. While one transfer
is on the link, threads are filling the next.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._blocks import SMALL, copy_tasks, slots, task_bytes
from ._pool import POOL
from ._workers import Job

_FILLED_AHEAD = 2


class Transfer(NamedTuple):
    """`sources` are laid end to end as `size` elements of `dtype`, and handed to `send`."""

    sources: Sequence[np.ndarray]
    size: int
    dtype: np.dtype
    device: Any
    send: Callable[[np.ndarray], None]
    from_any_thread: bool = False  # Whether `send` depends on neither its thread nor its turn.


def stage_and_send(transfers: Iterable[Transfer]) -> None:
    """Send `transfers`. On return, no source is read any more."""
    filling: collections.deque[tuple[Transfer, np.ndarray, Job | None]] = collections.deque()
    sending: list[Job] = []

    def send_oldest() -> None:
        transfer, flat, job = filling.popleft()
        if job:
            job.finish()
        if transfer.from_any_thread and not job:
            # For tiny arrays, XLA's allocations take longer than the fill, and need no GIL.
            sending.append(Job([functools.partial(transfer.send, flat)], caller_is_busy=True))
        else:
            transfer.send(flat)

    def advance() -> None:
        if filling:
            send_oldest()
        else:
            sending.pop().finish()

    def stage(transfer: Transfer) -> None:
        nbytes = transfer.size * transfer.dtype.itemsize
        lease = None
        # Waiting for the pool while holding unsent leases could deadlock with another thread.
        while (filling or sending) and (lease := POOL.try_lease(nbytes, transfer.device)) is None:
            advance()
        if lease is None:
            lease = POOL.lease(nbytes, transfer.device)
        flat = lease.view(transfer.dtype)
        filling.append((transfer, flat, _fill(flat, transfer.sources)))

    for transfer in transfers:
        stage(transfer)
        while filling and (len(filling) > _FILLED_AHEAD or filling[0][2] is None):
            send_oldest()
    while filling or sending:
        advance()


def _fill(flat: np.ndarray, sources: Sequence[np.ndarray]) -> Job | None:
    """Start a job for the large sources, and meanwhile copy the small ones."""
    if max([source.nbytes for source in sources]) < SMALL and flat.nbytes <= 16 * SMALL:
        np.concatenate(sources, axis=None, out=flat, casting="unsafe")
        return None
    share = task_bytes(flat.nbytes)
    tasks, small = [], []
    for slot, source in zip(slots(flat, sources), sources, strict=True):
        if source.nbytes < SMALL:
            small.append((slot, source))
        else:
            tasks += copy_tasks(slot, source, share)
    job = Job(tasks, caller_is_busy=bool(small))
    for slot, source in small:
        # Not by NumPy, which would give up the GIL and queue for it behind the threads each time.
        slot.reshape(-1).view(np.uint8).data[:] = source.astype(slot.dtype, copy=False).tobytes()
    return job
