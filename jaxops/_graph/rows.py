"""Which equations can run on a few rows at a time, and how."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal

from .._jax.random_bits import hashes_positions
from .._tree import is_key
from .graph import type_of

ELEMENTWISE = frozenset(
    """
    abs acos add add_any and asin atan atan2 bitcast_convert_type cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le log log1p logistic lt max min mul name ne neg nextafter not or pow real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
    """.split()  # noqa: SIM905
)
# Each reduction, and what joins the results of two runs of rows.
REDUCTIONS = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
    "reduce_sum": lax.add,
}
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}


def row_operands(equation: JaxprEqn) -> list[int] | None:
    """The positions of the operands whose rows make the result's rows, one for one.

    The other operands are needed whole. `None` if the equation cannot run by rows.
    """
    name, params = equation.primitive.name, equation.params
    if len(equation.outvars) != 1 or not getattr(type_of(equation.outvars[0]), "shape", ()):
        return None
    count = type_of(equation.outvars[0]).shape[0]
    alike = [n for n, atom in enumerate(equation.invars) if _row_count(atom) == count]
    if name in ELEMENTWISE:
        return alike
    if name == "broadcast_in_dim":
        axes = tuple(params["broadcast_dimensions"])
        return None if 0 in axes[1:] else alike if 0 in axes else []
    keeps_rows = (
        (name in REDUCTIONS and 0 not in params["axes"])
        or (name == "transpose" and params["permutation"][0] == 0)
        or (name == "squeeze" and 0 not in params["dimensions"])
        or (name == "reshape" and params["dimensions"] is None)
        or (name == "dot_general" and all(a[:1] == (0,) for a in params["dimension_numbers"][1]))
        or hashes_positions(equation)  # Under vmap, each row has a key of its own.
    )
    return alike if keeps_rows and alike else None


def has_plain_rows(type_: Any) -> bool:
    """Whether an array has rows, and every device has a part of each."""
    has_rows = bool(getattr(type_, "ndim", 0) and type_.size)
    return has_rows and not is_key(type_) and not any(type_.sharding.spec[:1])


def only_reshapes(equation: JaxprEqn) -> bool:
    """Whether its result has the elements of its operand, in the same order."""
    name, params = equation.primitive.name, equation.params
    if name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        keeps_size = type_of(equation.invars[0]).size == type_of(equation.outvars[0]).size
        return keeps_size and axes == sorted(axes)
    return name == "squeeze" or (name == "reshape" and params["dimensions"] is None)


def with_row_count(equation: JaxprEqn, count: int) -> JaxprEqn:
    """An equation that has `row_operands`, for `count` rows. Few name the shape of their result."""
    if (key := _SHAPE_PARAMETERS.get(equation.primitive.name)) is None:
        return equation
    return equation.replace(params=equation.params | {key: (count, *equation.params[key][1:])})


def with_rows(type_: Any, count: int) -> Any:
    return type_.update(shape=(count, *type_.shape[1:]))


def runs_of_rows(edges: Iterable[int], row_bytes: float, most_bytes: float) -> list[range]:
    """Runs that begin and end at `edges`, and in between as evenly as `most_bytes` allows."""
    most_rows = max(int(most_bytes // max(row_bytes, 1)), 1)
    runs = []
    for start, stop in itertools.pairwise(sorted(set(edges))):
        step = math.ceil((stop - start) / math.ceil((stop - start) / most_rows))
        runs += [range(row, min(row + step, stop)) for row in range(start, stop, step)]
    return runs


def rows_taken(equation: JaxprEqn) -> range | None:
    """The rows of its operand that an equation gives, if that is all that it does."""
    name = equation.primitive.name
    if name not in ("slice", "dynamic_slice"):
        return None
    operand, *starts = equation.invars
    whole, part = type_of(operand).shape, type_of(equation.outvars[0]).shape
    if not whole or whole[1:] != part[1:]:
        return None
    if name == "slice":
        is_dense = set(equation.params["strides"] or [1]) == {1}
        start = int(equation.params["start_indices"][0]) if is_dense else None
    elif isinstance(starts[0], Literal):
        start = min(max(int(starts[0].val), 0), whole[0] - part[0])
    else:
        start = None
    return None if start is None else range(start, start + part[0])


def same_elements(rows: range, type_: Any, reshaped: Any) -> range:
    """The rows of a reshaped array that hold the elements of `rows`. Empty if none do."""
    if not (has_plain_rows(type_) and has_plain_rows(reshaped)):
        return range(0)
    (start, over), (stop, under) = (
        divmod(row * reshaped.shape[0], type_.shape[0]) for row in (rows.start, rows.stop)
    )
    return range(0) if over or under else range(start, stop)


def rows_filled(equation: JaxprEqn) -> list[range] | None:
    """The rows of the result that each array fills, if an equation joins or pads only rows."""
    name, params = equation.primitive.name, equation.params
    if name == "concatenate" and params["dimension"] == 0:
        edges = itertools.accumulate((type_of(a).shape[0] for a in equation.invars), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(edges)))
    if name == "pad" and params["padding_config"]:
        (before, after, between), *others = params["padding_config"]
        if min(before, after) >= 0 and not between and not any(map(any, others)):
            return [range(before, before + type_of(equation.invars[0]).shape[0])]
    return None


def _row_count(atom: object) -> int | None:
    shape = getattr(getattr(atom, "aval", None), "shape", ())
    return shape[0] if shape else None
