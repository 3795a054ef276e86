"""A call that runs as many small programs, with copies between them."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .._jax.handles import alias, refill
from .._text.wording import byte_size
from .._transfer import has_host_views, new_pinned, require_host_memory
from .._tree import Problem, size_of
from .arguments import Arguments
from .budget import Budget, free_device_memory, grow_pool
from .compiling import bytes_in
from .donation import donating_identity, shared_leaves, take_over, with_weak_type
from .forks import Fork
from .places import Home, Kind, Scratch, pinned_sharding
from .segment import Segment
from .tracing import Trace

_AFTER_FRAGMENTATION = 0.95  # Of the peak of a run whose holes had to be closed.
_CLOSED_OVER = Problem(
    "cannot be donated, as the function also closes over them",
    "Close over a jaxops.copy of them, or pass such a copy as another argument.",
)
_OTHER_LAYOUT = Problem(
    "cannot be read, as their layout is not row-major as it was in an earlier call",
    "Pass jaxops.copy of them.",
)


class Staged:
    """The stages under `root`, scheduled for `budget`. All plans of a function share `scratch`."""

    def __init__(
        self, trace: Trace, root: Segment | Fork, budget: Budget, scratch: Scratch, name: str
    ) -> None:
        self._trace, self._root, self._scratch, self._name = trace, root, scratch, name
        self.segments = root.segments()
        self._fit(budget)
        self._on_device = bytes_in(trace.abstract, trace.inputs, Kind.DEVICE)
        self._only_read = [
            n for n, p in enumerate(trace.inputs) if p.kind is Kind.PINNED and not p.is_donated
        ]
        self._donated = set(trace.reused.values())
        pinned = [k for k, place in enumerate(trace.outputs) if place.kind is Kind.PINNED]
        self._overwritten = {k: trace.reused[k] for k in pinned if k in trace.reused}
        self._new = [k for k in pinned if k not in trace.reused]
        self._new_bytes = sum(size_of(trace.types[k], trace.outputs[k].sharding) for k in self._new)
        self._take = donating_identity(
            [pinned_sharding(trace.outputs[k]) for k in self._overwritten]
        )

    def _fit(self, budget: Budget) -> None:
        self._budget = budget._replace(aim=max(budget.aim, self._root.least.nbytes))
        self._scratch_bytes = self._root.fit(self._budget)
        self.loads = max((segment.schedule.loads for segment in self.segments), key=max)

    @property
    def pinned_bytes(self) -> int:
        """What a call pins, beside its arguments."""
        return self._new_bytes + self._scratch_bytes

    def still_fits(self) -> bool:
        """Other arrays may have taken the memory. Several processes skip this, to stay in step."""
        whole = self._trace.whole
        if not whole.is_fully_addressable:
            return True
        return max(self.loads) <= free_device_memory(whole) + self._on_device

    def prepare(self, arguments: Arguments, leaves: list[Any]) -> Callable[[], list[jax.Array]]:
        trace = self._trace
        if self._donated:
            arguments.refuse(shared_leaves(leaves, self._donated, by_address=True))
        arguments.refuse(
            {n: _OTHER_LAYOUT for n in self._only_read if not has_host_views(leaves[n])}
        )
        closed_over = {id(c) for segment in self.segments for c in segment.ends.constants}
        arguments.refuse({n: _CLOSED_OVER for n in self._donated if id(leaves[n]) in closed_over})
        self._reserve_host_memory()
        results = {
            k: new_pinned(
                trace.types[k].shape,
                trace.types[k].dtype,
                trace.outputs[k].sharding,
                trace.types[k].weak_type,
            )
            for k in self._new
        }
        grow_pool(max(self.loads) - self._on_device, trace.whole)
        jax.block_until_ready(leaves)  # An earlier failure must show before anything is donated.
        return functools.partial(self._run, leaves, results)

    def _reserve_host_memory(self) -> None:
        whole = self._trace.whole
        must_grow = not self._scratch.holds(self._scratch_bytes, whole)
        if must_grow:
            self._scratch.memory.clear()
        if needed := self._new_bytes + must_grow * self._scratch_bytes:
            count = len(whole.addressable_devices)
            remedy = (
                f"Of that, {byte_size(self._scratch_bytes * count)} is for values that wait "
                "during the step. Donate the arguments that it updates, and checkpoint each layer."
            )
            require_host_memory(needed * count, self._name, remedy)
        if must_grow:
            self._scratch.memory.update(Scratch.allocate(self._scratch_bytes, whole).memory)

    def _run(self, leaves: list[Any], pinned: dict[int, jax.Array]) -> list[jax.Array]:
        trace, given = self._trace, list(leaves)
        if self._overwritten:
            taken = take_over([leaves[n] for n in self._overwritten.values()], self._take)
            for (result, leaf), array in zip(self._overwritten.items(), taken, strict=True):
                leaves[leaf] = array
                pinned[result] = with_weak_type(array, trace.types[result].weak_type)
        sources = [
            Home.of(leaf, place.sharding) if place.kind is Kind.PINNED else leaf
            for leaf, place in zip(leaves, trace.inputs, strict=True)
        ]
        for leaf in self._donated:
            if isinstance(sources[leaf], jax.Array):
                sources[leaf] = alias(sources[leaf])  # The run may delete it, and Ctrl-C refill it.
        homes: list[Home | None] = [None] * len(trace.outputs)
        for result in self._new:
            homes[result] = Home.of(pinned[result], trace.outputs[result].sharding)
        for result, leaf in self._overwritten.items():
            homes[result] = sources[leaf]
        try:
            results = self._root.run(sources, homes, self._scratch)
        except Exception as error:
            for leaf in self._overwritten.values():
                if not sources[leaf].is_overwritten:
                    refill(given[leaf], leaves[leaf])
            if lost := sum(given[leaf].is_deleted() for leaf in self._donated):
                error.add_note(
                    f"The step had used up {lost} of its {len(self._donated)} donated "
                    "leaves. The others are unchanged."
                )
            raise
        if any(s.was_fragmented for s in self.segments) and trace.whole.is_fully_addressable:
            self._fit(self._budget._replace(aim=int(_AFTER_FRAGMENTATION * max(self.loads))))
        return [pinned.get(number, result) for number, result in enumerate(results)]
