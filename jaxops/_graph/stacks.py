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

    def merged(self, equation: JaxprEqn, inputs: Sequence[Atom]) -> Atom | None:
        """The result, if it is a `concatenate` or a `reshape` that makes one stack of several."""
        name, type_ = equation.primitive.name, type_of(equation.outvars[0])
        if name == "concatenate":
            stacks = inputs if equation.params["dimension"] == 0 else []
        else:
            rows = self._parts(inputs[0]) if only_reshapes(equation) else []
            stacks = list(map(self._before_reshapes, rows))
        if not (any(map(self._parts, stacks)) and has_plain_rows(type_)):
            return None
        if not all(s.ndim and with_rows(s, 1) == with_rows(type_, 1) for s in map(type_of, stacks)):
            return None
        return self.stack([part for stack in stacks for part in self._parts(stack) or [stack]])

    def _parts(self, array: Atom) -> Sequence[Atom]:
        """What it was joined from, if it is a stack."""
        maker = self.maker(array)
        if not maker or maker.primitive.name != "concatenate" or maker.params["dimension"]:
            return []
        return maker.invars if array in self.stacked else []

    def _before_reshapes(self, array: Atom) -> Atom:
        while (maker := self.maker(array)) and only_reshapes(maker):
            array = maker.invars[0]
        return array
