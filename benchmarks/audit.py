"""What `checked` adds to a call, and how the time of an audit grows with the number of leaves."""

import collections
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxops

from . import _harness
from ._harness import Target

# JAX's own stages, all of which the step's first call would otherwise pay for.
_STAGES = {
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
}


def overhead(step: Callable[..., Any], arguments: tuple[Any, ...], calls: int) -> dict[str, float]:
    """Microseconds a call, with and without `checked`."""

    def trial(function: Callable[..., Any]) -> Callable[[], float]:
        return lambda: timeit.timeit(lambda: function(*arguments), number=calls) / calls * 1e6

    trials = {"bare": trial(step), "checked": trial(jaxops.checked(step))}
    return _harness.medians(trials, repeats=101)


def audit_seconds(leaves: int, events: list[tuple[str, float]]) -> dict[str, float]:
    """Audit a donating momentum step with `leaves` leaves of state, then call it."""

    def step(state: Any, x: jax.Array) -> Any:
        momentum = [0.9 * m + x for m in state["momentum"]]
        params = [w - 0.1 * m for w, m in zip(state["params"], momentum, strict=True)]
        return {"params": params, "momentum": momentum}

    state = {name: [jnp.ones(4) for _ in range(leaves // 2)] for name in ("momentum", "params")}
    x = jnp.ones(4)
    jitted = jax.jit(step, donate_argnums=0)
    events.clear()
    start = time.perf_counter()
    jaxops.audit(jitted, state, x).raise_if_any()
    total = time.perf_counter() - start
    stages: dict[str, float] = collections.defaultdict(float)
    for stage, seconds in events:
        stages[stage] += seconds
    jax.block_until_ready(jitted(state, x))
    compiles = sum(stage == "compile" for stage, _ in events)
    return {"without compile": total - stages["compile"], **stages, "compiles": compiles}


def main() -> None:
    options = _harness.parser(__doc__).parse_args()
    small, large = (10, 100) if options.quick else (1_000, 10_000)
    calls = 10 if options.quick else 2_000
    events: list[tuple[str, float]] = []

    def record(event: str, seconds: float, **_: Any) -> None:
        if event in _STAGES:
            events.append((_STAGES[event], seconds))

    jax.monitoring.register_event_duration_secs_listener(record)
    arguments = jnp.ones(4), jnp.ones(4)
    per_call = overhead(jax.jit(lambda w, x: w * x), arguments, calls)
    audits = {leaves: audit_seconds(leaves, events) for leaves in (small, 3 * small, large)}
    few, many = (audits[leaves]["without compile"] for leaves in (small, large))
    added = per_call["checked"] - per_call["bare"]
    targets = [
        Target("checked, added to a later call", added, 2, "us", at_most=True),
        Target("compiles for an audit and a call", audits[large]["compiles"], 1, "", at_most=True),
        Target(f"audit of {large:,} leaves, without the compile", many, 10, "s", at_most=True),
        Target("time a leaf, at 10 times the leaves", many / few / 10, 1.5, at_most=True),
    ]
    figures = {"microseconds a call": per_call, "audit seconds by leaves": audits}
    _harness.report("audit", options.out, targets, figures)


if __name__ == "__main__":
    main()
