"""Some of the bits that a key gives, without the others.

JAX's default generator hashes the key with each element's position in the flattened array.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p


def hashes_positions(equation: JaxprEqn) -> bool:
    """Whether it is a `random_bits` in which an element depends only on its key and position."""
    if equation.primitive.name != "random_bits":
        return False
    keys: Any = equation.invars[0].aval
    with equation.ctx.manager:
        return str(keys.dtype) == "key<fry>" and jax.threefry_partitionable.value


def bits_from(
    key: jax.Array, high: jax.Array, low: jax.Array, type_: Any, sharding: Any
) -> jax.Array:
    """Fewer than 2**32 elements of `key`'s bits, from the position that has these two halves."""
    lows: Any = low
    for axis in range(type_.ndim):
        indices = lax.broadcasted_iota(np.uint32, type_.shape, axis, out_sharding=sharding)
        lows = lax.add(lows, lax.mul(indices, np.uint32(math.prod(type_.shape[axis + 1 :]))))
    highs = lax.add(high, lax.convert_element_type(lax.lt(lows, low), np.uint32))
    halves = (lax.index_in_dim(jax.random.key_data(key), n, keepdims=False) for n in range(2))
    first, second = threefry2x32_p.bind(*halves, highs, lows)
    return lax.convert_element_type(lax.bitwise_xor(first, second), type_.dtype)
