"""Rewrite a graph so that its large arrays are lists of pieces, each a run of rows.

An elementwise update then maps over the pieces, a sum adds up theirs, and a lookup or an unrolled
`scan` reads and writes them directly. Any other equation gets its operand joined again.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from .._jax.random_bits import bits_from, hashes_positions
from .graph import Atom, Graph, type_of, variables
from .lookups import add_to, adds_to_rows, look_up_in, looks_up_rows
from .rows import (
    ELEMENTWISE,
    REDUCTIONS,
    has_plain_rows,
    only_reshapes,
    row_operands,
    rows_filled,
    rows_taken,
    same_elements,
    with_row_count,
    with_rows,
)
from .runs import Runs, choose_runs
from .writer import Writer, explicit_sharding, integer, look_up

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
    cutter = _Cutter(choose_runs(graph, set(variables(on_host)), uncut, piece_bytes))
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


def _piece_type(atom: Atom, rows: range) -> Any:
    return with_rows(type_of(atom), len(rows))


class _Cutter(Writer):
    def __init__(self, runs: Runs) -> None:
        super().__init__()
        self.runs, self._weights = runs.of_variable, set(runs.weights)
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
        runs = self._runs_of(equation) if result else None
        parts = self.parts.get(operand) if isinstance(operand, Var) else None
        if result and runs and (pieces := self._by_rows(equation, runs)):
            self.parts[result] = list(zip(runs, pieces, strict=True))
        elif result and parts and (rows := rows_taken(equation)):
            self._wholes[result] = self._take_from(parts, rows)
        elif result and parts and (reshaped := self._reshaped(equation, parts)):
            self.parts[result] = reshaped
            if operand in self._weights:
                self._weights.add(result)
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

    def _reshaped(self, equation: JaxprEqn, parts: _Parts) -> _Parts:
        """The pieces of the result, if it is a reshape in which each piece makes whole rows."""
        if not only_reshapes(equation):
            return []
        old, new = type_of(equation.invars[0]), type_of(equation.outvars[0])
        runs = [same_elements(rows, old, new) for rows, _ in parts]
        if not all(runs):
            return []
        return [
            (rows, self.reshape(part, with_rows(new, len(rows))))
            for rows, (_, part) in zip(runs, parts, strict=True)
        ]

    def _runs_of(self, equation: JaxprEqn) -> list[range] | None:
        """Those of its result. What is computed from a reshaped weight is cut as that is."""
        result = equation.outvars[0]
        if result in self.runs or self._weights.isdisjoint(variables(equation.invars)):
            return self.runs.get(result)
        for var in variables(equation.invars[n] for n in row_operands(equation) or ()):
            if var in self._weights and var in self.parts and has_plain_rows(type_of(result)):
                self._weights.add(result)
                return [rows for rows, _ in self.parts[var]]
        return None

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
                        self.take(a, rows) if n in positions else self._for_a_piece(a, equation)
                        for n, a in enumerate(inputs)
                    ],
                    [_piece_type(result, rows)],
                )[0]
                for rows in runs
            ]
        if adds_to_rows(equation):
            others = list(map(self.whole, inputs[1:]))
            return [add_to(self, equation, r, self.take(inputs[0], r), *others) for r in runs]
        if _is_noise(equation, runs):
            return [self._noise(self.whole(inputs[0]), result, rows) for rows in runs]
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

    def _for_a_piece(self, atom: Atom, equation: JaxprEqn) -> Atom:
        """An operand that each piece needs whole. Pieces that shared it would be run together."""
        whole = self.whole(atom)
        if equation.primitive.name in ELEMENTWISE and type_of(atom).ndim:
            return self.apply(_view, [whole])
        return whole

    def _noise(self, key: Atom, result: Var, rows: range) -> Atom:
        type_ = _piece_type(result, rows)
        start = divmod(rows.start * type_.size // len(rows), 2**32)
        halves = [integer(half, np.uint32) for half in start]
        return self.apply(bits_from, [key, *halves], type_, explicit_sharding(type_))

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


def _is_noise(equation: JaxprEqn, runs: list[range]) -> bool:
    """Whether it makes random bits from one key, in pieces that `bits_from` can give."""
    if not hashes_positions(equation) or type_of(equation.invars[0]).ndim:
        return False
    largest = _piece_type(equation.outvars[0], max(runs, key=len))
    return largest.dtype.itemsize <= 4 and largest.size < 2**32


def _summed_in(dtype: Any) -> Any:
    """XLA sums narrow floats in float32. A running total in bfloat16 would soon stall."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if is_narrow else dtype


def _overlap(rows: range, held: range) -> range:
    """Which rows of a piece that has the rows `held` are among `rows`."""
    return range(max(rows.start, held.start) - held.start, min(rows.stop, held.stop) - held.start)


def _fill(value: jax.Array, type_: jax.ShapeDtypeStruct) -> jax.Array:
    return lax.broadcast_in_dim(value, type_.shape, (), out_sharding=explicit_sharding(type_))


def _view(array: jax.Array) -> jax.Array:
    return lax.dynamic_slice(array, [0] * array.ndim, array.shape, allow_negative_indices=False)


def _copy(array: jax.Array) -> jax.Array:
    return jnp.copy(array)
