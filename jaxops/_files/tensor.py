"""A tensor in a file, and reads of any strided part of it.

The reads are `preadv` calls. A mapped file would kill the process with SIGBUS if it shrank.
"""

import dataclasses
import functools
import io
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .dtypes import DTYPES, FLOAT4, Overflow, convert, unpack_float4
from .layout import Box, Shape
from .messages import shown

_SCRATCH_BYTES = 2**20  # The most that a thread holds in order to cast it or to pick from it.
_WIDE_GAP_BYTES = 2**15  # Reading through a narrower gap is quicker than one more system call.


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """One entry of a file's header."""

    name: str
    file: io.FileIO
    offset: int  # In bytes, from the start of the file.
    shape: Shape
    code: str  # The format's name for its dtype.

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.code]

    def __str__(self) -> str:
        return f"{DTYPES.get(self.code, shown(self.code))}[{','.join(map(str, self.shape))}]"

    def window(self, box: Box) -> "Window":
        return Window(self, *_geometry(self.shape, box))

    def read(self, firsts: Sequence[int], runs: np.ndarray) -> None:
        """Fill each row of the contiguous `runs`, from the element that `firsts` gives it on."""
        if self.dtype == FLOAT4:
            for first, run in zip(firsts, runs, strict=True):
                packed = np.empty((first + run.size + 1) // 2 - first // 2, np.uint8)
                self._read_bytes(first // 2, packed.data)
                run[:] = unpack_float4(packed)[first % 2 :][: run.size]
        else:
            for first, run in zip(firsts, runs.view(np.uint8), strict=True):
                self._read_bytes(first * runs.itemsize, run.data)

    def _read_bytes(self, start: int, buffer: memoryview) -> None:
        done = 0
        while done < len(buffer):
            try:
                count = os.preadv(self.file.fileno(), [buffer[done:]], self.offset + start + done)
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.file.name) from None
            if not count:
                raise OSError(
                    f"{self.file.name} shrank while '{shown(self.name)}' was being read from it. "
                    "Wait for the program that writes it, and load it again."
                )
            done += count


@functools.lru_cache(maxsize=1024)
def _geometry(shape: Shape, box: Box) -> tuple[int, Shape, tuple[int, ...]]:
    """The first element, the shape and the strides of a box in a tensor of `shape`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(box))]
    first = sum(span.start * stride for span, stride in zip(box, strides, strict=True))
    steps = tuple(span.step * stride for span, stride in zip(box, strides, strict=True))
    return first, tuple(map(len, box)), steps


class Window(NamedTuple):
    """A strided part of a stored tensor. Its axes are in the order of the file."""

    tensor: StoredTensor
    first: int  # The number of its first element in the tensor.
    shape: Shape
    strides: tuple[int, ...]  # In elements.

    @property
    def has_gaps(self) -> bool:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return last + 1 != math.prod(self.shape)

    def read_into(self, target: np.ndarray) -> None:
        """Fill `target`, which may have any strides and another dtype."""
        stored = self.tensor.dtype
        firsts, length, strides = self._runs()
        size = len(firsts) * length
        if size == target.size and stored == target.dtype and target.flags.c_contiguous:
            self.tensor.read(firsts, target.reshape(-1, length))
        elif size * stored.itemsize <= _SCRATCH_BYTES or size == 1:
            runs = np.empty((len(firsts), length), stored)
            self.tensor.read(firsts, runs)
            strides = [stride * stored.itemsize for stride in strides]
            self._convert(np.ndarray(self.shape, stored, runs, strides=strides), target)
        else:
            axis = next(axis for axis, size in enumerate(self.shape) if size > 1)
            middle = self.shape[axis] // 2
            for start, stop in (0, middle), (middle, self.shape[axis]):
                half = target[(*[slice(None)] * axis, slice(start, stop))]
                first = self.first + start * self.strides[axis]
                self._replace(first=first, shape=half.shape).read_into(half)

    def _runs(self) -> tuple[list[int], int, list[int]]:
        """The runs of stored elements that cover the window, with the narrow gaps left in.

        Returns the first element of each run, their length, and the strides of the window within
        the runs laid end to end.
        """
        firsts, length, strides = [self.first], 1, [0] * len(self.shape)
        for axis, size in reversed(list(enumerate(self.shape))):
            stride = self.strides[axis]
            if (stride - length) * self.tensor.dtype.itemsize < _WIDE_GAP_BYTES:
                strides[axis] = stride
                length += (size - 1) * stride
            else:
                strides[axis] = len(firsts) * length
                firsts = [first + row * stride for row in range(size) for first in firsts]
        return firsts, length, strides

    def _convert(self, values: np.ndarray, target: np.ndarray) -> None:
        try:
            convert(values, target)
        except Overflow as overflow:
            is_narrowed = (values.itemsize, target.itemsize) == (8, 4)
            remedy = (
                'Set jax.config.update("jax_enable_x64", True).'
                if is_narrowed
                else "Load it in a wider dtype: like can give each leaf its own."
            )
            raise ValueError(
                f"'{shown(self.tensor.name)}' in {self.tensor.file.name} {overflow}. {remedy}"
            ) from None
