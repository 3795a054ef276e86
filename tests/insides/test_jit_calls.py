import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._jax.jit_calls import jit_call


def test_the_equation_of_a_jit_gives_its_names_donations_and_shardings(mesh):
    split = NamedSharding(mesh, PartitionSpec("data"))
    step = jax.jit(lambda w, x: w + x, in_shardings=split, out_shardings=split, donate_argnums=1)
    sine, call = map(jit_call, jax.make_jaxpr(lambda x: step(jax.lax.sin(x), x))(jnp.ones(4)).eqns)
    assert sine is None
    assert list(map(list, call[1:])) == [["w", "x"], [False, True], [split] * 2, [split]]
    assert len(call.jaxpr.in_avals) == 2
