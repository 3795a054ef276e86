import jax
import pytest
from flax import nnx

from jaxops._jax.nnx_updates import refilled


def test_flax_empties_a_model_that_a_trace_may_not_update_and_the_block_refills_it():
    def fail_to_update(model):
        with pytest.raises(Exception, match="trace level"):
            jax.jit(lambda: nnx.jit(lambda model: None)(model)).trace()

    kept, lost = (nnx.Sequential(nnx.Dict(w=nnx.Param(jax.numpy.ones(1)))) for _ in range(2))
    with refilled():
        fail_to_update(kept)
    fail_to_update(lost)
    assert (kept.layers[0].w[...].tolist(), vars(lost)) == ([1], {})
