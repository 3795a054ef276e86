"""How much device memory a call may use."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

UNLIMITED = 2**60
_ROW = 2**21
# Shares of the free memory. JAX's allocator leaves holes, and its model in heap.py is not exact.
_AIM, _POOL = 0.9, 0.96


class Budget(NamedTuple):
    """Bytes on each device.

    Attributes:
        capacity: A call that needs more is refused.
        aim: The most that a plan holds, unless it cannot do with that.
        pool: The room for that and the holes in it, or `None` if the allocator makes no holes.
    """

    capacity: int
    aim: int
    pool: int | None


def budget_for(device_memory: int, whole: Sharding, argument_bytes: int | None) -> Budget:
    """`argument_bytes` are on the device already, or `None` for arguments that are only shapes."""
    free = free_device_memory(whole)
    if argument_bytes is not None:
        device_memory, free = _agreed(device_memory, whole), _agreed(free + argument_bytes, whole)
    elif device_memory < UNLIMITED:  # The plan may be meant for another machine.
        free = UNLIMITED
    pool = int(_POOL * free) if _counts(whole) else None
    return Budget(min(device_memory, free), min(device_memory, int(_AIM * free)), pool)


def free_device_memory(whole: Sharding) -> int:
    """What JAX may still allocate on the fullest of this process's devices."""
    free = (count["bytes_limit"] - count["bytes_in_use"] for count in _counts(whole))
    return min(free, default=UNLIMITED)


def largest_free_block(whole: Sharding) -> int:
    """The largest array for which every device is sure to have room, if its allocator tells."""
    blocks = (
        max(count.get("largest_free_block_bytes", 0), _room_to_grow(count))
        for count in _counts(whole)
    )
    return min(filter(None, blocks), default=UNLIMITED)


def grow_pool(nbytes: int, whole: Sharding) -> None:
    """Without preallocation JAX's pool grows in regions that never merge, so grow it in one."""
    growth = min(map(_room_to_grow, _counts(whole)), default=0)
    free = [count.get("largest_free_block_bytes", 0) for count in _counts(whole)]
    if (rows := min(nbytes, growth) // _ROW) > 1 + min(free, default=0) // _ROW:
        jnp.zeros((rows - 1, _ROW), jnp.uint8, device=whole).block_until_ready()


def _counts(whole: Sharding) -> list[dict[str, int]]:
    devices: Sequence[Any] = list(whole.addressable_devices)
    return [count for d in devices if "bytes_limit" in (count := d.memory_stats() or {})]


def _room_to_grow(count: dict[str, int]) -> int:
    return count["bytes_limit"] - count.get("pool_bytes", count["bytes_limit"])


def _agreed(nbytes: int, whole: Sharding) -> int:
    """The least `nbytes` of any process, so that all of them make the same plan."""
    if whole.is_fully_addressable:
        return nbytes
    halves = np.array(divmod(nbytes, 2**31), np.uint32)  # JAX would narrow an int64.
    return min(
        int(high) * 2**31 + int(low) for high, low in multihost_utils.process_allgather(halves)
    )
