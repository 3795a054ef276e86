"""Find arrays inside an object that is a leaf, where a copy or a save would miss them."""

import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._text.wording import printable
from .leaves import PyTree, has_shape, is_array, path_text
from .problems import Problem

HIDES_ARRAYS = Problem(
    "cannot be looked into, but hold arrays",
    "Keep those arrays in a dict, a dataclass or a pytree, or leave the object out of the tree. "
    "For a torch module pass module.state_dict(), and for a jax.Ref pass ref[...].",
)

# Nothing inside these is the user's data. Types, modules and frames lead to the whole program.
_CLOSED: Any = (
    *(str, bytes, int, float, complex, types.NoneType, np.generic),
    *(type, types.ModuleType, types.FrameType, types.CodeType, *weakref.ProxyTypes),
)
_PLAIN = frozenset({tuple, list, dict, types.FunctionType})  # Quick to rule out.


def hidden_arrays(leaves: Sequence[Any]) -> dict[int, Problem]:
    """A problem for each of `leaves` that hides arrays, by its position."""
    return dict.fromkeys(hiders(leaves, _is_data), HIDES_ARRAYS)


def hiders(leaves: Sequence[Any], sought: Callable[[Any], bool]) -> list[int]:
    """The positions of the leaves that are no arrays, and are or hold something `sought`."""
    suspects = set(filter(_may_hide, set(map(type, leaves))))
    return [
        index
        for index, leaf in enumerate(leaves if suspects else ())
        if type(leaf) in suspects and not has_shape(leaf) and any(map(sought, _contents(leaf)))
    ]


def hides_arrays(leaf: object) -> bool:
    """Whether a leaf that is no array holds one at any depth, or is a `jax.Ref`."""
    return bool(hiders([leaf], _is_data))


def refuse_static_arrays(tree: PyTree, statics: list[tuple[Any, Any]]) -> None:
    """Raise if the static data of a node holds an array. Functions there are code, not data."""

    def holds_arrays(data: object) -> bool:
        return any(map(_is_data, _contents(data, enters_callables=False)))

    if not holds_arrays([data for _, data in statics]):
        return
    node = next(node for node, data in statics if holds_arrays(data))
    entries = jax.tree.leaves_with_path(tree, lambda other: other is node)
    path = next((path_text(keys) for keys, other in entries if other is node), "")
    raise ValueError(
        f"The {type(node).__name__}{f' at {printable(path)}' if path else ''} has an array in a "
        "static field, where it can be neither copied nor saved. Make that field a leaf of the "
        "pytree or, if it is a constant, a tuple of numbers."
    )


def _is_data(part: object) -> bool:
    if isinstance(part, np.ndarray):
        return not part.dtype.hasobject
    return type(part) not in _PLAIN and (isinstance(part, jax.Ref) or is_array(part))


def _contents(root: object, enters_callables: bool = True) -> Iterator[Any]:
    """`root` and all that it holds.

    It follows attributes, slots, items, closures, default arguments and bound methods, but not a
    function's globals or a class's attributes.
    """
    seen, waiting = {id(root): root}, [root]
    while waiting:
        yield (part := waiting.pop())
        for inner in _parts(part) if enters_callables or not callable(part) else ():
            if _is_open(type(inner)) and id(inner) not in seen:
                seen[id(inner)] = inner
                waiting.append(inner)


@functools.lru_cache(maxsize=256)
def _is_open(kind: Any) -> bool:
    return not issubclass(kind, _CLOSED)


@functools.lru_cache(maxsize=256)
def _may_hide(kind: type) -> bool:
    return not issubclass(kind, (*_CLOSED, np.ndarray, jax.Array))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype.hasobject else ()
    library = str(type(value).__module__).partition(".")[0]
    if library in ("jax", "jaxlib", "jaxops", "numpy"):
        # A mesh, an iteration counter and a random generator have arrays for their own use.
        return getattr(value, "__wrapped__", None), *jax.tree.leaves(value)
    return gc.get_referents(value)
