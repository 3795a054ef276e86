"""Write the equations of a new graph."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from .graph import Atom, type_of

_KEEP_ZEROS = "broadcast_in_dim", "convert_element_type"


class Writer:
    """Collects equations. Each gets `origin`, the source line of what it was made from."""

    def __init__(self) -> None:
        self.equations: list[JaxprEqn] = []
        self.origin: Any = None
        self._traced: dict[Hashable, Any] = {}
        self._zeros: set[Var] = set()
        self._makers: dict[Var, JaxprEqn] = {}

    def add(
        self, equation: JaxprEqn, inputs: Sequence[Atom], types: Sequence[Any] | None = None
    ) -> list[Atom]:
        """Apply `equation` to other `inputs`. Its results are new variables, on the device."""
        types = types or [type_of(var) for var in equation.outvars]
        name = equation.primitive.name
        if name in ("add", "add_any"):  # A frozen weight gets zeros added, and need not move.
            for term, other in inputs, inputs[::-1]:
                if self.is_zero(term) and type_of(other) == types[0]:
                    return [other]
        outputs = [Var(on_device(type_)) for type_ in types]
        source = self.origin or equation.source_info
        self.equations.append(
            equation.replace(invars=list(inputs), outvars=outputs, source_info=source)
        )
        self._makers.update(dict.fromkeys(outputs, self.equations[-1]))
        if name in _KEEP_ZEROS and self.is_zero(inputs[0]):
            self._zeros.update(outputs)
        return list(outputs)

    def maker(self, atom: Atom) -> JaxprEqn | None:
        return self._makers.get(atom) if isinstance(atom, Var) else None

    def is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return not type_of(atom).shape and not any(np.asarray(atom.val).tobytes())
        return atom in self._zeros

    def apply(self, function: Callable[..., Any], inputs: Sequence[Atom], *static: Any) -> Atom:
        """Write `function(*inputs, *static)`, which calls only primitives and has one result."""
        types = tuple(map(type_of, inputs))
        key = function, types, static
        if key not in self._traced:
            with _on_mesh_of(types):
                traced = jax.make_jaxpr(lambda *xs: function(*xs, *static))(*types)
            self._traced[key] = traced.jaxpr
        jaxpr = self._traced[key]
        renamed = dict(zip(jaxpr.invars, inputs, strict=True))
        for equation in jaxpr.eqns:
            outputs = self.add(equation, look_up(equation.invars, renamed))
            renamed.update(zip(equation.outvars, outputs, strict=True))
        return look_up(jaxpr.outvars, renamed)[0]

    def rows(self, array: Atom, rows: range) -> Atom:
        """Some rows. Their start is an operand, so that one program serves every run of rows."""
        if len(rows) == type_of(array).shape[0]:
            return array
        return self.apply(_take_rows, [array, integer(rows.start)], len(rows))

    def reshape(self, array: Atom, type_: Any) -> Atom:
        return self.apply(_reshape, [array], type_)

    def join(self, parts: Sequence[Atom]) -> Atom:
        """The rows of all `parts`, as one array."""
        return parts[0] if len(parts) == 1 else self.apply(_join_rows, parts)


def look_up(atoms: Sequence[Atom], renamed: dict[Var, Atom]) -> list[Atom]:
    return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def integer(value: int, dtype: Any = np.int32) -> Literal:
    number = dtype(value)
    return Literal(number, jax.typeof(number))


def on_device(type_: Any) -> Any:
    if getattr(type_, "memory_space", None) == jax.memory.Space.Host:
        return type_.update(memory_space=jax.memory.Space.Device)
    return type_


def explicit_sharding(type_: Any) -> Any:
    """The `out_sharding` that gives a result this type."""
    return type_.sharding if type_.sharding.mesh.explicit_axes else None


def _on_mesh_of(types: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Parts of a step may see an Explicit mesh as Auto, as an embedding's lookup does."""
    for type_ in sorted(types, key=lambda type_: not type_.ndim):  # A literal's mesh says least.
        if not type_.sharding.mesh.empty:
            return jax.sharding.use_abstract_mesh(type_.sharding.mesh)
    return contextlib.nullcontext()


def _take_rows(array: jax.Array, start: jax.Array, count: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, start, count, allow_negative_indices=False)


def _reshape(array: jax.Array, type_: Any) -> jax.Array:
    return lax.reshape(array, type_.shape, out_sharding=explicit_sharding(type_))


def _join_rows(*parts: jax.Array) -> jax.Array:
    return lax.concatenate(parts, 0)
