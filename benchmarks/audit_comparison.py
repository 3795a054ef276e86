"""Plant each of the twelve mistakes, and tabulate what transfer_guard, chex and jaxops report.

Each tool gets the checks that it offers for placement:

- The step is called twice, with its state fed back, under `jax.transfer_guard("disallow")`.
- chex asserts that the arguments are on a device of the default platform (or, in a case for
  several devices, sharded over them), and that those two calls trace the step once.
- jaxops audits the first call (or validates the arguments, where a case states their place).

An error that JAX raises with no tool at all is credited to JAX. `cpu-fallback` needs an
accelerator, and is marked as not run without one. The last row is a control with no mistake.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops

from . import _harness


class Case(NamedTuple):
    """A step `(state, batch) -> (state, value)`, with a mistake."""

    step: Callable[..., Any]
    state: Any
    batch: Any
    donate: tuple[int, ...] = ()
    intended: Any = None


def descend(state: Any, batch: Any) -> Any:
    loss, grads = jax.value_and_grad(lambda w: jnp.mean((batch["images"] @ w) ** 2))(
        state["kernel"]
    )
    return state | {"kernel": state["kernel"] - 0.1 * grads}, loss


def cases() -> dict[str, Callable[[], Case]]:
    """Makers of fresh cases, since a call may consume its arguments."""
    cpus, copy = jax.devices("cpu"), jaxops.copy
    mesh = Mesh(np.array(cpus), ("data",))
    whole, rows, columns = (NamedSharding(mesh, P(*s)) for s in ((), ("data",), (None, "data")))
    state = {"kernel": np.ones((16, 4096), np.float32)}
    batch = {"images": np.ones((64, 16), np.float32)}
    offsets = np.ones((64, 4096), np.float32)

    def counts(state: Any, batch: Any) -> Any:
        return descend(state | {"count": state["count"] + 1}, batch)

    def ranks(state: Any, batch: Any) -> Any:
        return state, jax.lax.top_k(batch["images"] @ state["kernel"], 5)[0]

    def logs(state: Any, batch: Any) -> Any:
        jax.debug.callback(lambda _: None, batch["images"])
        return descend(state, batch)

    def captures(state: Any, batch: Any) -> Any:
        return state, batch["images"] @ state["kernel"] + offsets

    def puts(state: Any, batch: Any) -> Any:
        return descend(state, jax.device_put(batch, cpus[1]))

    def averages(state: Any, batch: Any) -> Any:
        return descend(state | {"average": 0.9 * state["average"] + 0.1 * state["kernel"]}, batch)

    def shared() -> Case:
        kernel = copy(state["kernel"])
        return Case(averages, {"average": kernel, "kernel": kernel}, copy(batch), donate=(0,))

    def uncommitted(tree: Any) -> Any:
        with jax.default_device(cpus[0]):
            return jax.device_put(tree)

    count = {"count": np.int32(0)}
    return {
        "wrong-placement": lambda: Case(descend, *copy((state, batch), cpus[1]), intended=whole),
        "host-argument": lambda: Case(descend, copy(state), batch),
        "moved-argument": lambda: Case(descend, copy(state, whole), uncommitted(batch)),
        "incompatible-devices": lambda: Case(descend, copy(state, cpus[1]), copy(batch, rows)),
        "cpu-fallback": lambda: Case(descend, copy(state, "cpu"), copy(batch, "cpu")),
        "drift": lambda: Case(counts, copy(state, whole) | uncommitted(count), copy(batch, rows)),
        "reshard": lambda: Case(ranks, copy(state, columns), copy(batch, whole)),
        "host-callback": lambda: Case(logs, copy(state), copy(batch)),
        "captured-constant": lambda: Case(captures, copy(state), copy(batch)),
        "ignored-placement": lambda: Case(puts, copy(state), copy(batch)),
        "unused-donation": lambda: Case(descend, copy(state), copy(batch), donate=(0, 1)),
        "shared-buffer": shared,
        "healthy": lambda: Case(descend, copy(state, whole), copy(batch, rows)),
    }


def run(case: Case, wrap: Callable[..., Any] = lambda step: step) -> None:
    step = jax.jit(wrap(lambda state, batch: case.step(state, batch)), donate_argnums=case.donate)
    state, _ = step(case.state, case.batch)
    jax.block_until_ready(step(state, case.batch))


def guarded(case: Case) -> None:
    with jax.transfer_guard("disallow"):
        run(case)


def asserted(case: Case, platform: str) -> None:
    arguments = {"state": case.state, "batch": case.batch}
    if case.intended or any(len(info.devices) > 1 for info in jaxops.describe(arguments)):
        chex.assert_tree_is_sharded(arguments, devices=jax.devices("cpu"))
    else:
        chex.assert_tree_is_on_device(arguments, platform=platform)
    chex.clear_trace_counter()
    run(case, chex.assert_max_traces(n=1))


@contextlib.contextmanager
def complaints() -> Iterator[list[str]]:
    """Collect what is raised or warned, each as its verb and whether it names a leaf."""
    said: list[str] = []

    def note(verb: str, text: object) -> None:
        named = re.search("kernel|images|count'|average", str(text))
        said.append(f"{verb}, {'names a leaf' if named else 'no leaf'}")

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        try:
            yield said
        except (AssertionError, ValueError, jax.errors.JaxRuntimeError) as error:
            note("raises", error)
    for warning in warned:
        if warning.category is UserWarning:
            note("warns", warning.message)


def row(kind: str, make: Callable[[], Case]) -> list[str]:
    if kind == "cpu-fallback" and jax.default_backend() == "cpu":
        return ["not run"] * 4
    # Cases that need several devices use the CPU's, and that is not their mistake.
    platform = jax.default_backend() if kind == "cpu-fallback" else "cpu"
    with complaints() as alone:
        run(make())
    case = make()
    with complaints() as guard:
        guarded(case)
    with complaints() as asserts:
        asserted(make(), platform)
    case = make()
    if case.intended:
        report = jaxops.validate({"state": case.state, "batch": case.batch}, case.intended)
    else:
        report = jaxops.audit(
            jax.jit(case.step, donate_argnums=case.donate), case.state, case.batch
        )
    ours = "-"
    findings = (
        report.findings if kind == "cpu-fallback" else report.without("cpu-fallback").findings
    )
    if found := [finding for finding in findings if kind in (finding.kind, "healthy")]:
        parts = found[0].path and f"`{found[0].path}`", found[0].source and "line"
        ours = ", ".join(filter(None, parts))
    added = [[said for said in tool if said not in alone] for tool in (guard, asserts)]
    return [*(said[0] if said else "-" for said in (alone, *added)), ours]


def main() -> None:
    options = _harness.parser(__doc__).parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    lines = ["| Mistake | JAX alone | `transfer_guard` adds | chex adds | jaxops names |"]
    lines.append("|---" * 5 + "|")
    for kind, make in cases().items():
        with jax.default_device(None if kind == "cpu-fallback" else jax.devices("cpu")[0]):
            lines.append(f"| `{kind}` | {' | '.join(row(kind, make))} |")
    devices = f"default device {jax.devices()[0].device_kind}"
    lines.append(f"\njax {jax.__version__}, chex {chex.__version__}, {devices}.")
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "audit_comparison.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
