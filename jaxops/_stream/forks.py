"""A `cond` over large state: read its predicate, and stream the branch that is taken."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Var

from .._graph import Graph, bytes_of, rewrite, type_of, variables
from .._tree import size_of
from .budget import Budget
from .places import Kind, Place, Scratch, has_plain_dtype, typed_sharding
from .schedule import aligned
from .segment import Need, Segment, Setting

_MOST_PATHS = 16  # Each is compiled ahead, so that none is refused half way through a step.


def compile_graph(
    graph: Graph,
    inputs: Sequence[Place],
    outputs: Sequence[Place],
    replaces: Mapping[int, int],
    setting: Setting,
    paths: int = 1,
) -> "Segment | Fork":
    for position, equation in enumerate(graph.equations):
        is_cond = equation.primitive.name == "cond"
        if (
            is_cond
            and (count := paths * len(equation.params["branches"])) <= _MOST_PATHS
            and bytes_of([*equation.invars, *equation.outvars]) > setting.limits.scan
        ):
            return Fork(graph, position, inputs, outputs, replaces, setting, count)
    return Segment(graph, inputs, outputs, replaces, setting)


class Fork:
    """A head that computes the predicate, and for each branch the rest of the graph.

    What the head hands on waits in scratch memory, unless it is small. The head overwrites nothing.
    """

    def __init__(
        self,
        graph: Graph,
        position: int,
        inputs: Sequence[Place],
        outputs: Sequence[Place],
        replaces: Mapping[int, int],
        setting: Setting,
        paths: int,
    ) -> None:
        cond = graph.equations[position]
        (index,) = variables(cond.invars[:1])
        head = dataclasses.replace(
            graph, outputs=[index], equations=graph.equations[:position]
        ).pruned()
        done = set(map(id, head.equations))
        rest = [equation for equation in graph.equations if id(equation) not in done]
        read = {
            *variables(a for equation in rest for a in equation.invars),
            *variables(graph.outputs),
        }
        made = [var for equation in head.equations for var in equation.outvars]
        self._handed_on = sorted(
            (var for var in made if var in read and var is not index),
            key=lambda var: size_of(var.aval),
        )

        places, room = [], setting.limits.scan
        for var in self._handed_on:
            room -= size_of(type_of(var))
            if room >= 0 or not has_plain_dtype(type_of(var)):
                places.append(Place(Kind.DEVICE, None))
            else:
                places.append(Place(Kind.PINNED, _sharding_for(var, graph, inputs, setting)))
        head.outputs += self._handed_on
        kept = [place._replace(is_donated=False) for place in inputs]
        self._head = Segment(head, kept, [Place(Kind.DEVICE, setting.whole), *places], {}, setting)
        self._places = [
            Place(place.kind, sharding, is_donated=True)
            for place, sharding in zip(places, self._head.shardings[1:], strict=True)
        ]
        tail = dataclasses.replace(graph, inputs=[*graph.inputs, *self._handed_on], equations=rest)
        self._branches = [
            compile_graph(
                rewrite(tail, setting.limits, index, number),
                [*inputs, *self._places],
                outputs,
                replaces,
                setting,
                paths,
            )
            for number in range(len(cond.params["branches"]))
        ]
        self.least: Need = max((s.least for s in self.segments()), key=lambda need: need.nbytes)
        self._offsets, self._waiting_bytes = {}, 0
        for var, place in zip(self._handed_on, self._places, strict=True):
            if place.kind is Kind.PINNED:
                self._offsets[var] = self._waiting_bytes
                self._waiting_bytes += aligned(size_of(type_of(var), place.sharding))

    def segments(self) -> list[Segment]:
        return [
            self._head,
            *(segment for branch in self._branches for segment in branch.segments()),
        ]

    def fit(self, budget: Budget) -> int:
        return self._waiting_bytes + max(part.fit(budget) for part in [self._head, *self._branches])

    def run(self, sources: Sequence[Any], homes: Sequence[Any], scratch: Scratch) -> list[Any]:
        waiting = [
            scratch.home(self._offsets[var], type_of(var), place.sharding)
            if var in self._offsets
            else None
            for var, place in zip(self._handed_on, self._places, strict=True)
        ]
        scratch = scratch.after(self._waiting_bytes)
        index, *arrays = self._head.run(sources, [None, *waiting], scratch)
        handed_on = [home or array for home, array in zip(waiting, arrays, strict=True)]
        branch = self._branches[int(np.asarray(index.addressable_data(0)))]
        return branch.run([*sources, *handed_on], homes, scratch)


def _sharding_for(var: Var, graph: Graph, inputs: Sequence[Place], setting: Setting) -> Any:
    """That of an input of the same type, as a gradient's weight is."""
    type_ = type_of(var)
    for other, place in zip(graph.inputs, inputs, strict=True):
        if (type_of(other).shape, type_of(other).sharding) == (type_.shape, type_.sharding):
            return place.sharding
    return typed_sharding(type_, setting.whole)
