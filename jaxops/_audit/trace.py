"""Trace a step, however it is jitted, and tie what JAX sees to the paths that the user wrote.

The wrappers of NNX and Equinox regroup the arguments before `jax.jit` gets them. So the step is
called under an outer trace, in which each array is a distinct variable, and the step is one
`jit` equation whose operands and results show where each went. The compile then goes through
the step's own `lower`, so that the real call finds it cached.
"""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal
from jax.sharding import Sharding

from .._jax.compat import is_tracer
from .._jax.jit_calls import JitCall, jit_call
from .._placement import is_concrete
from .._report import TensorInfo, tensor_info
from .._tree import (
    check_nesting,
    every_path,
    holds_numbers,
    is_native,
    leaf_paths,
    nnx_types,
    one_level,
    path_text,
    size_of,
    wrapped,
)
from .closures import definition
from .side_effects import undone
from .steps import comes_from, is_jitted, named_arguments

_INLINED = "The step's own donations and shardings, since it is inlined or is not one jit."


class Argument(NamedTuple):
    """One input of the compiled step."""

    value: Any
    info: TensorInfo
    aval: Any
    donated: bool
    declared: Sharding | None  # By `in_shardings`.


class Result(NamedTuple):
    """One output of the compiled step."""

    position: int
    path: str  # In what the step returns or, if `in_place`, of the argument that it updates.
    in_place: bool


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A traced step. `arguments` line up with the inputs of the closed `jaxpr`."""

    jaxpr: Any
    arguments: list[Argument]
    results: list[Result]
    declared_outputs: list[Sharding | None]  # By `out_shardings`.
    source: str | None
    lower: Callable[[], Any]
    unchecked: Sequence[str] = ()
    # The type of each container by its path, which for a result starts with a slash.
    containers: Mapping[str, type] = dataclasses.field(default_factory=dict)


class StepCall:
    """A step with its arguments, flattened into `leaves` with `paths`."""

    def __init__(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # NNX's objects may hold cycles.
        check_nesting(named_arguments(step, args, kwargs), nnx_types("Pytree"))
        self.step, self.args, self.kwargs = step, args, kwargs
        self.jitted = is_jitted(step)
        self.source = definition(self.step)
        self._keeps_ties = comes_from(step, "flax") or (
            not self.jitted and bool(_nnx_objects((args, kwargs))[0])
        )
        self.paths, self.leaves, self._rebuild = self._flatten(self.args, self.kwargs)

    def repeated_paths(self) -> set[str]:
        """The later paths of tied NNX variables, at which `jax.jit` is given one buffer again."""
        if self._keeps_ties or not _nnx_objects((self.args, self.kwargs))[0]:
            return set()
        named = named_arguments(self.step, self.args, self.kwargs)
        return {path for paths in every_path(wrapped(named)) for path in paths[1:]}

    def with_leaves(self, replacements: Mapping[str, Any]) -> "StepCall":
        """The same call, with other leaves at these paths."""
        pairs = zip(self.paths, self.leaves, strict=True)
        return StepCall(self.step, *self._rebuild([replacements.get(*pair) for pair in pairs]))

    def trace(self, leaves: Sequence[Any]) -> TracedStep:
        """Trace the step with `leaves`, which are this call's or stand for them."""
        # Scalars stay as they are, for only the step knows which of them are static.
        dynamic = [i for i, x in enumerate(leaves) if is_traceable(x) and not np.isscalar(x)]
        # Each array goes in under its path, so that an error of JAX's names it.
        arrays = [{self.paths[i]: leaves[i]} for i in dynamic]
        returned: list[tuple[str, bool]] = []
        containers: dict[str, type] = {}

        def step(*arguments: dict[str, Any]) -> list[Any]:
            tracers = jax.tree.leaves(arguments)
            given = dict(enumerate(leaves)) | dict(zip(dynamic, tracers, strict=True))
            args, kwargs = self._rebuild(list(given.values()))
            out = self.step(*args, **kwargs)
            if not self._keeps_ties:  # NNX's objects may hold cycles.
                for name, tree in (named_arguments(self.step, args, kwargs) | {"": out}).items():
                    containers.update(_containers(name, tree))
            pairs = zip(leaf_paths(out), jax.tree.leaves(out), strict=True)
            found = {(path, False): x for path, x in pairs if isinstance(x, jax.Array)}
            known = {id(x) for x in (*tracers, *found.values())}
            for path, x in zip(*self._flatten(args, kwargs)[:2], strict=True):
                if is_tracer(x) and id(x) not in known:  # As NNX updates state.
                    found[path, True] = x
            returned[:] = found
            return list(found.values())

        # The call of a jitted step reuses this trace, so that trace's effects are the call's own.
        with undone((self.step, self.args, self.kwargs), only_on_error=self.jitted):
            outer = jax.jit(step).trace(*arrays).jaxpr
        named = {
            v: (self.paths[i], self.leaves[i]) for v, i in zip(outer.invars, dynamic, strict=True)
        }
        only_call = jit_call(outer.eqns[0]) if len(outer.eqns) == 1 else None
        if only_call and self._can_lower():
            program = self._own_program(outer, only_call, named, returned)
            return dataclasses.replace(program, containers=containers)

        donated = {v for e in outer.eqns for v, gone in _donations(e) if gone and _is_variable(v)}
        numbers = [n for n, v in enumerate(outer.invars) if v in donated]
        return TracedStep(
            outer,
            [_argument(*named[v], v.aval, v in donated, None) for v in outer.invars],
            [Result(n, *where) for n, where in enumerate(returned)],
            [None] * len(returned),
            self.source,
            lambda: jax.jit(step, donate_argnums=numbers).lower(*arrays),
            [_INLINED] if self.jitted and not only_call else [],
            containers,
        )

    def _own_program(
        self, outer: Any, call: JitCall, named: dict[Any, Any], returned: list[Any]
    ) -> TracedStep:
        (eqn,) = outer.eqns
        for number, (v, value) in enumerate(zip(outer.constvars, outer.consts, strict=True)):
            named[v] = f"(bound to the step)/{number}", value
        scalars = [
            pair for pair in zip(self.paths, self.leaves, strict=True) if np.isscalar(pair[1])
        ]
        arguments = []
        inputs = zip(eqn.invars, call.donated, call.in_shardings, call.names, strict=True)
        for v, donated, declared, name in inputs:
            path, value = named[v] if _is_variable(v) else _take_scalar(scalars, v.val, name)
            arguments.append(_argument(path, value, v.aval, donated, declared))
        positions = {v: n for n, v in enumerate(eqn.outvars)}
        results = [
            Result(positions[v], *where)
            for v, where in zip(outer.outvars, returned, strict=True)
            if _is_variable(v) and v in positions
        ]

        def lower() -> Any:
            lowered = self.step.lower(*self.args, **self.kwargs)
            return getattr(lowered, "lowered", lowered)  # NNX and Equinox wrap it.

        declared_outputs = [s if is_concrete(s) else None for s in call.out_shardings]
        return TracedStep(call.jaxpr, arguments, results, declared_outputs, self.source, lower)

    def lowers_by_itself(self) -> bool:
        """Whether a jitted step takes its arguments as they are, with no tracers in their place."""
        if not self._can_lower():
            return False
        try:
            with undone((self.step, self.args, self.kwargs), only_on_error=True):
                self.step.lower(*self.args, **self.kwargs)
        except (TypeError, ValueError):
            return False
        return True

    def _can_lower(self) -> bool:
        # Equinox would take an abstract leaf for a static argument.
        abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.leaves)
        return self.jitted and not (abstract and comes_from(self.step, "equinox"))

    def _flatten(self, args: Any, kwargs: Any) -> tuple[list[str], list[Any], Callable[..., Any]]:
        tree, merge = (args, kwargs), lambda tree: tree
        if self._keeps_ties:
            tree, merge = _split_graphs(tree)
        leaves, treedef = jax.tree.flatten(tree)
        named = named_arguments(self.step, *tree)
        paths = [path for name, value in named.items() for path in leaf_paths({name: value})]
        return paths, leaves, lambda leaves: merge(jax.tree.unflatten(treedef, leaves))


def _containers(path: str, tree: Any) -> Iterator[tuple[str, type]]:
    keys, children, treedef = one_level(tree)
    if node := treedef.node_data():
        yield path, node[0]
        for key, child in zip(keys, children, strict=True):
            if not isinstance(child, jax.Array):
                yield from _containers(f"{path}/{path_text([key])}", child)


def _nnx_objects(tree: Any) -> tuple[dict[int, Any], list[Any], Any]:
    """The NNX objects by position, and `tree` flattened with those as leaves."""
    kinds = nnx_types("Pytree", "Variable")
    nodes, treedef = jax.tree.flatten(tree, lambda node: isinstance(node, kinds))
    return {n: node for n, node in enumerate(nodes) if isinstance(node, kinds)}, nodes, treedef


def _split_graphs(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`tree` with each NNX object replaced by its state, in which a shared variable occurs once."""
    nnx = sys.modules["flax.nnx"]
    graphs, nodes, treedef = _nnx_objects(tree)
    graphdef, state = nnx.split(graphs, graph=True)

    def merge(tree: Any) -> Any:
        nodes = treedef.flatten_up_to(tree)
        merged = nnx.merge(graphdef, nnx.State({n: nodes[n] for n in state}))
        return treedef.unflatten([merged.get(n, node) for n, node in enumerate(nodes)])

    states = [state.get(n) if n in graphs else node for n, node in enumerate(nodes)]
    return treedef.unflatten(states), merge


def is_traceable(leaf: Any) -> bool:
    """Whether JAX takes `leaf` as an array. It is for the step to refuse one of text or objects."""
    if isinstance(leaf, np.ndarray):
        return holds_numbers(leaf.dtype)
    return is_native(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _argument(path: str, value: Any, aval: Any, donated: bool, declared: Any) -> Argument:
    info = tensor_info(path, value if is_traceable(value) else np.zeros(aval.shape, aval.dtype))
    info = dataclasses.replace(info, nbytes=size_of(aval))  # 64-bit input narrows first.
    return Argument(value, info, aval, donated, declared if is_concrete(declared) else None)


def _take_scalar(scalars: list[tuple[str, Any]], value: Any, name: str) -> tuple[str, Any]:
    """Remove and return the one of `scalars` that became the literal `value`, JAX's `name`."""
    equal = [
        number
        for number, (_, scalar) in enumerate(scalars)
        if is_traceable(np.asarray(scalar)) and np.isclose(scalar, value, equal_nan=True)
    ]
    # A static argument may have the same value.
    parameter = re.split(r"\W", name)[0]
    named = [number for number in equal if scalars[number][0].split("/")[0] == parameter]
    return scalars.pop((named or equal)[0]) if equal else ("", value)


def _donations(eqn: Any) -> list[tuple[Any, bool]]:
    call = jit_call(eqn)
    return list(zip(eqn.invars, call.donated, strict=True)) if call else []


def _is_variable(atom: Any) -> bool:
    return not isinstance(atom, Literal)
