"""NumPy arrays to devices.

Threads copy the source into staging memory, which is both the snapshot and, being pinned, what
the link reads fastest. While one transfer is on the link, the next ones are being filled. Small
arrays share a transfer, and a large one is cut into several.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from . import _cuda, _workers
from ._blocks import MIB, SMALL, copy_tasks, cut, fills_its_bytes, view
from ._pinned import from_pinned_empty
from ._placement import DEVICE_MEMORY, on_device
from ._pool import POOL, WORTH_PINNING
from ._programs import PROGRAMS, Join, Program, Unpack

_TRANSFER_BYTES = 32 * MIB
_PIECES = 4  # The fewest worth cutting an array into, and the most in flight over the cap.
_FILLED_AHEAD = 2
_FEWEST_TO_PACK = 8
_MOST_TO_PACK = 256  # Compile time grows faster than the count.


def upload(
    arrays: Sequence[np.ndarray], shardings: Sequence[Sharding], overlap: bool = False
) -> list[jax.Array]:
    """Committed copies of `arrays`, narrowed as JAX's setting says. Sources are free on return.

    With `overlap`, no large transfer ends in a kernel, behind which a running step would queue.
    """
    parts: list[np.ndarray] = []
    places: list[Sharding] = []
    split = {}
    previous = whole = None
    for index, (array, sharding) in enumerate(zip(arrays, shardings, strict=True)):
        if sharding is not previous:
            previous, whole = (
                sharding,
                sharding.is_fully_replicated and sharding.is_fully_addressable,
            )
        if whole:
            parts.append(array)
            places.append(sharding)
            continue
        shards = sharding.addressable_devices_indices_map(array.shape)
        split[index] = len(shards)
        parts += [view(array, shard) for shard in shards.values()]
        places += [on_device(device, sharding.memory_kind) for device in shards]
    with POOL:
        results = _Upload(parts, overlap).run(places)
    if not split:
        return results
    remaining = iter(results)
    return [
        jax.make_array_from_single_device_arrays(
            array.shape,
            sharding,
            list(itertools.islice(remaining, split[index])),
            dtype=narrowed(array.dtype),
        )
        if index in split
        else next(remaining)
        for index, (array, sharding) in enumerate(zip(arrays, shardings, strict=True))
    ]


def narrowed(dtype: np.dtype) -> np.dtype:
    """The dtype that JAX gives an array of `dtype`."""
    return np.dtype(
        jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder())
    )


class _Transfer(NamedTuple):
    """`sources` are laid end to end as `size` elements of `dtype`, and handed to `send`."""

    sources: Sequence[np.ndarray]
    size: int
    dtype: np.dtype
    device: Any
    send: Callable[[np.ndarray], None]


class _Upload:
    """One call's arrays, each on its way, whole, to every device of its sharding."""

    def __init__(self, arrays: Sequence[np.ndarray], overlap: bool) -> None:
        self._arrays = arrays
        self._overlap = overlap
        self._results: list[Any] = [None] * len(arrays)
        self._unstaged: list[jax.Array] = []
        self._missed: set[Program] = set()

    def run(self, shardings: Sequence[Sharding]) -> list[jax.Array]:
        groups = collections.defaultdict(list)
        for index, (array, sharding) in enumerate(zip(self._arrays, shardings, strict=True)):
            groups[sharding, array.dtype].append(index)
        _stage_and_send(
            transfer
            for (sharding, dtype), indices in groups.items()
            for transfer in self._plan(indices, narrowed(dtype), sharding)
        )
        for result in self._unstaged:
            result.block_until_ready()
        if self._missed:
            PROGRAMS.missed(self._missed)
        return self._results

    def _plan(self, indices: list[int], dtype: np.dtype, sharding: Sharding) -> Iterator[_Transfer]:
        device = next(iter(sharding.device_set))
        linked = _cuda.drives(device) and sharding.memory_kind == DEVICE_MEMORY
        piece_bytes = max(min(_TRANSFER_BYTES, POOL.limit // _PIECES), WORTH_PINNING)
        # Without a link, a bundle saves only calls, and one small result may keep it all alive.
        room = (piece_bytes if linked and not self._overlap else MIB) // dtype.itemsize
        small = WORTH_PINNING // dtype.itemsize
        bundle: list[int] = []
        size = 0
        for index in indices:
            array = self._arrays[index]
            if array.size >= small and linked:
                if array.dtype == dtype and array.flags.c_contiguous and from_pinned_empty(array):
                    self._results[index] = jax.device_put(array, sharding)
                    self._unstaged.append(self._results[index])
                    continue
                if array.size > room and (join := self._join(array, dtype, sharding, piece_bytes)):
                    yield from self._pieces(index, device, *join)
                    continue
            if bundle and (size + array.size > room or len(bundle) == _MOST_TO_PACK):
                yield self._bundle(bundle, size, dtype, sharding, device)
                bundle, size = [], 0
            bundle.append(index)
            size += array.size
        if bundle:
            yield self._bundle(bundle, size, dtype, sharding, device)

    def _compiled(self, program: Program) -> Any:
        if (compiled := PROGRAMS.get(program)) is None:
            self._missed.add(program)
        return compiled

    def _bundle(
        self, indices: list[int], size: int, dtype: np.dtype, sharding: Sharding, device: Any
    ) -> _Transfer:
        sources = [self._arrays[index] for index in indices]
        unpack = None
        packable = sharding.memory_kind == DEVICE_MEMORY and fills_its_bytes(dtype) and size
        if len(sources) >= _FEWEST_TO_PACK and packable:
            unpack = self._compiled(Unpack(tuple([s.shape for s in sources]), dtype, sharding))

        def send(flat: np.ndarray) -> None:
            if unpack:
                results = _call(unpack, flat)
            else:
                results = jax.device_put(list(_slots(flat, sources)), sharding)
            for index, result in zip(indices, results, strict=True):
                self._results[index] = result

        return _Transfer(sources, size, dtype, device, send)

    def _join(
        self, array: np.ndarray, dtype: np.dtype, sharding: Sharding, piece_bytes: int
    ) -> tuple[Join, Any] | None:
        """The program that puts `array` together from pieces, if it is to go in pieces."""
        if not fills_its_bytes(dtype) or piece_bytes > POOL.limit:
            return None
        piece_size = min(piece_bytes // dtype.itemsize, -(-array.size // _PIECES))
        program = Join(array.shape, piece_size, dtype, sharding)
        if array.size * dtype.itemsize > POOL.limit:
            return program, PROGRAMS.get(program) or PROGRAMS.compile(program)
        compiled = None if self._overlap else self._compiled(program)
        return (program, compiled) if compiled else None

    def _pieces(self, index: int, device: Any, program: Join, compiled: Any) -> Iterator[_Transfer]:
        start, write = compiled
        array = self._arrays[index]
        over_cap = array.size * program.dtype.itemsize > POOL.limit
        state = start()

        def send(number: int, flat: np.ndarray) -> None:
            nonlocal state
            if over_cap and number % _PIECES == _PIECES - 1:
                state[1].block_until_ready()  # On a busy device, pieces would pile up.
            state = _call(write, *state, flat)
            self._results[index] = state[0]

        for number, piece in enumerate(cut(array.shape, program.piece_size).of(array)):
            yield _Transfer(
                [piece], piece.size, program.dtype, device, functools.partial(send, number)
            )


def _call(compiled: Callable[..., Any], *args: Any) -> Any:
    with jax.transfer_guard_host_to_device("allow"):  # The user asked for this transfer.
        return compiled(*args)


def _slots(flat: np.ndarray, sources: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The place of each source in `flat`."""
    start = 0
    for source in sources:
        yield flat[start : (start := start + source.size)].reshape(source.shape)


def _fill(flat: np.ndarray, sources: Sequence[np.ndarray]) -> _workers.Job | None:
    """Copy the small sources now, and start a job for the rest."""
    tasks = []
    for slot, source in zip(_slots(flat, sources), sources, strict=True):
        if source.nbytes < SMALL:
            slot[...] = source
        else:
            tasks += copy_tasks(slot, source)
    return _workers.Job(tasks) if tasks else None


def _stage_and_send(transfers: Iterator[_Transfer]) -> None:
    filling: collections.deque[tuple[_Transfer, np.ndarray, _workers.Job | None]]
    filling = collections.deque()

    def send_oldest() -> None:
        transfer, flat, job = filling.popleft()
        if job:
            job.finish()
        transfer.send(flat)

    def stage(transfer: _Transfer) -> None:
        nbytes = transfer.size * transfer.dtype.itemsize
        lease = None
        # Waiting for the pool while holding unsent leases could deadlock with another thread.
        while filling and (lease := POOL.try_lease(nbytes, transfer.device)) is None:
            send_oldest()
        if lease is None:
            lease = POOL.lease(nbytes, transfer.device)
        flat = lease.view(transfer.dtype)
        filling.append((transfer, flat, _fill(flat, transfer.sources)))

    for transfer in transfers:
        stage(transfer)
        while filling and (len(filling) > _FILLED_AHEAD or filling[0][2] is None):
            send_oldest()
    while filling:
        send_oldest()
