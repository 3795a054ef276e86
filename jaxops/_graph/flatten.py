"""Replace the calls in a jaxpr by their bodies, and unroll the loops that are too large.

optax calls `jit` on whole trees, which would tie every leaf to every other.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from .._jax.compat import open_jaxpr
from .._tree import size_of
from .graph import Atom, Graph, bodies, bytes_of, line_of, type_of
from .rows import has_plain_rows, rows_taken, with_rows
from .stacks import StackWriter
from .writer import explicit_sharding, integer, look_up, on_device

_CALLS = "jit", "closed_call", "eval_jaxpr"  # jax 0.11 calls a closed_call eval_jaxpr.
_CUSTOM_CALLS = "custom_jvp_call", "custom_vjp_call"
_REARRANGES = "device_put", "optimization_barrier", "split", "stack", "unstack"
_CHECKPOINT = "<checkpoint>"
_CHUNKS_IN_A_SCAN = 8  # A chunk's rows have at most this share of `Limits.scan`.
_MOST_CHUNKS = 2048  # A longer loop runs whole: unrolling it would take minutes.


class Limits(NamedTuple):
    """Such an equation is taken apart only if it reads and writes more bytes than this."""

    scan: float = math.inf
    checkpoint: float = math.inf
    custom_derivative: float = math.inf  # Its body alone would be differentiated wrongly.


def flatten(jaxpr: ClosedJaxpr, limits: Limits = Limits()) -> Graph:  # noqa: B008
    """`jaxpr` as a graph, all of whose values are on the device."""
    inputs = [Var(on_device(type_of(var))) for var in jaxpr.jaxpr.invars]
    flattener = _Flattener(limits)
    return flattener.graph(inputs, flattener.inline(jaxpr, inputs, None))


def rewrite(graph: Graph, limits: Limits, index: Var, branch: int) -> Graph:
    """`graph`, with the body of `branch` in place of each `cond` that `index` chooses for."""
    flattener = _Flattener(limits)
    flattener.constants.update(graph.constants)
    renamed: dict[Var, Atom] = {index: integer(branch)}
    flattener.write_all(graph.equations, renamed, None)
    stacked = look_up(list(graph.stacked), renamed)
    flattener.stacked.update(atom for atom in stacked if isinstance(atom, Var))
    return flattener.graph(graph.inputs, look_up(graph.outputs, renamed))


def is_checkpointed(equation: JaxprEqn) -> bool:
    """Whether it is a `checkpoint`, or comes from one."""
    scopes = equation.source_info.name_stack.stack
    return equation.primitive.name == "remat2" or any(scope.name == _CHECKPOINT for scope in scopes)


class _Flattener(StackWriter):
    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self.limits = limits
        self.constants: dict[Var, Any] = {}
        self._has_lines: dict[Any, bool] = {}

    def graph(self, inputs: list[Var], outputs: list[Atom]) -> Graph:
        return Graph(inputs, outputs, self.equations, self.constants, self.stacked).pruned()

    def inline(self, body: Any, arguments: Sequence[Atom], scope: Any) -> list[Atom]:
        """Write `body`. It may be called many times, so each call gets variables of its own."""
        jaxpr = open_jaxpr(body)
        self.constants.update(zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True))
        renamed = dict(zip(jaxpr.invars, arguments, strict=True))
        if jaxpr not in self._has_lines:
            self._has_lines[jaxpr] = any(map(line_of, jaxpr.eqns[:1]))
        # The trace of a library's own `jit` ends there, so its equations get the caller's line.
        caller = None if self._has_lines[jaxpr] or not self.origin else self.origin.traceback
        self.write_all(jaxpr.eqns, renamed, scope, caller)
        return look_up(jaxpr.outvars, renamed)

    def write_all(
        self, equations: Sequence[Any], renamed: dict[Var, Atom], scope: Any, traceback: Any = None
    ) -> None:
        for equation in equations:
            source = equation.source_info
            names = scope + source.name_stack if scope else None
            self.origin = source.replace(name_stack=names, traceback=traceback)
            outputs = self._write(equation, look_up(equation.invars, renamed))
            renamed.update(zip(equation.outvars, outputs, strict=True))

    def _write(self, equation: JaxprEqn, inputs: list[Atom]) -> list[Atom]:
        name, params, scope = equation.primitive.name, equation.params, self.origin.name_stack
        if name in _CALLS:
            return self.inline(params.get("jaxpr") or params["call_jaxpr"], inputs, scope)
        if name == "cond" and isinstance(inputs[0], Literal):
            # `MultiSteps` has such a `cond`, unless it was given a reason to skip updates.
            return self.inline(params["branches"][int(inputs[0].val)], inputs[1:], scope)
        if name == "slice" and (rows := rows_taken(equation)):
            return [self.rows(inputs[0], rows)]
        if name in ("concatenate", "reshape") and (merged := self.merged(equation, inputs)):
            return [merged]
        atoms = [*inputs, *equation.outvars]
        is_large = name in _REARRANGES and bytes_of(atoms) > self.limits.scan / _CHUNKS_IN_A_SCAN
        if name == "device_put" and (is_large or _moves_between_memories(equation)):
            return list(map(self._with_sharding, inputs, map(type_of, equation.outvars)))
        if name == "optimization_barrier" and is_large:  # The stages set the order instead.
            return inputs
        if is_large and params["axis"] == 0:
            return self._restack(equation, inputs)
        if name in _CUSTOM_CALLS and bytes_of(atoms) > self.limits.custom_derivative:
            return self.inline(params["call_jaxpr"], inputs, scope)
        if name == "scan" and bytes_of(atoms) > self.limits.scan:
            return self._unroll(equation, inputs)
        if name == "remat2" and bytes_of(atoms) > self.limits.checkpoint:
            return self.inline(params["jaxpr"], inputs, scope.extend(_CHECKPOINT))
        if name == "remat2":
            return self._add_with_narrow_results(equation, inputs)
        return self.add(equation, inputs)

    def _with_sharding(self, array: Atom, type_: Any) -> Atom:
        """All that is left of a `device_put`: on an Explicit mesh it changes the array's type."""
        sharding = explicit_sharding(type_)
        if sharding is None or sharding == type_of(array).sharding:
            return array
        return self.apply(jax.sharding.reshard, [array], sharding)

    def _restack(self, equation: JaxprEqn, inputs: list[Atom]) -> list[Atom]:
        """Write `stack`, `unstack` or `split` in terms of rows."""
        name = equation.primitive.name
        if name == "stack":
            return [self.stack(list(map(self.as_row, inputs)))]
        sizes = list(map(int, equation.params.get("sizes", [1] * len(equation.outvars))))
        if not all(sizes) or not has_plain_rows(type_of(inputs[0])):
            return self.add(equation, inputs)
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        parts = [self.rows(inputs[0], range(*edge)) for edge in edges]
        return parts if name == "split" else list(map(self.from_row, parts))

    def _add_with_narrow_results(self, equation: JaxprEqn, inputs: list[Atom]) -> list[Atom]:
        """Widen a checkpoint's results outside it, so that its gradients wait in bfloat16."""
        body = equation.params["jaxpr"]
        casts = {inner.outvars[0]: inner for inner in body.eqns if _widens(inner)}
        found = [casts.get(atom) if isinstance(atom, Var) else None for atom in body.outvars]
        if not any(found):
            return self.add(equation, inputs)
        pairs = zip(found, body.outvars, strict=True)
        narrow = [cast.invars[0] if cast else atom for cast, atom in pairs]
        params = equation.params | {"jaxpr": body.replace(outvars=narrow)}
        results = self.add(equation.replace(params=params), inputs, list(map(type_of, narrow)))
        return [
            self.add(cast, [result])[0] if cast else result
            for cast, result in zip(found, results, strict=True)
        ]

    def _unroll(self, equation: JaxprEqn, inputs: list[Atom]) -> list[Atom]:
        """Write a `scan` as its body once for each row or, if rows are small, as shorter scans."""
        (body,), length, origin = bodies(equation), equation.params["length"], self.origin
        # Its operands are constants, the carry and then rows, and its results the carry and rows.
        first_x = _count_whole(equation.invars, body.invars)
        carried = _count_whole(equation.outvars, body.outvars)
        constants, carry = inputs[: first_x - carried], inputs[first_x - carried : first_x]
        xs, ys = inputs[first_x:], equation.outvars[carried:]
        count = 1
        if length and bytes_of(inputs[:first_x]) <= self.limits.scan / 2:
            # A power of two, so that the chunks of the forward and backward passes nest.
            rows = self.limits.scan / _CHUNKS_IN_A_SCAN * length / max(bytes_of([*xs, *ys]), 1)
            count = 2 ** int(math.log2(max(rows, 1)))
        chunks = [range(start, min(start + count, length)) for start in range(0, length, count)]
        if not 0 < len(chunks) <= _MOST_CHUNKS:
            return self.add(equation, inputs)
        parts: dict[range, list[Atom]] = {}
        for chunk in reversed(chunks) if equation.params["reverse"] else chunks:
            taken = [self.rows(x, chunk, is_stack=True) for x in xs]
            if count == 1:
                arguments = [*constants, *carry, *map(self.from_row, taken)]
                results = self.inline(equation.params["jaxpr"], arguments, origin.name_stack)
                self.origin = origin
                results[carried:] = map(self.as_row, results[carried:])
            else:
                types = [type_of(var) for var in equation.outvars]
                types[carried:] = [with_rows(type_, len(chunk)) for type_ in types[carried:]]
                shorter = equation.replace(params=equation.params | {"length": len(chunk)})
                results = self.add(shorter, [*constants, *carry, *taken], types)
            carry, parts[chunk] = results[:carried], results[carried:]
        stacks = [self.stack([parts[chunk][n] for chunk in chunks]) for n in range(len(ys))]
        return [*carry, *stacks]


def _count_whole(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    """How many of a scan's values its body sees whole. JAX's versions record that differently."""
    return sum(type_of(a).ndim == type_of(b).ndim for a, b in zip(outer, inner, strict=True))


def _widens(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "convert_element_type":
        return False
    return size_of(type_of(equation.outvars[0])) > size_of(type_of(equation.invars[0]))


def _moves_between_memories(equation: JaxprEqn) -> bool:
    types = [type_of(atom) for atom in [*equation.invars, *equation.outvars]]
    return any(on_device(type_) is not type_ for type_ in types)
