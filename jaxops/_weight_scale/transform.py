"""WeightScale as an optax transform."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from .._jax.compat import is_tracer
from .._optax import Mask, read_mask, transformation, wrappable
from .._placement import has_pinned_type, to_sharding
from .._tree import PyTree, raise_leaf_errors
from .arithmetic import Factor, multiply_where, update_where
from .int64 import Iteration, IterationLike, as_integer, successor, to_words
from .mask import check_aux, chosen, fields, map_aux
from .rounding import MOVES_EVERY_WEIGHT, coarse_weights
from .rule import FiringRule, Scale, make_rule


class WeightScaleState(NamedTuple):
    """The next iteration, `high * 2**32 + low`. Every release keeps this layout, with x64 or not.

    The fields are scalars, so that rules which shard a state by shape leave them whole. Neither is
    named `count`, which would make `optax.tree.get(state, "count")` ambiguous.
    """

    next_iteration_high: jax.Array  # int32[]
    next_iteration_low: jax.Array  # uint32[]


def weight_scale(
    *,
    stepsize: int | jax.Array,
    scale: Scale,
    upper_bound_iter: int | jax.Array | None = None,
    mask: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiply the updated weights by `scale` every `stepsize` iterations. Goes last in a chain.

    With `n = iteration + 1`, it fires when `n % stepsize == 0` and `n < upper_bound_iter`.
    Otherwise updates keep their bits, as those of integer leaves and infinite weights always do.

    `update` needs `params`. It takes `iteration=`, which is `next(counter)` or an integer, and
    without one carries on from the last that its state saw, starting at 0. It is pure, donates
    nothing, and under `jit` fuses with the optimizer's own pass over the weights. It blocks only
    outside `jit`, to read a schedule.

    If `iteration` has jumped ahead, as under `MultiSteps`, the firings in between are applied too.
    A fresh state makes up for none, nor does an `iteration` that goes back or repeats. A schedule
    is read at each missed firing or, if there are over 1,024, at that many evenly spaced ones.

    A firing multiplies in float32, or in the leaf's dtype if that is wider, and gives the update
    `(w + u) * scale - w`. Its error is relative to the old weight: at a scale of 0.01, up to 64
    units in the last place of the new one. Use `apply_weight_scale` if that matters. For a scale
    within `4 * eps` of 1, weights narrower than float32 are rounded up on some firings and down on
    others, in a fixed sequence, so that they shrink at the right pace.

    Under `optax.inject_hyperparams`, list a `mask` function, and any integer beyond int32, in
    `static_args`. With 16-bit weights, set `hyperparam_dtype=jnp.float32`. With `lbfgs` and other
    line searches, let the `value_fn` accept `iteration`, or pass none.

    Args:
        stepsize: Iterations from one firing to the next; a positive integer.
        scale: A finite number, or an optax schedule, which gets the iteration as an int32 that
            saturates. `init` refuses a number within `eps / 2` of 1 for a weight's dtype, which is
            0.0039 in bfloat16 and 0.00049 in float16.
        upper_bound_iter: Where firing stops. `None` is the largest int64.
        mask: `True` for leaves to scale: a tree like `params`, a prefix of it, or a function from
            `params` to either. `None` scales all.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), jaxops.weight_scale(stepsize=2, scale=0.5))
        >>> w = jnp.array(10.0)
        >>> state = tx.init(w)
        >>> for _ in range(4):
        ...     updates, state = tx.update(jnp.array(1.0), state, w)
        ...     w = optax.apply_updates(w, updates)
        ...     print(w)
        9.0
        4.0
        3.0
        1.0
    """
    rule = make_rule(stepsize, upper_bound_iter, scale)

    def init(params: PyTree) -> WeightScaleState:
        _check_weights(rule, mask, params, (), ())
        return _initial_state(params)

    def update(
        updates: PyTree,
        state: WeightScaleState,
        params: PyTree = None,
        *,
        iteration: IterationLike | None = None,
        **_: object,
    ) -> tuple[PyTree, WeightScaleState]:
        _require_params(params)
        fires, factor, state = _advance(rule, state, iteration)
        return _scale_updates(fires, factor, read_mask(mask, params), updates, params), state

    settings = {"stepsize": stepsize, "scale": scale, "upper_bound_iter": upper_bound_iter}
    return transformation(init, update, weight_scale, mask=mask, **settings)


def with_weight_scale(
    optimizer: optax.GradientTransformation,
    *,
    stepsize: int | jax.Array,
    scale: Scale,
    upper_bound_iter: int | jax.Array | None = None,
    mask: PyTree = None,
    aux: Iterable[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, followed by `weight_scale`, which can also scale the optimizer's own state.

    Its state is that of `optax.chain(optimizer, weight_scale(...))`, so either opens the other's
    checkpoints. Like them it is pure, neither blocks nor donates, and fuses under `jit`.

    Args:
        optimizer: Any optax transform. It gets every extra argument of `update`.
        stepsize: As for `weight_scale`.
        scale: As for `weight_scale`.
        upper_bound_iter: As for `weight_scale`.
        mask: As for `weight_scale`. It also chooses within the `aux` fields.
        aux: Fields of the optimizer's state, at any depth, to scale on the same iterations.
            `["sum_of_squares"]` is Caffe2's `to_aux` for Adagrad. `init` refuses an unknown one.

    Examples:
        >>> adagrad = optax.adagrad(0.1, initial_accumulator_value=0.0)
        >>> tx = jaxops.with_weight_scale(adagrad, stepsize=1, scale=0.5, aux=["sum_of_squares"])
        >>> w = jnp.array(1.0)
        >>> _, state = tx.update(jnp.array(4.0), tx.init(w), w)
        >>> print(optax.tree.get(state, "sum_of_squares"))
        8.0
    """
    inner = wrappable(optimizer)
    rule = make_rule(stepsize, upper_bound_iter, scale)
    names = (aux,) if isinstance(aux, str) else tuple(aux)

    def init(params: PyTree) -> tuple[PyTree, WeightScaleState]:
        inner_state = inner.init(params)
        _check_weights(rule, mask, params, names, inner_state)
        return inner_state, _initial_state(params)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, tuple[PyTree, WeightScaleState]]:
        _require_params(params)
        inner_state, own_state = state
        fires, factor, own_state = _advance(rule, own_state, extra_args.get("iteration"))
        updates, inner_state = inner.update(updates, inner_state, params, **extra_args)
        selected = read_mask(mask, params)
        if names and jax.tree.leaves(params):
            check_aux(names, inner_state)  # A restored state may have skipped `init`.
            inner_state = map_aux(_aux_scaler(fires, factor), names, inner_state, selected)
        return _scale_updates(fires, factor, selected, updates, params), (inner_state, own_state)

    settings = {"stepsize": stepsize, "scale": scale, "upper_bound_iter": upper_bound_iter}
    return transformation(
        init, update, with_weight_scale, optimizer=optimizer, mask=mask, aux=names, **settings
    )


def _require_params(params: PyTree) -> None:
    if params is None:
        raise ValueError(
            "WeightScale needs params, as it scales the weights and not only their updates. "
            "Call tx.update(grads, opt_state, params)."
        )


def _check_weights(
    rule: FiringRule, mask: PyTree, params: PyTree, aux: tuple[str, ...], inner_state: PyTree
) -> None:
    if not jax.tree.leaves(params):  # An empty partition, or `optax.tree.map_params` probing.
        return
    selected = read_mask(mask, params)
    check_aux(aux, inner_state)
    rule.check_traced_scale()
    aux_fields = [{n: chosen(selected, value, n)} for n, value in fields(inner_state) if n in aux]
    for tree in chosen(selected, params), *aux_fields:
        problems = coarse_weights(jax.tree.leaves(tree), rule.scale, MOVES_EVERY_WEIGHT)
        raise_leaf_errors(tree, problems)


def _initial_state(params: PyTree) -> WeightScaleState:
    home = _state_sharding(params)
    return WeightScaleState(*(jnp.zeros((), dtype, device=home) for dtype in (np.int32, np.uint32)))


def _state_sharding(params: PyTree) -> Sharding | None:
    """Where a step will return the state. From anywhere else, the step would compile twice."""
    homes = {
        NamedSharding(leaf.sharding.mesh, PartitionSpec())
        if isinstance(leaf.sharding, NamedSharding)
        else to_sharding(next(iter(leaf.devices())))
        for leaf in jax.tree.leaves(params)
        if isinstance(leaf, jax.Array) and not is_tracer(leaf) and leaf.committed
    }
    return homes.pop() if len(homes) == 1 else None


def _advance(
    rule: FiringRule, state: WeightScaleState, given: IterationLike | None
) -> tuple[ArrayLike, Factor, WeightScaleState]:
    """Whether this call fires, its factor, and the state after it."""
    words = jnp.stack([jnp.asarray(word).astype(np.uint32) for word in state])
    expected = as_integer(Iteration(words), "state")
    if given is None:
        iteration, fires, factor = expected, rule.fires(expected), rule.factor(expected)
    else:
        iteration = as_integer(given, "iteration")
        fires, factor = rule.catch_up(expected, iteration)
    high, low = successor(to_words(iteration))
    return fires, factor, WeightScaleState(high.astype(np.int32), low)


def _aux_scaler(fires: ArrayLike, factor: Factor) -> Callable[[ArrayLike], jax.Array]:
    """Scales leaves of state. Those that `offload` keeps on the host visit the device in turn."""
    previous = None

    def on_device(leaf: jax.Array) -> jax.Array:
        return multiply_where(fires & jnp.isfinite(leaf), leaf, factor)

    def scale(leaf: ArrayLike) -> jax.Array:
        nonlocal previous
        if not has_pinned_type(leaf):
            return on_device(jnp.asarray(leaf))
        if is_tracer(leaf):
            leaf, _ = jax.lax.optimization_barrier((leaf, previous))
        scaled = on_device(jax.device_put(leaf, jax.memory.Space.Device))
        previous = jax.device_put(scaled, jax.memory.Space.Host)
        return previous

    return scale


def _scale_updates(
    fires: ArrayLike, factor: Factor, selected: Mask, updates: PyTree, params: PyTree
) -> PyTree:
    def scale(update: ArrayLike | None, weight: ArrayLike | None) -> ArrayLike | None:
        if update is None or weight is None:
            return update
        return update_where(fires, jnp.asarray(weight), jnp.asarray(update), factor)

    return jax.tree.map(scale, updates, chosen(selected, params), is_leaf=lambda x: x is None)
