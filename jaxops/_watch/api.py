"""Audit a step's first call, and stay with it for the whole loop."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from .._audit import StandIn
from .._report import Report
from .watcher import OnFinding, Watcher, WatchOptions, watch_options

Params = ParamSpec("Params")
Out = TypeVar("Out")


class Watched(StandIn, Generic[Params, Out]):
    """What `watch` returns: the step, with its `lower` and `trace`, and a `report`."""

    def __init__(self, step: Callable[Params, Out], options: WatchOptions) -> None:
        super().__init__(step)
        self._watcher = Watcher(step, options)
        self._keeping_results = getattr(type(step), "_keeping_results", None)

    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Out:
        if self._keeping_results:
            return self._keeping_results(self.__wrapped__, lambda: self._watcher.call(args, kwargs))
        return self._watcher.call(args, kwargs)

    def report(self) -> Report:
        """The findings so far, and where the time went. It does not wait for the device."""
        return self._watcher.report()


@overload
def watch(
    step: Callable[Params, Out],
    *,
    on_finding: OnFinding = ...,
    ignore: str | Iterable[str] = ...,
    max_compiles: int = ...,
) -> Watched[Params, Out]: ...
@overload
def watch(
    *, on_finding: OnFinding = ..., ignore: str | Iterable[str] = ..., max_compiles: int = ...
) -> Callable[[Callable[Params, Out]], Watched[Params, Out]]: ...
def watch(
    step: Callable[..., Any] | None = None,
    *,
    on_finding: OnFinding = "warn",
    ignore: str | Iterable[str] = (),
    max_compiles: int = 1,
) -> Watched[..., Any] | Callable[..., Watched[..., Any]]:
    """`step`, audited as by `checked`, and then watched for `recompile` and `idle-device`.

    Only the first call blocks, for the audit. It never waits for the device, keeps no array
    alive, and donates only what the step does. The step runs exactly once a call.

    As a compile starts, it compares the arguments with those of the last 16 compiles, and names
    how they differ from the most similar. A program from the persistent cache counts too.
    A change of layout, or of NNX variables' types and ties, is counted but not named. Under
    `nnx.jit`, a static number can be mistaken for an equal traced one. For a function that is not
    jitted, numbers and objects are blamed only if no array or setting changed.

    One thread, which all watched steps share, samples the loop's stack and asks whether the step's
    last outputs are ready. It does so for at least 16 calls and 256 samples, and then rests for up
    to 10 s. While it samples, `sys.getswitchinterval()` is at most a fiftieth of a step.
    A wait of under 0.2 ms a call is no finding.

    Args:
        step: As for `checked`. Without it, `watch` gives a decorator.
        on_finding: `"warn"` warns once for each cause. `"raise"` raises `ValueError` from a call
            that has not yet run or donated anything: for a compile inside a function that is not
            jitted, that is the next call.
        ignore: Kinds and paths, as for `Report.without`.
        max_compiles: How many programs the step is meant to have, such as one for each bucket.

    Returns:
        The step, as a `Watched`.

    Examples:
        >>> total = jaxops.watch(jax.jit(lambda tokens: tokens.sum()), max_compiles=2)
        >>> for length in (8, 16, 8, 16):
        ...     _ = total(jnp.ones(length))
        >>> report = total.report()
        >>> report.findings, report.timing.calls, report.timing.compiles
        ([], 4, 2)
    """
    return _decorate(step, watch_options(on_finding, ignore, max_compiles))


@overload
def checked(
    step: Callable[Params, Out], *, on_finding: OnFinding = ..., ignore: str | Iterable[str] = ...
) -> Callable[Params, Out]: ...
@overload
def checked(
    *, on_finding: OnFinding = ..., ignore: str | Iterable[str] = ...
) -> Callable[[Callable[Params, Out]], Callable[Params, Out]]: ...
def checked(
    step: Callable[..., Any] | None = None,
    *,
    on_finding: OnFinding = "warn",
    ignore: str | Iterable[str] = (),
) -> Callable[..., Any]:
    """`step`, audited before its first call: a `watch` that stops after that call.

    That call blocks for the audit, whose compile a jitted step then reuses. Later calls go
    straight to the step, whatever their arguments. It donates only what the step does.

    The step runs exactly once a call. So a function that is not jitted is not traced: only its
    arguments are examined, and a warning says so.

    Args:
        step: As for `audit`. Put `checked` outside `jax.jit`: a tracer is in no known place.
            Without a step, `checked` gives a decorator.
        on_finding: `"warn"` gives one warning with the report. `"raise"` raises `ValueError`
            before the step has run or consumed anything, and audits the next call again.
        ignore: Kinds and paths, as for `Report.without`.

    Returns:
        The step, with its `lower` and `trace`.

    Examples:
        >>> double = jaxops.checked(jax.jit(lambda x: 2 * x), on_finding="raise")
        >>> double(jnp.arange(3))
        Array([0, 2, 4], dtype=int32)
    """
    return _decorate(step, watch_options(on_finding, ignore, first_call_only=True))


def _decorate(step: Callable[..., Any] | None, options: WatchOptions) -> Any:
    return (lambda step: Watched(step, options)) if step is None else Watched(step, options)
