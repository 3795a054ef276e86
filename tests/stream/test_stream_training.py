"""A streamed step gives what `jit` gives, in a fraction of the memory."""

import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import strategies as st
from streaming import (
    KIB,
    WIDTH,
    assert_close,
    block,
    loss,
    memories,
    pin,
    size,
    tokens,
    training_step,
    trains_as_under_jit,
    weights,
)

import jaxops
from jaxops._stream import runner


def matrices(params):
    last_axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    return jax.tree.map(lambda w: last_axes if w.ndim > 1 else None, params)


BATCHES = [tokens(0), tokens(1)]
# A large eps, or Adam would blow up the rounding of gradients that are nearly zero.
ADAM = optax.adamw(1e-2, eps=1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), ADAM)
OPTIMIZERS = {
    "adamw": ADAM,
    "clipped": CLIPPED,
    "schedule and ema": optax.chain(
        optax.sgd(optax.warmup_cosine_decay_schedule(0.1, 0.2, 1, 5), 0.9), optax.ema(0.5)
    ),
    "lamb": optax.lamb(1e-2, eps=1e-3),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8),
    "muon": optax.contrib.muon(1e-3, eps=1e-3, ns_steps=2, muon_weight_dimension_numbers=matrices),
    "accumulated": optax.MultiSteps(CLIPPED, 2),
}


def check(tx, params, budget, loss=loss, batches=BATCHES, **options):
    state = params, tx.init(params)
    return trains_as_under_jit(training_step(tx, loss), state, batches, budget, **options)


@pytest.mark.parametrize("name", ["schedule and ema", "lamb", "accumulated"])
def test_any_optimizer(name):
    params = weights(words=64)
    state, _ = check(OPTIMIZERS[name], params, 100 * KIB, batches=[b % 64 for b in BATCHES])
    assert memories(state) == {"pinned_host"}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_peak_is_a_fraction_of_the_state(stacked, checkpoint):
    params = weights(12, stacked, tied=True)
    state, report = check(
        CLIPPED, params, 128 * KIB, functools.partial(loss, checkpoint=checkpoint)
    )
    assert report.memory.peak < size(state) / 5


@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_no_stacked_leaf_is_whole_on_the_device(name):
    params = weights(16, stacked=True, words=32)
    _, report = check(OPTIMIZERS[name], params, 64 * KIB, batches=[BATCHES[0] % 32])
    assert report.memory.peak <= params["layers"]["up"].nbytes / 2


def test_a_vdot_or_a_flat_norm_of_stacked_leaves_keeps_them_in_pieces():
    def normalize(grads, params):
        up = grads["layers"]["up"]
        length = jnp.sqrt(1 + abs(optax.tree.vdot(grads, params)) + jnp.vdot(up, up))
        length += jnp.linalg.norm(up.ravel()) + abs(up.reshape(-1, 8)).sum(0).max()
        return jax.tree.map(lambda g: -g / length, grads)

    params = weights(16, stacked=True, words=32)
    check(optax.stateless(normalize), params, 64 * KIB, batches=[BATCHES[0] % 32])


def scan(x, layers):
    return jax.lax.scan(jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w), None)), x, layers)[0]


USES_OF_A_STACK = {
    "indexed": lambda x, w: functools.reduce(lambda x, n: jnp.tanh(x @ w[n]), range(12), x),
    "unstacked": lambda x, w: functools.reduce(lambda x, w: jnp.tanh(x @ w), jnp.unstack(w), x),
    "sliced": lambda x, w: functools.reduce(scan, jnp.split(w[1:], [1]), x),
    "nested": lambda x, w: jax.lax.scan(
        jax.checkpoint(lambda x, group: (scan(x, group), None)), x, w.reshape(2, 6, 64, 64)
    )[0],
    "merged with adapters": lambda x, w: scan(x, w + jnp.matmul(ADAPTER, ADAPTER.mT)),
    "fetched by hand": lambda x, w: scan(
        x, jax.lax.optimization_barrier(jax.device_put(w, jax.memory.Space.Device))
    ),
    "stacked in the step": lambda x, w: scan(x, jnp.stack(w)),
}
ADAPTER = np.linspace(-1, 1, 12 * 64, dtype=np.float32).reshape(12, 64, 1)


@pytest.mark.parametrize("use", USES_OF_A_STACK)
def test_a_stack_stays_in_pieces_however_it_is_used(use):
    stack = np.random.default_rng(0).standard_normal((12, 64, 64), np.float32) / 8
    check(
        optax.sgd(0.1),
        list(stack) if use == "stacked in the step" else stack,
        stack.nbytes // 2,
        lambda w, x: (USES_OF_A_STACK[use](x, w) ** 2).mean(),
        [np.ones((2, 64), np.float32)],
    )


def test_gradient_noise_is_added_in_pieces():
    table, tx = weights(words=2048)["embed"], optax.noisy_sgd(0.1, key=0)
    check(tx, table, table.nbytes // 2, lambda table, batch: (table[batch] ** 2).sum())


def test_a_large_leaf_is_updated_in_pieces():
    params = weights(1, tied=True, words=2048)
    _, report = check(ADAM, params, 900 * KIB)
    assert report.memory.peak < 4 * params["embed"].nbytes  # With its moments and its gradient.


@pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
def test_an_embedding_may_be_larger_than_the_budget(mode):
    def looked_up(table, batch):
        return (table.at[batch].get(mode=mode, fill_value=2) ** 2).sum()

    table = weights(words=2048)["embed"]
    stray = {"fill": [2048, -5000], "clip": [2048, -5000]}.get(mode, [])
    batch = np.array([0, 2047, 2047, -1, *range(3, 2048, 61), *stray])
    check(ADAM, table, (3 if mode == "clip" else 0.5) * table.nbytes, looked_up, [batch])


def test_an_allocator_with_holes_costs_time_but_changes_no_result(monkeypatch):
    """Only a GPU's allocator tells of its holes, so here some answers say that none is left."""
    answers = itertools.cycle([2**15, 2**15, 2**15, 1])
    monkeypatch.setattr(runner, "largest_free_block", lambda _: next(answers))
    step, params = training_step(CLIPPED), weights(6)
    streamed = jaxops.stream(step, donate_argnums=(0, 1), device_memory=256 * KIB)
    state = pin((params, CLIPPED.init(params)))
    before = jaxops.audit(streamed, *state, tokens()).memory.peak
    found = streamed(*state, tokens())
    assert_close(found, jax.jit(step)(params, CLIPPED.init(params), tokens()))
    assert jaxops.audit(streamed, *found[:2], tokens()).memory.peak < before


def test_bfloat16_arithmetic():
    check(ADAM, weights(), 256 * KIB, functools.partial(loss, dtype=jnp.bfloat16), tolerance=2e-2)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_scan_over_micro_batches(stacked):
    def step(params, opt_state, batch):
        def accumulate(total, micro_batch):
            value, grads = jax.value_and_grad(loss)(params, micro_batch)
            return jax.tree.map(jnp.add, total, grads), value

        grads, values = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), batch)
        updates, opt_state = CLIPPED.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, values

    params = weights(8, stacked, words=32)
    batches = [tokens(shape=(3, 2, 4)) % 32]
    _, report = trains_as_under_jit(step, (params, CLIPPED.init(params)), batches, 96 * KIB)
    assert report.memory.peak < size(params)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_step_that_is_not_finite_is_skipped(stacked):
    def scaled(params, batch):
        return loss(params, batch["tokens"]) * batch["scale"]

    batches = [{"tokens": tokens(n) % 32, "scale": s} for n, s in enumerate([1.0, np.nan, 1.0])]
    state, _ = check(
        optax.apply_if_finite(ADAM, 3), weights(6, stacked, words=32), 80 * KIB, scaled, batches
    )
    assert jaxops.to_numpy(state[1].total_notfinite) == 1


def test_dropout_a_custom_vjp_and_an_inner_jit():
    @jax.custom_vjp
    def halve_gradient(x):
        return x

    halve_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))

    def step(params, key, batch):
        key, dropout = jax.random.split(key)

        def noisy(params):
            x = params["embed"][batch]
            for n, layer in enumerate(params["layers"]):
                x = jax.jit(jax.checkpoint(block))(halve_gradient(x), layer)
                x = x * jax.random.bernoulli(jax.random.fold_in(dropout, n), 0.9, x.shape)
            return (x**2).mean()

        value, grads = jax.value_and_grad(noisy)(params)
        return jax.tree.map(jnp.subtract, params, grads), key, value

    state, _ = trains_as_under_jit(step, (weights(tied=True), jax.random.key(0)), BATCHES, 96 * KIB)
    assert memories(state) == {"pinned_host"}


def test_weight_scale_with_a_counter():
    tx, params = jaxops.with_weight_scale(ADAM, stepsize=2, scale=0.5), weights()
    step = training_step(tx)
    streamed, jitted = (
        jaxops.stream(step, donate_argnums=(0, 1), device_memory=160 * KIB),
        jax.jit(step),
    )
    expected = params, tx.init(params)
    found, counter = pin(expected), jaxops.IterationCounter()
    for seed in range(3):
        iteration = next(counter)
        *found, _ = streamed(*found, tokens(seed), iteration=iteration)
        *expected, _ = jitted(*expected, tokens(seed), iteration=iteration)
    assert_close(found, expected)


def test_an_offloaded_optimizer_may_stay_in_the_step():
    params, tx = {"w": np.ones((1024, 256), np.float32)}, jaxops.offload(ADAM)
    step = functools.partial(training_step, loss=lambda p, batch: (p["w"][batch] ** 2).sum())
    *expected, _ = jax.jit(step(ADAM))(params, ADAM.init(params), tokens())
    streamed = jaxops.stream(step(tx), donate_argnums=(0, 1), device_memory=3 * 2**20)
    *found, _ = streamed(pin(params), pin(tx.init(params)), tokens())
    assert_close(found, expected)


def test_frozen_weights_may_be_a_memory_map(tmp_path):
    def mapped(path, array):
        np.save(file := tmp_path / f"{jax.tree_util.keystr(path)}.npy", array)
        return np.load(file, mmap_mode="r")

    def step(adapters, frozen, batch):
        def adapted(adapters):
            pairs = zip(frozen["layers"], adapters, strict=True)
            layers = [layer | {"up": layer["up"] + a @ b} for layer, (a, b) in pairs]
            return loss(frozen | {"layers": layers}, batch)

        value, grads = jax.value_and_grad(adapted)(adapters)
        return jax.tree.map(jnp.subtract, adapters, grads), value

    frozen = jax.tree.map_with_path(mapped, weights(8))
    adapters = [(jnp.full((WIDTH, 2), 0.1), jnp.zeros((2, 2 * WIDTH))) for _ in range(8)]
    expected = jax.jit(step)(adapters, frozen, tokens())
    streamed = jaxops.stream(step, donate_argnums=0, device_memory=100 * KIB)
    assert jaxops.audit(streamed, adapters, frozen, tokens()).memory.pinned < size(frozen) / 20
    found = streamed(adapters, frozen, tokens())
    assert_close(found, expected)
    assert memories(found) == {"device"}


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 6, key=jax.random.key(0))

    def step(model, opt_state, x):
        value, grads = eqx.filter_value_and_grad(lambda m: (jax.vmap(m)(x) ** 2).mean())(model)
        updates, opt_state = ADAM.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), opt_state, value

    state, x = (model, ADAM.init(eqx.filter(model, eqx.is_array))), np.ones((4, WIDTH), np.float32)
    found = jaxops.stream(step, donate_argnums=(0, 1), device_memory=100 * KIB)(*pin(state), x)
    assert found[0].activation is model.activation
    assert_close(*eqx.filter((found, eqx.filter_jit(step)(*state, x)), eqx.is_array))


def test_nnx_scan_in_functional_form():
    stack = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
    graph, params = nnx.split(stack(jax.random.split(jax.random.key(0), 16)))

    def scanned(params, x):
        layer = nnx.remat(lambda x, linear: x + jnp.tanh(linear(x)))
        run = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return (run(x, nnx.merge(graph, params)) ** 2).mean()

    check(ADAM, params, 48 * KIB, scanned, [np.ones((4, WIDTH), np.float32)])


def test_an_nnx_optimizer_must_be_returned():
    def update(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))
        return model, optimizer

    model, x = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), np.ones(4, np.float32)
    state = model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    with pytest.raises(ValueError, match="update would be lost"):
        jaxops.stream(lambda *args: update(*args)[0](x), donate_argnums=(0, 1))(*pin(state), x)
    assert_close(jaxops.stream(lambda model, _: model(x))(*pin(state)), model(x))
    found = jaxops.stream(update, donate_argnums=(0, 1))(*pin(state), x)
    assert_close(nnx.state(found), nnx.state(update(*state, x)))


@hypothesis.settings(max_examples=4)
@hypothesis.given(
    st.sampled_from(["adamw", "clipped", "lamb"]),
    st.builds(weights, st.integers(1, 5), st.booleans(), st.booleans()),
    st.booleans(),
    st.integers(128 * KIB, 1024 * KIB),
    st.randoms(use_true_random=False),
)
def test_random_models_budgets_and_placements(name, params, checkpoint, budget, random):
    def scatter(state):
        places = [pin, pin, np.array, lambda x: pin(x) if x.size > 2048 else jnp.array(x)]
        return jax.tree.map(lambda leaf: random.choice(places)(leaf), state)

    check(
        OPTIMIZERS[name],
        params,
        budget + 128 * KIB,
        functools.partial(loss, checkpoint=checkpoint),
        place=scatter,
    )
