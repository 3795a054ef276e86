"""Fill a block of a tensor from the leaves that it is made of, wherever their shards are."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import jax
import numpy as np

from .._copy import to_numpy
from .._jax.settings import without_mesh
from .._placement import is_pinned
from .._transfer import LazySink, bits, call, is_cpu, view
from .._tree import Flat, Problem, Refusal, is_foreign, raise_leaf_errors, read_on_host
from .dtypes import FLOAT4, Overflow, convert
from .layout import Axes, Box, Layout, by_factor
from .outputs import Contribution, Output
from .placing import is_key_leaf

_SMALL_BYTES = 2**18


class _Shard(NamedTuple):
    """A cell of a leaf, which is `data[slices]`."""

    cell: Box
    data: Any  # In NumPy, or on one device.
    slices: tuple[slice, ...]


@dataclasses.dataclass
class _Converter(LazySink):
    """Casts the values of one leaf into a part of a tensor."""

    target: np.ndarray
    dtype: np.dtype
    leaf: tuple[Flat, int]

    def __post_init__(self) -> None:
        self.shape = self.target.shape

    def __getitem__(self, index: tuple[slice | EllipsisType, ...]) -> "_Converter":
        return _Converter(self.target[index], self.dtype, self.leaf)

    def write(self, values: np.ndarray) -> None:
        try:
            convert(values, self.target)
        except Overflow as overflow:
            problem = Problem("cannot be cast", "Save them in a wider dtype.", str(overflow))
            raise_leaf_errors(self.leaf[0].tree, {self.leaf[1]: problem})


class Gatherer:
    """Turns blocks of tensors into the pairs that `download` takes."""

    def __init__(self, flat: Flat) -> None:
        self._flat = flat
        self._shards: dict[tuple[int, Layout], list[_Shard]] = {}

    def pairs(
        self, output: Output, block: Box, target: np.ndarray
    ) -> Iterator[tuple[Any, LazySink]]:
        """The pairs that fill `target`, which is that `block` of the tensor, unless this does."""
        if (values := self._if_at_hand(output, target)) is not None:
            target[...] = values  # Finding its cells would cost more than the copy.
            return
        # Only the present leaves are kept, as a view of another library's array may be a copy.
        keys = [(piece.leaf, piece.entry.layout) for piece, _ in output.pieces]
        self._shards = {key: self._shards.get(key) or self._find_shards(*key) for key in keys}
        for (piece, box), key in zip(output.pieces, keys, strict=True):
            inside = list(map(_positions_within, box, block))
            taken = [span[at.start : at.stop] for span, at in zip(box, inside, strict=True)]
            part = view(target, map(_relative, taken, block))
            yield from self._piece_pairs(piece, inside, part, self._shards[key])

    def _if_at_hand(self, output: Output, target: np.ndarray) -> np.ndarray | None:
        """A small tensor's values, if they are one leaf in host memory, just like `target`."""
        (piece, _), *others = output.pieces
        leaf = self._flat.leaves[piece.leaf]
        if others or target.nbytes > _SMALL_BYTES or not piece.entry.layout.is_plain:
            return None
        # Reading a dtype that is not NumPy's own would keep a JAX array from being donated.
        if not isinstance(leaf, np.ndarray) and not (
            isinstance(leaf, jax.Array)
            and target.dtype.isbuiltin == 1
            and _is_one_cpu(leaf.sharding)
        ):
            return None
        is_alike = leaf.dtype == target.dtype and leaf.shape == target.shape
        return np.asarray(leaf) if is_alike else None

    def _piece_pairs(
        self,
        piece: Contribution,
        box: Sequence[range],
        target: np.ndarray,
        shards: Sequence[_Shard],
    ) -> Iterator[tuple[Any, LazySink]]:
        layout = piece.entry.layout
        leaf_order = list(itertools.chain(*layout.leaf))
        tensor = range(piece.number, piece.number + 1)
        for cell, index in layout.cells(layout.stored, (tensor, *box)):
            values = by_factor(view(target[None], index), layout.stored, cell)
            for shard in shards:
                common = tuple(map(_overlap, cell, shard.cell))
                if not all(common):
                    continue
                part = view(values, map(_relative, common, cell))
                source: Any
                if isinstance(shard.data, np.ndarray):
                    source = by_factor(view(shard.data, shard.slices), layout.leaf, shard.cell)
                    source = view(source, map(_relative, common, shard.cell))
                else:
                    source, part = _take(shard, layout.leaf, common), part.transpose(leaf_order)
                yield source, _Converter(part, source.dtype, (self._flat, piece.leaf))

    def _find_shards(self, index: int, layout: Layout) -> list[_Shard]:
        try:
            shards = _distinct_shards(self._flat.leaves[index])
        except Refusal as refusal:
            raise_leaf_errors(self._flat.tree, {index: refusal.problem})
        return [
            _Shard(cell, data, slices)
            for box, data in shards
            for cell, slices in layout.cells(layout.leaf, box)
        ]


@functools.lru_cache(maxsize=256)
def _is_one_cpu(sharding: Any) -> bool:
    return sharding.num_devices == 1 and all(map(is_cpu, sharding.device_set))


def _distinct_shards(leaf: Any) -> list[tuple[Box, Any]]:
    """Those in host memory are NumPy views."""
    if is_key_leaf(leaf):
        leaf = np.asarray(jax.random.key_data(to_numpy(leaf)))
    if not isinstance(leaf, jax.Array):
        array = read_on_host(leaf) if is_foreign(leaf) else np.asarray(leaf)
        return [(tuple(map(range, array.shape)), array)]
    shards = {}
    for shard in leaf.addressable_shards:
        box = tuple(range(size)[at] for size, at in zip(leaf.shape, shard.index, strict=True))
        shards[box] = shard.data
    is_on_host = is_pinned(leaf) or all(map(is_cpu, leaf.sharding.device_set))
    return [(box, _on_host(data) if is_on_host else data) for box, data in shards.items()]


def _on_host(data: jax.Array) -> np.ndarray:
    """A view, through an alias: an array keeps the view that was taken, and cannot be donated."""
    return np.asarray(jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data]))


def _take(shard: _Shard, axes: Axes, cell: Box) -> jax.Array:
    """`cell` as an array of its own on the shard's device, with the factors in the leaf's order."""
    factors = list(itertools.chain(*axes))
    sizes = tuple(len(cell[factor]) for factor in factors)
    if sizes == shard.data.shape:
        return shard.data
    bounds = tuple((at.start, at.stop) for at in shard.slices)
    shape = tuple(len(shard.cell[factor]) for factor in factors)
    starts = np.array([cell[factor].start - shard.cell[factor].start for factor in factors], int)
    return without_mesh(lambda: call(jaxops_take, shard.data, starts, bounds, shape, sizes))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def jaxops_take(
    data: jax.Array,
    starts: jax.Array,
    bounds: tuple[tuple[int, int], ...],
    shape: tuple[int, ...],
    sizes: tuple[int, ...],
) -> jax.Array:
    """The starts are an argument, so one program serves every layer of a stack."""
    values = data if data.dtype == FLOAT4 else bits(data)
    values = values[tuple(itertools.starmap(slice, bounds))].reshape(shape)
    values = jax.lax.dynamic_slice(values, list(starts), sizes)
    return values if values.dtype == data.dtype else values.view(data.dtype)


def _positions_within(span: range, bounds: range) -> range:
    """The positions in `span` of its values that lie in `bounds`."""
    return range(bisect.bisect_left(span, bounds.start), bisect.bisect_left(span, bounds.stop))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _relative(span: range, outer: range) -> slice:
    return slice(span.start - outer.start, span.stop - outer.start, span.step) if span else slice(0)
