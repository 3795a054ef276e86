"""What `save` keeps in a header's metadata, so that the tensors stay those that others expect.

That is the Python numbers and counters of a tree, and the further names of tied tensors.
"""

import copy
import enum
import functools
import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._tree import (
    Flat,
    Problem,
    PyTree,
    flatten,
    has_shape,
    hidden_arrays,
    hiders,
    is_data,
    leaf_paths,
    with_every_path,
)
from .._weight_scale import IterationCounter

_NUMBERS, _TIES = "jaxops.numbers", "jaxops.ties"
_HIDES_COUNTER = Problem(
    "cannot be looked into, but hold an IterationCounter",
    "Keep the counter in a dict, a dataclass or a pytree, or leave the object out of the tree.",
)

Number = int | float | complex | Fraction | Decimal | IterationCounter


def is_noted(leaf: Any) -> bool:
    """Whether `leaf` is a Python number or a counter, which goes in the notes."""
    return _is_noted_type(leaf.__class__)


@functools.lru_cache(maxsize=256)
def _is_noted_type(kind: type) -> bool:
    return issubclass(kind, Number) and not issubclass(kind, np.generic)  # float64 is a float too.


def flatten_stored(tree: PyTree, is_saved: bool = False) -> Flat:
    """The leaves of `tree`, also from containers that hold only numbers.

    The static fields of a tree that `is_saved` must hold no array and no counter.
    """
    return flatten(
        tree,
        wanted=lambda leaf: has_shape(leaf) or is_noted(leaf),
        not_static=(lambda part: is_data(part) or _is_counter(part)) if is_saved else None,
    )


def _is_counter(part: object) -> bool:
    return isinstance(part, IterationCounter)


def hidden_state(leaves: Sequence[Any]) -> dict[int, Problem]:
    """A problem for each leaf that hides arrays or counters, which a file would lack."""
    found = hiders(leaves, _is_counter)
    others = [index for index in found if not is_noted(leaves[index])]
    return dict.fromkeys(others, _HIDES_COUNTER) | hidden_arrays(leaves)


def leaf_names(flat: Flat) -> list[list[str]]:
    """Every path of each leaf, joined by dots. A slash within a key stays."""
    tree, positions = with_every_path(flat.tree)
    paths = leaf_paths(tree, separator=".")
    return [[paths[position] for position in group] for group in positions]


class Notes(NamedTuple):
    numbers: dict[str, Number]
    ties: dict[str, str]  # From a name that has no tensor to the one that has its values.

    def as_metadata(self) -> dict[str, str]:
        notes = {_NUMBERS: self.numbers, _TIES: self.ties}
        return {key: json.dumps(note, default=_encode) for key, note in notes.items() if note}


def without_notes(metadata: Mapping[str, str]) -> dict[str, str]:
    """Metadata that was copied from another file must not bring that file's numbers along."""
    return {key: text for key, text in metadata.items() if key not in (_NUMBERS, _TIES)}


def read_notes(metadata: Mapping[str, str], path: Path) -> Notes:
    try:
        numbers, ties = (json.loads(metadata.get(key, "{}")) for key in (_NUMBERS, _TIES))
        return Notes(
            {name: _decode(value) for name, value in numbers.items()},
            {name: str(target) for name, target in ties.items()},
        )
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise ValueError(
            f"{path} has damaged metadata under {_NUMBERS} or {_TIES}. Download or save it again."
        ) from None


def _encode(number: Number) -> dict[str, Any]:
    if isinstance(number, IterationCounter):
        return {"counter": number.value}
    if isinstance(number, Fraction):
        return {"fraction": number.as_integer_ratio()}
    if isinstance(number, Decimal):
        return {"decimal": str(number)}
    return {"complex": [number.real, number.imag]}


def _decode(value: object) -> Number:
    match value:
        case {"counter": int(start)}:
            return IterationCounter(start)
        case {"complex": [real, imaginary]}:
            return complex(real, imaginary)
        case {"fraction": [int(numerator), int(denominator)]}:
            return Fraction(numerator, denominator)
        case {"decimal": str(text)}:
            return Decimal(text)
        case int() | float():
            return value
    raise ValueError(value)


def plain(number: Number) -> Any:
    return number.value if isinstance(number, IterationCounter) else number


def restored(like: object, number: Any) -> Any:
    """`number` in the place of `like`, whose placement a counter keeps, and whose type an enum."""
    if isinstance(like, IterationCounter):
        counter = copy.copy(like)
        counter.value = plain(number)
        return counter
    return type(like)(number) if isinstance(like, enum.Enum) else number
