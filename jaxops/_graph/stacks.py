"""Keep a stack of layers in rows while it is sliced or reshaped, as for nested scans."""

from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var

from .graph import Atom, type_of, variables
from .rows import has_plain_rows, only_reshapes, rows_taken, same_elements, with_rows
from .writer import Writer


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
            if source is not array and (same := same_elements(rows, type_, type_of(source))):
                part = self.rows(source, same, is_stack)
                return self.reshape(part, with_rows(type_, len(rows)))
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
        """The result of a reshape, if it makes one stack of a stack of stacks."""
        maker, type_ = self.maker(array), type_of(equation.outvars[0])
        if not (maker and self._is_joined(array) and only_reshapes(equation)):
            return None
        stacks = list(map(self._before_reshapes, maker.invars))
        if not (has_plain_rows(type_) and all(map(self._is_joined, stacks))):
            return None
        are_alike = all(with_rows(type_of(stack), 1) == with_rows(type_, 1) for stack in stacks)
        return self.stack(stacks) if are_alike else None

    def _is_joined(self, array: Atom) -> bool:
        maker = self.maker(array)
        joins_rows = (
            maker and maker.primitive.name == "concatenate" and not maker.params["dimension"]
        )
        return bool(joins_rows) and array in self.stacked

    def _before_reshapes(self, array: Atom) -> Atom:
        while (maker := self.maker(array)) and only_reshapes(maker):
            array = maker.invars[0]
        return array
