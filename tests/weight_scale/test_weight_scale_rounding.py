"""A scale near 1 shrinks narrow weights at the right pace, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops

either_backend = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def by_transform(weights, iteration, scale):
    tx = jaxops.weight_scale(stepsize=1, scale=scale)
    fresh = jaxops.WeightScaleState(jnp.int32(0), jnp.uint32(0))
    updates, _ = tx.update(jnp.zeros_like(weights), fresh, weights, iteration=iteration)
    return (weights.astype(float) + updates.astype(float)).astype(weights.dtype)


def by_operator(weights, iteration, scale):
    return jaxops.apply_weight_scale(weights, iteration, stepsize=1, scale=scale)


def check_pace(fire, dtype, scales, firings=100):
    """Every weight of one binade, of both signs, ends within a few gaps of the exact product."""
    eps = float(jnp.finfo(dtype).eps)
    start = np.outer([1, -1], np.arange(1, 2, eps)).ravel()
    weights = jnp.asarray(np.tile(start, (len(scales), 1)), dtype)
    result, _ = jax.lax.scan(lambda w, i: (fire(w, i), None), weights, jnp.arange(firings))
    exact = np.outer(np.float64(scales) ** firings, start)
    np.testing.assert_allclose(np.float64(result), exact, rtol=6 * eps)
    np.testing.assert_allclose((np.float64(result) / exact).mean(axis=1), 1, rtol=2 * eps)


@either_backend
@pytest.mark.parametrize("way", [by_transform, by_operator])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_traced_scale_keeps_pace_however_near_one(backend, way, dtype):
    scales = np.float32(1 + float(jnp.finfo(dtype).eps) * np.array([-3, -1, -0.5, -0.13, 0, 0.2]))
    check_pace(lambda w, i: jax.vmap(way, (0, None, 0))(w, i, scales), dtype, scales)


@pytest.mark.parametrize("way", [by_transform, by_operator])
@pytest.mark.parametrize(("dtype", "scale"), [(jnp.bfloat16, 0.999), (jnp.float8_e4m3fn, 0.985)])
def test_a_schedule_keeps_pace(way, dtype, scale):
    check_pace(lambda w, i: way(w, i, lambda _: scale), dtype, [scale])


@pytest.mark.parametrize(
    ("dtype", "scale"), [(jnp.bfloat16, 0.996), (jnp.bfloat16, 0.99), (jnp.float16, 0.999)]
)
def test_a_constant_that_would_round_badly_keeps_pace_in_the_transform(dtype, scale):
    tx = jaxops.with_weight_scale(optax.sgd(0.1), stepsize=1, scale=scale)

    def fire(weights, iteration):
        updates, _ = tx.update(0 * weights, tx.init(weights), weights, iteration=iteration)
        return optax.apply_updates(weights, updates)

    check_pace(fire, dtype, [scale])


@pytest.mark.parametrize("way", [by_transform, by_operator])
def test_dither_keeps_special_values_and_gradients(way):
    weights = jnp.array([0, np.inf, -np.inf, np.nan, 2**-24], jnp.float16)
    result = jax.jit(way)(weights, 0, 0.9999)
    np.testing.assert_array_equal(result, weights)
    ones = jnp.ones(4, jnp.bfloat16)
    assert jax.jit(jax.grad(lambda s: way(ones, 0, s).astype(float).sum()))(0.999) == 4


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (jnp.bfloat16, 0.999),
        (jnp.bfloat16, 0.997),
        (jnp.bfloat16, 1.003),
        (jnp.float16, 0.9996),
        (jnp.float8_e4m3fn, 0.95),
        (jnp.float8_e5m2, 0.92),
        (jnp.float32, 1 - 1e-8),
    ],
)
def test_a_constant_that_leaves_some_weights_unmoved_is_refused(dtype, scale):
    binade = np.arange(1, 2, max(float(jnp.finfo(dtype).eps), 2**-10)).astype(dtype)
    assert ((np.float32(binade) * np.float32(scale)).astype(dtype) == binade).any()
    weights = {"ids": jnp.arange(2), "w": jnp.asarray(binade)}
    message = rf"1 leaf cannot be scaled by {scale}.*\n  w  {np.dtype(dtype)}.*\nKeep them"
    with pytest.raises(ValueError, match=message):
        jaxops.weight_scale(stepsize=1, scale=scale).init(weights)
    for idle_or_firing in 0, 1:
        with pytest.raises(ValueError, match=message):
            jaxops.apply_weight_scale(weights, idle_or_firing, stepsize=2, scale=scale, donate=True)
    assert not weights["w"].is_deleted()


def test_the_operator_refuses_a_constant_that_it_would_round_badly():
    with pytest.raises(ValueError, match="too near 1"):
        by_operator(jnp.ones(2, jnp.bfloat16), 0, 0.996)


def test_only_chosen_weights_and_aux_fields_are_refused():
    params = {"a": jnp.ones(2), "b": jnp.ones(2, jnp.bfloat16)}
    adam = optax.adam(0.1, mu_dtype=jnp.bfloat16)
    rule = {"stepsize": 1, "scale": 0.999, "mask": {"a": True, "b": False}}
    jaxops.with_weight_scale(adam, **rule, aux=["nu"]).init(params)
    with pytest.raises(ValueError, match=r"1 leaf.*\n  mu/a "):
        jaxops.with_weight_scale(adam, **rule, aux=["mu"]).init(params)


@pytest.mark.parametrize("compiled", [lambda init: init, jax.jit])
def test_a_scale_that_inject_hyperparams_rounds_to_one_is_refused(compiled):
    tx = optax.inject_hyperparams(jaxops.weight_scale)(stepsize=1, scale=0.999)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        compiled(tx.init)(jnp.ones(2, jnp.bfloat16))


@either_backend
def test_dither_gives_one_of_the_two_neighbours_of_the_exact_product(backend):
    weights = np.arange(0x7C00, dtype=np.uint16).view(np.float16)  # Every finite one from 0 up.
    exact = np.float32(weights) * np.float32(0.9993)
    below = weights[np.searchsorted(np.float32(weights), exact, "right") - 1]
    above = weights[np.searchsorted(np.float32(weights), exact, "left")]
    fire = jax.jit(jax.vmap(by_operator, (None, 0, None)))
    results = np.asarray(fire(weights, np.arange(50), 0.9993))
    assert ((results == below) | (results == above)).all()
    assert (abs(np.float64(results).mean(0) - exact) <= 0.05 * np.float64(above - below)).all()


@pytest.mark.parametrize(("scale", "dithers"), [(0.9, False), (1.5, False), (0.99, True)])
def test_a_step_has_the_arithmetic_of_the_dither_only_if_its_scale_needs_it(scale, dithers):
    step = jax.make_jaxpr(lambda weights, iteration: by_transform(weights, iteration, scale))
    assert ("reduce_precision" in str(step(jnp.ones(4, jnp.bfloat16), 5))) == dithers
