"""An iteration counter that lives on the host."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from .._jax.settings import keep_mesh, keep_upload_guard
from .._jax.tracing import is_transformed
from .._placement import Target, describe_sharding, resolve
from .._tree import raise_leaf_errors
from .int64 import INT64_MAX, Iteration, host_integer, host_words

# Iterations in one upload. A larger block costs less for each, but takes longer to compile.
_BLOCK = 64


class IterationCounter:
    """Counts iterations on the host, exactly over int64, as Caffe2's `Iter` does.

    `next(counter)` advances, and gives an opaque pytree to pass to a step as `iteration`. It never
    blocks on a result or reads from a device. Iterations are uploaded a block at a time, so a step
    does not pay for a host argument. Each has its own buffer, which the step may donate. Call it
    outside `jit`: inside, it would advance only once, so it raises.

    A plain integer serves less well: `jit` refuses a Python integer from `2**31` on and wraps an
    `np.int64`, and `eqx.filter_jit` compiles again for each integer.

    Args:
        start: The first iteration. To resume, give the `value` that was saved.
        to: A placement or a policy to commit each iteration to. `None` leaves them uncommitted,
            which suits any step, also on several processes. Naming a step's mesh saves a broadcast
            on each call. A copy of the counter keeps this placement, and a pickle does not.

    Examples:
        >>> counter = jaxops.IterationCounter(8)
        >>> step = jax.jit(lambda w, i: jaxops.apply_weight_scale(w, i, stepsize=10, scale=0.5))
        >>> print(step(1.0, next(counter)), step(1.0, next(counter)))
        1.0 0.5
        >>> counter
        IterationCounter(10)
    """

    def __init__(self, start: int = 0, to: Target | None = None) -> None:
        self._value = host_integer(start, "start")
        self._sharding = None if to is None else _resolve(to)
        self._uploaded: list[jax.Array] = []  # The iterations from `value` on, in reverse.

    @property
    def value(self) -> int:
        """The next iteration. A checkpoint stores this; assign to it to jump."""
        return self._value

    @value.setter
    def value(self, value: int) -> None:
        self._value = host_integer(value, "value")
        self._uploaded = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Iteration:
        iteration = self._peek()
        self._uploaded.pop()
        self._value += 1
        return iteration

    def _peek(self) -> Iteration:
        if is_transformed():
            raise RuntimeError(
                "next(counter) was called inside jit or another JAX transformation, where every "
                "call would see the same iteration. Call it outside, and pass the result in."
            )
        if not self._uploaded:
            self._uploaded = self._upload()
        return Iteration(self._uploaded[-1], known=self._value)

    def _upload(self) -> list[jax.Array]:
        count = min(_BLOCK, INT64_MAX + 1 - self._value)
        if count == 0:
            raise OverflowError("The counter has passed 2**63 - 1, the last iteration.")
        block = host_words(np.arange(_BLOCK, dtype=np.int64) + self._value)
        # An ambient mesh would commit the block, and a transfer guard would refuse this upload.
        with (
            keep_mesh(),
            jax.set_mesh(None),
            keep_upload_guard(),
            jax.transfer_guard_host_to_device("allow"),
        ):
            return list(reversed(_splitter(self._sharding)(block)[:count]))

    def __copy__(self) -> Self:
        return type(self)(self._value, self._sharding)

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        return {"start": self._value, "to": None}  # As for an array, a pickle names no devices.

    def __setstate__(self, state: dict[str, Any]) -> None:
        IterationCounter.__init__(self, **state)

    def __repr__(self) -> str:
        to = "" if self._sharding is None else f", to={describe_sharding(self._sharding)}"
        return f"IterationCounter({self._value}{to})"


def take_counters(arguments: dict[str, Any]) -> set[IterationCounter]:
    """Replace each counter with its next iteration, and return the counters, not yet advanced."""
    counters = set()
    for name, value in arguments.items():
        if isinstance(value, IterationCounter):
            arguments[name] = value._peek()
            counters.add(value)
    return counters


def _resolve(to: Target) -> Sharding:
    """Place an iteration as if it were a scalar, so that no spec can split its words."""
    scalar = jax.ShapeDtypeStruct((), np.uint32)
    tree = {"iteration": scalar}
    (sharding,), problems = resolve(to, tree, [scalar])
    raise_leaf_errors(tree, problems)
    return sharding


@functools.lru_cache(maxsize=64)
def _splitter(sharding: Sharding | None) -> Callable[[np.ndarray], tuple[jax.Array, ...]]:
    return jax.jit(jnp.unstack, out_shardings=sharding)
