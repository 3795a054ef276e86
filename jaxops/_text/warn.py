"""A warning that points at the user's line, however deep in a call it arises."""

import functools
import inspect
import warnings

JAX_LIBRARIES = ("jax", "jaxlib", "chex", "equinox", "flax", "haiku", "optax")
# The trainer is an example for users to copy, so its modules count as theirs.
_NOT_USERS = ("jaxops._", *(f"{name}." for name in JAX_LIBRARIES))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_NOT_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """A `RuntimeWarning` for what may recur on every step, from any line."""
    warn(message, RuntimeWarning)
