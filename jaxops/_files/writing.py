"""Write safetensors files from start to end, in waves of a bounded size.

While one wave is written the next is gathered, and while one file is synced the next is written.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._transfer import LazySink, TaskGroup, download, partition
from .._tree import Flat
from .dtypes import FLOAT4, pack_float4
from .gathering import Gatherer
from .layout import Box
from .outputs import Output

_WAVE_BYTES = 2**26
_ALIGNMENT = 8


class File(NamedTuple):
    header: bytes
    outputs: Sequence[Output]


class _Background:
    """Runs one task at a time, beside the caller."""

    def __init__(self) -> None:
        self._job: TaskGroup | None = None

    def start(self, task: Callable[[], object]) -> None:
        self.wait()
        self._job = TaskGroup([task], caller_is_busy=True)

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.finish()


def write_files(files: Mapping[Path, File], flat: Flat, on_write: Callable[[int], None]) -> None:
    """Returns once all are on the disk. `on_write` is told the bytes of tensors as they go."""
    gatherer, writer, syncer = Gatherer(flat), _Background(), _Background()
    buffers = [np.empty(_WAVE_BYTES, np.uint8) for _ in range(2)]  # Untouched pages cost nothing.
    with contextlib.ExitStack() as stack:
        for path, (header, outputs) in files.items():
            file = stack.enter_context(path.open("xb"))
            stack.callback(syncer.wait)  # After an error too, no task outlives its file.
            stack.callback(writer.wait)
            file.write(header)
            for wave in _waves(outputs):
                buffers.reverse()
                blocks = _gather(gatherer, wave, buffers[0])
                writer.start(functools.partial(_write, file, blocks, on_write))
            writer.wait()
            syncer.start(functools.partial(sync_and_close, file))


def sync_and_close(file: BinaryIO) -> None:
    """Some file systems report a failed write only here, and only to the descriptor that wrote."""
    file.flush()
    os.fsync(file.fileno())
    file.close()


def _waves(outputs: Sequence[Output]) -> Iterator[list[tuple[Output, Box, int]]]:
    """The blocks of each wave, in the order of the file, each with its place in the buffer."""
    wave: list[tuple[Output, Box, int]] = []
    filled = 0
    for output in filter(lambda output: math.prod(output.shape), outputs):
        whole = tuple(map(range, output.shape))
        for index in partition(output.shape, _WAVE_BYTES // output.dtype.itemsize):
            block = *map(range.__getitem__, whole, index), *whole[len(index) :]
            nbytes = math.prod(map(len, block)) * output.dtype.itemsize
            if filled + nbytes > _WAVE_BYTES:
                yield wave
                wave, filled = [], 0
            wave.append((output, block, filled))
            filled += nbytes + -nbytes % _ALIGNMENT
    yield wave


def _gather(
    gatherer: Gatherer, wave: list[tuple[Output, Box, int]], buffer: np.ndarray
) -> list[np.ndarray]:
    blocks = []
    pairs: list[tuple[Any, LazySink]] = []
    for output, block, start in wave:
        blocks.append(np.ndarray(tuple(map(len, block)), output.dtype, buffer, start))
        pairs += gatherer.pairs(output, block, blocks[-1])
    download(pairs)
    return blocks


def _write(file: BinaryIO, blocks: list[np.ndarray], on_write: Callable[[int], None]) -> None:
    for block in blocks:
        values = block.reshape(-1)
        data = pack_float4(values) if block.dtype == FLOAT4 else values.view(np.uint8)
        on_write(file.write(data.data))
