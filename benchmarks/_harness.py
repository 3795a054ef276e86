"""What every benchmark shares: arguments, timing, and the table of targets."""

import argparse
import dataclasses
import json
import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import rich.console
import rich.table

KIB, MIB, GIB = 2**10, 2**20, 2**30


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that all benchmarks take."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    return parser


def seconds(call: Callable[[], Any]) -> float:
    """The time until the result of `call` is ready. Freeing the result is not counted."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def in_turns(
    trials: Mapping[str, Callable[[], float]], repeats: int, shuffle: bool = False
) -> dict[str, list[float]]:
    """Each trial's seconds, after a warm-up. Turns share drift; shuffled, none always runs hot."""
    rng, names = random.Random(0), list(trials)
    orders = [rng.sample(names, len(names)) if shuffle else names for _ in range(repeats + 1)]
    rounds = [{name: trials[name]() for name in order} for order in orders]
    return {name: [times[name] for times in rounds[1:]] for name in names}


def medians(
    trials: Mapping[str, Callable[[], float]], repeats: int = 9, shuffle: bool = False
) -> dict[str, float]:
    """The median of each trial's seconds, taken `in_turns`."""
    rounds = in_turns(trials, repeats, shuffle)
    return {name: statistics.median(times) for name, times in rounds.items()}


@dataclasses.dataclass(frozen=True)
class Target:
    """A measured figure, and the bound that it should reach (or stay under, if `at_most`)."""

    case: str
    measured: float
    bound: float
    unit: str = "x"
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound


def report(name: str, out: Path, targets: Sequence[Target], figures: Mapping[str, Any]) -> None:
    """Print `targets`, and write them with the raw `figures` to `out/name.json`."""
    machine = (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}, "
        f"Python {platform.python_version()}"
    )
    table = rich.table.Table("case", "measured", "target", "", title=machine, box=None)
    for target in targets:
        table.add_row(
            target.case,
            f"{target.measured:.4g} {target.unit}",
            f"{'<=' if target.at_most else '>='} {target.bound:g} {target.unit}",
            "met" if target.met else "short",
        )
    rich.console.Console(width=110, markup=False).print(table)
    rows = [dataclasses.asdict(target) | {"met": bool(target.met)} for target in targets]
    out.mkdir(parents=True, exist_ok=True)
    results = {"machine": machine, "targets": rows, "figures": figures}
    (out / f"{name}.json").write_text(json.dumps(results, indent=1))
