"""Convolution, pooling and batch normalisation, written in the forms that run fastest on a GPU.

Each computes what flax's own layer does, on [rows, height, width, channels].
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

EPSILON = 1e-5
_LAYOUT = ("NHWC", "HWIO", "NHWC")
_PIXELS = (0, 1, 2)


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """A centred convolution. A kernel with fewer inputs than `x` has channels is grouped."""
    size, _, inputs, _ = kernel.shape
    if (size, stride) == (7, 2):
        return _stem(x, kernel)
    groups = x.shape[3] // inputs
    plain = functools.partial(
        lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding=[(size // 2, size // 2)] * 2,
        dimension_numbers=_LAYOUT,
        feature_group_count=groups,
    )
    devices = jax.sharding.get_abstract_mesh().shape.get("data", 1)
    if groups == 1 or devices == 1:
        return plain(x, kernel)
    # For a grouped kernel's gradient, XLA would gather the whole batch onto every device.
    each = jax.shard_map(plain, in_specs=(P("data"), P()), out_specs=P("data"))
    return each(jnp.pad(x, [(0, -len(x) % devices), (0, 0), (0, 0), (0, 0)]), kernel)[: len(x)]


def _stem(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """7 x 7 over 3 channels starves tensor cores. This is the same sum, as 4 x 4 over 16."""
    _, height, width, channels = x.shape
    spare = (0, -channels % 2)
    x = jnp.pad(x, [(0, 0), (4, 2 + height % 2), (4, 2 + width % 2), spare])
    kernel = jnp.pad(kernel, [(1, 0), (1, 0), spare, (0, 0)])
    kernel = jnp.moveaxis(_fold(jnp.moveaxis(kernel, 3, 0)), 0, 3)
    return lax.conv_general_dilated(_fold(x), kernel, (1, 1), "VALID", dimension_numbers=_LAYOUT)


def _fold(x: jax.Array) -> jax.Array:
    """Each 2 x 2 square of pixels, as one pixel with four times the channels."""
    rows, height, width, channels = x.shape
    squares = x.reshape(rows, height // 2, 2, width // 2, 2, channels).swapaxes(2, 3)
    return squares.reshape(rows, height // 2, width // 2, 4 * channels)


def max_pool(x: jax.Array) -> jax.Array:
    """The maximum of 3 x 3 windows, at stride 2. Its gradient needs no scatter."""
    to_even = [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)]
    return _pool(jnp.pad(x, to_even, constant_values=-jnp.inf))


def _pool_forward(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each window's maximum, and which of its nine pixels held it."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf)
    best, *others = (x[:, i : i + height : 2, j : j + width : 2] for i, j in np.ndindex(3, 3))
    winner = jnp.zeros(best.shape, jnp.int8)
    for index, other in enumerate(others, 1):
        winner, best = jnp.where(other > best, index, winner), jnp.maximum(best, other)
    return lax.optimization_barrier((best, winner))  # Or XLA finds the winners again, backwards.


def _pool_backward(winner: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    """Each 2 x 2 square of pixels collects from the four windows that overlap it."""
    rows, height, width, channels = grad.shape
    grad, winner = (
        jnp.pad(array, [(0, 0), (0, 1), (0, 1), (0, 0)])[:, :, None, :, None]
        for array in (grad, winner)
    )
    total = jnp.zeros((), grad.dtype)
    for down, right in itertools.product((0, 1), repeat=2):
        # Where the square's pixels lie in that window. A negative place is outside it.
        i = np.arange(2).reshape(2, 1, 1, 1) + 1 - 2 * down
        j = np.arange(2).reshape(2, 1) + 1 - 2 * right
        place = np.where((i >= 0) & (j >= 0), 3 * i + j, -1).astype(np.int8)
        window = np.s_[:, down : down + height, :, right : right + width]
        total += jnp.where(winner[window] == place, grad[window], 0)
    return (total.reshape(rows, 2 * height, 2 * width, channels),)


_pool = jax.custom_vjp(lambda x: _pool_forward(x)[0])
_pool.defvjp(_pool_forward, _pool_backward)


def normalise(
    x: jax.Array, scale: jax.Array, bias: jax.Array, mean: jax.Array, variance: jax.Array
) -> jax.Array:
    """Normalise each channel by given statistics, in float32, and round to the dtype of `x`."""
    gain = scale * lax.rsqrt(variance + EPSILON)
    # The barrier keeps the sums for each channel out of the loop over pixels.
    gain, offset = lax.optimization_barrier((gain, bias - mean * gain))
    return (x * gain + offset).astype(x.dtype)


def batch_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x` normalised by its own mean and variance, and those two, which have no gradient."""
    wide = lax.stop_gradient(x).astype(jnp.float32)
    mean = wide.mean(_PIXELS)
    variance = jnp.maximum(0, jnp.square(wide).mean(_PIXELS) - mean**2)
    return _norm(x, scale, bias, mean, variance), mean, variance


def _norm_backward(inputs: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array | None, ...]:
    """The whole gradient, through the statistics too: one pass to sum, and one to write."""
    x, scale, _, mean, variance = inputs
    count, inverse = x.size // x.shape[3], lax.rsqrt(variance + EPSILON)
    grad = grad.astype(jnp.float32)
    bias_grad = grad.sum(_PIXELS)
    scale_grad = (grad * (x - mean)).sum(_PIXELS) * inverse
    gain = scale * inverse
    slope = -gain * inverse * scale_grad / count
    offset = -gain * bias_grad / count - slope * mean
    gain, slope, offset = lax.optimization_barrier((gain, slope, offset))
    return (grad * gain + x * slope + offset).astype(x.dtype), scale_grad, bias_grad, None, None


_norm = jax.custom_vjp(normalise)
_norm.defvjp(lambda *inputs: (normalise(*inputs), inputs), _norm_backward)
