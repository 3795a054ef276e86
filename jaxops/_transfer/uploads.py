"""Plan the transfers that take host arrays to devices.

Small arrays are bundled into one transfer, and a large array is cut into pieces, once the program
that finishes the job on the device is compiled. Until then each array is sent by itself.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeGuard

import jax
import numpy as np
from jax.sharding import Sharding

from .._jax.compat import setting
from .._placement import DEVICE_MEMORY, PINNED_MEMORY, replicated
from . import cuda
from .blocks import MIB, SMALL, is_byte_aligned, memory_order, slots, view
from .fill import start_fill
from .lanes import Lane, assemble, lanes_of
from .own_pinned import owned_bytes, require_room_for
from .pool import POOL, WORTH_PINNING
from .programs import MOST_TO_PACK, PROGRAMS, Compiled, Join, Rebuild, TransferProgram, Unpack, call
from .sources import LazyArray, Source
from .staging import Transfer, sends_are_slow, stage_and_send
from .threads import TaskGroup
from .to_pinned import pin_sources

_UNPLANNED_BYTES = 2 * MIB
_TRANSFER_BYTES = 64 * MIB
_FEWEST_PIECES = 4  # Fewer would leave the fill and the link little time to overlap.
_PIECES_IN_FLIGHT = 4  # Of an array that is larger than the pool.
_FEWEST_TO_PACK = 8
_REBUILT_BYTES = range(8 * MIB, 256 * MIB + 1)  # The device briefly holds such an array twice.

Group = tuple[Sequence[Source], Sharding]  # Arrays of one type and dtype, and where they all go.


def upload(groups: Sequence[Group], overlap: bool = False) -> list[list[jax.Array]]:
    """Committed copies of each group's arrays, narrowed as JAX's 64-bit setting says.

    The sources may be overwritten as soon as the call returns. Raises `MemoryError`, before any
    is read, if the large pinned results would not fit on the host.

    `overlap` is for uploads beside a running step. No large transfer then ends in a kernel, which
    would queue behind that step. And every array is staged, since the call would have to wait for
    an unstaged transfer, and so for the step.
    """
    if not overlap and any(to.memory_kind == PINNED_MEMORY for _, to in groups):
        return _upload_with_pinned(groups)
    return _upload_staged(groups, overlap)


def _upload_with_pinned(groups: Sequence[Group]) -> list[list[jax.Array]]:
    """Large pinned results are filled directly, and all others are staged."""
    jobs = [
        [(array, canonical_dtype(array.dtype), to) for array in arrays] for arrays, to in groups
    ]
    sizes = [[owned_bytes(array.shape, dtype, to) for array, dtype, to in group] for group in jobs]
    require_room_for(itertools.chain(*sizes))
    rest = [
        ([array for array, size in zip(arrays, its_sizes, strict=True) if not size], to)
        for (arrays, to), its_sizes in zip(groups, sizes, strict=True)
        if not all(its_sizes)
    ]
    staged = itertools.chain(*_upload_staged(rest, overlap=False))
    large = itertools.compress(itertools.chain(*jobs), itertools.chain(*sizes))
    pinned = iter(pin_sources(list(large)))
    return [[next(pinned if size else staged) for size in its_sizes] for its_sizes in sizes]


def _upload_staged(groups: Sequence[Group], overlap: bool) -> list[list[jax.Array]]:
    with POOL:
        if all(map(_is_too_small_to_plan, groups)):
            return [[_put_unplanned(array, to) for array in arrays] for arrays, to in groups]
        return _Upload(overlap).run(groups)


def _is_too_small_to_plan(group: Group) -> bool:
    """Whether planning would cost more than it saves."""
    arrays, sharding = group
    return (
        not _is_worth_packing(arrays)
        and sharding.is_fully_addressable
        and isinstance(arrays[0], np.ndarray)
        and all(array.nbytes <= _UNPLANNED_BYTES for array in arrays)
    )


def _is_worth_packing(arrays: Sequence[Source]) -> bool:
    """Many arrays, or a few that are large enough for threads to share one fill, as tokens are."""
    return len(arrays) >= _FEWEST_TO_PACK or (
        len(arrays) >= 3 and 2 * MIB < sum([array.nbytes for array in arrays]) < 8 * MIB
    )


def _put_unplanned(array: Source, sharding: Sharding) -> jax.Array:
    dtype = canonical_dtype(array.dtype)
    if array.nbytes < WORTH_PINNING:
        return _put(np.array(array, dtype, order="C"), sharding)
    device = next(iter(sharding.device_set))
    flat = POOL.lease(array.size * dtype.itemsize, device).view(dtype)
    if finish := start_fill(flat, [array], device):
        finish()
    return _put(flat.reshape(array.shape), sharding)


def _put(array: np.ndarray, sharding: Sharding) -> jax.Array:
    """`jax.device_put`, in a third of its time."""
    # A transfer guard takes make_array_from_callback for an implicit transfer. And the array that
    # it makes in pinned memory has the type of one in device memory.
    if (
        setting("transfer_guard_host_to_device") is not None
        or sharding.memory_kind != DEVICE_MEMORY
    ):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: view(array, index))


def canonical_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype that JAX gives an array of `dtype`."""
    return np.dtype(
        jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder())
    )


class _Upload:
    """The transfers of one call."""

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self._may_cut = not sends_are_slow()
        self._unstaged: list[jax.Array] = []
        self._missed: set[TransferProgram] = set()
        self._compiling: dict[Join, TaskGroup] = {}
        self._piece_bytes = max(
            min(_TRANSFER_BYTES, POOL.limit // _PIECES_IN_FLIGHT), WORTH_PINNING
        )

    def run(self, groups: Sequence[Group]) -> list[list[jax.Array]]:
        typed = [(arrays, canonical_dtype(arrays[0].dtype), to) for arrays, to in groups]
        lanes = [lanes_of(*group) for group in typed]
        ordered = list(itertools.chain(*lanes))
        if len(groups) > 1:  # Largest first: the small lanes are sent while the large ones fill.
            ordered.sort(key=lambda lane: -sum([array.nbytes for array in lane.arrays]))
        stage_and_send(transfer for lane in ordered for transfer in self._plan(lane))
        for result in self._unstaged:
            result.block_until_ready()
        if self._missed:
            PROGRAMS.missed(self._missed)
        return [assemble(*group, its_lanes) for group, its_lanes in zip(typed, lanes, strict=True)]

    def _plan(self, lane: Lane) -> Iterator[Transfer]:
        to_gpu = cuda.is_cuda(lane.device) and lane.sharding.memory_kind == DEVICE_MEMORY
        # Off the GPU, cap bundles at 1 MiB: results may be views that keep the whole buffer alive.
        room = (self._piece_bytes if to_gpu and not self._overlap else MIB) // lane.dtype.itemsize
        small = SMALL // lane.dtype.itemsize
        bundle: list[int] = []
        filled = 0
        is_file = to_gpu and isinstance(lane.arrays[0], LazyArray)
        for index, array in self._joins_last(lane) if is_file else enumerate(lane.arrays):
            size = array.size
            if to_gpu and (size >= small or size > room):
                if not self._overlap and _needs_no_staging(array, lane.dtype):
                    lane.results[index] = _put(array, lane.sharding)
                    self._unstaged.append(lane.results[index])
                    continue
                if pieces := self._in_pieces(lane, index, is_large=size > room):
                    yield from pieces
                    continue
            if bundle and (filled + size > room or len(bundle) == MOST_TO_PACK):
                yield self._bundle(lane, bundle, filled)
                bundle, filled = [], 0
            bundle.append(index)
            filled += size
        if bundle:
            yield self._bundle(lane, bundle, filled)

    def _joins_last(self, lane: Lane) -> list[tuple[int, Source]]:
        """Start to compile for the arrays that exceed the pool, and read the others meanwhile."""
        for array in lane.arrays:
            join = self._join(lane, array) if array.nbytes > POOL.limit else None
            if join and join not in self._compiling and not PROGRAMS.get(join):
                task = functools.partial(PROGRAMS.compile, join)
                self._compiling[join] = TaskGroup([task], caller_is_busy=True)
        return sorted(enumerate(lane.arrays), key=lambda pair: pair[1].nbytes > POOL.limit)

    def _join(self, lane: Lane, array: Source) -> Join | None:
        if not is_byte_aligned(lane.dtype) or self._piece_bytes > POOL.limit:
            return None
        piece_size = min(self._piece_bytes // lane.dtype.itemsize, -(-array.size // _FEWEST_PIECES))
        order = None if isinstance(array, np.ndarray) else array.order
        return Join(array.shape, piece_size, lane.dtype, lane.sharding, order)

    def _compiled(self, program: TransferProgram) -> Compiled | None:
        compiled = PROGRAMS.get(program)
        if compiled is None:
            self._missed.add(program)
        return compiled

    def _bundle(self, lane: Lane, indices: list[int], size: int) -> Transfer:
        sources = [lane.arrays[index] for index in indices]
        unpack = None
        packable = lane.sharding.memory_kind == DEVICE_MEMORY and is_byte_aligned(lane.dtype)
        if _is_worth_packing(sources) and packable and size:
            shapes = tuple([source.shape for source in sources])
            unpack = self._compiled(Unpack(shapes, lane.dtype, lane.sharding))

        def send(flat: np.ndarray) -> None:
            if unpack:
                results = call(unpack, flat)
            else:
                results = [_put(slot, lane.sharding) for slot in slots(flat, sources)]
            for index, result in zip(indices, results, strict=True):
                lane.results[index] = result

        return Transfer(sources, size, lane.dtype, lane.device, send, from_any_thread=bool(unpack))

    def _in_pieces(self, lane: Lane, index: int, is_large: bool) -> Iterator[Transfer] | None:
        """The transfers of an array's pieces, or `None` if it is to go whole."""
        array = lane.arrays[index]
        if (join := self._join(lane, array)) is None:
            return None
        if _exceeds_pool(join):
            if job := self._compiling.pop(join, None):
                job.finish()
            return _joined(lane, index, join, PROGRAMS.get(join) or PROGRAMS.compile(join))
        if self._overlap:
            return None
        if rebuild := _rebuild_program(lane, array):
            compiled = self._compiled(rebuild)
            return _rebuilt(lane, index, rebuild, compiled) if compiled and self._may_cut else None
        compiled = self._compiled(join) if is_large else None
        return _joined(lane, index, join, compiled) if compiled and self._may_cut else None


def _rebuild_program(lane: Lane, array: Source) -> Rebuild | None:
    """The program that lets `array` be sent in quarters, in the order of its memory, if that helps.

    It saves a transposed view its transpose on the host. For the only array of a lane, it lets the
    fill of one quarter overlap with the transfer of another.
    """
    if not isinstance(array, np.ndarray) or array.size * lane.dtype.itemsize not in _REBUILT_BYTES:
        return None
    if array.flags.c_contiguous and len(lane.arrays) > 1:
        return None
    order = memory_order(array)
    return Rebuild(array.shape, order, lane.dtype, lane.sharding) if order else None


def _rebuilt(lane: Lane, index: int, program: Rebuild, compiled: Compiled) -> Iterator[Transfer]:
    memory = np.asarray(lane.arrays[index]).transpose(program.order).reshape(-1)
    pieces = program.quarters().of(memory)
    arrived: list[jax.Array] = []

    def send(flat: np.ndarray) -> None:
        arrived.append(_put(flat, replicated(lane.sharding)))
        if len(arrived) == len(pieces):
            lane.results[index] = call(compiled, *arrived)

    return (Transfer([piece], piece.size, lane.dtype, lane.device, send) for piece in pieces)


def _joined(lane: Lane, index: int, program: Join, compiled: Compiled) -> Iterator[Transfer]:
    start, write = compiled
    state = call(start)
    numbers = itertools.count(1)

    def send(flat: np.ndarray) -> None:
        nonlocal state
        if next(numbers) % _PIECES_IN_FLIGHT == 0 and _exceeds_pool(program):
            state[1].block_until_ready()  # On a busy device, pieces would pile up.
        state = call(write, *state, flat)
        lane.results[index] = state[0]

    for piece in program.blocks().of(lane.arrays[index]):
        yield Transfer([piece], piece.size, lane.dtype, lane.device, send)


def _needs_no_staging(array: Source, dtype: np.dtype) -> TypeGuard[np.ndarray]:
    return (
        isinstance(array, np.ndarray)
        and array.dtype == dtype
        and array.flags.c_contiguous
        and cuda.is_page_locked(array)
    )


def _exceeds_pool(program: Join) -> bool:
    return math.prod(program.shape) * program.dtype.itemsize > POOL.limit
