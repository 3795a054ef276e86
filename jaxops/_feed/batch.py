"""A loader's batch as a plain pytree, in which each leaf is an array, a number or a `HostValue`.

`to_plain` makes that form, which `jax.tree` and `jit` can work on. `from_plain` undoes it.
"""

import array
import collections
import copy
import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .._tree import (
    PyTree,
    as_native,
    flatten,
    has_shape,
    hidden_arrays,
    hides_arrays,
    holds_numbers,
    is_array,
    is_native,
    nnx_types,
    raise_leaf_errors,
    unwrapped,
)

_MOST_MAPPINGS = 100  # One inside another.
# What stays on the host, and a loader may refill as it does any other buffer.
_REFILLABLE = (
    *(np.ndarray, np.void, bytearray, array.array),
    *(set, collections.deque, types.SimpleNamespace),
)


class HostValue:
    """One leaf for what stays on the host: text, any other object, or a whole column of them."""

    def __init__(self, value: Any) -> None:
        self.value = value


def to_plain(batch: PyTree) -> PyTree:
    """`batch` in the plain form. Its arrays may still be the loader's, but nothing else is."""
    flat = flatten(batch)  # It refuses a batch that contains itself, so it comes first.
    if flat.tree is batch and all(map(_is_numeric, jax.tree.leaves(batch, lambda x: x is None))):
        return flat.structure.unflatten(flat.leaves)
    flat = flatten(_simplify(batch), as_native, not_static=None)
    unchecked = [None if isinstance(leaf, HostValue) else leaf for leaf in flat.leaves]
    raise_leaf_errors(flat.tree, hidden_arrays(unchecked))
    tree = flat.structure.unflatten(flat.leaves)
    return jax.tree.map(_keep_on_host, tree, is_leaf=_is_list_of_objects)


def from_plain(tree: PyTree) -> PyTree:
    """`tree` in the loader's own types."""
    return unwrapped(jax.tree.map(lambda x: x.value if isinstance(x, HostValue) else x, tree))


def is_number(leaf: object) -> bool:
    """Whether `leaf` is a Python number or bool."""
    return isinstance(leaf, (int, float, complex)) and not isinstance(leaf, np.generic)


def has_rows(leaf: Any) -> bool:
    return is_native(leaf) and leaf.ndim > 0


def _simplify(tree: PyTree, depth: int = 0) -> PyTree:
    """`tree`, with a dict for each other mapping, and an array for what only converts to one."""
    if depth > _MOST_MAPPINGS:
        raise ValueError(
            f"A mapping in the batch contains itself, or is nested more than {_MOST_MAPPINGS} "
            "levels deep. Remove that reference."
        )

    nnx_objects = nnx_types("Pytree", "Variable")  # A map through them would undo their ties.

    def simplify(node: Any) -> PyTree:
        if is_native(node) or isinstance(node, nnx_objects):
            return node
        if _is_text(node):  # First, so that no later pass visits each string.
            return HostValue(type(node)(node))
        if isinstance(node, Mapping):  # Such as a tokenizer's output, which `jit` would refuse.
            return _simplify(dict(node), depth + 1)
        lacks_shape = hasattr(type(node), "__array__") and not is_array(node)
        return np.asarray(node) if lacks_shape and not isinstance(node, np.generic) else node

    return jax.tree.map(simplify, tree, is_leaf=lambda x: _is_text(x) or isinstance(x, nnx_objects))


def _is_text(node: Any) -> bool:
    return type(node) in (list, tuple) and set(map(type, node)) == {str}


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return not _is_object(leaf)
    return isinstance(leaf, jax.Array) or is_number(leaf)


def _is_object(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return not holds_numbers(leaf.dtype) or leaf.dtype.names is not None
    return not (is_number(leaf) or has_shape(leaf))


def _is_list_of_objects(node: Any) -> bool:
    """Whether `node` is a list or tuple of objects, such as the strings that torch collates."""
    if type(node) not in (list, tuple) or not node:
        return False
    leaves = jax.tree.leaves(node)
    if any(has_shape(leaf) and not _is_object(leaf) for leaf in leaves):
        return False
    if type(node) is tuple:  # ("name", 0.5) is a record, whose number a step may need.
        return any(map(_is_object, leaves)) and not any(map(is_number, node))
    return not leaves or any(map(_is_object, leaves))


def _keep_on_host(leaf: Any) -> Any:
    if isinstance(leaf, HostValue) or not _is_object(leaf):
        return leaf
    value = jax.tree.map(_snapshot, leaf)
    return HostValue(from_plain(value))  # A column of records may hold columns itself.


def _snapshot(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.hasobject and hides_arrays(value.tolist()):
        return copy.deepcopy(value)
    is_mutable_record = dataclasses.is_dataclass(value) and type(value).__hash__ is None
    if not (is_mutable_record or isinstance(value, _REFILLABLE)):
        return value
    snapshot = copy.copy(value)
    fields = getattr(snapshot, "__dict__", {})
    fields |= {k: copy.copy(x) for k, x in fields.items() if isinstance(x, (list, dict, set))}
    return snapshot
