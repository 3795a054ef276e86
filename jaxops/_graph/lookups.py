"""An embedding's lookup and its gradient, on a table that is in pieces."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from .graph import Atom, type_of
from .writer import Writer, explicit_sharding, integer


def looks_up_rows(equation: JaxprEqn) -> bool:
    """Whether it is `table[indices]`."""
    if equation.primitive.name != "gather":
        return False
    axes, (table, indices) = equation.params["dimension_numbers"], map(type_of, equation.invars)
    return (
        (axes.start_index_map, axes.collapsed_slice_dims) == ((0,), (0,))
        and tuple(equation.params["slice_sizes"][1:]) == table.shape[1:]
        and all(axis >= indices.ndim - 1 for axis in axes.offset_dims)
        and _has_plain_indices(equation)
    )


def adds_to_rows(equation: JaxprEqn) -> bool:
    """Whether it is `table.at[indices].add(rows)`, and ignores an index that is out of range."""
    if equation.primitive.name != "scatter-add":
        return False
    axes = equation.params["dimension_numbers"]
    return (
        (axes.scatter_dims_to_operand_dims, axes.inserted_window_dims) == ((0,), (0,))
        and equation.params["mode"] != lax.GatherScatterMode.CLIP
        and _has_plain_indices(equation)
    )


def look_up_in(
    writer: Writer, equation: JaxprEqn, parts: Sequence[tuple[range, Atom]], indices: Atom
) -> Atom:
    """Each piece gives the rows from its start on. The first and last so serve any stray index."""
    (found,) = writer.add(equation, [parts[0][1], indices])
    for rows, part in parts[1:]:
        shifted = writer.apply(_shift, [indices, integer(rows.start)])
        (later,) = writer.add(equation, [part, shifted])
        found = writer.apply(_choose, [indices, integer(rows.start), later, found])
    return found


def add_to(
    writer: Writer, equation: JaxprEqn, rows: range, part: Atom, indices: Atom, updates: Atom
) -> Atom:
    dropping = equation.params | {"mode": lax.GatherScatterMode.FILL_OR_DROP}
    shifted = writer.apply(_shift, [indices, integer(rows.start)])
    inputs = [part, shifted, updates]
    return writer.add(equation.replace(params=dropping), inputs, [type_of(part)])[0]


def _has_plain_indices(equation: JaxprEqn) -> bool:
    indices = type_of(equation.invars[1])
    is_batched = equation.params["dimension_numbers"].operand_batching_dims
    return indices.dtype.name in ("int32", "int64") and not is_batched


def _shift(indices: jax.Array, start: jax.Array) -> jax.Array:
    return lax.sub(indices, lax.convert_element_type(start, indices.dtype))


def _choose(indices: jax.Array, start: jax.Array, later: jax.Array, found: jax.Array) -> jax.Array:
    is_later = lax.ge(indices, lax.convert_element_type(start, indices.dtype))
    axes, sharding = range(indices.ndim - 1), explicit_sharding(jax.typeof(found))
    mask = lax.broadcast_in_dim(
        lax.squeeze(is_later, (-1,)), found.shape, axes, out_sharding=sharding
    )
    return lax.select(mask, later, found)
