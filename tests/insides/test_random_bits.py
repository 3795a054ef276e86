"""Rows of random bits are those that JAX makes for the whole array."""

import jax
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p

from jaxops._jax.random_bits import bits_from, hashes_positions

KEY = jax.random.key(3)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_rows_are_those_of_the_whole(dtype):
    rows = bits_from(KEY, np.uint32(0), np.uint32(30), jax.ShapeDtypeStruct((2, 3, 5), dtype), None)
    np.testing.assert_array_equal(rows, jax.random.bits(KEY, (6, 3, 5), dtype)[2:4])


def test_a_position_carries_into_its_high_half():
    highs, lows = np.array(np.divmod(np.arange(4) + 2**33 - 2, 2**32), np.uint32)
    found = bits_from(KEY, highs[0], lows[0], jax.ShapeDtypeStruct((4,), np.uint32), None)
    first, second = threefry2x32_p.bind(*jax.random.key_data(KEY), highs, lows)
    np.testing.assert_array_equal(found, first ^ second)


@pytest.mark.parametrize(
    ("generator", "partitionable", "expected"),
    [("threefry2x32", True, True), ("threefry2x32", False, False), ("rbg", True, False)],
)
def test_only_the_default_generator_hashes_positions(generator, partitionable, expected):
    key = jax.random.key(0, impl=generator)
    with jax.threefry_partitionable(partitionable):
        jaxpr = jax.make_jaxpr(lambda key: jax.random.bits(key, (4,)))(key)
    assert any(map(hashes_positions, jaxpr.eqns)) == expected
