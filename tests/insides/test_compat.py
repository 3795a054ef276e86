"""What `_jax/compat.py` and `_jax/tracing.py` lean on. A failure means that JAX has changed it."""

import threading

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Jaxpr, Primitive

from jaxops._jax import compat
from jaxops._jax.tracing import is_staged, is_transformed

TRANSFORMS = {"none": lambda f: f, "jit": jax.jit, "vmap": jax.vmap, "grad": jax.jacrev}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_tracers_and_transformations_are_recognized_and_can_be_left(name):
    seen = []

    def look(x):
        seen.append((compat.is_tracer(x), is_transformed(), is_staged()))
        with compat.eval_context():
            seen.append((compat.is_tracer(jnp.ones(2) + 1), is_transformed(), is_staged()))
        return x

    TRANSFORMS[name](look)(jnp.ones(2))
    assert seen == [(name != "none", name != "none", name == "jit"), (False, False, False)]


def test_a_primitive_takes_rules_from_the_interpreters():
    ad, batching, mlir = map(compat.interpreter, ("ad", "batching", "mlir"))
    double = Primitive("double")
    double.def_impl(lambda x: 2 * x)
    double.def_abstract_eval(lambda aval: aval)
    batching.primitive_batchers[double] = lambda xs, axes: (double.bind(*xs), axes[0])
    ad.primitive_jvps[double] = lambda xs, dxs: (double.bind(*xs), double.bind(*dxs))
    ad.primitive_transposes[double] = lambda dy, _: [double.bind(ad.instantiate_zeros(dy))]
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    assert jax.jit(jax.vmap(jax.grad(double.bind)))(jnp.ones(2)).tolist() == [2, 2]


def test_a_jaxpr_is_opened_once():
    jaxpr = compat.open_jaxpr(jax.make_jaxpr(jnp.sin)(1.0))
    assert isinstance(jaxpr, Jaxpr)
    assert compat.open_jaxpr(jaxpr).eqns == jaxpr.eqns


def test_a_node_gives_its_children_and_a_leaf_none():
    children, static = compat.node_parts({"b": [1], "a": 2})
    assert (list(children), list(static)) == ([2, [1]], ["a", "b"])
    assert (list(compat.node_parts(None)[0]), compat.node_parts("leaf")) == ([], None)


def test_a_traced_value_knows_the_equation_that_made_it():
    found = []

    def look(x):
        [operand] = compat.producer(jax.lax.sin(x)).in_tracers
        found.extend([operand is x, compat.producer(x)])

    jax.make_jaxpr(look)(1.0)
    assert [*found, compat.producer(jnp.ones(1))] == [True, None, None]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_x64", True),
        ("debug_nans", True),
        ("debug_infs", True),
        ("default_device", "cpu"),
        ("transfer_guard_host_to_device", "log"),
    ],
)
def test_a_setting_is_that_of_this_thread(name, value):
    before, elsewhere = compat.setting(name), []
    with getattr(jax, name)(value):
        thread = threading.Thread(target=lambda: elsewhere.append(compat.setting(name)))
        thread.start()
        thread.join()
        assert (compat.setting(name), elsewhere) == (value, [before])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("default_matmul_precision", "highest"),
        ("enable_x64", True),
        ("numpy_rank_promotion", "raise"),
    ],
)
def test_the_settings_of_a_trace_are_a_key_that_changes_with_each(name, value):
    before = compat.trace_settings()
    with getattr(jax, name)(value):
        inside = compat.trace_settings()
    assert len({before, inside, compat.trace_settings()}) == 2
    assert inside != before


def test_a_part_that_jax_has_dropped_is_named():
    with pytest.raises(RuntimeError, match=r"needs jax\.interpreters\.absent, which jax"):
        compat.interpreter("absent")
