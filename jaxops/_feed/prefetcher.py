"""The iterator that hands out batches: its passes, its end and its failures."""

import inspect
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Self

from .._jax.frames import is_calling
from .._tree import PyTree
from .batch import from_plain
from .read_ahead import ReadAhead
from .splitter import Batch, Splitter


class Prefetcher:
    """An iterator of placed batches, and a context manager.

    `prefetch` and `ParallelExecutor.batches` make one. A loop over it goes on where the last one
    stopped. If that ran to the end of the data, the next starts the loader again, or raises a
    `RuntimeError` if the loader gives nothing more, as a generator does.

    A loop over chunks waits for an empty one, and a loop over epochs must not get one. So a feed
    that is read with `zip`, `islice` or loops that break raises once it has ended. Take chunks from
    `iter(feed)`, which is one pass and then stays empty.

    A loop over a closed feed raises too, as does any use of one that has failed. Threads may share
    one pass, in which each batch goes to one of them.
    """

    def __init__(self, batches: Iterable[PyTree], splitter: Splitter, depth: int) -> None:
        self._loader: Iterable[PyTree] | None = batches  # Until the feed is closed.
        self._splitter, self._depth = splitter, depth
        self._lock = threading.RLock()
        self._failure: str | None = None
        self._first_looper: threading.Thread | None = None  # The first thread to begin a loop.
        self._has_several_loopers = False
        self._rows: int | None = None
        self._this_thread = threading.local()
        self._earlier_waits = 0.0
        self._start_pass(batches, must_have_data=False)

    def _start_pass(self, loader: Iterable[PyTree], must_have_data: bool) -> None:
        self._must_have_data = must_have_data
        self._has_ended = self._is_read_in_chunks = False
        self._next: Batch | None = None  # Taken, but not yet handed out.
        self._consumed = self._taken = 0  # `_taken` counts `_next` and dropped batches too.
        self._loop_start: int | None = None  # `_consumed` when the last loop began.
        with self._splitter.hosts:
            self._ahead = ReadAhead(loader, self._splitter.upload, self._depth)
            self._position = self._ahead.position
            self._ahead.start()

    @property
    def consumed(self) -> int:
        """This pass's batches up to the last one handed out: a restart skips this many.

        It is the same in all processes, also if one has run out.
        """
        return self._consumed

    @property
    def rows(self) -> int | None:
        """The real rows, over all processes, of the batch last handed out to this thread.

        It is `None` before the first batch, and for one whose arrays share no number of rows.
        """
        return getattr(self._this_thread, "rows", self._rows)

    @property
    def wait_seconds(self) -> float:
        """The time that `next` has waited for the loader and its thread, not for the device."""
        return self._earlier_waits + self._ahead.wait_seconds

    def get_state(self) -> Any:
        """What the loader's own `get_state()` gave just after the batch last handed out.

        Save this, since the loader itself is already some batches further on. To resume, give it to
        the loader's `set_state` before making a new feed.

        Raises:
            TypeError: If neither the loader nor its iterator has a `get_state`.
        """
        return self._position.loader_state()

    def close(self) -> None:
        """End the thread and free the batches that it read ahead.

        It waits up to 2 s for a loader that is in the middle of a batch. If that takes longer, the
        thread ends when the loader returns. Leaving a `with` block, dropping the feed, an error,
        and Ctrl-C during `next` also close it.
        """
        self._loader = self._next = None
        self._ahead.close()

    def __iter__(self) -> Iterator[PyTree]:
        with self._lock:
            self._first_looper = self._first_looper or threading.current_thread()
            self._has_several_loopers |= self._first_looper is not threading.current_thread()
            taken = 0 if self._loop_start is None else self._consumed - self._loop_start
            was_left_early = taken > 0 and not self._has_ended
            is_over = (self._has_ended or taken or self._loader is None) and self._peek() is None
            # A look at one batch, as by `next(iter(feed))`, is no chunk.
            self._is_read_in_chunks |= was_left_early and (is_over or taken > 1)
            if is_over:
                frame = inspect.currentframe()
                self._start_again(frame and frame.f_back)
            self._loop_start = self._consumed
        return _Loop(self)

    def __next__(self) -> PyTree:
        with self._lock:
            batch = self._peek()
            if batch is None:
                raise StopIteration
            self._next, self._rows = None, batch.rows
            self._consumed, self._position = self._taken, self._ahead.position
        self._this_thread.rows = batch.rows
        return from_plain(batch.tree)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<prefetch: {self.consumed} consumed, {self.wait_seconds:.3f} s waited>"

    def _start_again(self, caller: FrameType | None) -> None:
        if self._loader is None or self._has_several_loopers:
            cause = "was closed" if self._loader is None else "threads share has ended"
            raise RuntimeError(
                f"A loop began over a feed that {cause}, after {self.consumed} batches. "
                "Make a new feed for each epoch."
            )
        # Only the caller shows that a first loop, which ran to the end, was a short chunk.
        if self._is_read_in_chunks or (caller and is_calling(caller, "islice", "zip")):
            raise RuntimeError(
                f"This feed has ended, after {self.consumed} batches. It is read with zip, islice "
                "or loops that break, so it cannot tell a next chunk from a next epoch. To read "
                "one epoch in chunks, take them all from one iter(feed). For another epoch, make "
                "a new feed."
            )
        self._earlier_waits, had_data = self.wait_seconds, self._ahead.position.batches > 0
        self._start_pass(self._loader, had_data)

    def _peek(self) -> Batch | None:
        if self._failure:
            raise RuntimeError(
                f"This feed was stopped by {self._failure} after {self.consumed} batches, before "
                "the end of the data. To go on, make a new feed and skip those."
            )
        try:
            while self._next is None and self._loader is not None and not self._has_ended:
                self._next = self._take()
        except BaseException as error:
            self._failure = repr(error)
            self.close()
            raise
        return self._next

    def _take(self) -> Batch | None:
        """The next batch that all processes agree on. `None` at the end, and for a dropped one."""
        with self._splitter.hosts:
            local = self._ahead.take()
            is_empty = not self._ahead.position.batches and self._loader is not None
            if is_empty and self._must_have_data:
                raise RuntimeError(
                    "This feed has ended, and its loader gives no batches a second time, as a "
                    "generator or an iterator does not. Make a new loader and feed for each epoch."
                )
        batch = self._splitter.agree(local)
        if batch is None:
            self._has_ended = True
            self._ahead.close()
            return None
        self._taken += 1
        return None if self._splitter.is_all_dropped(batch) else batch


class _Loop:
    """What `iter(feed)` gives: the same feed, but a later loop over this never starts it again."""

    def __init__(self, feed: Prefetcher) -> None:
        self._feed = feed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PyTree:
        return next(self._feed)

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_feed"), name)
