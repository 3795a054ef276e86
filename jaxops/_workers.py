"""Threads that share out large memory copies. NumPy releases the GIL while it copies.

Unlike `concurrent.futures`, the caller works too. So a job also finishes where no thread runs:
in a forked child, or while the interpreter exits.
"""

import collections
import os
import queue
import threading
from collections.abc import Callable, Sequence

Task = Callable[[], object]

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Memory is saturated by 16. Some cores stay free for XLA, whose threads start the transfers.
THREADS = min(_CORES - _CORES // 8, 16)

_inbox: "queue.SimpleQueue[Job]"
_threads: list[threading.Thread]


class Job:
    """Tasks that start at once, in no particular order."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._waiting = collections.deque(tasks)
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._count = len(tasks)
        helpers = min(len(tasks), THREADS) - 1
        while len(_threads) < helpers and threading.main_thread().is_alive():
            thread = threading.Thread(target=_serve, name="jaxops-copy", daemon=True)
            _threads.append(thread)
            thread.start()
        for _ in range(helpers):
            _inbox.put(self)

    def finish(self) -> None:
        """Join in, wait for every task, and raise the first error."""
        try:
            self._work()
        finally:
            self._waiting.clear()  # After Ctrl-C, nobody wants the rest.
        outcomes = [self._outcomes.get() for _ in range(self._count)]
        for error in filter(None, outcomes):
            raise error

    def _work(self) -> None:
        while True:
            try:
                task = self._waiting.popleft()
            except IndexError:
                return
            outcome = None
            try:
                task()
            except Exception as error:
                outcome = error
            del task  # It holds a staging buffer, which the caller may now want again.
            self._outcomes.put(outcome)


def _serve() -> None:
    while True:
        _inbox.get()._work()


def _reset() -> None:
    global _inbox, _threads
    _inbox, _threads = queue.SimpleQueue(), []


_reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)
