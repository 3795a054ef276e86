"""Which tensors each leaf of `like` takes, and why any cannot. Only scalars are read here."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._transfer import canonical_dtype
from .._tree import Problem, Refusal, has_shape, is_key, placeable
from .dtypes import DTYPES, cast_for, convert, is_float, is_quantized
from .globs import NameIndex, dotted
from .layout import Box, Layout, Shape, fit
from .leaf_view import LeafView
from .messages import listed, shown
from .names import Entry, NameTable
from .notes import Number, is_noted, plain, restored
from .parts import box_of
from .tensor import StoredTensor

_ACTIVATION_SCALE = re.compile(r"(?<![^.])(input|output|activation|[qkv]|kv)_scale[^.]*$")


@dataclasses.dataclass(frozen=True)
class Source:
    """The tensors of one leaf, the box that it takes of each, and what they become."""

    tensors: tuple[StoredTensor, ...]
    boxes: tuple[Box, ...]
    layout: Layout
    shape: Shape
    dtype: np.dtype

    @classmethod
    def whole(cls, tensor: StoredTensor, dtype: np.dtype) -> "Source":
        box = tuple(map(range, tensor.shape))
        return cls((tensor,), (box,), fit(None, tensor.shape), tensor.shape, dtype)

    def view(self, on_read: Callable[[int], None] = lambda nbytes: None) -> LeafView:
        windows = list(map(StoredTensor.window, self.tensors, self.boxes))
        return LeafView(windows, self.layout, tuple(map(range, self.shape)), self.dtype, on_read)


class Missing(Exception):
    """The file lacks `names`, which `rule` asks for."""

    def __init__(self, names: Sequence[str], rule: str) -> None:
        self.names, self.rule = names, rule


def as_data(leaf: Any) -> Any:
    """The shape and dtype in which an array is stored. A typed PRNG key is stored as its data."""
    leaf = leaf if isinstance(leaf, (np.ndarray, jax.ShapeDtypeStruct)) else placeable(leaf)
    if is_key(leaf):
        return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    return leaf


@dataclasses.dataclass
class Matcher:
    """The contents of a file, and the arguments of `load` that say what becomes of them."""

    path: Path
    tensors: Mapping[str, StoredTensor]  # A tied tensor is under each of its names.
    numbers: Mapping[str, Number]
    table: NameTable
    cast: np.dtype | None

    def __post_init__(self) -> None:
        self.names = NameIndex([*self.tensors, *self.numbers])

    def entry(self, path: str, leaf: Any) -> Entry:
        """Raises `Refusal`, with the stored shape, if the leaf's rule does not suit it."""
        try:
            return self.table.entry(path, tuple(as_data(leaf).shape) if has_shape(leaf) else ())
        except Refusal as refusal:
            problem = refusal.problem
            for name in self.names.spellings(self.table.first_name(path))[:1]:
                if name in self.tensors:
                    detail = f"{problem.detail}; the file has {shown(name)} as {self.tensors[name]}"
                    problem = problem._replace(detail=detail)
            raise Refusal(problem) from None

    def wanted_names(self, paths: Sequence[str], leaf: Any) -> list[str]:
        """The file's names that the leaf would take, whether or not they fit it."""
        names: list[str] = []
        for path in paths:
            try:
                names += self.entry(path, leaf).names
            except Refusal:
                names.append(self.table.first_name(path))
        return [found for name in names for found in self.names.spellings(name)]

    def match(self, path: str, leaf: Any) -> Any:
        """A `Source` for the leaf, or else its value. Raises `Missing` or `Refusal`."""
        first = self.names.spellings(name := self.table.first_name(path))
        if len(first) == 1 and first[0] not in self.tensors:
            return self._from_number(leaf, self.numbers[first[0]])
        if is_noted(leaf) and not first:
            raise Missing([name], "")
        entry = self.entry(path, leaf)
        found = [self.names.spellings(name) for name in entry.names]
        if not all(found):
            raise Missing([x for x, y in zip(entry.names, found, strict=True) if not y], entry.rule)
        if ambiguous := next((names for names in found if len(names) > 1), None):
            cause = f"cannot be told apart from other names in {self.path}"
            raise Refusal(
                Problem(cause, "Give each a rule in names.", f"matches {listed(ambiguous)}")
            )
        if numbers := [name for (name,) in found if name not in self.tensors]:
            raise Missing(numbers, entry.rule)
        tensors = tuple(self.tensors[name] for (name,) in found)
        boxes = tuple(self._box(tensor, entry) for tensor in tensors)
        data = None if is_noted(leaf) else as_data(leaf)
        dtypes = {self._dtype(data, tensor) for tensor in tensors} or {as_data(leaf).dtype}
        if len(dtypes) > 1:
            raise self._other_dtype(tensors[0])
        shape = () if data is None else tuple(data.shape)
        source = Source(tensors, boxes, entry.layout, shape, dtypes.pop())
        if data is None:
            return self._from_number(leaf, source.view().read().item())
        return source

    def _from_number(self, leaf: Any, number: Number) -> Any:
        """A step count may be a Python number in one tree, and an array in another."""
        with contextlib.suppress(OverflowError, TypeError, ValueError):
            return restored(leaf, number) if is_noted(leaf) else _as_scalar(number, as_data(leaf))
        cause = f"cannot hold the number that {self.path} has for them"
        remedy = "Give like a Python number there, or leave them out with skip=."
        raise Refusal(Problem(cause, remedy, shown(repr(number))))

    def _box(self, tensor: StoredTensor, entry: Entry) -> Box:
        wanted = entry.layout.tensor_shape
        if len(tensor.shape) == len(wanted):
            box = box_of(entry.part, tensor.shape)
            if tuple(map(len, box)) == wanted:
                return box
        cause = f"cannot be loaded from {self.path}, as the shapes differ"
        detail = f"the file has {tensor}"
        if entry.rule:
            cause = f"{cause} under {entry.rule}"
            detail += f" as {shown(tensor.name)}, and the rule needs [{','.join(map(str, wanted))}]"
        remedy = "Build the model with the file's sizes, or give a jaxops.Stored the layout."
        raise Refusal(Problem(cause, remedy, detail))

    def _dtype(self, data: Any, tensor: StoredTensor) -> np.dtype:
        """What the tensor becomes for a leaf `as_data`, or for a Python number, which is `None`."""
        if tensor.code not in DTYPES:
            raise Refusal(unsupported(tensor))
        stored = tensor.dtype
        if data is None:
            return stored
        wanted = np.dtype(data.dtype)
        if is_float(stored) and is_float(wanted):
            return canonical_dtype(cast_for(stored, self.cast, wanted))
        if canonical_dtype(wanted) != canonical_dtype(stored):
            raise self._other_dtype(tensor)
        return canonical_dtype(stored)

    def _other_dtype(self, tensor: StoredTensor) -> Refusal:
        cause = f"cannot be loaded from {self.path}, as the dtypes differ"
        remedy = "Give like the file's dtypes. Only floating-point tensors are cast."
        return Refusal(Problem(cause, remedy, f"the file has {tensor}"))


def _as_scalar(number: Number, like: Any) -> np.ndarray:
    """Raises `TypeError` or `Overflow` if an array such as `like` cannot hold `number`."""
    result, value = np.empty((), canonical_dtype(like.dtype)), np.asarray(plain(number))
    if is_float(result.dtype):
        value = value.astype(float, casting="same_kind")
    widest = np.dtype(np.int64) if result.dtype.kind in "iu" else result.dtype
    if like.shape != () or not (is_float(widest) or np.can_cast(value.dtype, widest, "same_kind")):
        raise TypeError(number)
    convert(value, result)
    return result


def unsupported(tensor: StoredTensor) -> Problem:
    return Problem(
        "cannot be loaded, as JAX cannot put the file's dtype on a device",
        "Get the weights in another dtype, or leave them out with skip=.",
        f"{tensor.file.name} holds {shown(tensor.name)} as {shown(tensor.code)}",
    )


def unscaled(sources: Mapping[int, Source], unread: Sequence[str]) -> dict[int, Problem]:
    """A problem for each leaf that would widen quantized weights, whose scale stays in the file."""
    scales = {
        dotted(name).rpartition(".")[0]: name
        for name in unread
        if "scale" in name and not _ACTIVATION_SCALE.search(dotted(name))
    }
    problems = {}
    for index, source in sources.items() if scales else ():
        for tensor in source.tensors:
            name = dotted(tensor.name)
            scale = scales.get(name.rpartition(".")[0]) or scales.get(name)
            if scale and is_quantized(tensor.dtype) and source.dtype != tensor.dtype:
                problems[index] = Problem(
                    "cannot be widened without their scales",
                    "Give like the file's dtype for them, and a leaf for each scale.",
                    f"the file has {tensor}, and {shown(scale)}",
                )
    return problems
