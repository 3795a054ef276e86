"""A step's jaxpr as one flat list of operations, with every nested jaxpr opened."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, Literal

from .._jax.compat import open_jaxpr
from .._text.source import user_line

# What these do is decided outside the jaxpr, or by a kernel whose operations are not JAX's.
OPAQUE = ("call_exported", "call_hi_primitive", "call_tf", "ffi_call", "pallas_call")


@dataclasses.dataclass(eq=False)
class StepArray:
    """An array in the step. It is the same object inside and outside a nested jaxpr."""

    argument: int | None = None
    constant: Any = None
    producer: "Operation | None" = None
    users: list["Operation"] = dataclasses.field(default_factory=list)

    @property
    def is_gradient(self) -> bool:
        return self.producer is not None and self.producer.is_backward


@dataclasses.dataclass(eq=False)
class Operation:
    """An equation, at one of the places from which its jaxpr is called."""

    eqn: Any
    parent: "Operation | None"
    repeats: int  # In one call, by the lengths of the scans around it.
    inputs: list[StepArray]
    outputs: list[StepArray] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def shardings(self) -> list[Any]:
        """Every sharding or device that this names. Some may be abstract, or `None`."""
        params = self.eqn.params
        named = [params.get(name) for name in ("sharding", "dst_sharding", "out_sharding")]
        for name in "in_shardings", "out_shardings", "devices":
            named += params.get(name, ())
        return named

    @functools.cached_property
    def is_backward(self) -> bool:
        """Whether this is part of the backward pass of a gradient."""
        inherited = self.parent is not None and self.parent.is_backward
        return inherited or "transpose(" in str(self.eqn.source_info.name_stack)

    @functools.cached_property
    def source(self) -> str | None:
        traceback = self.eqn.source_info.traceback
        frames = traceback.frames if traceback else ()
        line = user_line((frame.file_name, frame.line_num) for frame in frames)
        return line or (self.parent.source if self.parent else None)


class Dataflow:
    """The `operations` of a closed jaxpr that are not dead, and the values that join them."""

    def __init__(self, jaxpr: Any) -> None:
        self.operations: list[Operation] = []
        self.constants: list[StepArray] = []
        self.inputs = [StepArray(argument=number) for number in range(len(jaxpr.in_avals))]
        self.outputs = self._open(jaxpr, self.inputs, None, 1)

    def splits_arrays(self) -> bool:
        """Whether the step itself divides an array among devices."""
        return any(
            op.name == "shard_map" or any(any(getattr(s, "spec", ())) for s in op.shardings)
            for op in self.operations
        )

    def _open(
        self, closed: Any, operands: Sequence[StepArray], parent: Operation | None, repeats: int
    ) -> list[StepArray]:
        jaxpr = closed if isinstance(closed, Jaxpr) else closed.jaxpr
        constants = map(self._constant, getattr(closed, "consts", ()))
        values = dict(zip(jaxpr.constvars, constants, strict=False))
        # From the end, since `cond` and `while` have operands of their own in front.
        values.update(zip(reversed(jaxpr.invars), reversed(operands), strict=False))

        def read(atom: Any) -> StepArray:
            if isinstance(atom, Literal):
                return self._constant(atom.val)
            return values.get(atom) or values.setdefault(atom, StepArray())

        for eqn in _live(jaxpr):
            op = Operation(eqn, parent, repeats, [read(atom) for atom in eqn.invars])
            self.operations.append(op)
            times = repeats * eqn.params["length"] if op.name == "scan" else repeats
            bodies = [self._open(body, inputs, op, times) for body, inputs in _bodies(op)]
            if not bodies:
                for value in op.inputs:
                    value.users.append(op)
            if bodies and op.name != "cond" and len(bodies[-1]) == len(eqn.outvars):
                op.outputs = bodies[-1]
            else:
                op.outputs = [StepArray(producer=op) for _ in eqn.outvars]
            values.update(zip(eqn.outvars, op.outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, array: Any) -> StepArray:
        value = StepArray(constant=array)
        if hasattr(array, "shape"):
            self.constants.append(value)
        return value


def _bodies(op: Operation) -> Iterator[tuple[Any, Sequence[StepArray]]]:
    """The jaxprs that `op` calls, each with its operands; last, the one that gives its results."""
    params = op.eqn.params
    if op.name == "while":
        own, carry = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        yield params["cond_jaxpr"], op.inputs[:own] + op.inputs[carry:]
        yield params["body_jaxpr"], op.inputs
    # The jaxpr of a scatter or a reduce only combines two elements.
    elif op.name not in OPAQUE and not op.name.startswith(("scatter", "reduce")):
        # Not `jaxprs_in_params`, which drops the constants that a nested jit keeps.
        for param in params.values():
            for body in param if isinstance(param, tuple) else (param,):
                if isinstance(open_jaxpr(body), Jaxpr):
                    yield body, op.inputs


def _live(jaxpr: Any) -> list[Any]:
    needed = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    eqns = []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            eqns.append(eqn)
            needed.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
    return eqns[::-1]
