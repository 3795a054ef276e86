"""A value inside a step that a feed may replace."""

import contextvars
import difflib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .._text.warn import warn
from .._tree import Problem, PyTree, format_type, leaf_paths, raise_leaf_errors

Result = TypeVar("Result")

# While an executor traces a step: each name that `feedable` looked for, with the batch's names.
_LOOKUPS: contextvars.ContextVar[dict[str, list[Any]]] = contextvars.ContextVar("lookups")


def feedable(batch: Mapping[str, Any], name: str, value: PyTree) -> PyTree:
    """`batch[name]` if it was fed, and otherwise `value`.

    It is pure, and the choice is made while the step is traced. So under `jit`, whatever only
    `value` needed is not run on the device, and no gradient flows into it. It does not block or
    donate, and the result may share memory with whichever it chose.
    An executor warns of a batch entry that is a near miss of `name`.

    Args:
        batch: The step's batch.
        name: The name under which a replacement may be fed.
        value: What the step computed: an array, or a tree of them.

    Raises:
        ValueError: If the replacement differs from `value` in structure, shape or dtype.

    Examples:
        >>> def step(batch):
        ...     return jaxops.feedable(batch, "h", 2 * batch["x"]) + 1
        >>> print(step({"x": jnp.ones(2)}), step({"x": jnp.ones(2), "h": jnp.zeros(2)}))
        [3. 3.] [1. 1.]
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"feedable needs the batch as a dict, not a {type(batch).__name__}.")
    _LOOKUPS.get({})[name] = list(batch)
    if name not in batch:
        return value
    fed = batch[name]
    structure: Any = jax.tree.structure(value)
    if structure != jax.tree.structure(fed):
        given, needed = (", ".join(leaf_paths({name: tree})) for tree in (fed, value))
        raise ValueError(
            f"The feed has {given}, but the value that it replaces has {needed}. "
            "Feed a tree of the same structure, in the same containers."
        )
    remedy = "Feed the shape and dtype that the step computes."
    pairs = enumerate(zip(jax.tree.leaves(fed), jax.tree.leaves(value), strict=True))
    problems = {
        index: Problem(
            "cannot replace a computed value", remedy, f"needs {format_type(jax.typeof(old))}"
        )
        for index, (new, old) in pairs
        if not _fits(new, old)
    }
    raise_leaf_errors({name: fed}, problems)
    return jax.tree.map(lambda new, old: jnp.asarray(new, jax.typeof(old).dtype), fed, value)


def warn_of_typos(trace: Callable[[], Result], reported: set[str]) -> Result:
    """`trace()`. Warns once of each name in the batch that is much like one `feedable` missed."""
    lookups: dict[str, list[Any]] = {}
    token = _LOOKUPS.set(lookups)
    try:
        result = trace()
    finally:
        _LOOKUPS.reset(token)
    for name, names in lookups.items():
        others = [x for x in names if isinstance(x, str) and x not in lookups and name not in names]
        for other in difflib.get_close_matches(str(name), others, n=1, cutoff=0.8):
            if other not in reported:
                reported.add(other)
                warn(f'The batch has "{other}", which replaces nothing. Did you mean "{name}"?')
    return result


def _fits(new: Any, old: Any) -> bool:
    given, needed = jax.typeof(new), jax.typeof(old)
    # A Python number has no width of its own, so 0.5 may replace a bfloat16.
    dtype = jnp.result_type(new, needed.dtype) if given.weak_type else given.dtype
    return (given.shape, dtype) == (needed.shape, needed.dtype)
