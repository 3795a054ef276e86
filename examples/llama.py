"""Llama in flax NNX, for `docs/fine-tune.md`. Only the table of names knows of jaxops.

The model reads its shape from a config of transformers 5. Its arithmetic has the dtype that a call
asks for, whichever dtype the weights have.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxops

NAMES = {
    "embed": "model.embed_tokens.weight",
    "head": "lm_head.weight",
    "norm/scale": "model.norm.weight",
    "layers/{part}/scale": "model.layers.{layer}.{part}.weight",
    "layers/{part}/kernel": jaxops.Stored("model.layers.{layer}.{part}.weight", "o i -> i o"),
}
LOGITS_AT_ONCE = 2**27  # 512 MiB in float32.


class Linear(nnx.Module):
    """A matrix product, with LoRA's two thin matrices beside the kernel if `rank` is not 0."""

    def __init__(self, inputs, outputs, rank, rngs):
        init = nnx.initializers.lecun_normal()
        self.kernel = nnx.Param(init(rngs(), (inputs, outputs)))
        self.rank = rank
        if rank:
            self.lora_a = nnx.LoRAParam(init(rngs(), (inputs, rank)))
            self.lora_b = nnx.LoRAParam(jnp.zeros((rank, outputs)))

    def __call__(self, x):
        y = x @ self.kernel[...].astype(x.dtype)
        if self.rank:
            y += x @ self.lora_a[...].astype(x.dtype) @ self.lora_b[...].astype(x.dtype)
        return y


class Norm(nnx.Module):
    def __init__(self, config):
        self.scale = nnx.Param(jnp.ones(config.hidden_size))
        self.epsilon = config.rms_norm_eps

    def __call__(self, x):
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.epsilon)
        return (wide * self.scale[...]).astype(x.dtype)


def rotary_frequencies(config):
    """The angle by which each pair of a head's features turns from one token to the next."""
    rope = config.rope_parameters
    frequencies = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if rope["rope_type"] == "default":
        return frequencies
    if rope["rope_type"] != "llama3":
        raise ValueError(f"rope_type is {rope['rope_type']!r}. Add it to rotary_frequencies.")
    # Llama 3 slows the pairs that turn few times in its original context, and keeps the quick ones.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    return frequencies * np.interp(turns, limits, (1 / rope["factor"], 1))


class Attention(nnx.Module):
    def __init__(self, config, linear):
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = linear(config.hidden_size, queries)
        self.k_proj = linear(config.hidden_size, keys)
        self.v_proj = linear(config.hidden_size, keys)
        self.o_proj = linear(queries, config.hidden_size)
        self.head_dim = config.head_dim
        self.frequencies = tuple(rotary_frequencies(config).tolist())  # A tuple is no weight.

    def rotate(self, x):
        angles = jnp.arange(x.shape[1])[:, None, None] * jnp.array(self.frequencies)
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)

    def __call__(self, x):
        heads = (*x.shape[:2], -1, self.head_dim)
        q, k, v = (linear(x).reshape(heads) for linear in (self.q_proj, self.k_proj, self.v_proj))
        mixed = jax.nn.dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))


class MLP(nnx.Module):
    def __init__(self, config, linear):
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def __call__(self, x):
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config, rank, rngs):
        linear = functools.partial(Linear, rank=rank, rngs=rngs)
        self.input_layernorm = Norm(config)
        self.self_attn = Attention(config, linear)
        self.post_attention_layernorm = Norm(config)
        self.mlp = MLP(config, linear)

    def __call__(self, x):
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """The layers are one `Layer`, each of whose arrays has a row for every layer."""

    def __init__(self, config, rank=0, seed=0):
        if (config.model_type, config.hidden_act) != ("llama", "silu"):
            raise ValueError(
                f"The config is of a {config.model_type} with {config.hidden_act}, "
                "and this model is a llama with silu."
            )
        rngs, init = nnx.Rngs(seed), nnx.initializers.normal(0.02)
        words = config.vocab_size, config.hidden_size
        self.embed = nnx.Param(init(rngs(), words))
        self.head = None if config.tie_word_embeddings else nnx.Param(init(rngs(), words))
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.layers = jax.vmap(lambda key: Layer(config, rank, nnx.Rngs(key)))(keys)
        self.norm = Norm(config)

    def features(self, tokens, dtype):
        @jax.checkpoint
        def through(x, layer):
            return layer(x), None

        x, _ = jax.lax.scan(through, self.embed[...][tokens].astype(dtype), self.layers)
        return self.norm(x)

    def logits(self, x):
        head = self.embed if self.head is None else self.head
        return jnp.dot(x, head[...].astype(x.dtype).T, preferred_element_type=jnp.float32)

    def __call__(self, tokens, dtype=jnp.bfloat16):
        """The logits of the token that follows each of `tokens`, which has a row for each text."""
        return self.logits(self.features(tokens, dtype))

    def loss(self, tokens, dtype=jnp.bfloat16):
        """The mean loss of guessing each next token. Only some tokens have logits at one time."""
        x, labels = self.features(tokens[:, :-1], dtype), tokens[:, 1:].ravel()

        @jax.checkpoint
        def of_token(pair):
            return optax.softmax_cross_entropy_with_integer_labels(self.logits(pair[0]), pair[1])

        at_once = LOGITS_AT_ONCE // self.embed.shape[0]
        return jax.lax.map(
            of_token, (x.reshape(len(labels), -1), labels), batch_size=at_once
        ).mean()


def merged(model):
    """The weights of a model without adapters that computes what `model` does, in float32."""

    def kernel(linear):
        if linear.kernel.ndim > 2:  # A layer at a time, since all may not fit on the device.
            return jax.lax.map(kernel, linear)
        return linear.kernel[...] + linear.lora_a[...] @ linear.lora_b[...]

    model = jax.tree.map(lambda weights: weights.astype(jnp.float32), model)
    for _, linear in nnx.iter_modules(model):
        if isinstance(linear, Linear) and linear.rank:
            linear.kernel[...] = kernel(linear)
    return nnx.state(model, nnx.Not(nnx.LoRAParam))
