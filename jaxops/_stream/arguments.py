"""The arguments of one call: which are static, which are donated, and where each leaf is."""

import collections
import inspect
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._copy import DELETED, numpy_problems
from .._jax.compat import setting, trace_settings
from .._jax.settings import checks_values
from .._placement import ambient_mesh, devices_of, is_committed
from .._transfer import canonical_dtype
from .._tree import (
    Problem,
    PyTree,
    has_shape,
    hidden_arrays,
    native_leaves,
    nnx_types,
    raise_leaf_errors,
    unwrapped,
    wrapped,
)

_NUMBERS = bool, int, float, complex
_PLACED = jax.Array, jax.ShapeDtypeStruct
_ABSTRACT = Problem(
    "cannot be computed with, being only shapes",
    "Pass arrays, or call jaxops.audit(step, ...) to see the plan. If they are from jaxops.load, "
    "its skip= or only= left them out.",
)
_LOST_UPDATE = (
    "The function updates an nnx.Optimizer and does not return it, so the update would be lost: "
    "stream is like jax.jit, not nnx.jit. Return the model and the optimizer, and assign them, as "
    "in model, optimizer, loss = step(model, optimizer, batch)."
)


class Parameters:
    """A function's parameters. As in `jit`, one may be chosen by position and passed by name."""

    def __init__(
        self,
        function: Callable[..., Any],
        donate_argnums: int | Iterable[int],
        static_argnums: int | Iterable[int],
        static_argnames: str | Iterable[str],
    ) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._takes_more = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self._donated = self._positions("donate_argnums", donate_argnums)
        self._static = self._positions("static_argnums", static_argnums)
        names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters) and (
            unknown := set(names).difference(p.name for p in parameters)
        ):
            raise ValueError(
                f"static_argnames has {sorted(unknown)}, which the function does not take."
            )
        self._static_names = set(names)
        if both := self._donated & self._static:
            raise ValueError(f"Argument {min(both)} is static, and so cannot be donated.")

    def _positions(self, option: str, numbers: int | Iterable[int]) -> set[int]:
        positions = set(
            map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers])
        )
        for position in positions:
            if not self._takes_more and not -len(self._names) <= position < len(self._names):
                raise ValueError(
                    f"{option} has {position}, but the function takes {len(self._names)} "
                    "positional arguments."
                )
        return positions

    def name(self, position: int) -> str:
        return self._names[position] if position < len(self._names) else f"args[{position}]"

    def choose(self, count: int) -> tuple[set[str], set[str]]:
        """The names of the static and of the donated ones, in a call with `count` by position."""
        static, donated = (
            {self.name(position if position >= 0 else position + count) for position in positions}
            for positions in (self._static, self._donated)
        )
        return static | self._static_names, donated


class Arguments:
    """One call's arguments. Any leaf that is neither an array nor a number is static too.

    Attributes:
        tree: The traced arguments by name, as a plain pytree.
        leaves: Its leaves, of which none is a foreign array.
        abstract: The numbers of those that are only shapes.
        donated: For each donated argument, its structure and the number of its first leaf.
        key: Equal for calls that can share a plan.
    """

    def __init__(self, parameters: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any]):
        self._positional = [parameters.name(position) for position in range(len(args))]
        named = dict(zip(self._positional, args, strict=True)) | dict(sorted(kwargs.items()))
        if len(named) < len(args) + len(kwargs):
            raise TypeError(
                f"Got {min(set(self._positional) & set(kwargs))!r} both by position and by name."
            )
        static, donated = parameters.choose(len(args))
        self.static = {name: value for name, value in named.items() if name in static}
        self.traced = collections.OrderedDict(
            item for item in named.items() if item[0] not in static
        )
        self.tree = wrapped(self.traced)
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten(self.tree)
        self.abstract: list[int] = []
        if not all(
            issubclass(kind, jax.Array | np.ndarray) for kind in set(map(type, self.leaves))
        ):
            self.tree = wrapped(self.traced, is_static)
            self.structure = jax.tree.structure(self.tree)
            self.leaves = native_leaves(self.tree)
            self.abstract = [
                n for n, x in enumerate(self.leaves) if isinstance(x, jax.ShapeDtypeStruct)
            ]
        trees = self.structure.children()
        starts = itertools.accumulate((tree.num_leaves for tree in trees), initial=0)
        parts = zip(self.traced, trees, starts, strict=False)
        self.donated = [(tree, start) for name, tree, start in parts if name in donated]
        settings = setting("default_device"), checks_values(), trace_settings()
        self.context: Hashable = ambient_mesh(), settings
        statics = tuple((name, type(value), value) for name, value in self.static.items())
        try:
            hash(statics)
        except TypeError as error:
            raise ValueError(f"A static argument must be hashable: {error}.") from None
        self.key: Any = (
            self.structure,
            len(args),
            statics,
            self.context,
            *map(_describe, self.leaves),
        )

        # Beside arrays on other devices, one that nobody placed moves, and a placed one is refused.
        shardings = {leaf.sharding for leaf in self.leaves if isinstance(leaf, jax.Array)}
        if len(set(map(devices_of, shardings))) > 1:
            self.key += tuple(map(is_committed, self.leaves))

    def call(self, function: Callable[..., Any], leaves: Sequence[Any]) -> PyTree:
        """`function` of these arguments, with other leaves."""
        named = self.static | unwrapped(self.structure.unflatten(leaves))
        kinds = nnx_types("Optimizer")
        nodes = jax.tree.leaves(named, lambda node: isinstance(node, kinds)) if kinds else []
        counts = [(node, *jax.tree.leaves(node.step)) for node in nodes if isinstance(node, kinds)]
        result = function(*[named.pop(name) for name in self._positional], **named)
        for optimizer, count in counts:
            if jax.tree.leaves(optimizer.step)[0] is not count and not _has_leaf_like(
                result, count
            ):
                raise ValueError(_LOST_UPDATE)
        return result

    def refuse(self, problems: Mapping[int, Problem]) -> None:
        raise_leaf_errors(self.tree, problems)

    def refuse_hidden_arrays(self) -> None:
        """They would be traced as constants, and go stale."""
        raise_leaf_errors(tree := wrapped(self.traced), hidden_arrays(jax.tree.leaves(tree)))

    def concrete_leaves(self) -> list[Any]:
        """The leaves, checked. Those that are not JAX's become NumPy arrays."""
        self.refuse(dict.fromkeys(self.abstract, _ABSTRACT))
        leaves, problems = list(self.leaves), dict[int, Problem]()
        for number, leaf in enumerate(leaves):
            if not isinstance(leaf, jax.Array):
                leaves[number] = np.asanyarray(leaf)
                problems |= numpy_problems(leaves, [number])
            elif leaf.is_deleted():
                problems[number] = DELETED
        self.refuse(problems)
        return leaves


def is_static(leaf: object) -> bool:
    return not (has_shape(leaf) or isinstance(leaf, _NUMBERS))


def _has_leaf_like(tree: PyTree, array: jax.Array) -> bool:
    leaves = filter(has_shape, jax.tree.leaves(wrapped(tree)))
    return any((leaf.shape, leaf.dtype) == (array.shape, array.dtype) for leaf in leaves)


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, _PLACED):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), leaf.sharding
    return (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray | np.generic) else type(leaf)


def abstract_leaf(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    """What the function is traced with: the leaf as if it were on the device."""
    if isinstance(leaf, np.ndarray | np.generic):
        return jax.ShapeDtypeStruct(leaf.shape, canonical_dtype(leaf.dtype), sharding=sharding)
    type_ = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(
        type_.shape, type_.dtype, sharding=sharding, weak_type=type_.weak_type
    )
