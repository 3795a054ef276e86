"""A graph with no large `cond` in it, from its compiled stages to a run."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var
from jax.sharding import Sharding

from .._graph import Graph, Limits, Stage, type_of
from .._tree import size_of
from .budget import Budget
from .ends import Ends
from .nans import naming_lines
from .places import Kind, Place, Scratch, has_plain_dtype
from .planner import least_memory, plan, plan_for_pool
from .programs import Compiler
from .runner import Launch, Runner, Value
from .schedule import Job, Task
from .stages import cut_into_stages


class Setting(NamedTuple):
    """What all segments of one plan share.

    Attributes:
        grain: About how many bytes a stage moves.
        limits: The sizes past which a `scan` or a `cond`, and a `checkpoint`, are taken apart.
        whole: The sharding of a scalar.
        context: JAX's settings, as far as they change a program.
        advance: Is told of each further percentage of a segment's programs that has compiled.
    """

    compiler: Compiler
    grain: float
    limits: Limits
    whole: Sharding
    context: Hashable
    advance: Callable[[float], None]


class Need(NamedTuple):
    """The smallest budget that will do, and the equations that need it."""

    nbytes: int
    equations: Sequence[JaxprEqn]


class Segment:
    """`graph`, compiled. `replaces` gives the number of the input that an output overwrites.

    Attributes:
        shardings: Those of the outputs.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Place],
        outputs: Sequence[Place],
        replaces: Mapping[int, int],
        setting: Setting,
    ) -> None:
        self._whole = setting.whole
        self.ends = ends = Ends(graph, inputs, outputs, replaces, setting.whole, setting.grain / 2)
        self.stages = cut_into_stages(ends.graph, ends.stored, setting.grain)
        held = {v for v, p in ends.places.items() if p.kind is Kind.DEVICE and not p.is_donated}
        spent, shardings = _spent(self.stages, {*held, *ends.outputs}), ends.shardings()
        self._uses = setting.compiler.compile(
            self.stages, shardings, spent, setting.whole, setting.context, setting.advance
        )
        self.shardings = [place.sharding for place in outputs]
        for var, (number, _) in ends.outputs.items():
            self.shardings[number] = shardings[var]

        values = [*ends.inputs, *(var for stage in self.stages for var in stage.outputs)]
        self._numbers = {var: number for number, var in enumerate(values)}
        self._values = [Value(type_of(var), shardings[var]) for var in values]
        self._held = set(self._numbered(held))
        self.job = self._write_job()
        nbytes, task = least_memory(self.job)
        neediest = [s for s, its in zip(self.stages, self.job.tasks, strict=True) if its is task]
        self.least = Need(nbytes, neediest[0].equations if neediest else [])
        self._launches: list[Launch] = []

    def _numbered(self, values: Iterable[Var]) -> tuple[int, ...]:
        return tuple(self._numbers[var] for var in values)

    def _write_job(self) -> Job:
        ends, sizes = self.ends, [size_of(*value) for value in self._values]
        tasks = [
            Task(
                self._numbered(stage.inputs),
                self._numbered(stage.outputs),
                self._numbered(use.donated),
                use.program.temporaries,
                use.program.reused,
                use.program.seconds,
            )
            for stage, use in zip(self.stages, self._uses, strict=True)
        ]
        on_host = frozenset(
            self._numbered(v for v, p in ends.places.items() if p.kind is not Kind.DEVICE)
        )
        opaque = {n for n, value in enumerate(self._values) if not has_plain_dtype(value.type_)}
        return Job(
            [0 if number in self._held else size for number, size in enumerate(sizes)],
            tasks,
            on_host,
            stored={self._numbers[var]: self._numbered(olds) for var, olds in ends.stored.items()},
            returned=self._numbered(var for var in ends.outputs if var not in ends.stored),
            immovable=frozenset(self._held | (opaque - on_host)),
            held=sum(sizes[number] for number in self._held),
        )

    def segments(self) -> list["Segment"]:
        return [self]

    def fit(self, budget: Budget) -> int:
        """Make the schedule. Returns the bytes of scratch memory that it needs."""
        if budget.pool is None:
            self.schedule = plan(self.job, budget.aim)
        else:
            self.schedule = plan_for_pool(self.job, budget.aim, budget.pool)
        self.was_fragmented = False
        return self.schedule.scratch

    def run(self, sources: Sequence[Any], homes: Sequence[Any], scratch: Scratch) -> list[Any]:
        """The outputs on the device. The others go to their `homes`, and are `None`."""
        if not self._launches:
            scalars = jax.device_put([use.scalars for use in self._uses], self._whole)
            pairs = zip(self._uses, self.stages, strict=True)
            calls = [naming_lines(use.program.call, stage.equations) for use, stage in pairs]
            self._launches = list(map(Launch, calls, scalars))
        ends, sources = self.ends, [*sources, *self.ends.constants]
        on_device, on_host = {}, {}
        for var, (leaf, rows) in ends.inputs.items():
            number, source, place = self._numbers[var], sources[leaf], ends.places[var]
            if place.kind is not Kind.DEVICE:
                on_host[number] = source, rows
            else:  # As `jit` does, take an array that nobody has placed to the others' devices.
                on_device[number] = (
                    source if source.committed else jax.device_put(source, place.sharding)
                )
        for var, (leaf, rows) in ends.outputs.items():
            on_host[self._numbers[var]] = homes[leaf], rows
        runner = Runner(self.job, self._values, on_device, on_host, self._held, self._whole)
        values = runner.run(self.schedule, self._launches, scratch)
        self.was_fragmented = runner.was_fragmented
        results: list[Any] = [None] * len(homes)
        for var, (leaf, _) in ends.outputs.items():
            results[leaf] = values.get(self._numbers[var])
        for leaf, number in ends.unchanged.items():
            results[leaf] = sources[number]
        return results


def _spent(stages: Sequence[Stage], kept: set[Var]) -> list[list[Var]]:
    """For each stage, the inputs that nothing needs after it."""
    last_reads = {var: number for number, stage in enumerate(stages) for var in stage.inputs}
    return [
        [var for var in stage.inputs if last_reads[var] == number and var not in kept]
        for number, stage in enumerate(stages)
    ]
