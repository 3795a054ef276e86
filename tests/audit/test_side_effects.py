"""`audit` leaves whole what a step reaches by itself."""

import collections
import contextvars
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxops

MODELS = {}
latest = None


class Slotted:
    __slots__ = ("value",)


class Trainer:
    def __init__(self, model):
        self.parts = [types.SimpleNamespace(model=model)]

    def step(self, x):
        return predict(self.parts[0].model, x)


@nnx.jit
def predict(model, x):
    return model(x)


def through_a_global(model):
    MODELS["last"] = model
    return lambda x: predict(MODELS["last"], x)


def through_a_weak_reference(model):
    reference = weakref.ref(model)
    return lambda x: predict(reference(), x)


def through_a_proxy(model):
    proxy = weakref.proxy(model)
    return lambda x: predict(proxy.layers[0], x)


def through_a_context_variable(model):
    current = contextvars.ContextVar("model")
    current.set(model)
    return lambda x: predict(current.get(), x)


def through_the_name_of_a_global(model):
    MODELS["named"] = model
    return lambda x: predict(globals()["MODELS"]["named"], x)


def through_an_installed_package(model):
    gc.a_model = model
    return lambda x: predict(gc.a_model, x)


def through_a_long_list(model):
    entries = [*range(20_000), model]
    return lambda x: predict(entries[-1], x)


@pytest.mark.parametrize(
    "reach",
    [
        lambda model: lambda x: predict(model, x),
        lambda model: lambda x, model=model: predict(model, x),
        lambda model: Trainer(model).step,
        through_a_global,
        through_a_weak_reference,
        through_a_proxy,
        through_a_context_variable,
        through_the_name_of_a_global,
        through_an_installed_package,
        through_a_long_list,
    ],
)
def test_a_model_stays_whole_also_if_the_collector_is_frozen(reach, monkeypatch):
    monkeypatch.setattr(gc, "a_model", None, raising=False)
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    step, x = reach(model), jnp.ones(2)
    before = step(x)
    gc.freeze()
    try:
        with pytest.raises(ValueError, match="closure"):
            jaxops.audit(step, x).raise_if_any()
        with pytest.raises(Exception, match="trace level"):
            jaxops.audit(jax.jit(step), x)
    finally:
        gc.unfreeze()
    assert (step(x) == before).all()


def test_tracers_that_a_plain_function_stores_are_taken_back():
    zero = total = jnp.zeros(2)
    owner, slotted = types.SimpleNamespace(w=zero, calls=0), Slotted()
    slotted.value, losses, recent, metrics = zero, [zero] * 20_000, collections.deque(), {}

    def step(x):
        global latest
        nonlocal total
        owner.w, owner.new, owner.calls = {"w": x + 1}, types.SimpleNamespace(x=x), 1
        latest = total = slotted.value = metrics["loss"] = x + 2
        losses.append(x)
        recent.append(x)
        return x

    jaxops.audit(step, jnp.ones(2)).raise_if_any()
    assert owner.w is total is slotted.value is losses[0] is zero
    assert (latest, metrics, len(losses), len(recent)) == (None, {}, 20_000, 0)
    assert (hasattr(owner, "new"), owner.calls) == (False, 1)


def test_a_plain_function_that_donates_is_traced_once():
    add, traces = jax.jit(lambda w: w + 1, donate_argnums=0), []
    jaxops.audit(lambda w: traces.append(1) or add(w), jnp.ones(2)).raise_if_any()
    assert traces == [1]
