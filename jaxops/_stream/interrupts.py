"""Ctrl-C takes effect only when a step has ended, and the user's variables hold its results."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from .._jax.handles import refill
from .tracing import Trace

Result = TypeVar("Result")

_SECONDS_TO_STORE = 0.25  # For a caller to store the results that it was given.
_postponed: list[object] = []
_this_thread = threading.local()


class Guard:
    """Holds Ctrl-C back from when a step starts to overwrite its state."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._signals: list[tuple[int, Any]] = []
        self._step: tuple[Trace, Sequence[Any], Sequence[jax.Array]] | None = None

    def run(
        self, step: Callable[[], list[jax.Array]], trace: Trace, leaves: Sequence[Any]
    ) -> list[jax.Array]:
        """The results of `step`, which was given `leaves`."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not self._handler and callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            signal.signal(signal.SIGINT, lambda *received: self._signals.append(received))
        results = step()
        self._step = trace, leaves, results
        return results

    def release(self) -> None:
        """Run the usual handler if there was a signal, which as a rule raises."""
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            if self._signals:
                self._handler(*self._signals[0])

    def hand_back(self) -> bool:
        """Put the step's results into the arrays that they replace. `False` if that is not safe."""
        if self._step is None:
            return True
        trace, leaves, results = self._step
        are_arrays = all(isinstance(leaves[leaf], jax.Array) for leaf in trace.pairs.values())
        if are_arrays and _is_plain(trace):
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # A place or a type has changed.
                for result, leaf in trace.pairs.items():
                    refill(leaves[leaf], results[result])
                return True
        return False


def guarded(call: Callable[[Guard], Result]) -> Result:
    """`call(guard)`, after which either the caller or the donated arrays have the step's results.

    Nested calls share the outermost guard, so that `watch` can finish its work on the results.
    """
    if outer := getattr(_this_thread, "guard", None):
        return call(outer)
    for ticket in _postponed[:1]:  # A loop has come round before the timer.
        _interrupt_again(ticket)
    guard, returned = Guard(), []
    try:
        try:
            _this_thread.guard = guard
            returned.append(call(guard))
        finally:
            _this_thread.guard = None
            guard.release()
    except BaseException:
        if guard.hand_back() or not returned:
            raise
        ticket = object()  # An earlier interrupt's timer must not deliver this one early.
        _postponed.append(ticket)
        threading.Timer(_SECONDS_TO_STORE, _interrupt_again, [ticket]).start()
    return returned[0]


def _interrupt_again(ticket: object) -> None:
    try:
        _postponed.remove(ticket)
    except ValueError:  # The other of the timer and the next call came first.
        return
    os.kill(os.getpid(), signal.SIGINT)


def _is_plain(trace: Trace) -> bool:
    """Whether it is plain which variable each result is for. Pairs are made by type alone."""
    old, new = ([(x.shape, x.dtype) for x in xs] for xs in (trace.abstract, trace.types))
    if not set(old).isdisjoint(kind for k, kind in enumerate(new) if k not in trace.pairs):
        return False  # Gradients, perhaps, or the new value of what was not donated.
    results = {leaf: result for result, leaf in trace.pairs.items()}
    arguments = [range(start, start + tree.num_leaves) for tree, start in trace.donated]
    arguments = [numbers for numbers in arguments if numbers]
    are_distinct = len({tuple(old[n] for n in numbers) for numbers in arguments}) == len(arguments)
    return are_distinct and all(
        len({results[n] - n if n in results else None for n in numbers}) == 1
        for numbers in arguments
    )
