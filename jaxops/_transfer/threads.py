"""Threads that share out large memory copies. NumPy releases the GIL while it copies.

Unlike `concurrent.futures`, the caller works too. So a job also finishes where no thread runs:
in a forked child, or while the interpreter exits.
"""

import atexit
import collections
import itertools
import os
import queue
import threading
from collections.abc import Callable, Sequence

from .resources import usable_cores

Task = Callable[[], object]

_CORES = usable_cores()
# 16 threads saturate the memory. Some cores stay free for XLA, whose threads start the transfers.
THREADS = min(_CORES - _CORES // 8, 16)

# One inbox for each thread: on a shared queue, each sleeper would wait for the last to wake.
_inboxes: "list[queue.SimpleQueue[TaskGroup]]" = []
_at_work: "list[threading.Lock]" = []  # Each thread holds its lock while it works.
_turns = itertools.count()


class TaskGroup:
    """Tasks that start at once, in no order.

    One task is left for the thread that calls `finish()`, unless `caller_is_busy`.
    """

    def __init__(self, tasks: Sequence[Task], caller_is_busy: bool = False) -> None:
        self._waiting = collections.deque(tasks)
        self._left = iter(range(len(tasks) - 1, -1, -1))
        self._errors: list[Exception] = []
        self._running = threading.Lock()
        if tasks:
            self._running.acquire()
        _wake_workers(self, min(len(tasks) - (not caller_is_busy), THREADS - 1))

    def finish(self) -> None:
        """Join in, wait for every task, and raise the first error."""
        try:
            self._work()
        finally:
            self._waiting.clear()  # After Ctrl-C, the tasks that are left are dropped.
        self._running.acquire()
        if self._errors:
            raise self._errors[0]

    def _work(self) -> None:
        while True:
            try:
                task = self._waiting.popleft()
            except IndexError:
                return
            try:
                task()
            except Exception as error:
                self._errors.append(error)
            del task  # It holds a staging buffer, which the caller may now want again.
            if not next(self._left):
                self._running.release()


def _wake_workers(job: TaskGroup, helpers: int) -> None:
    while len(_inboxes) < helpers and threading.main_thread().is_alive():
        inbox: queue.SimpleQueue[TaskGroup] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="jaxops-copy", daemon=True).start()
        _inboxes.append(inbox)
    for _ in range(min(helpers, len(_inboxes))):
        _inboxes[next(_turns) % len(_inboxes)].put(job)


def _serve(inbox: "queue.SimpleQueue[TaskGroup]") -> None:
    _at_work.append(at_work := threading.Lock())
    while True:
        job = inbox.get()
        with at_work:
            job._work()
        del job


@atexit.register
def _stop() -> None:
    """Wait for tasks that Ctrl-C abandoned: a daemon thread that is stopped inside XLA aborts."""
    for at_work in _at_work:
        at_work.acquire()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inboxes.clear)
    os.register_at_fork(after_in_child=_at_work.clear)
