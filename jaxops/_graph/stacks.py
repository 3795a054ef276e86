"""Keep a stack of layers in rows while it is sliced or reshaped, as for nested scans."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from .graph import Atom, type_of, variables
from .rows import has_plain_rows, only_reshapes, rows_taken
from .writer import Writer, explicit_sharding


class StackWriter(Writer):
    """Takes rows from the array that a slice or a reshape was made of, which may be in pieces.

    Attributes:
        stacked: As `Graph.stacked`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stacked: set[Var] = set()

    def rows(self, array: Atom, rows: range, is_stack: bool = False) -> Atom:
        """Some rows. With `is_stack`, the array that they come from counts as stacked."""
        type_, source = type_of(array), self._before_reshapes(array)
        if len(rows) < type_.shape[0]:
            if source is not array and (same := _same_elements(rows, type_, type_of(source))):
                return self._reshape(self.rows(source, same, is_stack), type_)
            if (maker := self.maker(array)) and (taken := rows_taken(maker)):
                return self.rows(maker.invars[0], taken[rows.start : rows.stop], is_stack)
        if is_stack:
            self.stacked.update(variables([array]))
        return super().rows(array, rows)

    def stack(self, parts: Sequence[Atom]) -> Atom:
        """The rows of all `parts`, as one array that counts as stacked."""
        joined = self.join(parts)
        self.stacked.update(variables([joined]))
        return joined

    def as_row(self, array: Atom) -> Atom:
        return self.apply(lax.expand_dims, [array], (0,))

    def from_row(self, row: Atom) -> Atom:
        return self.apply(lax.squeeze, [row], (0,))

    def merged(self, equation: JaxprEqn, array: Atom) -> Atom | None:
        """The result of a reshape, if it merges the first axes of a stack that was just joined."""
        maker, old, new = self.maker(array), type_of(array), type_of(equation.outvars[0])
        if not (maker and maker.primitive.name == "concatenate" and array in self.stacked):
            return None
        merges = 1 < new.ndim < old.ndim and new.shape[1:] == old.shape[1 - new.ndim :]
        if not (merges and has_plain_rows(new) and only_reshapes(equation)):
            return None
        if maker.params["dimension"] or not all(type_of(part).size for part in maker.invars):
            return None
        return self.stack([self._reshape(part, new) for part in maker.invars])

    def _before_reshapes(self, array: Atom) -> Atom:
        while (maker := self.maker(array)) and only_reshapes(maker):
            array = maker.invars[0]
        return array

    def _reshape(self, array: Atom, like: Any) -> Atom:
        """The elements of `array`, in rows like those of the type `like`."""
        source = self._before_reshapes(array)
        count = type_of(array).size * like.shape[0] // like.size
        type_ = like.update(shape=(count, *like.shape[1:]))
        return source if type_of(source) == type_ else self.apply(_reshaped, [source], type_)


def _same_elements(rows: range, type_: Any, source: Any) -> range | None:
    """The rows of `source` that hold the same elements as `rows` of its reshape, if any do."""
    if not (has_plain_rows(type_) and has_plain_rows(source)):
        return None
    (start, over), (stop, under) = (
        divmod(row * source.shape[0], type_.shape[0]) for row in (rows.start, rows.stop)
    )
    return None if over or under else range(start, stop)


def _reshaped(array: jax.Array, type_: Any) -> jax.Array:
    return lax.reshape(array, type_.shape, out_sharding=explicit_sharding(type_))
