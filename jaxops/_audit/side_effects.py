"""Undo what tracing a step does to the objects that the step reaches by itself.

A function that stores its result, as in `self.w = ...`, stores a tracer. And `nnx.jit` empties a
model in order to update it, and only then finds that a trace may not update that model.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .._jax.compat import is_tracer
from .._jax.nnx_updates import refilled
from .._text.source import is_installed
from .closures import free_variables

_MOST_ENTRIES = 10_000  # A longer container holds data, so the walk does not go on to its entries.
_ENDS = types.CodeType, types.FrameType, types.TracebackType, jax.Array
_MAY_BE_UNTRACKED = dict, contextvars.ContextVar  # By the collector, although they matter here.
_ABSENT = object()


@contextlib.contextmanager
def undone(roots: Any, only_on_error: bool) -> Iterator[None]:
    """Refill the emptied NNX objects, and take back the tracers stored in reach of `roots`.

    Other changes stay, since another thread may have made them.
    """
    repairs = [repair for value in _reachable(roots) for repair in _repairs(value)]
    try:
        with refilled():
            yield
        if only_on_error:
            repairs.clear()
    finally:
        for repair in repairs:
            repair()


def _reachable(roots: Any) -> Iterator[Any]:
    found, seen = [roots], {id(roots)}
    for value in found:
        yield value
        for child in _children(value):
            if id(child) not in seen and (gc.is_tracked(child) or type(child) in _MAY_BE_UNTRACKED):
                seen.add(id(child))
                found.append(child)


def _children(value: Any) -> list[Any]:
    """What `value` refers to, but not a library's globals. No code of `value` is run."""
    kind = type(value)
    if kind is types.FunctionType:
        named = [x for _, x in free_variables(value)] if _is_users(value.__globals__) else []
        if "globals" in value.__code__.co_names and _is_users(value.__globals__):
            named.append(value.__globals__)
        return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if issubclass(kind, types.ModuleType):
        return list(_attributes(value).values()) if _is_users(_attributes(value)) else []
    if issubclass(kind, type):
        is_users = _is_users(_attributes(sys.modules.get(value.__module__)))
        return [*vars(value).values(), *value.__bases__] if is_users else []
    if kind is weakref.ref:
        return [value()]
    if kind is contextvars.ContextVar:
        return [value.get(None)]
    if kind in weakref.ProxyTypes:
        with contextlib.suppress(AttributeError, ReferenceError):
            return [value.__repr__.__self__]  # Only a bound method gives a proxy's object away.
    if issubclass(kind, _ENDS):
        return []
    children = gc.get_referents(value)
    return children if len(children) <= _MOST_ENTRIES else []


def _is_users(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")  # A notebook has none.
    return (
        not is_installed(file)
        if file
        else getattr(namespace.get("__spec__"), "origin", None) is None
    )


def _attributes(value: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _repairs(value: Any) -> Iterator[Callable[[], None]]:
    """Functions that put `value` back as it is now."""
    kind = type(value)
    if kind is types.FunctionType:
        if _is_users(value.__globals__):
            yield functools.partial(_restore_entries, value.__globals__, dict(value.__globals__))
    elif kind is types.CellType:
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield functools.partial(_restore_attribute, value, "cell_contents", value.cell_contents)
    elif issubclass(kind, dict):
        yield functools.partial(_restore_entries, value, dict.copy(value))
    elif kind in (list, collections.deque):
        yield functools.partial(_restore_items, value, value.copy())
    elif not issubclass(kind, (type, *_ENDS)):
        yield functools.partial(_restore_entries, _attributes(value), dict(_attributes(value)))
        for name in (name for base in kind.__mro__ for name in vars(base).get("__slots__", ())):
            with contextlib.suppress(AttributeError):
                old = object.__getattribute__(value, name)
                yield functools.partial(_restore_attribute, value, name, old)


def _restore_entries(entries: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key, value in dict.copy(entries).items():
        if _became_traced(before.get(key, _ABSENT), value):
            if key in before:
                entries[key] = before[key]
            else:
                del entries[key]


def _restore_items(items: Any, before: Any) -> None:
    olds = itertools.chain(before, itertools.repeat(_ABSENT))
    changed = list(itertools.compress(items, map(operator.is_not, items, olds)))
    if any(_became_traced(_ABSENT, item) for item in changed):
        items.clear()
        items.extend(before)


def _restore_attribute(owner: Any, name: str, before: Any) -> None:
    if _became_traced(before, getattr(owner, name, before)):
        object.__setattr__(owner, name, before)


def _became_traced(before: Any, after: Any) -> bool:
    return after is not before and any(map(is_tracer, _reachable(after)))
