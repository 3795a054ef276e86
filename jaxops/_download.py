"""Device arrays to NumPy arrays in ordinary memory.

From an NVIDIA GPU, each thread reads a few MiB into pinned staging memory and copies them on to
the result, so the link and the page faults of the result overlap. Nothing is compiled.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from . import _cuda, _workers
from ._blocks import MIB, SMALL, aligned_empty, copy_block, copy_tasks, cut, fills_its_bytes, view
from ._placement import DEVICE_MEMORY
from ._pool import POOL, WORTH_PINNING

_TASK_BYTES = 4 * MIB
_LEAST_TASK_BYTES = 2 * MIB  # One huge page of the result.

_Span = tuple[
    _cuda.Located, int, np.ndarray
]  # A shard, a byte offset into it, and where that goes.


def download(arrays: Sequence[Any]) -> list[np.ndarray]:
    """Writable copies of `arrays`, all of whose data must be on this host. Waits for them."""
    jax.block_until_ready(arrays)
    results = [_empty_like(array) for array in arrays]
    direct: dict[Any, list[tuple[_cuda.Located, np.ndarray]]] = collections.defaultdict(list)
    indirect = []
    for array, result in zip(arrays, results, strict=True):
        for shard, target in _shards(array, result):
            if device := _readable_on(shard):
                direct[device].append((_cuda.Located(shard), target))
            else:
                indirect.append((shard, target))
    tasks = _host_tasks(indirect) if indirect else []
    for device, shards in direct.items():
        tasks += [functools.partial(_read, device, spans) for spans in _batches(shards)]
    with POOL:
        _workers.Job(tasks).finish()
    return results


def _empty_like(array: Any) -> np.ndarray:
    if array.nbytes < SMALL:
        return np.empty(array.shape, array.dtype)
    return aligned_empty(array.nbytes).view(array.dtype).reshape(array.shape)


def _shards(array: Any, result: np.ndarray) -> Sequence[tuple[Any, np.ndarray]]:
    """Each distinct shard of `array`, with its part of `result`."""
    if not result.size:
        return ()
    if not isinstance(array, jax.Array) or array.sharding.num_devices == 1:
        return ((array, result),)
    distinct = {str(shard.index): shard for shard in array.addressable_shards}
    return [(shard.data, view(result, shard.index)) for shard in distinct.values()]


def _readable_on(shard: Any) -> Any:
    """The GPU whose memory holds `shard` byte for byte as NumPy would, or `None`."""
    if not isinstance(shard, jax.Array) or not fills_its_bytes(shard.dtype):
        return None
    device = _gpu_of(shard.sharding)
    if device and shard.ndim > 1:
        layout = shard.format.layout  # type: ignore[attr-defined]
        if layout.tiling or layout.major_to_minor != tuple(range(shard.ndim)):
            return None
    return device


@functools.lru_cache(maxsize=64)
def _gpu_of(sharding: Sharding) -> Any:
    (device,) = sharding.device_set
    return device if _cuda.drives(device) and sharding.memory_kind == DEVICE_MEMORY else None


def _host_tasks(shards: list[tuple[Any, np.ndarray]]) -> list[_workers.Task]:
    """For shards that are in host memory already, or that only JAX can read."""
    tasks = []
    sources = jax.device_get([shard for shard, _ in shards])
    for source, (_, target) in zip(sources, shards, strict=True):
        if target.nbytes < SMALL:
            target[...] = source
        else:
            tasks += copy_tasks(target, source)
    return tasks


def _batches(shards: list[tuple[_cuda.Located, np.ndarray]]) -> Iterator[list[_Span]]:
    """Spans that cover `shards`, in batches of one staging buffer each."""
    total = sum(target.nbytes for _, target in shards)
    share = min(max(total // _workers.THREADS, _LEAST_TASK_BYTES), _TASK_BYTES)
    room = max(min(share, POOL.limit // _workers.THREADS), WORTH_PINNING)
    batch: list[_Span] = []
    filled = 0
    for shard, target in shards:
        if target.nbytes <= room:
            spans = [(shard, 0, target)]
        else:
            blocks = cut(target.shape, room // target.itemsize)
            offsets = np.ravel_multi_index(tuple(zip(*blocks.starts, strict=True)), target.shape)
            pairs = zip(offsets.tolist(), blocks.of(target), strict=True)
            spans = [(shard, offset * target.itemsize, block) for offset, block in pairs]
        for span in spans:
            # Tiny spans stay together: threads would only fight over the GIL for them.
            if filled + span[2].nbytes > (room if span[2].nbytes >= WORTH_PINNING else 4 * room):
                yield batch
                batch, filled = [], 0
            batch.append(span)
            filled += span[2].nbytes
    yield batch


def _read(device: Any, spans: list[_Span]) -> None:
    staging = POOL.lease(sum(target.nbytes for _, _, target in spans), device)
    _cuda.read(device, spans, staging)
    start = 0
    for _, _, target in spans:
        copy_block(target, np.ndarray(target.shape, target.dtype, staging, start))
        start += target.nbytes
