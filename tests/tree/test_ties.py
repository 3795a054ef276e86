"""What NNX shares stays shared. NNX's own `split` and `clone` say what that means."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._tree import flatten, leaf_paths, same_arrays, unwrapped, wrapped, wrapped_and_arrays


class Holder(nnx.Module):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, part)


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def language_model():
    table, block = nnx.Param(jnp.arange(8.0).reshape(4, 2)), Holder(w=nnx.Param(jnp.ones(4)))
    return Holder(embed=Holder(table=table), head=Holder(kernel=table), a=block, b=block)


def is_tied(model):
    return model.embed.table is model.head.kernel and model.a is model.b


CALLS = {
    "place": lambda tree: jaxops.place(tree, "cpu:1"),
    "policy": lambda tree: jaxops.place(tree, jaxops.Policy({"*": "cpu:1"})),
    "copy": jaxops.copy,
    "copy_to_device": jaxops.copy_to_device,
    "copy_to_host": jaxops.copy_to_host,
    "copy_like": lambda tree: jaxops.copy_like(tree, tree),
    "to_numpy": jaxops.to_numpy,
    "to_numpy_async": lambda tree: jaxops.to_numpy_async(tree).result(),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_keeps_ties_also_across_containers(call):
    model = language_model()
    assert is_tied(call(model))
    result = call(Pair(model, types.SimpleNamespace(table=model.embed.table)))
    assert is_tied(result.left)
    assert result.right.table is result.left.embed.table is not model.embed.table
    np.testing.assert_array_equal(result.right.table.get_value(), np.arange(8).reshape(4, 2))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 20), max_size=3), min_size=1, max_size=5))
def test_any_graph_of_modules_keeps_its_shape(choices):
    nodes = [nnx.Param(np.full(2, n, np.float32)) for n in range(3)] + [nnx.Cache(None)]
    for picks in choices:
        nodes.append(Holder(**{f"p{i}": nodes[pick % len(nodes)] for i, pick in enumerate(picks)}))
    model = nnx.List(nodes[-3:])
    graph, state = nnx.split(jaxops.copy(model))
    assert graph == nnx.graphdef(model)
    jax.tree.map(np.testing.assert_array_equal, state, nnx.state(model))


def test_layers_that_share_rngs_go_on_drawing_different_numbers():
    rngs = nnx.Rngs(0)
    first, second = jaxops.copy([Holder(rngs=rngs), Holder(rngs=rngs)])
    assert [first.rngs.normal(()), second.rngs.normal(())] == [rngs.normal(()), rngs.normal(())]


def test_a_copy_under_nnx_jit_and_grad_keeps_ties():
    @nnx.jit
    @nnx.grad
    def gradient(model):
        copied = jaxops.copy(model)
        assert is_tied(copied)
        return copied.embed.table[...].sum() + 2 * copied.head.kernel[...].sum()

    assert (gradient(language_model())["embed"]["table"][...] == 3).all()


def test_one_array_or_state_at_two_paths_gives_copies_that_can_each_be_donated():
    array, model = jnp.ones(3), Holder(w=nnx.Param(jnp.ones(3)))
    tree = jaxops.copy([array, array, model, nnx.state(model), nnx.state(model)])
    result = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(tree)
    assert [leaf.sum() for leaf in jax.tree.leaves(result)] == [-3] * 5


def test_the_first_rule_that_matches_any_path_places_a_tied_leaf():
    mesh = Mesh(np.array(jax.devices()), ("x",))
    policy = jaxops.Policy({"head/kernel": P("x"), "embed/*": P()}, mesh=mesh)
    model, split = jaxops.place(language_model(), policy), NamedSharding(mesh, P("x"))
    assert model.embed.table[...].sharding == split
    assert jax.tree.leaves(policy.shardings(model))[2:] == [split, split]
    assert not jaxops.validate(model, policy).findings
    assert jax.tree.leaves(jaxops.place(wrapped(model), policy))[1].sharding == split


def test_entries_for_a_tied_leaf_must_agree():
    model, to = language_model(), {"a": "cpu:0", "b": None, "head": "cpu:1"}
    assert jaxops.place(model, to).embed.table[...].devices() == {jax.devices("cpu")[1]}
    with pytest.raises(ValueError, match=r"two places(.|\n)*embed/table .* embed and head"):
        jaxops.place(model, to | {"embed": "cpu:2"})


def test_like_may_have_a_tied_leaf_at_any_of_its_paths():
    model, there = language_model(), jaxops.copy(np.ones(1), "cpu:2")
    result = jaxops.copy_like(model, {"b": {"w": there}, "head": {"kernel": there}})
    assert is_tied(result)
    assert result.embed.table[...].devices() == there.devices()


def test_a_wrapped_tree_is_donated_to_jit_and_keeps_its_ties_inside():
    def step(plain):
        pair = unwrapped(plain)
        pair.left.head.kernel[...] += pair.right(1)
        return wrapped(pair, static=lambda leaf: leaf is abs)

    plain = wrapped(Pair(language_model(), abs), static=lambda leaf: leaf is abs)
    assert leaf_paths(plain) == ["left/a/w", "left/embed/table"]
    result = jax.jit(step, donate_argnums=0)(plain)
    assert jax.tree.structure(result) == jax.tree.structure(plain)
    first, second = unwrapped((result, wrapped(language_model())))
    assert is_tied(first.left)
    assert is_tied(second)
    assert (first.left.embed.table[0, 0], second.head.kernel[0, 0]) == (1, 0)


def test_flatten_gives_a_tied_leaf_once_with_all_of_its_paths():
    assert flatten(language_model()).paths() == [["a/w", "b/w"], ["embed/table", "head/kernel"]]


def test_same_arrays_are_found_by_identity():
    array, number = np.ones(2), np.float32(1)
    assert same_arrays([array, array.copy(), array, number, number, 1, 1]) == [0, 1, 0, 3, 4, 5, 6]


def test_the_views_of_a_tied_torch_weight_are_the_same_array():
    torch = pytest.importorskip("torch")
    weight = torch.ones(2, 2)
    assert same_arrays([weight.detach(), weight.T, weight.detach()]) == [0, 1, 0]


def test_the_arrays_of_a_wrapped_tree_are_listed_once_for_each_path():
    array, other = jnp.ones(2), jnp.ones(3)
    part, variable = {"w": array}, nnx.Param(other)
    for tree in [array, 1, {"a": (array, other)}], [part, part], [variable, {"tied": variable}]:
        plain, arrays = wrapped_and_arrays(tree)
        expected = [leaf for leaf in jax.tree.leaves(plain) if isinstance(leaf, jax.Array)]
        assert sorted(map(id, arrays)) == sorted(map(id, expected))
