"""Every use of a part of JAX that its compatibility page says may go.

Each part is looked up when it is first needed. So if JAX drops one, `import jaxops` still works,
and the feature that needs it says what is missing.
"""

import functools
import pkgutil
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import jax


@functools.cache
def _lookup(name: str, purpose: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise RuntimeError(
            f"To {purpose}, jaxops needs {name}, which jax {jax.__version__} does not have. "
            "Upgrade jaxops, or install an earlier jax."
        ) from None


def is_tracer(value: object) -> bool:
    return isinstance(value, _lookup("jax.core.Tracer", "tell traced arrays from concrete ones"))


def eval_context() -> AbstractContextManager[None]:
    """Inside it, operations run at once, whatever transformation is active outside."""
    return _lookup("jax.core.eval_context", "tell whether a transformation is active")()


def interpreter(name: str) -> ModuleType:
    """The module of `jax.interpreters` that holds a transformation's rules."""
    return _lookup(f"jax.interpreters.{name}", "copy under vmap or grad")


def open_jaxpr(closed: Any) -> Any:
    """The jaxpr inside a closed one. Anything else, such as an open jaxpr, is returned as it is."""
    return getattr(closed, "jaxpr", closed)


def node_parts(node: object) -> tuple[Iterable[Any], Any] | None:
    """The children and the static data of a node, or `None` for a leaf, with no recursion."""
    return _lookup("jax.tree_util.default_registry.flatten_one_level", "walk a tree")(node)


def producer(value: object) -> Any:
    """The equation that made `value` in the trace being recorded, with `in_tracers`, or `None`."""
    purpose = "order offloaded state by the backward pass"
    if not isinstance(value, _lookup("jax.interpreters.partial_eval.DynamicJaxprTracer", purpose)):
        return None
    _lookup("jax.interpreters.partial_eval.DynamicJaxprTracer.parent", purpose)
    return value.parent


def setting(name: str) -> Any:
    """This thread's value of a setting, by the name of its context manager in `jax`."""
    return _setting(name).value


@functools.cache
def _setting(name: str) -> Any:
    _lookup(f"jax.{name}.value", "follow JAX's settings")
    return getattr(jax, name)


def trace_settings() -> Hashable:
    """All of this thread's settings for which `jit` would trace a function again."""
    return _lookup("jax._src.config.trace_context", "tell when a plan is out of date")()
