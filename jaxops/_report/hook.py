"""The hook through which a step that is more than one `jit` talks to `audit` and `watch`.

Such a step, as an executor's `run` or a streamed function, is never traced from outside. `audit`
returns the step's own report, and `watch` and `checked` ask for that report before the first call.
They run the step exactly once a call.

    class Streamed:
        @audited_by("account")
        def __call__(self, *args):
            note_arguments({"params": args[0], "batch": args[1]}, static={})
            if these_types_are_new:
                note_compile()
            with doing("device"):
                return run_the_small_programs(args)

        def account(self, *args):
            return Report(memory=Memory(...), advice=[Finding("no-checkpoint", ...)])

All but `audited_by` are optional, and do next to nothing in a call that nobody watches.

A step that keeps its results through Ctrl-C also has a method `_keeping_results(function)`. `watch`
runs each call inside it, since Ctrl-C could otherwise come while `watch` has the only results.
"""

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from .report import Report

Method = TypeVar("Method", bound=Callable[..., Any])
Task = Literal["device", "feed", "loader"]

# Not an attribute of the method, since `functools.wraps` would copy that to a user's wrapper.
_AUDIT_METHODS: dict[Callable[..., Any], str] = {}


class ProgramArguments(NamedTuple):
    """What `note_arguments` was told."""

    traced: Mapping[str, Any]
    static: Mapping[str, Any]
    messages: Mapping[str, str]


class Listener(Protocol):
    """A watched call that is running."""

    def on_arguments(self, arguments: ProgramArguments) -> None: ...

    def on_compile(self) -> None: ...


class ThreadStatus:
    """What one thread is doing. Other threads may read it."""

    task: Task | None = None
    listeners: tuple[Listener, ...] = ()  # The innermost call comes first.


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.status = ThreadStatus()


this_thread = _PerThread()


def audited_by(name: str) -> Callable[[Method], Method]:
    """Mark a method, which may be `__call__`, as a step whose object audits it.

    Args:
        name: The object's method that takes the step's arguments, concrete or abstract, and gives
            the whole `Report`. Nothing is added to it, so no argument is faulted for being in NumPy
            or in pinned memory. It must run and donate nothing. Its errors reach the caller.
    """

    def mark(method: Method) -> Method:
        _AUDIT_METHODS[method] = name
        return method

    return mark


def own_audit(step: Any) -> Callable[..., Report] | None:
    """The method that audits `step`, if `audited_by` has named one."""
    method = step if inspect.ismethod(step) else step.__call__
    if inspect.ismethod(method) and inspect.isfunction(method.__func__):
        name = _AUDIT_METHODS.get(method.__func__)
        return getattr(method.__self__, name) if name else None
    return None


def note_arguments(
    traced: Mapping[str, Any], static: Mapping[str, Any], messages: Mapping[str, str] | None = None
) -> None:
    """Say what this call's program is given, so that `watch` can name the cause of a compile.

    Call it in every call, before anything compiles. Otherwise `watch` compares the step's own
    arguments, and has to guess which Python numbers are static.

    Args:
        traced: Trees by name, whose types and placements choose the program.
        static: Values by name, each of which has a program of its own.
        messages: For names in `static`, what to tell the user when the value changes, in place of
            the usual words about static arguments.
    """
    for listener in this_thread.status.listeners:
        listener.on_arguments(ProgramArguments(traced, static, messages or {}))


def note_compile() -> None:
    """Count this call as one compile, however many programs it makes.

    Call it before anything is donated: under `on_finding="raise"` it raises, and the step must let
    that error pass. A step that is one `jit` need not call it, since `watch` hears JAX compile.
    """
    for listener in this_thread.status.listeners:
        listener.on_compile()


class doing:
    """Say what the thread does in a `with` block, inside a step or between two.

    What JAX compiles in the block is no compile of the step. The innermost block counts.

    Args:
        task: `"device"` if the thread starts work on the device and waits for it, which is not
            idleness. `"feed"` if it waits for a batch that another thread prefetches. `"loader"` if
            it reads, pads or uploads a batch itself.
    """

    def __init__(self, task: Task) -> None:
        self._task = task

    def __enter__(self) -> None:
        status = this_thread.status
        self._outer, status.task = status.task, self._task

    def __exit__(self, *_: object) -> None:
        this_thread.status.task = self._outer
