"""When WeightScale fires and by how much: its three settings, checked."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.compat import is_tracer
from .._tree import format_type, is_native
from .arithmetic import Factor
from .int64 import (
    INT64_MAX,
    Integer,
    IterationLike,
    Words,
    as_integer,
    dither_at,
    due_since,
    host_integer,
    is_due,
    saturate_to_int32,
    to_words,
)
from .rounding import NEAREST_IS_ACCURATE, is_narrow, is_near_one

Scale: TypeAlias = jax.typing.ArrayLike | Callable[[jax.Array], jax.typing.ArrayLike]

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# A schedule is read for this many missed firings, at once: a loop would make a GPU wait for the
# host on every step. Beyond that, each reading stands for a run of neighbouring firings.
_SCHEDULE_READINGS = 1024
_ROUNDED_SCALE = (
    "scale is a {}, whose few bits turn a number such as 0.999 into 1. Give it as a float32. Under "
    "optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
)


@dataclasses.dataclass(frozen=True)
class FiringRule:
    """The settings. Each is a Python number, unless it is traced or is a schedule."""

    stepsize: Integer
    upper_bound: Integer
    scale: Scale

    def fires(self, iteration: Integer) -> bool | jax.Array:
        """Whether to scale on `iteration`: a `bool` if the host can tell, with no device work."""
        stepsize, bound = self.stepsize, self.upper_bound
        if not (isinstance(stepsize, int) and isinstance(bound, int)):
            return is_due(to_words(iteration), to_words(stepsize), to_words(bound))
        if not isinstance(iteration, int):
            return _is_due_with(stepsize, bound)(iteration.words)
        n = iteration + 1
        return n % stepsize == 0 and n < bound

    def factor(self, iteration: Integer) -> Factor:
        """What to multiply by if `iteration` fires."""
        scale = self.scale
        value = _read(scale, saturate_to_int32(to_words(iteration))) if callable(scale) else scale
        return Factor(value, self._dither(iteration))

    def catch_up(self, expected: Integer, iteration: Integer) -> tuple[jax.Array, Factor]:
        """Whether any iteration from `expected` to `iteration` fires, and their joint factor."""
        scale = self.scale
        words = map(to_words, (expected, iteration, self.stepsize, self.upper_bound))
        slots = np.arange(_SCHEDULE_READINGS, dtype=np.int32) if callable(scale) else np.int32(0)
        iterations, counts = due_since(*words, slots)
        if not callable(scale):
            scales = scale
        elif is_tracer(counts):
            scales = jax.vmap(functools.partial(_read, scale))(iterations)
        else:  # Outside `jit`, a schedule may branch in Python.
            counts = counts[: max(1, np.count_nonzero(counts))]
            scales = jnp.array([_read(scale, each) for each in iterations[: counts.size]])
        fires, value = _joint_scale(scales, counts)
        mildest = abs(scale) if isinstance(scale, float) else None
        return fires, Factor(value, self._dither(iteration), mildest)

    def check_traced_scale(self) -> None:
        """Refuse a traced scale that may have been rounded to 1."""
        if isinstance(self.scale, jax.Array) and _is_narrow_float(self.scale):
            raise TypeError(_ROUNDED_SCALE.format(self.scale.dtype))

    def _dither(self, iteration: Integer) -> jax.Array:
        return dither_at(to_words(iteration), to_words(self.stepsize))


def _read(schedule: Callable[[jax.Array], Any], iteration: jax.Array) -> float | jax.Array:
    return _real_number(schedule(iteration), "scale(iteration)")


@jax.jit
def _joint_scale(scales: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether anything fires, and the product of `scales ** counts`. One firing is exact."""
    scales = scales.astype(float)
    powers = abs(scales) ** jnp.maximum(counts, 1).astype(float)
    powers = jnp.where((scales < 0) & (counts % 2 == 1), -powers, powers)
    powers = jnp.where(counts == 0, 1, jnp.where(counts == 1, scales, powers))
    return (counts > 0).any(), powers.prod()


@functools.lru_cache(maxsize=256)
def _is_due_with(stepsize: int, bound: int) -> Callable[[Words], jax.Array]:
    """`is_due` with its settings compiled in, so that an eager call need not upload them."""
    return jax.jit(lambda words: is_due(words, to_words(stepsize), to_words(bound)))


def make_rule(
    stepsize: IterationLike, upper_bound_iter: IterationLike | None, scale: Scale
) -> FiringRule:
    """Check the settings, as far as they are not traced."""
    period = _integer_setting(stepsize, "stepsize")
    if isinstance(period, int) and period <= 0:
        raise ValueError(
            f"stepsize must be a positive integer, but is {period}. It is the number of "
            "iterations from one firing to the next; to turn scaling off, use scale=1."
        )
    bound = INT64_MAX if upper_bound_iter is None else upper_bound_iter
    if isinstance(scale, jax.Array) and not is_tracer(scale):
        scale = np.asarray(scale)
        if _is_narrow_float(scale) and is_near_one(scale, scale.dtype, NEAREST_IS_ACCURATE).any():
            raise TypeError(_ROUNDED_SCALE.format(scale.dtype))
    return FiringRule(
        period,
        _integer_setting(bound, "upper_bound_iter"),
        scale if callable(scale) else _real_number(scale, "scale"),
    )


def _is_narrow_float(array: jax.Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating) and is_narrow(array.dtype)


def _integer_setting(value: IterationLike, name: str) -> Integer:
    return (as_integer if is_tracer(value) else host_integer)(value, name)


def _real_number(value: Any, name: str) -> float | jax.Array:
    if is_native(value):
        if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise TypeError(f"{name} must be a real number, not {format_type(value)}.")
        if value.size != 1:
            raise ValueError(
                f"{name} must be one number, not {format_type(value)}. Use jax.vmap for a sweep."
            )
        if isinstance(value, jax.Array):
            return value.reshape(())
        value = value.item()
    elif isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a real number or an optax schedule, not {value!r}.")
    if not abs(value) <= _FLOAT32_MAX:
        raise ValueError(
            f"{name} must be finite in float32, but is {value}: the first firing would ruin "
            "every weight. Use a number such as 0.9."
        )
    return float(value)
