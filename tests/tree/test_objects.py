"""An array inside another object is copied, or the object is refused by name."""

import collections
import dataclasses
import functools
import logging
import pathlib
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops

CALLS = [
    jaxops.copy,
    jaxops.copy_to_host,
    jaxops.to_numpy,
    jaxops.to_numpy_async,
    lambda tree: jaxops.place(tree, jaxops.Policy()),
    lambda tree: jaxops.copy_like(tree, np.ones(1)),
]


class Slots:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value

    def get(self):
        return self.__value


class Row(list):
    pass


def in_a_graph(array):
    weight = nnx.Param(array)

    class Graph(nnx.Module, pytree=False):
        def __init__(self):
            self.weight = weight

    return Graph()


@dataclasses.dataclass
class Link:
    value: object
    next: object = None


def in_objects(array):
    objects = np.empty(1, object)
    objects[0] = array
    return Slots(objects)


HIDERS = {
    "slots": Slots,
    "method": lambda array: Slots(array).get,
    "deep": lambda array: functools.reduce(lambda x, _: Slots({"x": [x]}), range(2000), array),
    "partial": lambda array: functools.partial(np.add, array),
    "closure": lambda array: lambda: array,
    "default": lambda array: lambda x=array: x,
    "jitted": lambda array: jax.jit(lambda: array),
    "ref": lambda array: jax.new_ref(jnp.asarray(array)),
    "list": lambda array: Row([array]),
    "dataclass": lambda array: Link(Slots(array)),
    "objects": in_objects,
    "graph": in_a_graph,
    "torch": lambda _: pytest.importorskip("torch").nn.Linear(1, 1),
}


@pytest.mark.parametrize("hide", HIDERS.values(), ids=HIDERS)
def test_an_object_that_hides_arrays_is_refused_by_name(hide):
    tree = {"w": np.ones(2), "layer": hide(np.ones(2))}
    for call in CALLS:
        with pytest.raises(ValueError, match=r"1 leaf cannot be looked into.*\n  layer "):
            call(tree)


def test_objects_without_arrays_pass_through():
    mesh, loop, jitted = jax.make_mesh((1,), ("x",)), Link("a"), jax.jit(jnp.sin)
    loop.next = loop
    assert mesh.device_ids.size == jitted(1.0).size
    objects = [jax.nn.relu, jax.nn.gelu, jnp.add, jitted, optax.adam(0.1).update, mesh, loop, np]
    objects += [pathlib.Path(), np.random.default_rng(), logging.Formatter(), Slots(np.float32(1))]
    objects += [counter := jaxops.IterationCounter(), Slots(weakref.proxy(Link(None)))]
    next(counter)
    assert all(x is y for x, y in zip(jaxops.copy(objects), objects, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Graph:
    nodes: object
    edges: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize("hold", [lambda x: x, jnp.asarray, lambda x: ("a", Link({"x": x}))])
def test_an_array_in_a_static_field_is_refused_by_name(hold, tmp_path):
    tree = {"in": Link([Graph(np.ones(4), hold(np.ones(2)))])}
    executor = jaxops.ParallelExecutor(lambda state, batch: (state, {}))
    uses = [lambda x: next(jaxops.prefetch([x])), lambda x: jaxops.save(tmp_path, x)]
    for call in *CALLS, *uses, executor.place, lambda x: executor.run((), x):
        with pytest.raises(ValueError, match=r"Graph at in/value/0 has an array .* static field"):
            call(tree)


def test_static_functions_meshes_and_settings_pass_through():
    table = np.ones(2)
    static = lambda: table, optax.adam(lambda _: table), jax.make_mesh((1,), ("x",)), Link("a")
    assert jaxops.copy(Graph(table, static)).edges is static


def test_namespaces_and_deques_are_copied():
    source = np.zeros(2, np.float32)
    result = jaxops.copy(types.SimpleNamespace(name="a", last=collections.deque([source], 3)))
    source[:] = 1
    assert (result.name, result.last.maxlen, result.last[0].tolist()) == ("a", 3, [0, 0])


def test_an_array_in_an_attribute_of_a_mapping_is_copied_or_refused():
    class Batch(dict):
        pass

    class Strict(dict):
        def __init__(self, *, x):
            super().__init__(x=x)

    batch, strict = Batch(x=1), Strict(x=1)
    batch.mask = strict.mask = np.zeros(2)
    result = jaxops.copy(batch)
    batch.mask[:] = 1
    assert (result, result.mask.tolist()) == ({"x": 1}, [0, 0])
    with pytest.raises(ValueError, match=r"Strict .* attribute mask"):
        jaxops.copy(strict)


def test_to_numpy_refuses_a_ragged_array_whose_rows_it_would_share():
    assert jaxops.to_numpy(np.array(["a", None])).tolist() == ["a", None]
    with pytest.raises(ValueError, match=r"hold arrays:\n  rows"):
        jaxops.to_numpy({"rows": np.array([np.ones(1), np.ones(2)], object)})


def loops():
    plain, link, module = {"w": np.ones(1)}, Link(np.ones(1)), nnx.Dict(w=nnx.Param(np.ones(1)))
    plain["next"], link.next, module.next = plain, link, module
    return plain, link, module


@pytest.mark.parametrize("kind", range(3))
def test_a_tree_that_contains_itself_is_refused(kind):
    for call in CALLS:
        with pytest.raises(ValueError, match="contains itself: loop/next is loop again"):
            call({"loop": loops()[kind]})


@pytest.mark.parametrize("nest", [lambda x: [x], Link, lambda x: types.SimpleNamespace(x=x)])
def test_nesting_has_a_limit(nest):
    def nested(depth):
        return functools.reduce(lambda tree, _: nest(tree), range(depth), np.ones(1))

    assert len(jaxops.describe(jaxops.place(nested(100), jaxops.Policy()))) == 1
    for depth in 101, 3000:
        with pytest.raises(ValueError, match="more than 100 levels"):
            jaxops.copy(nested(depth))
