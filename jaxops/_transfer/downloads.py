"""Copy arrays into sinks, through staging memory of a bounded size.

From an NVIDIA GPU, each thread reads a few MiB into pinned staging memory and hands them on to the
sink, so the link overlaps with the sink's page faults or writes. A sink that is page-locked itself
needs no staging.

That needs a hold on the arrays, which would make a step that donates them fail. So a thread that
runs beside the main one, as a background checkpoint does, has XLA make the pinned copies instead.
"""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np

from .._jax.addresses import one_device_addresses
from .._jax.compat import eval_context
from .._jax.settings import for_a_transfer
from .._placement import DEVICE_MEMORY, PINNED_MEMORY, on_device
from . import cuda, threads
from .blocks import HUGE_PAGE, MIB, SMALL, copy_block, copy_tasks, partition, task_bytes, view
from .own_pinned import is_plain
from .pool import POOL, WORTH_PINNING
from .programs import bits
from .sinks import Sink

WAVE_BYTES = 256 * MIB  # The most that JAX is asked to bring to the host at once.

Shard = tuple[Any, Sink]  # Data in one place, and the part of a sink that it is for.


def download(pairs: Iterable[tuple[Any, Sink]]) -> None:
    """Fill each sink from its array, which has the same shape and dtype. Returns when all are full.

    An array is NumPy's or JAX's, with any sharding and in any memory, but is not a key. A replica
    is read once, and parts that are on other hosts are left as they are. If another thread donates
    or deletes an array meanwhile, this gives the right values or raises.
    """
    on_gpus: dict[Any, list[Shard]] = {}
    elsewhere: list[Shard] = []
    for pair in pairs:
        for shard in _shards(*pair):
            gpu = _gpu_for_driver(getattr(shard[0], "sharding", None))
            is_for_driver = gpu is not None and is_plain(shard[0])
            (on_gpus.setdefault(gpu, []) if is_for_driver else elsewhere).append(shard)
    if on_gpus:
        is_main = threading.current_thread() is threading.main_thread()
        (_read_with_driver if is_main else _read_with_xla)(on_gpus)
    for wave in _waves(elsewhere):
        _read_from_host(wave)


def read_into(array: jax.Array, target: np.ndarray) -> None:
    """Wait for an array of one device, and copy it to the contiguous `target`, with no staging.

    It takes no hold, so the caller must not donate or delete `array` meanwhile. It is safe on any
    thread, releases the GIL, and runs beside programs and uploads.
    """
    is_alike = (target.dtype, target.size) == (array.dtype, array.size)
    if not (is_alike and target.flags.c_contiguous and target.flags.writeable):
        raise ValueError(
            f"{array.dtype}{list(array.shape)} cannot be read into {target.dtype}"
            f"{list(target.shape)}. Give a contiguous, writable target of its size and dtype."
        )
    array.block_until_ready()
    if array.sharding.num_devices > 1 or not (array.size and is_plain(array)):
        download([(array, target.reshape(array.shape))])
        return
    (address,) = one_device_addresses([array])
    if gpu := _gpu_for_driver(array.sharding):
        cuda.read(gpu, [(address, target.nbytes)], target)
    else:
        copy_block(target, cuda.view_at(address, target.shape, target.dtype, array))


def _gpu_for_driver(sharding: Any) -> Any:
    """The GPU from whose memory the driver can read an array of one device, if any."""
    if sharding is None or sharding.memory_kind != DEVICE_MEMORY:
        return None
    (device,) = sharding.device_set
    return device if cuda.is_cuda(device) else None


def _shards(array: Any, sink: Sink) -> Sequence[Shard]:
    """The distinct local shards of `array`."""
    if not sink.size:
        return ()
    if not isinstance(array, jax.Array) or array.sharding.num_devices == 1:
        return ((array, sink),)
    distinct = {str(shard.index): shard for shard in array.addressable_shards}
    return [(shard.data, view(sink, shard.index)) for shard in distinct.values()]


def _waves(shards: Iterable[Shard]) -> Iterator[list[Shard]]:
    wave: list[Shard] = []
    filled = 0
    for shard in shards:
        wave.append(shard)
        filled += shard[1].nbytes
        if filled >= WAVE_BYTES:
            yield wave
            wave.clear()  # Frees this wave's copies before the next wave's are made.
            filled = 0
    if wave:
        yield wave


def _read_from_host(shards: list[Shard]) -> None:
    """For shards that are in host memory already, or that only JAX can read."""
    tasks: list[threads.Task] = []
    share = task_bytes(sum(sink.nbytes for _, sink in shards))
    sources = jax.device_get([_alias(array) for array, _ in shards])
    for source, (_, sink) in zip(sources, shards, strict=True):
        if not isinstance(sink, np.ndarray):
            tasks += [
                functools.partial(view(sink, index).write, view(np.asarray(source), index))
                for index in partition(sink.shape, share // sink.dtype.itemsize)
            ]
        elif sink.nbytes < SMALL:
            sink[...] = source
        else:
            tasks += copy_tasks(sink, source, share)
    threads.TaskGroup(tasks).finish()


def _alias(array: Any) -> Any:
    """Another array on the same buffer, to be read in place of `array`.

    In jax 0.11, an array keeps the NumPy view that was taken of it, and then cannot be donated.
    """
    if not isinstance(array, jax.Array):
        return array
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])


def _read_with_xla(on_gpus: dict[Any, list[Shard]]) -> None:
    for gpu, shards in on_gpus.items():
        pinned = on_device(gpu, PINNED_MEMORY)
        pieces = (piece for shard in shards for piece in _pieces(*shard))
        for wave in _waves(pieces):
            with eval_context():
                wave[:] = [
                    (jax.device_put(array, pinned) if sink.nbytes >= SMALL else array, sink)
                    for array, sink in wave
                ]
            _read_from_host(wave)


def _pieces(array: jax.Array, sink: Sink) -> Iterator[Shard]:
    """Slices of a large array, as XLA keeps all the pinned memory that it has ever used at once.

    `to_numpy` gets one copy of the whole, which a later donation cannot overtake.
    """
    if sink.nbytes <= WAVE_BYTES or (isinstance(sink, np.ndarray) and not _is_direct(sink)):
        yield array, sink
        return
    for index in partition(sink.shape, WAVE_BYTES // sink.dtype.itemsize):
        part = view(sink, index)
        starts = [axis.start for axis in index] + [0] * (array.ndim - len(index))
        yield for_a_transfer(jaxops_slice, array, starts, part.shape), part


@functools.partial(jax.jit, static_argnums=2)
def jaxops_slice(array: jax.Array, starts: list[int], shape: tuple[int, ...]) -> jax.Array:
    """A block of `array`, bit for bit, under a name that explains the program in a profile."""
    block = jax.lax.dynamic_slice(bits(array), starts, shape)
    return jax.lax.bitcast_convert_type(block, array.dtype)


def _is_direct(sink: Sink) -> TypeGuard[np.ndarray]:
    """Whether the GPU can write `sink` itself."""
    return (
        isinstance(sink, np.ndarray)
        and sink.nbytes >= WORTH_PINNING
        and sink.flags.c_contiguous
        and cuda.is_page_locked(sink)
    )


def _read_with_driver(on_gpus: dict[Any, list[Shard]]) -> None:
    with cuda.Hold([array for shards in on_gpus.values() for array, _ in shards]) as hold, POOL:
        tasks: list[threads.Task] = []
        for gpu, shards in on_gpus.items():
            staged = []
            addresses = one_device_addresses([array for array, _ in shards])
            for address, (_, sink) in zip(addresses, shards, strict=True):
                if _is_direct(sink):
                    hold.read(gpu, [(address, sink.nbytes)], sink)
                else:
                    staged.append((address, sink))
            tasks += [functools.partial(_stage, gpu, hold, batch) for batch in _batches(staged)]
        threads.TaskGroup(tasks).finish()


_Span = tuple[int, Sink]  # An address on a GPU, and the sink for the bytes from there on.


def _batches(spans: list[_Span]) -> Iterator[list[_Span]]:
    """The same bytes as `spans`, in batches of one staging buffer each."""
    share = task_bytes(sum([sink.nbytes for _, sink in spans]))
    room = max(min(share + -share % HUGE_PAGE, POOL.limit // threads.THREADS), WORTH_PINNING)
    batch: list[_Span] = []
    filled = 0
    for whole in spans:
        for span in _cut_span(*whole, room) if whole[1].nbytes > room else (whole,):
            nbytes = span[1].nbytes
            # Tiny spans stay together: threads would only fight over the GIL for them.
            if filled + nbytes > (room if nbytes >= WORTH_PINNING else 4 * room):
                yield batch
                batch, filled = [], 0
            batch.append(span)
            filled += nbytes
    if batch:
        yield batch


def _cut_span(address: int, sink: Sink, room: int) -> Iterator[_Span]:
    if isinstance(sink, np.ndarray) and sink.flags.c_contiguous:
        sink = sink.reshape(-1)  # Then no two threads fault on the same huge page.
    for index in partition(sink.shape, room // sink.dtype.itemsize):
        part = view(sink, index)
        yield address, part
        address += part.nbytes


def _stage(gpu: Any, hold: cuda.Hold, spans: list[_Span]) -> None:
    runs = [(address, sink.nbytes) for address, sink in spans]
    staging = POOL.lease(sum([nbytes for _, nbytes in runs]), gpu)
    hold.read(gpu, runs, staging)
    start = 0
    for _, sink in spans:
        values = np.ndarray(sink.shape, sink.dtype, staging, start)
        if isinstance(sink, np.ndarray):
            copy_block(sink, values)
        else:
            sink.write(values)
        start += values.nbytes
