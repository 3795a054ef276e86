"""Find arrays inside an object that is a leaf, where a copy or a save would miss them."""

import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from .._text.wording import printable
from .leaves import PyTree, has_shape, is_array, path_text
from .nodes import Container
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
# A mesh, an iteration counter and a random generator have arrays for their own use.
_LIBRARIES = "jax", "jaxlib", "jaxops", "numpy"

Sought = Callable[[Any], bool]  # It is asked only about arrays, and objects of `_LIBRARIES`.


def hidden_arrays(leaves: Sequence[Any]) -> dict[int, Problem]:
    """A problem for each of `leaves` that hides arrays, by its position."""
    return dict.fromkeys(hiders(leaves, is_data), HIDES_ARRAYS)


def hiders(leaves: Sequence[Any], sought: Sought) -> list[int]:
    """The positions of the leaves that are no arrays, and are or hold something `sought`."""
    suspects = set(filter(_may_hide, set(map(type, leaves))))
    return [
        index
        for index, leaf in enumerate(leaves if suspects else ())
        if type(leaf) in suspects and not has_shape(leaf) and _holds(leaf, sought)
    ]


def hides_arrays(leaf: object) -> bool:
    """Whether a leaf that is no array holds one at any depth, or is a `jax.Ref`."""
    return bool(hiders([leaf], is_data))


def is_data(part: object) -> bool:
    """Whether `part` is an array of anything but objects, or a `jax.Ref`."""
    if isinstance(part, np.ndarray):
        return not part.dtype.hasobject
    return isinstance(part, jax.Ref) or is_array(part)


def refuse_static(tree: PyTree, statics: list[tuple[Any, Any]], sought: Sought) -> None:
    """Raise if the static data of a node holds something `sought`, other than in a function."""
    if not _holds([data for _, data in statics], sought, enters_callables=False):
        return
    node = next(node for node, data in statics if _holds(data, sought, enters_callables=False))
    entries = jax.tree.leaves_with_path(tree, lambda other: other is node)
    path = next((path_text(keys) for keys, other in entries if other is node), "")
    kind = node.layout.kind if isinstance(node, Container) else type(node)
    raise ValueError(
        f"The {kind.__name__}{f' at {printable(path)}' if path else ''} has an array or a counter "
        "in a static field, where it would be left behind. Make that field a leaf of the pytree, "
        "or keep it beside the object. Write a constant as a tuple of numbers."
    )


def _holds(root: object, sought: Sought, enters_callables: bool = True) -> bool:
    """Whether `root` is or holds something `sought`. It goes level by level, mostly in bulk.

    It follows attributes, slots, items, closures, default arguments and bound methods, but not a
    function's globals or a class's attributes.
    """
    seen: dict[int, Any] = {}
    level = [root]
    while level:
        kinds = {kind for kind in set(map(type, level)) if _is_entered(kind, enters_callables)}
        fresh = {id(x): x for x in level if type(x) in kinds and id(x) not in seen}
        seen |= fresh
        special = set(filter(_is_special, kinds))
        level = gc.get_referents(*[x for x in fresh.values() if type(x) not in special])
        for part in [x for x in fresh.values() if type(x) in special] if special else ():
            if sought(part):
                return True
            level += _parts(part)
    return False


@functools.lru_cache(maxsize=256)
def _may_hide(kind: Any) -> bool:
    return not issubclass(kind, (*_CLOSED, np.ndarray, jax.Array))


@functools.lru_cache(maxsize=256)
def _is_entered(kind: Any, enters_callables: bool) -> bool:
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return not issubclass(kind, _CLOSED) and (enters_callables or not is_callable)


@functools.lru_cache(maxsize=256)
def _is_special(kind: Any) -> bool:
    """Whether it may be sought, or has other parts than those that the collector sees."""
    is_array_or_function = hasattr(kind, "__array__") or kind is types.FunctionType
    return is_array_or_function or any(map(_is_of_a_library, kind.__mro__))


def _is_of_a_library(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _LIBRARIES


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype.hasobject else ()
    if _is_of_a_library(type(value)):
        return getattr(value, "__wrapped__", None), *jax.tree.leaves(value)
    return gc.get_referents(value)
