"""Under `jax_debug_nans`, say which lines of the step a NaN came from."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from .._graph import line_of
from .._jax.settings import checks_values

_MOST_LINES = 12


def naming_lines(program: Callable[..., Any], equations: Sequence[JaxprEqn]) -> Callable[..., Any]:
    """`program`, which runs `equations`. JAX cannot run it again op by op, as it does a `jit`."""
    if not checks_values():
        return program

    def checked(*arrays: Any) -> Any:
        try:
            return program(*arrays)
        except Exception as error:
            # JAX's own class is private, and is no subclass of Python's.
            if not type(error).__name__.endswith("FloatingPointError"):
                raise
        lines = list(dict.fromkeys(filter(None, map(line_of, equations))))
        shown = [*lines[:_MOST_LINES], *["..."] * (len(lines) > _MOST_LINES)]
        raise FloatingPointError(
            "\n  ".join(["A NaN or an infinity is among the results of these lines:", *shown])
        )

    return checked
