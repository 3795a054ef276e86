"""Survey a tree, and refuse one that contains itself or is nested too deeply."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from .._jax.compat import node_parts
from .._text.wording import printable
from .containers import is_container, take_apart
from .hidden import hides_arrays
from .leaves import path_text
from .nodes import Container

MAX_DEPTH = 100
_ARRAYS = np.ndarray, jax.Array


class TooDeep(Exception):
    """A walk went past `MAX_DEPTH`. Whoever has the root raises `nesting_error` instead."""


class Survey(NamedTuple):
    kinds: set[type]  # Of all nodes and leaves.
    leaf_kinds: set[type]
    has_repeats: bool  # Whether some node may be at two paths.
    statics: list[tuple[Any, Any]]  # Each node that has static data, with that data.
    levels: list[list[Any]]  # The nodes and leaves at each depth. Repeats may be left out.


def check_nesting(tree: Any, ends: Any = ()) -> None:
    """Raise `ValueError` unless `jax.tree` can walk `tree`, down to nodes of the types `ends`."""
    try:
        survey(tree, ends)
    except TooDeep:
        raise nesting_error(tree) from None


def survey(tree: Any, ends: Any = ()) -> Survey:
    """What `tree` is made of, if nodes of the types `ends` count as leaves. Raises `TooDeep`.

    It goes level by level, and must come before any walk of JAX's. If JAX overflows the stack, it
    may raise a `SystemError`, or leave the thread with no room to recurse.
    """
    kinds: set[type] = set()
    leaf_kinds: set[type] = set()
    seen: dict[int, Any] = {}  # It holds the nodes, so that their ids stay their own.
    statics, levels = [], []
    level, has_repeats = [tree], False
    for _ in range(MAX_DEPTH + 1):
        levels.append(level)
        here = set(map(type, level))
        kinds |= here
        arrays = {kind for kind in here if issubclass(kind, (_ARRAYS, ends))}
        leaf_kinds |= arrays
        # Large trees are mostly dicts of arrays, so those two are handled in bulk.
        dicts = [node for node in level if type(node) is dict] if dict in here else []
        others = here - arrays - {dict}
        nodes = [node for node in level if type(node) in others] if others else []
        parents = dict(zip(map(id, dicts), dicts, strict=True))
        has_repeats = has_repeats or len(parents) < len(dicts)
        level = list(itertools.chain.from_iterable(map(dict.values, parents.values())))
        for node in nodes:
            if id(node) in parents:
                has_repeats = True
            elif (parts := node_parts(node)) is None:
                leaf_kinds.add(type(node))
            else:
                count = len(level)
                level += parts[0]
                if len(level) > count:
                    parents[id(node)] = node
                static = _attributes(node) if type(node) is Container else parts[1]
                if static is not None:
                    statics.append((node, static))
        has_repeats = has_repeats or not seen.keys().isdisjoint(parents)
        if not level:
            return Survey(kinds, leaf_kinds, has_repeats, statics, levels)
        seen |= parents
    raise TooDeep


def _attributes(node: Container) -> object:
    """Of all that our layouts hold, only a mapping's attributes are the user's."""
    return getattr(node.layout, "attributes", None) or None


def is_node(value: Any) -> bool:
    """Whether JAX looks inside `value`."""
    return not jax.tree_util.all_leaves([value])


def one_level(node: Any) -> tuple[tuple[Any, ...], list[Any], Any]:
    """The keys and the children of a pytree node, and its structure. A leaf has no children."""
    answers = iter([False])  # Not a test of identity, since a node may be its own child.
    entries, structure = jax.tree.flatten_with_path(node, lambda _: next(answers, True))
    entries = [(keys, child) for keys, child in entries if keys]
    return tuple(key for (key,), _ in entries), [child for _, child in entries], structure


def nesting_error(tree: Any) -> ValueError:
    """The error for a tree whose walk raised `TooDeep`."""
    waiting: list[tuple[Any, tuple[Any, ...], tuple[Any, ...]]] = [(tree, (), ())]
    seen: dict[int, Any] = {}
    while waiting:
        node, path, parents = waiting.pop()
        if len(path) > MAX_DEPTH:
            break
        for depth, parent in enumerate(parents):
            if parent is node and (is_node(node) or hides_arrays(node)):
                return ValueError(
                    f"The tree contains itself: {_name(path)} is {_name(path[:depth])} again, "
                    f"a {type(node).__name__}. Remove that reference."
                )
        if id(node) in seen:
            continue
        seen[id(node)] = node
        if is_node(node):
            keys, children, _ = one_level(node)
        elif is_container(node.__class__):
            layout, children = take_apart(node)
            keys = layout.keys
        else:
            continue
        pairs = zip(keys, children, strict=True)
        waiting += [(child, (*path, key), (*parents, node)) for key, child in pairs]
    where = f", at {_name(path[:5])}/..." if len(path) > MAX_DEPTH else ""
    return ValueError(
        f"The tree is nested more than {MAX_DEPTH} levels deep{where}. "
        "Keep a long chain in a list or a dict instead."
    )


def _name(path: tuple[Any, ...]) -> str:
    return printable(path_text(path)) or "the root"
