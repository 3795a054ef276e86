"""The tensors that `save` will write, and why any leaf cannot be saved. Nothing is read here."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._copy import read_problems
from .._jax.compat import is_tracer
from .._tree import Flat, Problem, Refusal, has_shape, same_arrays
from .dtypes import DTYPE_CODES, FLOAT4, cast_for
from .headers import METADATA_KEY, MOST_AXES
from .layout import Box, Shape
from .matching import as_data
from .messages import listed, raise_problems, shown
from .names import Entry, NameTable
from .notes import Notes, hidden_state, is_noted, leaf_names
from .parts import box_of, joined_shape, whole_part

_ABSTRACT = Problem("cannot be saved without values", "Save the arrays that they stand for.")
_NO_SUCH_DTYPE = Problem(
    "cannot be saved, as safetensors has no such dtype",
    "Cast them to another, or leave them out of the tree.",
)
_ODD_FLOAT4 = Problem(
    "cannot be saved with two values in each byte", "Make the size of their last axis even."
)
_TOO_MANY_AXES = Problem(f"cannot be saved with more than {MOST_AXES} axes", "Reshape them.")
_NAME_TAKEN = Problem(
    f"cannot be saved, as the name is that of another leaf, or is {METADATA_KEY}",
    'Give each its own name. Without a rule in names=, that is its path, joined by ".".',
)
_NO_WHOLE = Problem(
    "cannot be joined, as their parts leave a gap, overlap or differ in dtype",
    "Give every value of the tensor to one leaf, and all of them one dtype.",
)


class Contribution(NamedTuple):
    """What one leaf gives to one tensor."""

    leaf: int  # Its position in the tree.
    entry: Entry
    number: int  # Of the tensor among those of the leaf.
    dtype: np.dtype  # As it is stored.


@dataclasses.dataclass
class Output:
    """A tensor to write."""

    shape: Shape
    dtype: np.dtype
    pieces: Sequence[tuple[Contribution, Box]]


def plan_outputs(
    flat: Flat, table: NameTable, cast: np.dtype | None
) -> tuple[dict[str, Output], Notes]:
    """The tensors by name, each leaf's together, and the rest of what is to be stored."""
    paths, problems = leaf_names(flat), hidden_state(flat.leaves)
    notes = Notes({}, {})
    claims = collections.defaultdict(list)  # By name, the leaves that are not stored as a tensor.
    # By array, the leaf at each of its paths, and how that path would store it.
    entries = collections.defaultdict[int, list[tuple[int, Entry]]](list)
    dtypes = {}
    for index, (leaf, first) in enumerate(zip(flat.leaves, same_arrays(flat.leaves), strict=True)):
        try:
            if is_noted(leaf):
                notes.numbers[name := table.first_name(paths[index][0])] = leaf
                claims[name].append(index)
            elif has_shape(leaf):
                shape, dtypes[first] = _stored_type(leaf, paths[index][0], cast)
                entries[first] += [(index, table.entry(path, shape)) for path in paths[index]]
        except Refusal as refusal:
            problems[index] = refusal.problem
    pieces = collections.defaultdict(list)
    for first, alike in entries.items():
        kept, ties = _untie(alike) if len(alike) > 1 else (alike, {})
        for index, entry in kept:
            for number, name in enumerate(entry.names):
                pieces[name].append(Contribution(index, entry, number, dtypes[first]))
        for name, (index, target) in ties.items():
            notes.ties[name] = target
            claims[name].append(index)
    outputs = {}
    for name in dict.fromkeys([*pieces, *claims]):
        try:
            if name == METADATA_KEY or len(claims[name]) + bool(pieces[name]) > 1:
                raise Refusal(_NAME_TAKEN._replace(detail=shown(name)))
            if pieces[name]:
                outputs[name] = _joined(name, pieces[name])
        except Refusal as refusal:
            for index in claims[name] + [piece.leaf for piece in pieces[name]]:
                problems.setdefault(index, refusal.problem)
    raise_problems(flat, problems)
    arrays = {piece.leaf for parts in pieces.values() for piece in parts}
    table.refuse_misspelt_rules(paths, arrays, is_loading=False)
    return outputs, notes


def _stored_type(leaf: Any, path: str, cast: np.dtype | None) -> tuple[Shape, np.dtype]:
    if is_tracer(leaf):
        raise TypeError(
            f"{shown(path) or 'The array'} is traced, so it has no value yet. "
            "Call save outside jit, vmap and grad."
        )
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise Refusal(_ABSTRACT)
    for problem in read_problems([leaf], [0]).values():
        raise Refusal(problem)
    data = as_data(leaf)
    dtype = data.dtype if data.dtype.isnative else data.dtype.newbyteorder()
    if (dtype := cast_for(dtype, cast, dtype)) not in DTYPE_CODES:
        raise Refusal(_NO_SUCH_DTYPE._replace(detail=f"as {dtype}" * (dtype is cast)))
    return tuple(data.shape), dtype


def _is_whole(entry: Entry) -> bool:
    return entry.part == whole_part(None, len(entry.part))


def _untie(
    alike: list[tuple[int, Entry]],
) -> tuple[list[tuple[int, Entry]], dict[str, tuple[int, str]]]:
    """Which entries of one array to write, and the written name that each other name stands for.

    The earliest rule gives the name. Another layout or a part is a tensor of its own, unless the
    leaf is a variable that has both paths, and so will take either.
    """
    kept: list[tuple[int, Entry]] = []
    ties: dict[str, tuple[int, str]] = {}
    for index, entry in sorted(alike, key=lambda pair: pair[1].rank):
        # Two paths that are spelt alike by accident are an error, whatever they hold.
        is_clash = not entry.rule and any(entry == other for _, other in kept)
        wholes = [x for x in kept if _is_whole(entry) and _is_whole(x[1]) and not is_clash]
        if twin := next((other for _, other in wholes if other.layout == entry.layout), None):
            pairs = zip(entry.names, twin.names, strict=True)
            ties |= {name: (index, target) for name, target in pairs if name != target}
        elif all(index != other for other, _ in wholes):
            kept.append((index, entry))
    return kept, ties


def _joined(name: str, pieces: Sequence[Contribution]) -> Output:
    entries, dtype = [piece.entry for piece in pieces], pieces[0].dtype
    shape: Shape | None = entries[0].layout.tensor_shape
    if not all(map(_is_whole, entries)):
        shape = joined_shape([(entry.part, entry.layout.tensor_shape) for entry in entries])
    elif len(pieces) > 1:
        rules = listed(sorted({entry.rule for entry in entries} - {""}))
        raise Refusal(_NAME_TAKEN._replace(detail=shown(name) + (rules and f", by {rules}")))
    if shape is None or any(piece.dtype != dtype for piece in pieces):
        parts = [f"{list(entry.layout.tensor_shape)} by {entry.rule}" for entry in entries]
        raise Refusal(_NO_WHOLE._replace(detail=f"{shown(name)} gets {listed(parts)}"))
    if len(shape) > MOST_AXES:
        raise Refusal(_TOO_MANY_AXES)
    if dtype == FLOAT4 and (not shape or shape[-1] % 2):
        raise Refusal(_ODD_FLOAT4)
    return Output(shape, dtype, [(piece, box_of(piece.entry.part, shape)) for piece in pieces])
