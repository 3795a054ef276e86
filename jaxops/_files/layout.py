"""Where each value of a leaf lies among its stored tensors.

An einops pattern splits the axes on either side into the same *factors*, in another order. So a box
of factors, which is called a cell, is a strided view both of the leaf and of the tensors. That lets
a shard, or a piece of a file, be moved without the rest.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import einops
import numpy as np
from einops.parsing import ParsedExpression

Shape = tuple[int, ...]
Box = tuple[range, ...]
Axes = tuple[tuple[int, ...], ...]  # For each axis, the numbers of its factors, outermost first.

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"  # How einops writes "..." once it is parsed.


class Misfit(ValueError):
    """A layout does not suit a shape. The caller adds the rule and the leaf."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """The factors are numbered in the order in which they are stored."""

    sizes: Shape  # Of the factors.
    stored: Axes  # The first axis numbers the tensors, and the others are those of each tensor.
    leaf: Axes
    counts: Shape = ()  # How far each counter of the name runs.

    @functools.cached_property
    def tensor_shape(self) -> Shape:
        return tuple(math.prod(self.sizes[factor] for factor in axis) for axis in self.stored[1:])

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether the leaf is one tensor, as it is stored."""
        return not self.stored[0] and self.leaf == self.stored[1:]

    @functools.cached_property
    def leaf_order(self) -> tuple[int, ...]:
        """The axes of the leaf, from the one that changes slowest in the file."""
        firsts = [min((f for f in axis if self.sizes[f] > 1), default=-1) for axis in self.leaf]
        return tuple(sorted(range(len(firsts)), key=firsts.__getitem__))

    def cells(self, axes: Axes, box: Box) -> Sequence[tuple[Box, tuple[slice, ...]]]:
        """The cells that make up `box`, a part of `axes`, and where in the box each lies."""
        return _cells(self.sizes, axes, box)

    def tensors_in(self, cell: Box) -> Iterator[tuple[tuple[int, ...], int]]:
        """The position in `cell` of each tensor that it reaches, and that tensor's number."""
        spans = cell[: len(self.stored[0])]
        for position in itertools.product(*[range(len(span)) for span in spans]):
            number = 0
            for size, span, at in zip(self.sizes, spans, position, strict=False):
                number = number * size + span[at]
            yield position, number


def by_factor(array: np.ndarray, axes: Axes, cell: Box) -> np.ndarray:
    """A view of `array`, which holds `cell` along `axes`, with one axis for each factor."""
    shape, order = _split(axes, cell)
    return array.reshape(shape).transpose(order)  # Splitting never copies.


@functools.lru_cache(maxsize=1024)  # A model may have many thousand tensors, but of few shapes.
def _split(axes: Axes, cell: Box) -> tuple[list[int], list[int]]:
    factors = list(itertools.chain(*axes))
    return [len(cell[factor]) for factor in factors], list(map(factors.index, range(len(factors))))


@functools.lru_cache(maxsize=1024)
def _cells(sizes: Shape, axes: Axes, box: Box) -> list[tuple[Box, tuple[slice, ...]]]:
    choices = [
        list(_cover([sizes[factor] for factor in axis], span.start, span.stop))
        for axis, span in zip(axes, box, strict=True)
    ]
    cells = []
    for choice in itertools.product(*choices):
        cell, index = [range(0)] * len(sizes), []
        for axis, span, (start, stop, spans) in zip(axes, box, choice, strict=True):
            index.append(slice(start - span.start, stop - span.start))
            for factor, factor_span in zip(axis, spans, strict=True):
                cell[factor] = factor_span
        cells.append((tuple(cell), tuple(index)))
    return cells


def _cover(sizes: list[int], start: int, stop: int) -> Iterator[tuple[int, int, Box]]:
    """Cut a range of an axis into ranges that are each a box of its factors, of `sizes`."""
    inner = math.prod(sizes[1:])
    while start < stop:
        row, offset = divmod(start, inner)
        if offset or stop - start < inner:
            base = row * inner
            start = min(stop, base + inner)
            for first, last, spans in _cover(sizes[1:], offset, start - base):
                yield base + first, base + last, (range(row, row + 1), *spans)
        else:
            start = stop // inner * inner
            yield (
                row * inner,
                start,
                (range(row, start // inner), *map(range, sizes[1:]))[: len(sizes)],
            )


@functools.lru_cache(maxsize=256)
def parse(pattern: str) -> tuple[ParsedExpression, ParsedExpression]:
    """The two sides of a pattern that can run backwards. Raises `Misfit` for any other."""
    if pattern.count("->") != 1:
        raise Misfit('it needs one "->", as in "o i -> i o"')
    try:
        left, right = map(ParsedExpression, pattern.split("->"))
    except einops.EinopsError as error:
        raise Misfit(str(error).rstrip(".")) from None
    if left.has_non_unitary_anonymous_axes or right.has_non_unitary_anonymous_axes:
        raise Misfit("an axis other than 1 needs a name, with its size as a keyword")
    if left.has_ellipsis_parenthesized or right.has_ellipsis_parenthesized:
        raise Misfit('"..." in parentheses cannot be undone, so name those axes')
    if left.has_ellipsis != right.has_ellipsis:
        raise Misfit('"..." is on one side only')
    if dropped := sorted(left.identifiers - right.identifiers):
        raise Misfit(f"{dropped[0]} is missing on the right")
    return left, right


@functools.lru_cache(maxsize=1024)
def fit(
    pattern: str | None,
    shape: Shape,
    counters: tuple[str, ...] = (),
    listed: int | None = None,
    sizes: tuple[tuple[str, int], ...] = (),
) -> Layout:
    """The layout of a leaf of `shape`, with `listed` names if the rule has a list of them."""
    left, right = parse(pattern or "... -> ...")
    # A counter that shares its name with an axis of the tensor is another axis.
    stacked = [f"{{{name}}}" if name in left.identifiers else name for name in counters]
    leading = [[name] for name in stacked if name not in right.identifiers]
    named = len(leading) + len(right.composition) - right.has_ellipsis
    if len(shape) < named or (len(shape) > named and not right.has_ellipsis):
        raise Misfit(f"it makes {'at least ' * right.has_ellipsis}{named} axes")
    stored = _groups(left, len(shape) - named)
    leaf = leading + _groups(right, len(shape) - named)
    known = dict(sizes)
    if listed is not None and not stored:
        raise Misfit("it has no axis for the list of names")
    numbering = [] if listed is None else stored.pop(0)
    if listed is not None:
        _solve(numbering, listed, known)
    for group, size in zip(leaf, shape, strict=True):
        _solve(group, size, known)
    stored.insert(0, stacked + numbering)
    number = {name: n for n, name in enumerate(itertools.chain(*stored))}
    return Layout(
        tuple(known[name] for name in number),
        tuple(tuple(number[name] for name in group) for group in stored),
        tuple(tuple(number[name] for name in group) for group in leaf),
        tuple(known[name] for name in stacked),
    )


def _groups(side: ParsedExpression, unnamed: int) -> list[list[str]]:
    """The names of the factors of each axis, with `unnamed` axes in place of the ellipsis."""
    groups: list[list[str]] = []
    for group in side.composition:
        groups += [[f"axis {n}"] for n in range(unnamed)] if group == _ELLIPSIS else [list(group)]
    return groups


def _solve(group: Sequence[str], size: int, known: dict[str, int]) -> None:
    """Add to `known` the one factor of an axis of `size` that it may lack."""
    unknown = [name for name in group if name not in known]
    if len(unknown) > 1:
        raise Misfit(f"{' and '.join(unknown)} share an axis, so give {unknown[0]}= its size")
    product = math.prod(known.get(name, 1) for name in group)
    if unknown and product and size % product == 0:
        known[unknown[0]] = size // product
    elif unknown or product != size:
        raise Misfit(f"({_spelled(group, known)}) cannot make an axis of {size}")


def _spelled(group: Sequence[str], known: Mapping[str, int]) -> str:
    return " ".join(f"{name}={known[name]}" if name in known else name for name in group)
