"""Ask JAX where an array's bytes are, or to keep them there, one thread at a time."""

import operator
import threading
from collections.abc import Sequence

import jax

# Two threads that ask JAX for one array's buffer at once corrupt the array. The lock is reentrant,
# or a signal handler that saves a checkpoint would wait for the thread that it has interrupted.
_asking = threading.RLock()


def hold_buffers(arrays: Sequence[jax.Array]) -> list[object]:
    """Wait for arrays of one device each. Their memory stays as it is while the result lives.

    Holding an array does not hold its buffer, but a DLPack export does. While the export lasts, a
    GPU refuses to donate the array.
    """
    for array in arrays:
        array.block_until_ready()
    with _asking:
        # Not a comprehension, whose frame a traceback would keep with the exports made so far.
        return list(map(operator.methodcaller("__dlpack__"), arrays))


def one_device_addresses(arrays: Sequence[jax.Array]) -> list[int]:
    """The address of each of `arrays`. It is good until the array is donated or deleted."""
    with _asking:
        return [array.unsafe_buffer_pointer() for array in arrays]


def shard_addresses(array: jax.Array) -> list[int]:
    """The address of each of `array.addressable_shards`."""
    if array.sharding.num_devices == 1:  # Making the list of shards takes several times as long.
        return one_device_addresses([array])
    return one_device_addresses([shard.data for shard in array.addressable_shards])


def buffer_addresses(array: jax.Array) -> list[tuple[jax.Device, int]]:
    """The device and address of each local shard, or none if `array` was donated or deleted.

    Nothing holds the buffers, so these are for comparing and never for reading.
    """
    with _asking:
        try:
            shards = array.addressable_shards
            return [(shard.device, shard.data.unsafe_buffer_pointer()) for shard in shards]
        except RuntimeError:
            if array.is_deleted():
                return []
            raise
