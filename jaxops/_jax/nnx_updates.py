"""Refill the NNX objects that flax empties in order to update them, if that update fails.

`nnx.jit` clears each object that it was given, and only then finds that a trace may not update it.
The objects are seen as flax clears them, so it does not matter how a step reached them. For that,
the first use wraps one of flax's functions. Outside `refilled`, the wrapper does nothing.
"""

import contextlib
import contextvars
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

# For each object that was cleared, by its id: its `vars`, and a copy of them.
_CLEARED: contextvars.ContextVar[dict[int, Any]] = contextvars.ContextVar("cleared")


@contextlib.contextmanager
def refilled() -> Iterator[None]:
    """Refill each object that this block leaves empty, even if the step catches the error."""
    if graph_def := getattr(sys.modules.get("flax.nnx"), "GraphDef", None):
        _install(sys.modules[graph_def.__module__])
    cleared: dict[int, Any] = {}
    token = _CLEARED.set(cleared)
    try:
        yield
    finally:
        _CLEARED.reset(token)
        for attributes, before in cleared.values():
            if not attributes:
                attributes.update(before)


@functools.cache
def _install(graph: Any) -> None:
    original: Any = getattr(graph, "get_node_impl_for_type", None)

    def get_node_impl_for_type(kind: type) -> Any:
        impl = original(kind)
        if (cleared := _CLEARED.get(None)) is None or not hasattr(impl, "clear"):
            return impl

        def clear(node: Any) -> None:
            if attributes := getattr(node, "__dict__", None):
                cleared[id(node)] = attributes, dict(attributes)
            impl.clear(node)

        return dataclasses.replace(impl, clear=clear)

    if original:
        graph.get_node_impl_for_type = get_node_impl_for_type
