"""Run a jaxpr whose large inputs and outputs are in pinned memory, one stage at a time."""

from collections import ChainMap
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, Var

from .._graph import Atom, Stage, flatten, type_of, variables
from .._jax.depths import Depths
from .._placement import has_pinned_type
from .._tree import size_of
from .pieces import pieces
from .rounds import Rounds, to_device, to_host, write_rows
from .selection import is_large
from .stages import split


class Pipeline:
    """One call of a jaxpr. The flags say which of its arguments and results are pinned.

    Results replace arguments from the last one back, as an optimizer's updates and new state
    replace its gradients and old state.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        arguments: Sequence[jax.Array],
        argument_flags: Sequence[bool],
        result_flags: Sequence[bool],
        gradients: Sequence[jax.Array] = (),
    ) -> None:
        graph = flatten(jaxpr)
        values = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
        self._results = list(zip(graph.outputs, result_flags, strict=True))
        pinned = {name: n for n, name in enumerate(graph.inputs) if argument_flags[n]}
        self._fetched = {name: n for name, n in pinned.items() if is_large(name.aval)}
        # The user may have pinned a step count too. Every stage reads it, so it goes up first.
        values |= {name: to_device(values[name]) for name in pinned if name not in self._fetched}
        self._stored = dict.fromkeys(
            variables(a for a, flag in self._results if flag and is_large(a.aval))
        )
        self._kept = set(
            variables(a for a, flag in self._results if not (flag and is_large(a.aval)))
        )
        self._replaces = {
            (new, is_stored): old
            for (new, is_stored), old in zip(self._results[::-1], graph.inputs[::-1], strict=False)
            if isinstance(new, Var) and _type(new) == _type(old)
        }
        computed = [name for name in self._stored if name not in values]
        shared, stages = split(graph, [*self._fetched, *computed])
        values |= shared.run(values)
        self._depths = depths = Depths()
        # Each stage waits for the input that the step computes last, which is its gradient.
        self._stages = [
            (stage, max((values[name] for name in stage.inputs), key=depths.of, default=None))
            for stage in stages
        ]
        self._stages.sort(key=lambda pair: depths.of(pair[1]))
        on_host = {name: values.pop(name) for name in self._fetched}
        self._rounds = Rounds(on_host, self._follows_the_backward_pass(gradients))
        self._values = values

    def groups(self) -> list[list[int]]:
        """For each stage, the numbers of the pinned arguments that it needs at once."""
        return [[self._fetched[name] for name in self._to_fetch(s)] for s, _ in self._stages]

    def run(self, weights: Sequence[jax.Array] = ()) -> list[jax.Array]:
        """The results of the jaxpr. The first results are updates for `weights`, if given."""
        pairs = zip(self._results, weights, strict=False)
        weight_of = {name: weight for (name, _), weight in pairs if isinstance(name, Var)}
        pinned_bytes = sum(size_of(name.aval) for name in self._fetched)
        next_gradients = [gradient for _, gradient in self._stages[1:]]
        for (stage, gradient), next_gradient in zip_longest(self._stages, next_gradients):
            # State that went up before its gradient was ready would sit beside the activations.
            if gradient is not None:
                self._rounds.wait_for(gradient)
            # Have XLA compute part of the next gradient beside this stage's first round. It
            # computes as late as it can, and would otherwise do all that work beside the last.
            if (cotangent := self._depths.cotangent(next_gradient)) is not None:
                self._rounds.overlap_with(cotangent)
            parts = pieces(stage, pinned_bytes) if self._is_in_place(stage) else []
            if parts:
                self._run_in_pieces(stage, parts)
            else:
                self._run_whole(stage)
            for name in stage.outputs:
                if name in self._kept:
                    self._use_up(self._values[name], weight_of.get(name))
        self._rounds.fetch([])
        return [self._result(atom, is_stored) for atom, is_stored in self._results]

    def _follows_the_backward_pass(self, gradients: Sequence[jax.Array]) -> bool:
        """Whether stages take most of the gradients while the backward pass still runs.

        Only then can transfers overlap with that pass, and keep it in order when XLA reorders it.
        After clipping by the global norm, every gradient comes at its end.
        """
        end = max((self._depths.of(each).heavy_operations for each in gradients), default=0)
        awaited: list[Any] = [gradient for _, gradient in self._stages]
        early = [each for each in awaited if 0 < self._depths.of(each).heavy_operations < end]
        return 2 * sum(map(np.size, early)) > sum(map(np.size, gradients))

    def _use_up(self, update: jax.Array, weight: jax.Array | None) -> None:
        """Keep XLA from putting off `update`, which would hold its inputs on the device."""
        if weight is None or has_pinned_type(weight):
            self._rounds.wait_for(update)
        else:  # The step computes this sum too, and XLA merges the two. So the update is freed.
            self._rounds.wait_for(optax.apply_updates(weight, update), twice=True)

    def _to_fetch(self, stage: Stage) -> list[Var]:
        return [name for name in stage.inputs if name in self._fetched]

    def _run_whole(self, stage: Stage) -> None:
        names = self._to_fetch(stage)
        fetched = dict(zip(names, self._rounds.fetch(names), strict=True))
        for name, result in stage.run(ChainMap(fetched, self._values)).items():
            if name in self._stored:
                self._rounds.store(name, result)
            if name in self._kept:
                self._values[name] = result

    def _is_in_place(self, stage: Stage) -> bool:
        """Whether each new leaf of state can be written over a leaf that `stage` fetches."""
        names = self._to_fetch(stage)
        stored = [name for name in stage.outputs if name in self._stored]
        return bool(stored) and all(self._replaces.get((name, True)) in names for name in stored)

    def _run_in_pieces(self, stage: Stage, parts: list[tuple[range, Stage]]) -> None:
        """Each result starts as the array that it replaces, and its rows are overwritten in turn.

        Later rows are read from that same array, or XLA would have to keep a copy of the old one.
        """
        values, pinned, read_from = self._values, self._rounds.pinned, {}
        for name in stage.outputs:
            if name in self._stored:
                state = self._replaces[name, True]
                # In host memory, XLA writes rows into an argument or zeros, and aborts on others.
                if self._depths.of(pinned[state]).operations:
                    pinned[name] = to_host(jnp.zeros(*_type(name)))
                else:
                    pinned[name], read_from[state] = to_host(pinned[state]), name
            old = self._replaces.get((name, False))
            if name in self._kept and old in values:
                values[name], read_from[old] = values[old], name
            elif name in self._kept:
                values[name] = jnp.zeros(*_type(name))
        names = self._to_fetch(stage)
        for rows, part in parts:
            fetched = self._rounds.fetch([read_from.get(name, name) for name in names], rows)
            inputs = dict(zip(names, fetched, strict=True))
            for name in stage.inputs:
                if name not in inputs:
                    value = values[read_from.get(name, name)]
                    is_whole = not type_of(name).shape
                    inputs[name] = (
                        value if is_whole else lax.slice_in_dim(value, rows.start, rows.stop)
                    )
            for name, result in part.run(inputs).items():
                if name in self._stored:
                    self._rounds.store(name, result, rows)
                if name in self._kept:
                    values[name] = write_rows(values[name], rows, result)
                    self._rounds.wait_for(values[name])

    def _result(self, atom: Atom, is_stored: bool) -> jax.Array:
        """An optimizer may also return a constant, or an argument as it is."""
        values, pinned = self._values, self._rounds.pinned
        if isinstance(atom, Var) and atom in pinned and (is_stored or atom not in values):
            return to_host(pinned[atom]) if is_stored else to_device(pinned[atom])
        value = jnp.asarray(atom.val) if isinstance(atom, Literal) else values[atom]
        return to_host(value) if is_stored else value


def _type(name: Var) -> tuple[tuple[int, ...], jnp.dtype]:
    return type_of(name).shape, type_of(name).dtype
