"""The example's Llama is that of transformers, and the page's fine-tune does what it says."""

import importlib
import itertools
import re
import runpy
import shutil
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# The first pair of a head's features is kept, the second is slowed a little, and the rest in full.
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
TOKENS = np.random.default_rng(0).integers(256, size=(2, 12))


@pytest.fixture
def llama(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("examples.llama")


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def publish(transformers, folder, **settings):
    """Save a random Llama in shards, as the Hub has large ones. No two of its norms are alike."""
    transformers.set_seed(0)
    config = transformers.LlamaConfig(**SHAPE, initializer_range=0.2, **settings)
    model = transformers.LlamaForCausalLM(config)
    for weights in model.parameters():
        if weights.ndim == 1:
            weights.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size="100KB")
    assert (folder / "model.safetensors.index.json").exists()
    return model


@pytest.mark.parametrize(
    "settings",
    [{"tie_word_embeddings": True}, {"rope_parameters": LLAMA_3, "head_dim": 12}],
    ids=["tied", "llama 3"],
)
def test_the_loss_and_its_gradients_are_those_of_transformers(
    settings, llama, transformers, tmp_path, monkeypatch
):
    monkeypatch.setattr(llama, "LOGITS_AT_ONCE", 8 * 256)  # Two runs of tokens, and a short one.
    theirs = publish(transformers, tmp_path, **settings)
    tokens = importlib.import_module("torch").tensor(TOKENS)
    expected = theirs(tokens, labels=tokens).loss
    expected.backward()

    like = jax.eval_shape(lambda: llama.Llama(transformers.AutoConfig.from_pretrained(tmp_path)))
    model = jaxops.load(tmp_path, like=like, names=llama.NAMES)
    loss, grads = jax.jit(jax.value_and_grad(lambda model: model.loss(TOKENS, jnp.float32)))(model)

    np.testing.assert_allclose(loss, expected.item(), rtol=1e-5)
    jaxops.save(tmp_path / "grads", grads, names=llama.NAMES, max_shard_size="1GB")
    grads = jaxops.load(tmp_path / "grads")
    assert grads.keys() == dict(theirs.named_parameters()).keys()
    for name, weights in theirs.named_parameters():
        np.testing.assert_allclose(grads[name], weights.grad, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"model_type": "mistral"}, "mistral"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": LLAMA_3 | {"rope_type": "yarn"}}, "yarn"),
    ],
)
def test_a_config_of_other_arithmetic_is_refused(setting, named, llama):
    with pytest.raises(ValueError, match=named):
        jax.eval_shape(lambda: llama.Llama(plain_config(**setting)))


def test_adapters_merge_into_a_layer_that_is_not_stacked(llama):
    linear = llama.Linear(4, 6, 2, llama.nnx.Rngs(0))
    linear.lora_b[...] += 1
    kernel = llama.merged(linear)["kernel"][...]
    np.testing.assert_allclose(kernel, linear(jnp.eye(4)), atol=1e-2)


def plain_config(**settings):
    """What the model reads of a config, for tests that need no transformers."""
    usual = {"model_type": "llama", "hidden_act": "silu", "head_dim": 8, "rms_norm_eps": 1e-5}
    usual |= {"rope_parameters": LLAMA_3, "tie_word_embeddings": False}
    return types.SimpleNamespace(**SHAPE | usual | settings)


def test_the_page_learns_resumes_exactly_and_agrees_with_transformers(
    llama, transformers, tmp_path, monkeypatch
):
    """The page itself compares its logits with those of transformers, from the saved folders."""
    hub = tmp_path / "hub"
    publish(transformers, hub, rope_parameters=LLAMA_3)
    letters = {chr(n): n for n in range(256)}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(hub)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, allow_patterns: hub)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    sizes, *rest = EXAMPLE.findall((ROOT / "docs/fine-tune.md").read_text())
    # WeightScale fires on the fifth step, so only if the counter is restored after the third.
    smaller = "BUDGET, STEPS, ROWS, LENGTH = 300 * 2**10, 6, 2, 8"
    Path("page.py").write_text("\n".join([sizes, smaller, *rest]))

    page = types.SimpleNamespace(**runpy.run_path("page.py"))

    assert page.memory.peak <= page.BUDGET < page.memory.pinned / 2
    model = jaxops.load(hub, jaxops.pinned(), like=page.like, names=llama.NAMES)
    published = jaxops.copy(model, "cpu")
    state = model, jaxops.place(page.tx.init(published), jaxops.pinned())
    counter, losses = jaxops.IterationCounter(), []
    batches = list(itertools.islice(page.batches(), 6))
    for tokens in jaxops.prefetch(batches):
        *state, loss = page.step(*state, tokens, next(counter))
        losses.append(float(loss))
    assert page.losses == losses
    tuned = jaxops.load("out/tuned", like=page.like, names=llama.NAMES)
    jax.tree.map(np.testing.assert_array_equal, *jaxops.to_numpy((tuned, state[0])))

    adapted = jaxops.load("out/lora", like=page.like, names=llama.NAMES)
    loss_of = jax.jit(lambda model: model.loss(np.concatenate(batches)))
    assert max(loss_of(tuned), loss_of(adapted)) < loss_of(published) - 0.1


@pytest.mark.gpu
def test_a_streamed_step_on_a_gpu_agrees_with_jit(llama):
    config = plain_config(hidden_size=512, intermediate_size=2048, head_dim=64, num_hidden_layers=8)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))

    def step(model, opt_state):
        loss, grads = jax.value_and_grad(llama.Llama.loss)(model, TOKENS)
        updates, opt_state = tx.update(grads, opt_state)
        return optax.apply_updates(model, updates), opt_state, loss

    model = jax.jit(lambda: llama.Llama(config))()
    expected = model, tx.init(model)
    found = jaxops.copy(expected, jaxops.pinned())
    streamed = jaxops.stream(step, donate_argnums=(0, 1), device_memory=128 * 2**20)
    jitted = jax.jit(step)
    for _ in range(3):
        *expected, expected_loss = jitted(*expected)
        *found, loss = streamed(*found)
        np.testing.assert_allclose(loss, expected_loss, rtol=0.03)
