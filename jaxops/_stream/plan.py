"""The plan of a call: one for each set of types and places that a function is called with."""

import heapq
from collections.abc import Callable
from typing import Any

import jax

from .._copy import copy
from .._placement import Target
from .._report import Memory, Report
from .._tree import leaf_paths, size_of
from .advice import missing_checkpoints
from .arguments import Arguments
from .budget import UNLIMITED, budget_for
from .compiling import OneProgram, as_one_program, as_stages, bytes_in
from .places import Kind, Scratch
from .programs import Compiler
from .staged import Staged
from .tracing import Trace


class Shared:
    """What the plans of one function have in common."""

    def __init__(self, function: Callable[..., Any], to: Target | None, device_memory: int | None):
        self.function, self.to = function, to
        self.name = getattr(function, "__name__", "The function")
        self.device_memory = UNLIMITED if device_memory is None else device_memory
        self.compiler = Compiler()
        self.scratch = Scratch({})


class Plan:
    """How a function runs for some arguments, which may be abstract."""

    def __init__(self, shared: Shared, arguments: Arguments) -> None:
        self.trace = trace = Trace(shared.function, arguments, shared.to)
        self._on_device = bytes_in(trace.abstract, trace.inputs, Kind.DEVICE)
        budget = budget_for(
            shared.device_memory, trace.whole, None if arguments.abstract else self._on_device
        )
        self._capacity = budget.capacity
        self._way: OneProgram | Staged = as_one_program(trace, budget.capacity) or Staged(
            trace,
            as_stages(trace, budget, shared.compiler, arguments.context, shared.name),
            budget,
            shared.scratch,
            shared.name,
        )

    def still_fits(self) -> bool:
        return not isinstance(self._way, Staged) or self._way.still_fits()

    def prepare(self, arguments: Arguments, leaves: list[Any]) -> Callable[[], list[jax.Array]]:
        """Make every check and allocation that can fail, and return what runs the call."""
        run = self._way.prepare(arguments, leaves)
        return lambda: self._moved(run())

    def _moved(self, results: list[jax.Array]) -> list[jax.Array]:
        for number, sharding in self.trace.moves.items():
            results[number] = copy(results[number], sharding)
        return results

    def report(self, arguments: Arguments) -> Report:
        trace, way, peak = self.trace, self._way, max(self._way.loads)
        outputs = bytes_in(trace.types, trace.outputs, Kind.DEVICE)
        places = zip(leaf_paths(arguments.tree), trace.abstract, trace.inputs, strict=True)
        sizes = {
            path: size_of(leaf, p.sharding) for path, leaf, p in places if p.kind is Kind.DEVICE
        }
        reused = [n for n in trace.reused.values() if trace.inputs[n].kind is Kind.DEVICE]
        reused_bytes = sum(size_of(trace.abstract[n], trace.inputs[n].sharding) for n in reused)
        pinned = bytes_in(trace.abstract, trace.inputs, Kind.PINNED, Kind.OPAQUE)
        advice = []
        if isinstance(way, Staged):
            pinned += way.pinned_bytes
            advice = [finding for s in way.segments for finding in missing_checkpoints(s)]
        memory = Memory(
            self._on_device,
            outputs,
            temporaries=max(peak - self._on_device - outputs + reused_bytes, 0),
            peak=peak,
            pinned=pinned,
            capacity=self._capacity if self._capacity < UNLIMITED // 2 else None,
            largest=dict(heapq.nlargest(5, sizes.items(), key=lambda item: item[1])),
            timeline=way.loads,
        )
        return Report(memory=memory, advice=advice)
