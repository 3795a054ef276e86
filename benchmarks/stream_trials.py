"""The trials of the `stream` benchmark. Each is meant to run in a process of its own."""

import concurrent.futures
import functools
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from jaxops._transfer import host_views, read_into

from . import llama
from ._harness import GIB, medians, seconds

STEPS = 4  # The first of them is not counted.
TINY = llama.Shape(2, 64, 128, 4, 2, 256, 16)
Figures = dict[str, Any]


class Work(NamedTuple):
    """`kind` is train, clipped, accumulated, lora, forward or planned. `cap` is GiB, or 0."""

    kind: str
    layers: int
    cap: float = 0
    stacked: bool = False
    quick: bool = False

    @property
    def shape(self) -> llama.Shape:
        # Planning is timed on a CPU too, whose attention would not fit with long rows.
        sequence = 256 if self.kind == "planned" else 2048
        return TINY if self.quick else llama.Shape(self.layers, sequence=sequence)

    @property
    def tokens(self) -> np.ndarray:
        rows = {"accumulated": (4, 16), "lora": (8,), "forward": (8,), "planned": (64,)}.get(
            self.kind, (16,)
        )
        size = (*rows, self.shape.sequence)
        return np.random.default_rng(0).integers(self.shape.words, size=size, dtype=np.int32)


def set_up(work: Work, make: Callable[..., Any]) -> tuple[Callable[..., Any], list[Any], list[Any]]:
    """The step, the arguments that it replaces, and the others. `make` runs each init."""
    shape, tx = work.shape, optax.adamw(1e-4)
    if work.kind in ("lora", "forward"):
        frozen = make(functools.partial(llama.init, shape, work.stacked, jnp.bfloat16))
        if work.kind == "forward":
            return lambda *args: (llama.loss(shape, *args),), [], [frozen, work.tokens]
        adapters = jaxops.copy_to_device(llama.init_adapters(shape))
        state = [adapters, jaxops.copy_to_device(tx.init(adapters))]
        return llama.lora_step(shape, tx), state, [frozen, work.tokens]
    if work.kind in ("clipped", "accumulated"):
        tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    params = make(functools.partial(llama.init, shape, work.stacked))
    return llama.training_step(shape, tx), [params, make(tx.init, params)], [work.tokens]


def in_pinned_memory(init: Callable[..., Any], *args: Any) -> Any:
    """In less memory than any step gets, so that the allocator's peak is the step's."""
    return jaxops.stream(init, to=jaxops.pinned(), device_memory=8 * GIB)(*args)


def on_the_device(init: Callable[..., Any], *args: Any) -> Any:
    return jaxops.stream(init, to=jax.devices()[0])(*args)


def train(work: Work) -> Figures:
    """The seconds of the first call and of a later one, and the memory that it all took."""
    start = time.perf_counter()
    function, state, others = set_up(work, in_pinned_memory if work.cap else on_the_device)
    figures: Figures = {"set_up": time.perf_counter() - start}
    donated, losses = tuple(range(len(state))), []
    others[-1] = jaxops.copy_to_device(others[-1])

    def run(step: Callable[..., Any]) -> Any:
        *state[:], loss = step(*state, *others)
        losses.append(loss)
        return state, loss

    steps = {"stream": jaxops.stream(function, donate_argnums=donated)}
    if not work.cap:
        steps = {"jit": jax.jit(function, donate_argnums=donated)} | (
            steps if (work.kind, work.layers) == ("train", 8) else {}
        )
    for name, step in steps.items():
        figures[f"first {name}"] = seconds(functools.partial(run, step))
    times = [
        {name: seconds(functools.partial(run, step)) for name, step in steps.items()}
        for _ in range(STEPS)
    ]
    figures |= {name: statistics.median(turn[name] for turn in times[1:]) for name in steps}
    figures["steps"] = times
    figures["losses"] = [float(loss) for loss in losses[:2]]
    figures["allocator"] = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / GIB
    figures["host"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    figures["state"] = sum(leaf.nbytes for leaf in jax.tree.leaves([state, others])) / GIB
    if work.cap:
        figures["plan"] = jaxops.audit(steps["stream"], *state, *others).memory.peak / GIB
        # Each leaf crosses at least once: both ways at once if it is trained.
        rates = link_rates(work.quick)
        figures["link"] = figures["state"] / rates["up" if len(others) > 1 else "both"]
        figures["rates"] = rates
    return figures


def link_rates(quick: bool) -> dict[str, float]:
    """GiB a second between pinned memory and the device: up alone, and each way at once."""
    array = jnp.zeros(1024 if quick else GIB // 16)
    pinned = [jaxops.copy(array, jaxops.pinned()) for _ in range(2)]
    (source,), (target,) = map(host_views, pinned)

    def up() -> Any:
        return [jax.device_put(source) for _ in range(8)]

    def both() -> Any:
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            list(map(functools.partial(threads.submit, read_into, array), [target] * 8))
            return up()

    times = medians({call.__name__: functools.partial(seconds, call) for call in (up, both)}, 3)
    return {name: 8 * array.nbytes / GIB / elapsed for name, elapsed in times.items()}


def train_with_fsdp(work: Work) -> Figures:
    from .llama_torch import offloaded_step

    step = offloaded_step(work.shape, len(work.tokens))
    trials = {"train": lambda: step(False), "clipped": lambda: step(True)}
    return medians({name: functools.partial(seconds, call) for name, call in trials.items()}, 2)


def planning(work: Work) -> Figures:
    """The seconds to trace and plan, less those in the compiler, and the number of programs."""
    compiles = []

    def record(event: str, elapsed: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration") and "stage" in details["fun_name"]:
            compiles.append(elapsed)

    def abstract(init: Callable[..., Any], *args: Any) -> Any:
        pinned = jax.sharding.make_single_device_sharding(
            jax.devices()[0], memory_kind="pinned_host"
        )
        return jax.tree.map(lambda leaf: leaf.update(sharding=pinned), jax.eval_shape(init, *args))

    jax.monitoring.register_event_duration_secs_listener(record)
    function, state, others = set_up(work, abstract)
    step = jaxops.stream(function, donate_argnums=(0, 1), device_memory=int(work.cap * GIB))
    jaxops.audit(step, *state, *others)
    programs = len(compiles)
    # Abstract arguments are planned again each time, but the programs are kept.
    elapsed = min(seconds(lambda: jaxops.audit(step, *state, *others)) for _ in range(2))
    return {"seconds": elapsed, "programs": programs}
