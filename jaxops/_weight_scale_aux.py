"""Find the fields of an optimizer's state that `aux` names, and scale them."""

from collections.abc import Callable, Collection
from typing import Any

import jax

from ._leaves import PyTree
from ._weight_scale_leaves import is_weight, map_selected


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def fields(state: PyTree) -> list[tuple[str, PyTree]]:
    """The name and value of each field of each NamedTuple in `state`, at any depth."""
    found = []
    for node in filter(_is_named_tuple, jax.tree.leaves(state, _is_named_tuple)):
        for name, value in zip(node._fields, node, strict=True):
            found += [(name, value), *fields(value)]
    return found


def check_aux(aux: Collection[str], state: PyTree, selected: PyTree) -> None:
    """Refuse a name that would scale nothing, or a field that the mask cannot be laid over."""
    found = fields(state)
    valid = {name for name, value in found if any(map(is_weight, jax.tree.leaves(value)))}
    if unknown := [name for name in aux if name not in valid]:
        remedy = f"Choose from {sorted(valid)}." if valid else "It has none, so leave aux out."
        raise ValueError(
            f"aux names {unknown}, but the optimizer's state has no such floating-point field. "
            + remedy
        )
    for name, value in found:
        if name in aux:
            try:
                jax.tree.structure(selected).flatten_up_to(value)
            except ValueError as error:
                raise ValueError(
                    f'The aux field "{name}" does not have the structure of params, so mask '
                    "cannot choose within it. Leave it out of aux, or give no mask."
                ) from error


def map_aux(
    function: Callable[[Any], Any], aux: Collection[str], state: PyTree, selected: PyTree
) -> PyTree:
    """`state`, with `function` applied to the selected weights of the fields named in `aux`."""

    def visit_field(name: str, value: PyTree) -> PyTree:
        if name in aux:
            return map_selected(function, selected, value)
        return map_aux(function, aux, value, selected)

    def visit(node: Any) -> Any:
        return node._make(map(visit_field, node._fields, node)) if _is_named_tuple(node) else node

    return jax.tree.map(visit, state, is_leaf=_is_named_tuple)
