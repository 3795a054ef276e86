"""Change JAX's settings for one call, and keep the caller's through a Ctrl-C.

A Ctrl-C inside the `__enter__` or `__exit__` of JAX's context manager leaves the change in force,
so that all later arrays silently have 64 bits, say. Each `keep_` block sets the present value, and
so undoes such a change when it ends: `with keep_mesh(), jax.set_mesh(None):`. If it is interrupted
itself, no value changes. The two cannot be one context manager, which would have the same flaw.

`jax.disable_jit` and `jax.transfer_guard` are generators, which end when the traceback is dropped.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from .compat import eval_context, setting

Result = TypeVar("Result")


def keep_mesh() -> AbstractContextManager[None]:
    return jax.set_mesh(jax.sharding.get_mesh())


def concrete_mesh() -> Mesh | None:
    """What `jax.set_mesh` has set, if any. JAX does not tell inside a named axis of a map."""
    if jax.sharding.get_abstract_mesh().empty:
        return None
    try:
        with eval_context():
            mesh = jax.sharding.get_mesh()
    except ValueError:
        return None
    return None if mesh.empty else mesh


def without_mesh(call: Callable[[], Result]) -> Result:
    """Run `call` outside the ambient mesh, which refuses work on any other devices."""
    if concrete_mesh() is None:
        return call()
    with keep_mesh(), jax.set_mesh(None):
        return call()


def checks_values() -> bool:
    return setting("debug_nans") or setting("debug_infs")


def without_value_checks(call: Callable[[], Result]) -> Result:
    """Run `call` past `jax_debug_nans` and `jax_debug_infs`: a copy makes no value of its own."""
    nans, infs = setting("debug_nans"), setting("debug_infs")
    if not (nans or infs):
        return call()
    keep_nans, keep_infs = jax.debug_nans(nans), jax.debug_infs(infs)
    with keep_nans, keep_infs, jax.debug_nans(False), jax.debug_infs(False):
        return call()


def for_a_transfer(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)` at once, with dtypes as they are, past the mesh, guard and value checks."""
    with (
        eval_context(),
        keep_upload_guard(),
        jax.transfer_guard_host_to_device("allow"),
        keep_x64(),
        jax.enable_x64(True),
    ):
        return without_mesh(lambda: without_value_checks(lambda: function(*args)))


def keep_x64() -> AbstractContextManager[None]:
    return jax.enable_x64(setting("enable_x64"))


def keep_upload_guard() -> AbstractContextManager[None]:
    return jax.transfer_guard_host_to_device(setting("transfer_guard_host_to_device"))
