"""`offload` as an optax transform."""

from typing import Any

import jax
import numpy as np
import optax

from .._optax import parameter_numbers, transformation, wrappable
from .._placement import has_pinned_type
from .._text.warn import warn
from .._text.wording import byte_size
from .._tree import PyTree, size_of
from .initial import initial_state
from .pipeline import Pipeline
from .selection import select, types_on_device

_NO_SAVING = (
    "The optimizer needs {} of its state at once, so offload saves no memory on it. The usual "
    "causes are a lax.cond, as in apply_if_finite, and a norm over all of the state. Use "
    "jaxops.stream in place of jax.jit: it takes the optimizer as it is, without offload."
)


def offload(
    optimizer: optax.GradientTransformation, *, mask: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, with its state in pinned host memory and only a little of it on the device.

    The step does not change: jit it, and donate the state. During `update` each parameter's state
    goes up, is used and comes down again, as the backward pass yields its gradient. The state has
    the structure and values of `optimizer`'s own, so either opens the other's checkpoints.

    Outside `jit`, `init` compiles one program and waits for it. `update` is pure, and neither
    blocks nor donates. It warns once if `optimizer` needs many parameters' state at once.
    Parameters and gradients may be pinned too, and each update is in its parameter's memory.

    A very large leaf goes in runs of rows if its update treats each row alone, as Adam's and Lion's
    do. With LAMB or Muon, or on several devices, it goes whole, and the state of about two such
    leaves adds to the peak.

    Under `jit`, take care of these:

    - Donate the state, or XLA pins the new one, up to `XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB`, and
      keeps that memory. Take a step's `out_shardings` from the state's own.
    - Pass the state pinned. A `ParallelExecutor` leaves other state on the device, and XLA refuses
      a very large leaf of it.
    - Pinned state is committed, so with unplaced parameters a step compiles twice. With those, or
      after `init` under `jit` on an Auto mesh, a sharded step fails with "incompatible devices".
    - For annotated parameters on an Auto mesh, make the `nnx.Optimizer` under `jax.set_mesh` and
      `nnx.jit`, and donate the model. Outside `jit`, flax moves the state to the device.

    Args:
        optimizer: Any optax transform. It gets every extra argument of `update`.
        mask: `True` for the parameters whose state to offload: a tree like `params`, a prefix of
            it, or a function from `params` to either. `None` is all. Either way, a leaf of state
            under 1 MiB stays on the device.

    Raises:
        MemoryError: From `init`, if the host has too little memory. It gives the size.

    Examples:
        >>> tx = jaxops.offload(optax.adam(1e-3))
        >>> state = tx.init({"w": jnp.ones((512, 512)), "b": jnp.ones(512)})
        >>> jax.tree.map(lambda leaf: leaf.sharding.memory_kind, state[0].mu)
        {'b': 'device', 'w': 'pinned_host'}
    """
    inner = wrappable(optimizer)
    has_warned = False

    def warn_once(size: int) -> None:
        nonlocal has_warned
        if size and not has_warned:
            has_warned = True
            warn(_NO_SAVING.format(byte_size(size)))

    def init(params: PyTree) -> PyTree:
        return initial_state(inner.init, params, mask)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        def inner_update(fetched: dict[int, jax.Array], updates: PyTree, state: PyTree) -> PyTree:
            given_params, given_extras = _with_leaves((params, extra_args), fetched)
            return inner.update(updates, state, given_params, **given_extras)

        # Of the other arguments, only the pinned leaves are traced. The rest need not be arrays.
        others = enumerate(jax.tree.leaves((params, extra_args)))
        pinned_others = {n: leaf for n, leaf in others if has_pinned_type(leaf)}
        weights = updates if params is None else params
        # Types alone will not do: JAX types a pinned leaf that orbax restored as on the device.
        selected = select(state, weights, mask)
        old_flags = [a or b for a, b in zip(selected, _pinned_flags(state), strict=True)]
        flags = _pinned_flags((pinned_others, updates)) + old_flags
        if not any(flags):
            return inner.update(updates, state, params, **extra_args)

        arguments = pinned_others, updates, state
        trace = jax.make_jaxpr(inner_update, return_shape=True)
        jaxpr, results = trace(*types_on_device(arguments))
        new_updates, new_state = results
        # `apply_updates` needs each update in the memory of its weight.
        update_flags = _pinned_flags(weights if _are_alike(weights, new_updates) else new_updates)
        new_flags = old_flags if _are_alike(new_state, state) else select(new_state, weights, mask)
        leaves, gradients = jax.tree.leaves(arguments), jax.tree.leaves(updates)
        pipeline = Pipeline(jaxpr, leaves, flags, update_flags + new_flags, gradients)
        first = len(flags) - len(old_flags)  # The number of the state's first leaf.
        groups = [[n - first for n in group if n >= first] for group in pipeline.groups()]
        warn_once(_bytes_at_once(groups, state, weights))
        outputs = pipeline.run(jax.tree.leaves(params) if _are_alike(params, new_updates) else ())
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    return transformation(init, update, offload, optimizer=optimizer, mask=mask)


def _bytes_at_once(groups: list[list[int]], state: PyTree, params: PyTree) -> int:
    """The size of those `groups` of leaves that hold the state of several parameters."""
    leaves, owners = jax.tree.leaves(state), parameter_numbers(state, params)
    largest = max(map(np.size, jax.tree.leaves(params)), default=0)

    def is_joint(group: list[int]) -> bool:
        is_flat = any(owners[n] is None and leaves[n].size > largest for n in group)
        return is_flat or len({owners[n] for n in group}) > 1

    return sum(size_of(leaves[n]) for group in filter(is_joint, groups) for n in group)


def _with_leaves(tree: PyTree, replacements: dict[int, jax.Array]) -> PyTree:
    """`tree`, with other leaves at some numbers."""
    if not replacements:
        return tree
    leaves = [replacements.get(n, leaf) for n, leaf in enumerate(jax.tree.leaves(tree))]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _are_alike(tree: PyTree, other: PyTree) -> bool:
    structure: object = jax.tree.structure(tree)
    return structure == jax.tree.structure(other)


def _pinned_flags(tree: PyTree) -> list[bool]:
    return [has_pinned_type(leaf) for leaf in jax.tree.leaves(tree)]
