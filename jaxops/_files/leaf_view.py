"""A leaf whose values are still in its tensors, and which reads itself into staging memory."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType

import numpy as np

from .._transfer import Cast, Extent, LazyArray, view
from .dtypes import FLOAT4
from .layout import Box, Layout, by_factor
from .tensor import Window


@dataclasses.dataclass
class LeafView(LazyArray):
    """A box of a leaf, such as one device's shard. `on_read` is told the bytes of each read."""

    windows: Sequence[Window]  # The part that the leaf takes of each of its tensors.
    layout: Layout
    box: Box
    dtype: np.dtype
    on_read: Callable[[int], None]

    def __post_init__(self) -> None:
        self.shape = tuple(map(len, self.box))
        self.order = self.layout.leaf_order

    def __getitem__(self, index: tuple[slice | EllipsisType, ...]) -> "LeafView":
        slices = [each for each in index if isinstance(each, slice)]
        box = *map(range.__getitem__, self.box, slices), *self.box[len(slices) :]
        return LeafView(self.windows, self.layout, box, self.dtype, self.on_read)

    def read(self) -> np.ndarray:
        self.read_into(values := np.empty(self.shape, self.dtype))
        return values

    def read_into(self, target: np.ndarray) -> None:
        layout = self.layout
        if layout.is_plain and self.shape == layout.tensor_shape and target.size:
            self.windows[0].read_into(target)  # Finding cells would cost more than a small read.
        else:
            for cell, index in layout.cells(layout.leaf, self.box):
                values = by_factor(view(target, index), layout.leaf, cell)
                for position, window in self._windows(cell):
                    window.read_into(view(values, position))
        self.note_read()

    def extents(self) -> list[Extent] | None:
        layout = self.layout
        cells = [cell for cell, _ in layout.cells(layout.leaf, self.box)]
        if len(cells) != 1:
            return None if cells else []
        (cell,) = cells
        # In the leaf, the tensors must follow one another, each as it is stored or transposed.
        factors = [factor for factor in itertools.chain(*layout.leaf) if len(cell[factor]) > 1]
        inner = sorted(factor for factor in factors if factor not in layout.stored[0])
        split = inner.index(factors[-len(inner)]) if inner and factors[-len(inner)] in inner else 0
        if factors != sorted(set(factors) - set(inner)) + inner[split:] + inner[:split]:
            return None
        columns = math.prod(len(cell[factor]) for factor in inner[split:]) if split else 0
        extents = []
        for _, window in self._windows(cell):
            tensor, stored = window.tensor, window.tensor.dtype
            cast = Cast.between(stored, self.dtype)
            if cast is None or stored == FLOAT4 or window.has_gaps:
                return None
            offset = tensor.offset + window.first * stored.itemsize
            nbytes = math.prod(window.shape) * self.dtype.itemsize
            extents.append(Extent(tensor.file.fileno(), offset, nbytes, cast, columns))
        return extents

    def note_read(self) -> None:
        self.on_read(self.nbytes)

    def _windows(self, cell: Box) -> Iterator[tuple[tuple[int, ...], Window]]:
        """For each tensor that `cell` reaches, its position in the cell, and the cell's window."""
        sizes, axes = self.layout.sizes, self.layout.stored[1:]
        spans = cell[len(self.layout.stored[0]) :]
        for position, number in self.layout.tensors_in(cell):
            whole = self.windows[number]
            strides = tuple(
                stride * math.prod(sizes[factor + 1 : axis[-1] + 1])
                for axis, stride in zip(axes, whole.strides, strict=True)
                for factor in axis
            )
            first = sum(span.start * step for span, step in zip(spans, strides, strict=True))
            shape = tuple(map(len, spans))
            yield position, Window(whole.tensor, whole.first + first, shape, strides)
