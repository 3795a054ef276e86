"""Take over the memory of donated leaves."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from .._jax.addresses import shard_addresses
from .._jax.handles import alias, refill
from .._jax.pinned_arrays import pinned_array
from .._jax.settings import without_value_checks
from .._transfer import host_views, new_pinned, require_host_memory
from .._tree import Problem, is_key

_SHARED = Problem(
    "cannot be donated while another leaf has the same memory",
    "Give each its own memory, with jaxops.copy, or keep a tied weight in one leaf.",
)


def shared_leaves(
    leaves: Sequence[Any], donated: Collection[int], by_address: bool
) -> dict[int, Problem]:
    """A problem for each donated leaf whose memory another leaf has. An address takes a wait."""
    owners: dict[Hashable, int] = {}
    problems: dict[int, Problem] = {}
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            has_address = by_address and leaf.size and not is_key(leaf)
            name = (
                (leaf.sharding.memory_kind, *shard_addresses(leaf)[:1]) if has_address else id(leaf)
            )
            first = owners.setdefault(name, number)
            if first != number and (first in donated or number in donated):
                problems |= {first: _SHARED, number: _SHARED}
    return problems


def take_over(arrays: Sequence[jax.Array], take: Callable[..., Any]) -> list[jax.Array]:
    """Pinned arrays with the values of `arrays`, which only we can see. Those are deleted.

    `take` donates its argument to a program that returns it. JAX then knows what we cannot: whether
    NumPy still views the memory, in which case the result needs other memory.
    """
    if (together := _unless_viewed(take, list(arrays))) is not None:
        return together
    taken: list[jax.Array] = []
    try:
        for array in arrays:
            taken.append(_take_one(array))
    except BaseException:
        for old, new in zip(arrays, taken, strict=False):
            refill(old, new)
        raise
    return taken


def _unless_viewed(take: Callable[..., Any], arrays: Any) -> Any:
    """`take(arrays)`, or `None` if a GPU refuses to donate memory that NumPy views."""
    try:
        return jax.block_until_ready(without_value_checks(lambda: take(arrays)))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "external reference" not in str(error):
            raise
        return None


def _take_one(array: jax.Array) -> jax.Array:
    if (taken := _unless_viewed(donating_identity(array.sharding), array)) is not None:
        return taken
    remedy = "Read pinned arrays with jaxops.to_numpy, since np.asarray keeps their memory."
    require_host_memory(array.nbytes, "A copy of a donated array that NumPy views", remedy)
    copy = new_pinned(array.shape, array.dtype, array.sharding, array.weak_type)
    for target, source in zip(host_views(copy), host_views(array), strict=True):
        np.copyto(target, source)
    alias(array).delete()
    return copy


def donating_identity(shardings: Any) -> Callable[..., Any]:
    return jax.jit(_identity, out_shardings=shardings, donate_argnums=0)


def _identity(arrays: Any) -> Any:
    return arrays


def with_weak_type(array: jax.Array, weak_type: bool) -> jax.Array:
    """The memory of a pinned array, as a result that promotes as `jit`'s would."""
    if array.weak_type == weak_type:
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return pinned_array(array.shape, array.dtype, array.sharding, shards, weak_type)
