"""Keeps the processes of `jax.distributed` in step, and compares what they must have in common."""

import collections
import functools
import hashlib
import json
import threading
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from .._jax.compat import eval_context
from .._jax.settings import without_mesh
from .._placement import parts
from .._report import doing
from .._text.wording import printable
from .._tree import Problem, PyTree, format_type, is_key, leaf_paths, raise_leaf_errors

FEED_THREAD = "jaxops-feed"  # It never votes: its collectives would cross with the step's.

_READY, _ENDED, _FAILED = range(3)
_MODULUS = 2**31
_MOST_LINES = 20


class Fact(NamedTuple):
    """Something that several processes must say alike."""

    value: str
    holders: tuple[int, ...] = ()  # Those processes, in order. Empty for all.


class Votes(NamedTuple):
    """What the processes said."""

    ended: list[int]  # The processes that have no batch.
    rows: dict[int, int]  # By process, as are the sizes.
    sizes: dict[int, int]
    has_new_call: bool


class Hosts:
    """The processes that own `devices`. All must cast the same votes in the same order.

    Put whatever may fail before a vote in `with hosts:`. If it does fail, that casts the vote, so
    that the others raise instead of waiting. Within one process the block does nothing.
    """

    def __init__(self, devices: Iterable[Any] = ()) -> None:
        ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
        owners = [device.process_index for device in ordered]
        self.processes = sorted(set(owners))
        self.are_several = len(self.processes) > 1
        if self.are_several:
            line = Mesh(np.array(ordered), ("device",))
            self._first_devices = [owners.index(process) for process in self.processes]
            self._one_each = NamedSharding(line, PartitionSpec("device"))
            self._gather = jax.jit(jaxops_agree, out_shardings=NamedSharding(line, PartitionSpec()))

    def __enter__(self) -> None:
        if self.are_several and threading.current_thread().name == FEED_THREAD:
            raise ValueError(
                "A feed that spans processes cannot be a reader, or the source of another feed: "
                "read from a thread, its collectives would cross with the step's. Give the loader "
                "itself, or pass each batch to run()."
            )

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error is not None and self.are_several and not hasattr(error, "_all_hosts_stopped"):
            self._exchange(np.array([_FAILED, 0, 0, 0, 0], np.int32))
            _stopping_all(error)

    def vote(
        self, facts: Mapping[str, Fact] | None, rows: int = 0, size: int = 0, is_new: bool = False
    ) -> Votes:
        """One collective. `facts` is `None` in a process whose data has ended.

        All raise if any process has failed, or if none has ended and their facts differ.
        """
        own = [_ENDED if facts is None else _READY, rows, size, is_new, self._balance(facts or {})]
        statuses, *counts, new_calls, balances = self._exchange(np.array(own, np.int32)).T.tolist()
        failed, ended = (
            [process for process, x in zip(self.processes, statuses, strict=True) if x == status]
            for status in (_FAILED, _ENDED)
        )
        if failed:
            message = (
                f"The batch or the call of {name_processes(failed)} failed or was refused, so "
                "every process stops here. That process's own error says why."
            )
            raise _stopping_all(RuntimeError(message))
        if not ended and sum(balances) % _MODULUS:
            raise _stopping_all(ValueError(self._differences(facts or {})))
        all_rows, sizes = (dict(zip(self.processes, x, strict=True)) for x in counts)
        return Votes(ended, all_rows, sizes, any(new_calls))

    def confirm(self) -> None:
        """Vote that nothing has failed since the last vote, if there are several processes."""
        if self.are_several:
            self.vote({})

    def share(self, data: bytes) -> dict[int, bytes]:
        """The `data` of every process. It must directly follow a vote."""
        lengths = self._exchange(np.array([len(data)], np.int32))[:, 0].tolist()
        width = 1 << max(*lengths, 1024).bit_length()  # Each width compiles.
        rows = self._exchange(np.frombuffer(data.ljust(width), np.uint8))
        entries = zip(self.processes, rows, lengths, strict=True)
        return {process: row[:length].tobytes() for process, row, length in entries}

    def _balance(self, facts: Mapping[str, Fact]) -> int:
        """A number such that those of all processes add up to zero if their facts agree.

        Each holder of a fact adds its digest, except the first, which subtracts its digest once
        for each of the others.
        """
        total = 0
        for name, (value, holders) in facts.items():
            first, *others = holders or self.processes
            digest = hashlib.blake2b(ascii((name, value)).encode(), digest_size=4).digest()
            total += int.from_bytes(digest) * (-len(others) if first == jax.process_index() else 1)
        return total % _MODULUS

    def _differences(self, facts: Mapping[str, Fact]) -> str:
        shared = self.share(json.dumps(dict(facts)).encode())
        said = {process: json.loads(text) for process, text in shared.items()}
        names = {name: x[1] or self.processes for own in said.values() for name, x in own.items()}
        lines, differing = [], set()
        for name, holders in names.items():
            values = {process: said[process].get(name, ["nothing"])[0] for process in holders}
            base = jax.process_index() if jax.process_index() in holders else holders[0]
            if others := [process for process in holders if values[process] != values[base]]:
                pair = (f"{values[process]} in process {process}" for process in (base, others[0]))
                lines.append(printable(f"  {name or '(root)'}: {', but '.join(pair)}"))
                differing.update(others)
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES:,} more"]
        remedy = (
            "Give every process the same names, dtypes and row shapes, and the same value for all "
            "that is not split between processes. Seed the state and its keys alike."
        )
        title = f"The data of {name_processes(sorted(differing))} differs:"
        return "\n".join([title, *lines, remedy])

    def _exchange(self, own: np.ndarray) -> np.ndarray:
        """A row from each process."""

        def gather() -> np.ndarray:
            shape = self._one_each.num_devices, own.size
            rows = jax.make_array_from_callback(shape, self._one_each, lambda _: own[None])
            return np.asarray(self._gather(rows))[self._first_devices]

        with doing("device"), jax.transfer_guard("allow"):
            return without_mesh(gather)


def jaxops_agree(votes: jax.Array) -> jax.Array:
    """The vote's program, under the name that it has in a profile."""
    return votes


def check_replicas(
    tree: PyTree,
    arrays: list[Any],
    targets: Mapping[int, Sharding],
    problems: Mapping[int, Problem],
) -> None:
    """Raise in all processes if any gives other data for a global sharding, or has `problems`."""
    spread = {
        index: to
        for index, to in sorted(targets.items())
        if 0 < len(to.addressable_devices) < to.num_devices
        and getattr(arrays[index], "is_fully_addressable", True)
    }
    # What a loader copies on the feed's thread is compared by the feed's own vote.
    if not spread or threading.current_thread().name == FEED_THREAD:
        return
    hosts, paths = Hosts(set().union(*(to.device_set for to in spread.values()))), leaf_paths(tree)
    with eval_context(), hosts:
        raise_leaf_errors(tree, problems)
        hosts.vote({paths[index]: value_fact(arrays[index]) for index in spread})


def name_processes(processes: Iterable[int]) -> str:
    return " and ".join(f"process {number}" for number in processes)


def value_fact(array: Any) -> Fact:
    """The type and the value, or its checksum, of an array that this process has whole."""
    data = without_mesh(lambda: jax.random.key_data(array)) if is_key(array) else array
    data = np.asarray(jax.device_get(data))
    if not data.ndim:
        return Fact(f"{format_type(array)} {data}")
    checksum = zlib.crc32(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
    return Fact(f"{format_type(array)} of checksum {checksum:08x}")


def replica_facts(path: str, array: jax.Array, sharding: Sharding) -> dict[str, Fact]:
    """A fact for each shard of `array` that, under `sharding`, another process holds too."""
    shared = _shared_blocks(sharding)
    return {
        f"{path}{block}": Fact(value_fact(shard.data).value, holders)
        for shard in (array.addressable_shards if shared else ())
        if shard.device in shared
        for block, holders in [shared[shard.device]]
    }


@functools.lru_cache(maxsize=256)
def blocks_of(sharding: Sharding) -> dict[Any, tuple[int, ...]]:
    """For each device, which block of an array it holds, counted along each split axis."""
    grid = tuple(parts(sharding, axis) for axis in range(len(getattr(sharding, "spec", ()))))
    indices = sharding.devices_indices_map(grid)
    return {device: tuple(part.start or 0 for part in index) for device, index in indices.items()}


@functools.lru_cache(maxsize=256)
def _shared_blocks(sharding: Sharding) -> dict[Any, tuple[str, tuple[int, ...]]]:
    """One own device for each block that several processes hold, with its name and its holders."""
    holders, own = collections.defaultdict(set), {}
    for device, block in blocks_of(sharding).items():
        holders[block].add(device.process_index)
        if device.process_index == jax.process_index():
            own[block] = device
    return {
        device: (f", shard {list(block)}" if len(holders) > 1 else "", (*sorted(holders[block]),))
        for block, device in own.items()
        if len(holders[block]) > 1
    }


def _stopping_all(error: BaseException) -> BaseException:
    """`error`, marked as one for which every process raises, so that no block votes on it again."""
    vars(error)["_all_hosts_stopped"] = True
    return error
