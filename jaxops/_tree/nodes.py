"""The pytree node that stands in for whatever JAX cannot take as it is."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax


@jax.tree_util.register_pytree_with_keys_class
class Container:
    """Stands for a foreign container, a shared NNX object or a static leaf.

    Its `layout` says which. A layout is hashable, and has the `keys` of the children.
    """

    __slots__ = ("children", "layout")

    def __init__(self, layout: Any, children: Iterable[Any] = ()) -> None:
        self.layout, self.children = layout, list(children)

    def tree_flatten(self) -> tuple[list[Any], Hashable]:
        return self.children, self.layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Hashable]:
        return list(zip(self.layout.keys, self.children, strict=True)), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Any, children: Iterable[Any]) -> Any:
        return cls(layout, children)
