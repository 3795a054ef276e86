"""Graphs, and the stages into which they are cut."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from .._text.source import user_line
from .._tree import size_of

Atom: TypeAlias = Var | Literal


@dataclasses.dataclass
class Graph:
    """A function as equations in an order that can run.

    Attributes:
        constants: The arrays that the function closes over.
        stacked: The arrays whose rows an unrolled `scan` reads or writes.
    """

    inputs: list[Var]
    outputs: list[Atom]
    equations: list[JaxprEqn]
    constants: dict[Var, Any]
    stacked: set[Var]

    def pruned(self) -> "Graph":
        """The graph without the equations and constants that no output and no effect needs."""
        needed, equations = set(variables(self.outputs)), []
        for equation in reversed(self.equations):
            if equation.effects or not needed.isdisjoint(equation.outvars):
                equations.append(equation)
                needed.update(variables(equation.invars))
        constants = {var: value for var, value in self.constants.items() if var in needed}
        return dataclasses.replace(self, equations=equations[::-1], constants=constants)


@dataclasses.dataclass
class Stage:
    """Equations that run together, while all that they read is on the device."""

    equations: list[JaxprEqn] = dataclasses.field(default_factory=list)
    inputs: list[Var] = dataclasses.field(default_factory=list)
    outputs: list[Var] = dataclasses.field(default_factory=list)

    def connect(self, needed: set[Var]) -> None:
        """Set the inputs, and as outputs the results that are `needed`. Its inputs are then too."""
        made = dict.fromkeys(var for equation in self.equations for var in equation.outvars)
        read = variables(var for equation in self.equations for var in equation.invars)
        self.inputs = [var for var in read if var not in made]
        self.outputs = [var for var in made if var in needed]
        needed.update(self.inputs)

    def run(self, values: Mapping[Var, jax.Array]) -> dict[Var, jax.Array]:
        """Its outputs, given at least its inputs."""
        names = core.DebugInfo("jaxops", "stage", None, None)
        jaxpr = Jaxpr((), self.inputs, self.outputs, self.equations, debug_info=names)
        inputs = [_on_mesh(values[var], type_of(var)) for var in self.inputs]
        results = core.jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))(*inputs)
        return dict(zip(self.outputs, results, strict=True))


def _on_mesh(array: jax.Array, type_: Any) -> jax.Array:
    """A stage may start in a part of a step that sees Explicit axes as Auto, as in `auto_axes`."""
    mesh, given = type_.sharding.mesh, jax.typeof(array).sharding.mesh
    if mesh.empty or given.empty or given.explicit_axes == mesh.explicit_axes:
        return array
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(array, type_.sharding)


def type_of(atom: Atom) -> Any:
    """Its shape, dtype and sharding. JAX gives the class of these no public name."""
    return atom.aval


def bytes_of(atoms: Iterable[Atom]) -> int:
    """The bytes in the distinct variables among `atoms`, over all devices."""
    return sum(size_of(var.aval) for var in variables(atoms))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The distinct variables among `atoms`, in order."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def bodies(equation: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs inside an equation, such as the body of a loop."""
    return list(core.jaxprs_in_params(equation.params))


def line_of(equation: JaxprEqn) -> str | None:
    """The user's `file:line` that made it."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return user_line((frame.file_name, frame.line_num) for frame in frames)
