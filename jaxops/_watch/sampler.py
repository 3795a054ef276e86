"""One thread that samples what each watched loop is doing, and whether the device is busy."""

import atexit
import inspect
import os
import random
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from .._jax.compat import is_tracer, node_parts
from .._jax.frames import any_pending, frame_of
from .._report import this_thread
from .._text.source import stack
from .._tree import is_key
from .activity import HostPosition, Stack

_SAMPLES_A_CALL = 16
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.001, 0.02


class Sample(NamedTuple):
    call: int  # The last one that had started.
    in_call: bool
    busy: bool | None  # `None` if the loop has dropped or donated all that the step returned.
    place: HostPosition
    holds_result: bool = True  # Whether the loop still has something that the step returned.


class Recording:
    """Samples of the thread that calls `enter` and `leave` around a step.

    Sampling stops when this object is dropped.

    Args:
        period: About how many seconds pass from one call to the next.
    """

    def __init__(self, period: float) -> None:
        self.samples: list[Sample] = []
        self.times: list[float] = []  # The start and the end of each call.
        self.starved: list[bool | None] = []  # Whether each call found the device idle.
        self._period = period
        self._outputs: list[weakref.ref[jax.Array]] = []
        self._thread, self._status = threading.get_ident(), this_thread.status
        self._callers = {frame.f_code: frame.f_lineno for frame in stack(inspect.currentframe())}
        self._outer_calls = len(self._status.listeners)
        self._reference = weakref.ref(self)

    def enter(self, now: float) -> None:
        busy = self._is_busy()
        self.starved.append(None if busy is None else not busy)
        self.times.append(now)
        _sampler.add(self._reference)

    def leave(self, now: float, results: Sequence[Any]) -> None:
        arrays = (next(_arrays(result), None) for result in results)
        self._outputs = [weakref.ref(array) for array in arrays if array is not None]
        self.times.append(now)

    def period(self) -> float:
        calls = len(self.times) // 2
        return (self.times[-1] - self.times[0]) / calls if calls > 4 else self._period

    def is_running(self) -> bool:
        """False if the loop is over, or has paused."""
        return time.perf_counter() - self.times[-1] < max(1.0, 10 * self.period())

    def take_sample(self) -> None:
        call, has_returned = divmod(len(self.times) - 1, 2)
        task = self._status.task
        if has_returned and len(self._status.listeners) > self._outer_calls:
            task = task or "device"  # Another watched step's call counts as work, as ours does.
        with frame_of(self._thread) as frame:
            if frame is None:
                return
            frames, is_pending = Stack(frame, self._callers), self._is_busy()
            busy = True if task == "device" or frames.awaits_device() else is_pending
            place = frames.place(task or (frames.activity(bool(busy)) if has_returned else "step"))
        self.samples.append(Sample(call, not has_returned, busy, place, is_pending is not None))

    def _is_busy(self) -> bool | None:
        held = (ref() for ref in self._outputs)
        arrays = [array for array in held if array is not None and not array.is_deleted()]
        return any_pending(arrays) if arrays else None


class _Sampler:
    """The thread, which serves the recordings by turns and ends when there is none.

    Its callers take no lock and never wait for it, so Ctrl-C can leave nothing held.
    """

    def __init__(self) -> None:
        self._recordings: dict[weakref.ref[Recording], None] = {}  # The next one comes first.
        self._thread: threading.Thread | None = None
        self._serving = threading.Lock()  # Ctrl-C in `start` can leave a second thread.
        self._usual_interval = self._lowered_interval = 0.0

    def add(self, recording: weakref.ref[Recording]) -> None:
        self._recordings[recording] = None
        if self._thread and self._thread.is_alive():
            return
        self._thread = threading.Thread(target=self._run, name="jaxops-watch", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            # Ctrl-C inside `start` can make `threading` release a lock that it does not hold.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread and thread.is_alive():
            thread.join()

    def after_fork(self) -> None:
        """A child process, such as a loader's worker, has no thread that would clean up."""
        self._serving = threading.Lock()
        self._recordings.clear()
        self._restore_switch_interval()

    def _restore_switch_interval(self) -> None:
        if sys.getswitchinterval() == self._lowered_interval:  # The user has set no other since.
            sys.setswitchinterval(self._usual_interval + 5e-7)  # Python rounds down to 1 us.
        self._lowered_interval = 0.0

    def _run(self) -> None:
        with self._serving:
            self._serve()

    def _serve(self) -> None:
        rng = random.Random(0)
        while self._recordings and self._thread is threading.current_thread():
            reference = next(iter(self._recordings.copy()))
            self._recordings.pop(reference, None)
            recording = reference()
            if recording is None or not recording.is_running():
                continue
            self._recordings[reference] = None
            period = recording.period()
            del recording
            sleep = period / _SAMPLES_A_CALL / len(self._recordings)
            # A regular beat could keep step with the loop, and see only one part of it.
            sleep = min(max(sleep, _SHORTEST_SLEEP), _LONGEST_SLEEP) * rng.uniform(0.5, 1.5)
            self._sleep(sleep, latest=max(period / 50, 5e-5))
            if recording := reference():
                recording.take_sample()

    def _sleep(self, seconds: float, latest: float) -> None:
        """Sleep, and get the GIL back within `latest` seconds.

        By default Python code keeps the GIL for 5 ms, so a shorter stretch would never be sampled.
        """
        self._usual_interval = sys.getswitchinterval()
        if latest < self._usual_interval:
            sys.setswitchinterval(latest)
            self._lowered_interval = sys.getswitchinterval()
        time.sleep(seconds)
        self._restore_switch_interval()


_sampler = _Sampler()
atexit.register(_sampler.stop)  # A daemon thread that dies inside XLA aborts the process.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_sampler.after_fork)


def _arrays(tree: Any, depth: int = 12) -> Iterator[jax.Array]:
    """The arrays of `tree`, found lazily: a caller that wants one does not pay for thousands."""
    if isinstance(tree, jax.Array):
        if not (is_tracer(tree) or is_key(tree)):
            yield tree
    elif depth:
        children: Iterable[Any]
        if isinstance(tree, (dict, list, tuple)):
            children = tree.values() if isinstance(tree, dict) else tree
        else:
            children, _ = node_parts(tree) or ((), None)
        for child in children:
            yield from _arrays(child, depth - 1)
