"""What the equation of a `jax.jit` call says of that call. JAX does not promise its parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


class JitCall(NamedTuple):
    """Each sequence but the last lines up with the operands of the equation."""

    jaxpr: Any  # Closed.
    names: Sequence[str]
    donated: Sequence[bool]
    in_shardings: Sequence[Any]
    out_shardings: Sequence[Any]


def jit_call(equation: Any) -> JitCall | None:
    """`None` for an equation of any other primitive."""
    if equation.primitive.name != "jit":
        return None
    params = equation.params
    try:
        names = params["jaxpr"].jaxpr.debug_info.arg_names or [""] * len(equation.invars)
        shardings = params["in_shardings"], params["out_shardings"]
        return JitCall(params["jaxpr"], names, params["donated_invars"], *shardings)
    except (KeyError, AttributeError) as error:
        raise RuntimeError(
            f"To audit a step, jaxops reads jit's parameters, which jax {jax.__version__} has "
            f"changed ({error}). Upgrade jaxops, or install an earlier jax."
        ) from None
