"""The pieces of a fused tensor: which values each takes, and the shape that they make together."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

from .layout import Box, Misfit, Shape

# The start, stop and step of each slice, as a slice cannot be hashed before Python 3.12.
Span = tuple[int | None, int | None, int | None]
Part = tuple[Span | EllipsisType, ...]

_ALL: Span = (None, None, None)


def as_part(index: object) -> Part:
    slices: Sequence[Any] = index if isinstance(index, tuple) else (index,)
    if sum(each is ... for each in slices) > 1 or not all(
        isinstance(each, slice | EllipsisType) for each in slices
    ):
        raise TypeError(f"part takes slices, such as np.s_[:, :768], not {index!r}.")
    if any(each is not ... and each.step is not None and each.step < 1 for each in slices):
        raise ValueError(f"part takes slices whose step is 1 or more, not {index!r}.")
    return tuple(each if each is ... else _span(each) for each in slices)


def _span(index: slice) -> Span:
    start, stop, step = (
        None if each is None else operator.index(each)
        for each in (index.start, index.stop, index.step)
    )
    return start, stop, step


def spell_part(part: Part) -> str:
    def spelled(span: Span) -> str:
        bounds = span[:2] if span[2] is None else span
        return ":".join("" if bound is None else str(bound) for bound in bounds)

    return f"[{', '.join('...' if span is ... else spelled(span) for span in part)}]"


def whole_part(part: Part | None, ndim: int) -> Part:
    """`part`, with a slice for each of `ndim` axes."""
    if part is None:
        return (_ALL,) * ndim
    at = part.index(...) if ... in part else len(part)
    before, after = part[:at], part[at + 1 :]
    if len(before) + len(after) > ndim:
        raise Misfit(f"its part has more slices than the tensor's {ndim} axes")
    return (*before, *[_ALL] * (ndim - len(before) - len(after)), *after)


@functools.lru_cache(maxsize=1024)
def box_of(part: Part, shape: Shape) -> Box:
    """What a whole part takes from a tensor of `shape`."""
    return tuple(_taken(span, size) for span, size in zip(part, shape, strict=True))


def _taken(span: Any, size: int) -> range:
    return range(size)[slice(*span)]


def covers(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether every value of a tensor lies in one of `boxes`, or in several."""
    if not math.prod(shape) or tuple(map(range, shape)) in boxes:
        return True
    if not boxes:
        return False
    # Between the ends of the boxes, which of them hold a row repeats with their steps.
    ends = {0, *(end for box in boxes for end in (box[0].start, box[0].stop))}
    period = math.lcm(*(box[0].step for box in boxes))
    rows = {row for end in ends for row in range(end, min(end + period, shape[0]))}
    holders = {tuple(row in box[0] for box in boxes) for row in rows}
    return all(
        covers([box[1:] for box in itertools.compress(boxes, held)], shape[1:]) for held in holders
    )


def joined_shape(pieces: Sequence[tuple[Part, Shape]]) -> Shape | None:
    """The tensor that whole parts of these shapes fill, without a gap or an overlap, if any."""
    parts, shapes = zip(*pieces, strict=True)
    if len(set(map(len, shapes))) > 1:
        return None
    axes = zip(zip(*parts, strict=True), zip(*shapes, strict=True), strict=True)
    sizes = [_axis_sizes(set(zip(spans, lengths, strict=True))) for spans, lengths in axes]
    for shape in itertools.product(*sizes):
        is_as_large = math.prod(shape) == sum(map(math.prod, shapes))
        if is_as_large and covers([box_of(part, shape) for part in parts], shape):
            return shape
    return None


def _axis_sizes(slices: set[tuple[Span, int]]) -> list[int]:
    """The likely sizes of an axis from which each slice takes its length."""
    guesses = {sum(length for _, length in slices)}
    for (start, stop, step), length in slices:
        if (start or 0) >= 0:  # The axis may end with this slice, or as far past it as it says.
            guesses.add((start or 0) + (length - 1) * (step or 1) + 1 - min(stop or 0, 0))
    return [
        size
        for size in sorted(guesses)
        if size >= 0 and all(len(_taken(span, size)) == length for span, length in slices)
    ]
