"""Rewrite a graph so that its large arrays are lists of pieces, each a run of rows.

An elementwise update then maps over the pieces, a sum adds up theirs, and a lookup or an unrolled
`scan` reads and writes them directly. Any other equation gets its operand joined again.
"""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from .._tree import is_key, size_of
from .graph import Atom, Graph, type_of, variables
from .groups import Groups
from .lookups import add_to, adds_to_rows, look_up_in, looks_up_rows
from .rows import (
    REDUCTIONS,
    has_plain_rows,
    row_operands,
    rows_filled,
    rows_taken,
    runs_of_rows,
    with_row_count,
)
from .writer import Writer, explicit_sharding, look_up

_Parts = list[tuple[range, Atom]]


class Piece(NamedTuple):
    """What an input or output of the new graph is of the old one's. No `rows` is all of it."""

    number: int
    rows: range | None


def cut_into_rows(
    graph: Graph,
    host_inputs: Collection[int],
    host_outputs: Collection[int],
    uncut: Collection[Var],
    piece_bytes: float,
) -> tuple[Graph, list[Piece], list[Piece]]:
    """The new graph, and its inputs and outputs as pieces of those of `graph`.

    Only the inputs and outputs on the host come in pieces, if they are stacked or have over four
    times `piece_bytes`. Nothing that shares rows with a variable in `uncut` is cut. Each output of
    the new graph is the result of an equation, and no other output.
    """
    on_host = [*(graph.inputs[n] for n in host_inputs), *(graph.outputs[n] for n in host_outputs)]
    cutter = _Cutter(_choose_runs(graph, set(variables(on_host)), uncut, piece_bytes))
    inputs: dict[Var, Piece] = {}
    for number, var in enumerate(graph.inputs):
        if number in host_inputs and var in cutter.runs:
            parts = [(rows, Var(_piece_type(var, rows))) for rows in cutter.runs[var]]
            inputs |= {part: Piece(number, rows) for rows, part in parts}
            cutter.parts[var] = list(parts)
        else:
            inputs[var] = Piece(number, None)
    for equation in graph.equations:
        cutter.write(equation)
    outputs: list[tuple[Atom, Piece]] = []
    for number, atom in enumerate(graph.outputs):
        if isinstance(atom, Var) and number in host_outputs and atom in cutter.runs:
            outputs += [
                (cutter.take(atom, rows), Piece(number, rows)) for rows in cutter.runs[atom]
            ]
        else:
            outputs.append((cutter.whole(atom), Piece(number, None)))
    atoms = cutter.made_distinct([atom for atom, _ in outputs])
    cut = dataclasses.replace(graph, inputs=list(inputs), outputs=atoms, equations=cutter.equations)
    return cut.pruned(), list(inputs.values()), [piece for _, piece in outputs]


def _choose_runs(
    graph: Graph, on_host: set[Var], uncut: Collection[Var], piece_bytes: float
) -> dict[Var, list[range]]:
    """The runs of rows of each variable that is cut. Variables that share rows are cut alike."""
    groups: Groups[Var] = Groups()
    joined: set[Var] = set()
    edges: dict[Var, list[int]] = collections.defaultdict(list)
    for equation in graph.equations:
        if (positions := row_operands(equation)) is not None:
            arrays = variables(equation.invars[n] for n in positions)
            groups.join([*equation.outvars, *(var for var in arrays if not is_key(type_of(var)))])
        elif adds_to_rows(equation):
            groups.join([*equation.outvars, *variables(equation.invars[:1])])
        elif (rows := rows_taken(equation)) and isinstance(equation.invars[0], Var):
            edges[equation.invars[0]] += rows.start, rows.stop
        elif filled := rows_filled(equation):
            joined.add(equation.outvars[0])
            edges[equation.outvars[0]] += [e for rows in filled for e in (rows.start, rows.stop)]
    made = [var for equation in graph.equations for var in equation.outvars]
    large = [var for var in on_host if size_of(type_of(var)) > 4 * piece_bytes]
    members: dict[Var, list[Var]] = {groups.leader(var): [] for var in [*large, *graph.stacked]}
    for var in [*graph.inputs, *made]:
        members.get(groups.leader(var), []).append(var)
    chosen: dict[Var, list[range]] = {}
    for group in members.values():
        is_on_host = not on_host.isdisjoint(group)
        if not is_on_host:  # Or a scan over a batch would cut every activation.
            group = [var for var in group if var in graph.stacked and var in joined]
        if not group or any(var in uncut or not has_plain_rows(type_of(var)) for var in group):
            continue
        count = type_of(group[0]).shape[0]
        row_bytes = max(size_of(type_of(var)) for var in group) / count if is_on_host else 0
        demanded = [0, count, *(edge for var in group for edge in edges[var])]
        if len(runs := runs_of_rows(demanded, row_bytes, piece_bytes)) > 1:
            chosen |= dict.fromkeys(group, runs)
    return chosen


def _piece_type(atom: Atom, rows: range) -> Any:
    return type_of(atom).update(shape=(len(rows), *type_of(atom).shape[1:]))


class _Cutter(Writer):
    def __init__(self, runs: dict[Var, list[range]]) -> None:
        super().__init__()
        self.runs = runs
        self.parts: dict[Var, _Parts] = {}
        self._wholes: dict[Var, Atom] = {}

    def whole(self, atom: Atom) -> Atom:
        if isinstance(atom, Var) and atom in self.parts and atom not in self._wholes:
            self._wholes[atom] = self.join([part for _, part in self.parts[atom]])
        return look_up([atom], self._wholes)[0]

    def take(self, atom: Atom, rows: range) -> Atom:
        """Some rows of a variable of the old graph, whether or not it is in pieces."""
        if isinstance(atom, Var) and atom in self.parts:
            return self._take_from(self.parts[atom], rows)
        return self.rows(self.whole(atom), rows)

    def _take_from(self, parts: _Parts, rows: range) -> Atom:
        first = bisect.bisect_right(parts, rows.start, key=lambda part: part[0].stop)
        last = bisect.bisect_left(parts, rows.stop, key=lambda part: part[0].stop)
        return self.join(
            [self.rows(part, _overlap(rows, held)) for held, part in parts[first : last + 1]]
        )

    def write(self, equation: JaxprEqn) -> None:
        self.origin = equation.source_info
        result = equation.outvars[0] if equation.outvars else None
        operand = equation.invars[0] if equation.invars else None
        runs = self.runs.get(result) if result else None
        parts = self.parts.get(operand) if isinstance(operand, Var) else None
        if result and runs and (pieces := self._by_rows(equation, runs)):
            self.parts[result] = list(zip(runs, pieces, strict=True))
        elif result and parts and (rows := rows_taken(equation)):
            self._wholes[result] = self._take_from(parts, rows)
        elif result and parts and _ravels(equation):
            self.parts[result] = [self._ravel(rows, part) for rows, part in parts]
        elif result and (products := self._products(equation)):
            self._wholes[result] = self._combine(products, lax.add, type_of(result).dtype)
        elif result and parts and looks_up_rows(equation):
            self._wholes[result] = look_up_in(self, equation, parts, self.whole(equation.invars[1]))
        elif (
            result
            and parts
            and equation.primitive.name in REDUCTIONS
            and 0 in equation.params["axes"]
        ):
            self._wholes[result] = self._reduce(equation, [part for _, part in parts])
        else:
            results = self.add(equation, [self.whole(atom) for atom in equation.invars])
            self._wholes.update(zip(equation.outvars, results, strict=True))

    def _ravel(self, rows: range, part: Atom) -> tuple[range, Atom]:
        size = type_of(part).size
        start = rows.start * (size // len(rows))
        return range(start, start + size), self.apply(lax.reshape, [part], (size,))

    def _products(self, equation: JaxprEqn) -> list[Atom]:
        """The terms of a `vdot`, if both of its arrays are cut alike."""
        if equation.primitive.name != "dot_general" or type_of(equation.outvars[0]).ndim:
            return []
        left, right = (self.parts.get(a, []) if isinstance(a, Var) else [] for a in equation.invars)
        is_alike = [rows for rows, _ in left] == [rows for rows, _ in right]
        if not is_alike or (0, 0) not in zip(*equation.params["dimension_numbers"][0], strict=True):
            return []
        type_ = type_of(equation.outvars[0])
        wide = type_.update(dtype=_summed_in(type_.dtype))
        equation = equation.replace(params=equation.params | {"preferred_element_type": wide.dtype})
        return [
            self.add(equation, [a, b], [wide])[0]
            for (_, a), (_, b) in zip(left, right, strict=True)
        ]

    def _reduce(self, equation: JaxprEqn, parts: list[Atom]) -> Atom:
        type_ = type_of(equation.outvars[0])
        wide = type_.update(dtype=_summed_in(type_.dtype))
        terms = [self.add(equation, [self._cast(part, wide.dtype)], [wide])[0] for part in parts]
        return self._combine(terms, REDUCTIONS[equation.primitive.name], type_.dtype)

    def _combine(self, terms: list[Atom], join: Callable[..., Any], dtype: Any) -> Atom:
        return self._cast(functools.reduce(lambda a, b: self.apply(join, [a, b]), terms), dtype)

    def _cast(self, atom: Atom, dtype: Any) -> Atom:
        if type_of(atom).dtype == dtype:
            return atom
        return self.apply(lax.convert_element_type, [atom], dtype)

    def _by_rows(self, equation: JaxprEqn, runs: list[range]) -> list[Atom] | None:
        """The pieces of the result, if they can be had without making it whole."""
        result, inputs = equation.outvars[0], equation.invars
        if (positions := row_operands(equation)) is not None:
            return [
                self.add(
                    with_row_count(equation, len(rows)),
                    [
                        self.take(a, rows) if n in positions else self.whole(a)
                        for n, a in enumerate(inputs)
                    ],
                    [_piece_type(result, rows)],
                )[0]
                for rows in runs
            ]
        if adds_to_rows(equation):
            others = list(map(self.whole, inputs[1:]))
            return [add_to(self, equation, r, self.take(inputs[0], r), *others) for r in runs]
        if taken := rows_taken(equation):
            return [self.take(inputs[0], taken[rows.start : rows.stop]) for rows in runs]
        if not (filled := rows_filled(equation)):
            return None
        pieces = []
        for rows in runs:  # Each lies within one operand, or within the padding.
            number = bisect.bisect_right(filled, rows.start, key=lambda held: held.stop)
            if number < len(filled) and rows.start in filled[number]:
                pieces.append(self.take(inputs[number], _overlap(rows, filled[number])))
            else:
                pieces.append(self.apply(_fill, [self.whole(inputs[1])], _piece_type(result, rows)))
        return pieces

    def made_distinct(self, outputs: Sequence[Atom]) -> list[Atom]:
        """`outputs`, with a copy of each that is no result of its own, so that it has a buffer."""
        free = {var for equation in self.equations for var in equation.outvars}
        distinct: list[Atom] = []
        for atom in outputs:
            if isinstance(atom, Var) and atom in free:
                free.remove(atom)
                distinct.append(atom)
            else:
                distinct.append(self.apply(_copy, [atom]))
        return distinct


def _ravels(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "reshape" or equation.params["dimensions"] is not None:
        return False
    result = type_of(equation.outvars[0])
    return result.ndim == 1 and not result.sharding.mesh.explicit_axes


def _summed_in(dtype: Any) -> Any:
    """XLA sums narrow floats in float32. A running total in bfloat16 would soon stall."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if is_narrow else dtype


def _overlap(rows: range, held: range) -> range:
    """Which rows of a piece that has the rows `held` are among `rows`."""
    return range(max(rows.start, held.start) - held.start, min(rows.stop, held.stop) - held.start)


def _fill(value: jax.Array, type_: jax.ShapeDtypeStruct) -> jax.Array:
    return lax.broadcast_in_dim(value, type_.shape, (), out_sharding=explicit_sharding(type_))


def _copy(array: jax.Array) -> jax.Array:
    return jnp.copy(array)
