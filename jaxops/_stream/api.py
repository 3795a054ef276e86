"""`stream`."""

import functools
import math
import numbers
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from .._jax.tracing import is_transformed
from .._placement import Target, placements_in
from .._report import Report, audited_by, doing, note_arguments, note_compile
from .._tree import PyTree
from .arguments import Arguments, Parameters
from .interrupts import Guard, guarded
from .plan import Plan, Shared


def stream(
    function: Callable[..., Any] | None = None,
    *,
    donate_argnums: int | Iterable[int] = (),
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    to: Target | None = None,
    device_memory: int | None = None,
) -> Any:
    """`jax.jit` for a function whose arrays do not fit on the device. It is a decorator too.

    The function is traced once and cut into small programs, between which its arrays cross from the
    host and back. Its results are those of `jit`, up to rounding. An argument's leaves may be in
    pinned memory, on the device, or in NumPy. A leaf that is no array or number is static.

    A result that replaces a donated leaf is where that leaf was, and takes its memory. A NumPy
    array is never written to, so its result is pinned. Other results are on the device.

    A call blocks until its results have reached the host. If all its arrays fit and none is pinned,
    it runs as one program and does not block. Ctrl-C takes effect when the step has ended, and your
    variables hold its results. `grad`, `vmap` and `jit` go inside the function.

    Ctrl-C arrives up to 0.25 s after the call returns if it is not plain which result replaces
    which donated argument, or if a result changes its place or type. So store the results first.
    If the step itself fails, as in a callback, the donated leaves that it had overwritten are gone.

    A `scan` of over 2,048 large steps runs whole, as do large `cond`s past 16 combinations of
    branches. The function may not use a `jax.Ref`, or close over pinned arrays.

    Args:
        function: A pure function, as for `jax.jit`.
        donate_argnums: The positions of the arguments that the results may overwrite.
        static_argnums: The positions of hashable arguments, each value of which has its own plan.
        static_argnames: The same, by name.
        to: Where the results go instead: a placement, a tree of them, or a `Policy`. With a bare
            `pinned()` on a mesh, a result is split as the argument whose path it repeats.
        device_memory: The most bytes that a call may hold on each device, with its arguments there.
            By default, and at most, what JAX may still allocate. A plan leaves a tenth or more of
            that for the holes between arrays.

    Raises:
        ValueError: From a call, if no plan fits. It gives the least memory that would do, and the
            line that needs it. Like every refusal, it comes before anything is donated.
        MemoryError: From a call, if the host has too little memory.
        TypeError: From a call under a transformation, such as `jax.grad`.

    Examples:
        >>> @jaxops.stream(donate_argnums=0)
        ... def decay(w, rate):
        ...     return w * rate, w.sum()
        >>> w, total = decay(jaxops.place(np.ones(4), jaxops.pinned()), 0.5)
        >>> w.sharding.memory_kind, total.sharding.memory_kind
        ('pinned_host', 'device')
    """
    if function is None:
        return functools.partial(
            stream,
            donate_argnums=donate_argnums,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
            to=to,
            device_memory=device_memory,
        )
    if not callable(function):
        raise TypeError(f"stream takes a function, not {function!r}.")
    placements_in(to)
    if device_memory is not None:
        if isinstance(device_memory, bool) or not isinstance(device_memory, numbers.Real):
            raise TypeError(
                f"device_memory is in bytes, such as 16 * 2**30, not {device_memory!r}."
            )
        if not 1 <= device_memory < math.inf:
            raise ValueError(f"device_memory is in bytes, such as 16 * 2**30, not {device_memory}.")
        device_memory = int(device_memory)
    parameters = Parameters(function, donate_argnums, static_argnums, static_argnames)
    return Streamed(parameters, Shared(function, to, device_memory))


class Streamed:
    """What `stream` returns."""

    def __init__(self, parameters: Parameters, shared: Shared) -> None:
        functools.update_wrapper(self, shared.function, updated=())
        self._parameters, self._shared = parameters, shared
        self._plans: dict[Hashable, Plan] = {}
        self._called: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._lock = threading.RLock()  # Calls share the scratch memory.

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @audited_by("_audit")
    def __call__(self, /, *args: Any, **kwargs: Any) -> PyTree:
        return guarded(functools.partial(self._call, args, kwargs))

    def _keeping_results(self, wrapper: Callable[[], PyTree]) -> PyTree:
        """Run code that calls this step and returns its results, as `_report.hook` describes."""
        return guarded(lambda _: wrapper())

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], guard: Guard) -> PyTree:
        arguments = self._take(args, kwargs)
        note_arguments(arguments.traced, arguments.static)
        if (plan := self._plans.get(arguments.key)) is None or plan not in self._called:
            note_compile()
        leaves = arguments.concrete_leaves()
        with self._lock, doing("device"), jax.disable_jit(False):
            if plan is None or not plan.still_fits():
                plan = self._plans[arguments.key] = Plan(self._shared, arguments)
            self._called.add(plan)
            results = guard.run(plan.prepare(arguments, leaves), plan.trace, arguments.leaves)
            return plan.trace.rebuild(results)

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if is_transformed():
            raise TypeError(
                f"{self._shared.name} is streamed, and cannot run under jit, grad, vmap or scan. "
                "Put that transformation inside the function, and stream the whole."
            )
        return Arguments(self._parameters, args, kwargs)

    def _audit(self, /, *args: Any, **kwargs: Any) -> Report:
        arguments = self._take(args, kwargs)
        with self._lock:
            plan = self._plans.get(arguments.key) or Plan(self._shared, arguments)
            if not arguments.abstract:
                self._plans[arguments.key] = plan
            return plan.report(arguments)
