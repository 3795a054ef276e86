"""Turn a user's tree into a plain pytree, and back."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .containers import is_container, take_apart
from .hidden import hides_arrays, refuse_static
from .leaves import PyTree, has_shape
from .nesting import MAX_DEPTH, Survey, TooDeep, is_node, nesting_error, one_level, survey
from .nodes import Container
from .ties import FirstPath, LaterPath, has_identity, mark_ties

Predicate = Callable[[Any], bool]


@dataclasses.dataclass(frozen=True)
class _StaticLeaf:
    """The layout of a leaf that has become part of the structure."""

    value: Any
    keys = ()

    def build(self, _: object) -> Any:
        return self.value


def opened(tree: PyTree, wanted: Predicate = has_shape) -> PyTree:
    """`tree`, such that JAX looks inside each container that holds a `wanted` leaf.

    It has a tied leaf at each of its paths. `unwrapped` gives the user's own types again.
    """
    return _open(tree, wanted)[0]


def wrapped(tree: PyTree, static: Predicate | None = None) -> PyTree:
    """`tree` as a plain pytree, which `jax.tree` and `jit` can work on. `unwrapped` undoes it.

    Each container that holds an array is a `Container`. A shared NNX object has its leaves at its
    first path only. Leaves for which `static` holds become part of the structure, and so must be
    hashable. If there is nothing to do, the result is `tree` itself.
    """
    plain = wrap(tree)[0]
    if static is None or not any(map(static, jax.tree.leaves(plain))):
        return plain
    return jax.tree.map(lambda leaf: Container(_StaticLeaf(leaf)) if static(leaf) else leaf, plain)


def wrapped_and_arrays(tree: PyTree) -> tuple[PyTree, list[jax.Array]]:
    """`wrapped(tree)`, and the JAX array at each of its paths, in any order. It saves a walk."""
    plain, found = wrap(tree)
    kinds = {kind for kind in found.leaf_kinds if issubclass(kind, jax.Array)}
    levels = [jax.tree.leaves(plain)] if found.has_repeats else found.levels
    return plain, [node for level in levels for node in level if type(node) in kinds]


def wrap(
    tree: PyTree, wanted: Predicate = has_shape, not_static: Predicate | None = None
) -> tuple[PyTree, Survey]:
    """`wrapped(tree)`, and what it is made of apart from the marks of its ties."""
    plain, found = _open(tree, wanted)
    if not_static and found.statics:
        refuse_static(plain, found.statics, not_static)
    if found.has_repeats and any(map(has_identity, found.kinds)):
        plain = mark_ties(plain)
    return plain, found


def unwrapped(tree: PyTree, keep_containers: bool = False) -> PyTree:
    """The user's own types and ties again, from a tree that is `wrapped` or holds such trees.

    With `keep_containers`, only the ties are restored, and the result is still a plain pytree.
    """
    shared: dict[int, Any] = {}

    def restore(node: Any) -> Any:
        if not isinstance(node, Container):
            return node
        layout = node.layout
        if isinstance(layout, LaterPath):
            return shared[layout.number]
        children = jax.tree.map(restore, node.children, is_leaf=_is_wrapper)
        if isinstance(layout, FirstPath):
            shared[layout.number] = layout.structure.unflatten(children)
            return shared[layout.number]
        return Container(layout, children) if keep_containers else layout.build(children)

    return jax.tree.map(restore, tree, is_leaf=_is_wrapper)


def _is_wrapper(node: object) -> bool:
    return isinstance(node, Container)


def _open(tree: PyTree, wanted: Predicate) -> tuple[PyTree, Survey]:
    """`opened(tree, wanted)`, and its survey."""
    try:
        found = survey(tree)
        has_containers = any(map(is_container, found.leaf_kinds))
        plain = _with_containers(tree, wanted) if has_containers else tree
        return plain, found if plain is tree else survey(plain)
    except TooDeep:
        raise nesting_error(tree) from None


def _with_containers(tree: PyTree, wanted: Predicate) -> PyTree:
    done: dict[int, tuple[Any, Any]] = {}  # It keeps shared objects shared, and their ids taken.
    parents: set[int] = set()

    def is_end(node: Any) -> bool:
        return has_identity(node.__class__)

    def visit_all(values: list[Any]) -> list[Any]:
        old, structure = jax.tree_util.tree_flatten(values, is_end)
        new = [visit(node) for node in old]
        is_same = all(x is y for x, y in zip(old, new, strict=True))
        return values if is_same else jax.tree.unflatten(structure, new)

    def visit(node: Any) -> Any:
        if not (is_end(node) or is_container(node.__class__)) or wanted(node):
            return node
        if id(node) in parents and not hides_arrays(node):
            return node  # Settings may refer to each other. They pass through whole.
        if id(node) in parents or len(parents) > MAX_DEPTH:
            raise TooDeep
        if id(node) not in done:
            parents.add(id(node))
            done[id(node)] = node, convert(node)
            parents.remove(id(node))
        return done[id(node)][1]

    def convert(node: Any) -> Any:
        if is_node(node):
            _, children, structure = one_level(node)
            visited = visit_all(children)
            return node if visited is children else structure.unflatten(visited)
        if not is_container(node.__class__):
            return node
        layout, values = take_apart(node)
        survey(values)  # Before each walk of JAX's: opening them makes them deeper.
        values = visit_all(values)
        survey(values)
        return Container(layout, values) if any(map(wanted, jax.tree.leaves(values))) else node

    return visit_all([tree])[0]
