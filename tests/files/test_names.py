"""A table of `names` does what NumPy and einops do by hand, and `load` undoes `save`."""

import itertools
import math
import pickle

import einops
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from weight_files import assert_same_bits, random_bits, write

import jaxops
from jaxops import Stored, load, save
from jaxops._files import gathering, writing

abstract = jax.ShapeDtypeStruct


def shapes_of(tree, dtype=None):
    return jax.tree.map(lambda leaf: abstract(leaf.shape, dtype or leaf.dtype), tree)


def assert_both_ways(path, tensors, tree, names):
    assert_same_bits(load(write(path, tensors), like=shapes_of(tree), names=names), tree)
    save(path, tree, names=names)
    assert_same_bits(safetensors.numpy.load_file(path), tensors)


def test_the_first_rule_that_matches_gives_the_name(path):
    a, b, c, d, e = (random_bits((2, 3), np.float32, seed) for seed in range(5))
    tree = {"blocks": [{"attn": {"q": {"kernel": a.T}, "k": {"kernel": b}}}], "own": c}
    tree |= {"x": {"x": d, "y": e}}
    names = {
        "blocks.0.attn.k.kernel": "key",
        "blocks/{n}/{rest}/kernel": Stored("{rest}.of.{n}", "o i -> i o"),
        "blocks/0/attn/q/kernel": "too late",
        "{same}/{same}": "twice.{same}",
    }
    tensors = {"key": b, "attn.q.of.0": a, "own": c, "twice.x": d, "x.y": e}
    assert_both_ways(path, tensors, tree, names)
    assert pickle.loads(pickle.dumps(names)) == names


def test_counted_axes_lead_unless_the_layout_places_them(path):
    values = random_bits((11, 2, 3, 4), np.int16)
    tensors = {f"{n}.{e}": values[n, e] for n in range(11) for e in range(2)}
    for stored, leaf in [
        (Stored("{layer}.{e}"), values),
        (Stored("{i}.{e}", "o i -> i o"), values.transpose(0, 1, 3, 2)),
        (Stored("{layer}.{e}", "... i -> i layer ..."), values.transpose(1, 3, 0, 2)),
        (Stored("{layer}.{e}", "o i -> (e o) i", e=2), values.reshape(11, 6, 4)),
    ]:
        assert_both_ways(path, tensors, {"w": leaf}, {"w": stored})


@pytest.mark.parametrize(
    "parts",
    [
        [np.s_[:, :2], np.s_[:, 2:5], np.s_[:, 5:]],
        [np.s_[..., :-3], np.s_[..., -3:]],
        [np.s_[:, ::2], np.s_[:, 1::2]],
        [np.s_[:1, :3], np.s_[:1, 3:], np.s_[1:]],
    ],
)
def test_parts_are_split_and_joined(path, parts):
    fused = random_bits((4, 7), jnp.bfloat16)
    names = {str(n): Stored("fused", "a b -> b a", part=part) for n, part in enumerate(parts)}
    assert_both_ways(path, {"fused": fused}, [fused[part].T for part in parts], names)


def test_a_list_of_names_is_stacked_before_the_layout(path):
    gate, up = (random_bits((4, 3), np.float32, seed) for seed in range(2))
    names = {"{mlp}/w": Stored(["{mlp}.gate", "{mlp}.up"], "n o i -> i (n o)")}
    tree = {"mlp": {"w": np.concatenate([gate, up]).T}}
    assert_both_ways(path, {"mlp.gate": gate, "mlp.up": up}, tree, names)


@st.composite
def cases(draw):
    """A rule, and how NumPy and einops would make its leaves from random tensors."""

    def grouped(axes):
        cuts = sorted(draw(st.lists(st.integers(0, len(axes)), max_size=2)))
        return [axes[i:j] for i, j in itertools.pairwise([0, *cuts, len(axes)])]

    def spelled(groups):
        return " ".join(f"({' '.join(group)})" for group in groups)

    sizes = {axis: draw(st.integers(1, 4)) for axis in "abcd"[: draw(st.integers(1, 4))]}
    left = grouped(list(sizes))
    shape = [math.prod(sizes[axis] for axis in group) for group in left]
    is_listed, layers, pieces = (
        draw(st.booleans()),
        draw(st.integers(0, 3)),
        draw(st.integers(1, 2)),
    )
    templates = [name + ".{n}" * bool(layers) for name in "xy"[: 1 + is_listed]]
    sizes |= {"m": 2} if is_listed else {}
    sizes |= {"n": layers} if layers else {}
    right = grouped(draw(st.permutations(list(sizes))))
    pattern = f"{'m ' * is_listed}{spelled(left)} -> {spelled(right)}"
    axis, is_interleaved = draw(st.integers(0, len(shape) - 1)), draw(st.booleans())
    length = shape[axis]
    shape[axis] *= pieces
    rng = np.random.default_rng(0)
    fused = rng.normal(size=(layers or 1, len(templates), *shape)).astype(jnp.bfloat16)
    tensors = {
        template.format(n=n): fused[n, m]
        for n in range(layers or 1)
        for m, template in enumerate(templates)
    }
    names, tree = {}, {}
    for piece in range(pieces):
        along = (
            np.s_[piece::pieces] if is_interleaved else np.s_[piece * length : (piece + 1) * length]
        )
        part = (*[slice(None)] * axis, along)
        names[f"w{piece}"] = Stored(
            templates if is_listed else templates[0], pattern, part=part, **sizes
        )
        values = fused[(slice(None), slice(None), *part)]
        by_hand = f"{'n' if layers else '()'} {'' if is_listed else '()'} {pattern}"
        tree[f"w{piece}"] = einops.rearrange(values, by_hand, **sizes)
    return names, tensors, tree


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    case=cases(),
    memory=st.sampled_from(["numpy", "pinned_host", "pinned_host", "device"]),
    split=st.integers(0, 2),
    dtype=st.sampled_from([jnp.bfloat16, np.float32]),
    wave=st.sampled_from([40, 2**20]),
)
def test_random_tables_run_both_ways_from_any_shards(
    tmp_path_factory, case, memory, split, dtype, wave
):
    names, tensors, tree = case
    path = write(tmp_path_factory.getbasetemp() / "random.safetensors", tensors)
    shape = tree["w0"].shape
    axis = split % len(shape)
    count = max(count for count in range(1, 5) if shape[axis] % count == 0)
    mesh, spec = Mesh(np.array(jax.devices("cpu")[:count]), "x"), P(*[None] * axis, "x")
    to = NamedSharding(mesh, spec, memory_kind="device" if memory == "numpy" else memory)
    loaded = load(path, to, like=shapes_of(tree, dtype), names=names)
    assert_same_bits(loaded, jax.tree.map(lambda leaf: leaf.astype(dtype), tree))
    with pytest.MonkeyPatch.context() as patch:
        if memory == "device":  # Each shape of a block is compiled, so the blocks stay large.
            patch.setattr(gathering, "is_cpu", lambda device: False)
        else:
            patch.setattr(writing, "_WAVE_BYTES", wave)
        save(path, tree if memory == "numpy" else loaded, names=names, dtype=jnp.bfloat16)
    assert_same_bits(safetensors.numpy.load_file(path), tensors)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        ("bfloat16",) * 2,
        ("bfloat16", "float32"),
        ("float32", "bfloat16"),
        ("float32",) * 2,
        ("int8",) * 2,
        ("float16", "float32"),
    ],
)
@pytest.mark.parametrize("pin", [False, True])
def test_large_stacks_are_transposed_and_cast_in_pieces(tmp_path, link, stored, dtype, pin):
    jaxops.set_pinned_limit(6 * 2**20)
    rng = np.random.default_rng(0)
    shapes = {"odd": (3, 1061, 523), "even": (1, 1024, 1024), "wide": (1, 9, 140_000)}
    stacks = {
        k: rng.integers(-99, 99, shape, np.int8).astype(stored) for k, shape in shapes.items()
    }
    tensors = {f"{key}.{n}": x for key, stack in stacks.items() for n, x in enumerate(stack)}
    tree = {key: stack.swapaxes(1, 2).astype(dtype) for key, stack in stacks.items()}
    names = {"{key}": Stored("{key}.{n}", "o i -> i o")}
    path = write(tmp_path / "model.safetensors", tensors)
    loaded = load(path, jaxops.pinned(link) if pin else link, like=shapes_of(tree), names=names)
    save(path, loaded, names=names, dtype=None if stored == "int8" else stored)
    assert_same_bits(safetensors.numpy.load_file(path), tensors)
    assert_same_bits(loaded, tree)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Stored("w", "o i"), 'needs one "->"'),
        (lambda: Stored("w", "o i -> i"), "o is missing on the right"),
        (lambda: Stored("w", "o -> o i"), "i is neither on the left nor counted"),
        (lambda: Stored("w", "o o -> o"), "duplicate"),
        (lambda: Stored("w", "(2 o) -> o 2"), "needs a name"),
        (lambda: Stored("w", "o ... -> o (...)"), "cannot be undone"),
        (lambda: Stored("w", "o i -> i o", h=2), "has no axis h"),
        (lambda: Stored("w", part=np.s_[0]), "part takes slices"),
        (lambda: Stored("w", part=np.s_[::-1]), "step is 1 or more"),
        (lambda: Stored([]), "a list of names"),
        (lambda: save("unused", {}, names={"w": ["a", "b"]}), "a name or a jaxops.Stored"),
        (lambda: save("unused", {}, names={"w": "a.{}"}), "is no placeholder"),
        (lambda: save("unused", {}, names={"{n}": Stored("{n}", "o -> n o")}), "is in the path"),
        (lambda: load("unused", names={"a": "b"}), "give like too"),
    ],
)
def test_a_rule_that_can_suit_no_leaf_is_refused_by_itself(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (Stored("fc"), "the file has float32[6,4] as fc, and the rule needs [4,6]"),
        (Stored("fc", "(h k) d -> d h k"), "it makes 3 axes; the file has fc as float32[6,4]"),
        (Stored("fc", "h k d -> d (h k)"), "h and k share an axis, so give h= its size"),
        (Stored("fc", "h k d -> d (h k)", h=4), "(h=4 k) cannot make an axis of 6"),
        (Stored("fc", "o i -> i o", part=np.s_[:3]), "the rule needs [6,4]"),
        (Stored("f", "o i -> i o"), "(nearest: fc)"),
    ],
)
def test_an_error_names_the_rule_the_leaf_and_both_shapes(path, reads, stored, words):
    write(path, {"fc": np.ones((6, 4), np.float32)})
    with pytest.raises(ValueError, match=r"dense/kernel  float32\[4,6\]") as error:
        load(path, like={"dense": {"kernel": abstract((4, 6), np.float32)}}, names={"{x}": stored})
    assert f"the rule '{{x}}': {stored!r}" in str(error.value)
    assert words in str(error.value)
    assert not reads


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (Stored("w"), Stored("w"), "the name is that of another leaf"),
        (Stored("w", part=np.s_[:2]), Stored("w", part=np.s_[3:5]), "leave a gap"),
        (Stored("w", part=np.s_[:2]), Stored("w", part=np.s_[1:3]), "overlap"),
        (Stored("w", "a b -> b a"), Stored("v"), "it makes 2 axes"),
    ],
)
def test_a_table_that_would_lose_values_writes_nothing(tmp_path, first, second, words):
    with pytest.raises(ValueError, match=words) as error:
        save(tmp_path, {"a": np.ones(2), "b": np.zeros(2)}, names={"a": first, "b": second})
    assert repr(first) in str(error.value)
    assert not list(tmp_path.iterdir())


def test_no_tensor_layer_or_part_is_left_behind_unless_skipped(path):
    tensors = {f"layers.{n}.w": np.full(4, n, np.float32) for n in range(80)}
    write(path, tensors | {"head.weight": np.ones(9, np.float32)})
    like = {"w": abstract((2, 3), np.float32), "out": jnp.zeros(2), "lora": jnp.zeros(1)}
    names = {"w": Stored("layers.{n}.w", part=np.s_[:3]), "out": "head.weight"}
    with pytest.raises(ValueError, match=r"80 tensors .*\n  layers\.\*\.w \(80, as layers\.0\.w"):
        load(path, like=like, names=names, skip=["out", "lora"])
    with pytest.raises(ValueError, match=r"layers\.1\.w  float32\[4\]  only a part is taken"):
        load(path, like=like, names=names, only="layers.1.w")
    for choice in [{"skip": ["out", "*lora*", "layers/*"]}, {"only": "w"}]:
        loaded = load(path, like=like, names=names, **choice)
        assert loaded["w"].tolist() == [[0] * 3, [1] * 3]
        assert (loaded["out"] is like["out"], loaded["lora"] is like["lora"]) == (True, True)
    assert list(load(path, skip="layers.*")) == ["head.weight"]


def test_the_nearest_name_is_found_among_many(path):
    names = [f"model.layers.{n}.up_proj.weight" for n in range(99)] + ["model.norm.weight"]
    write(path, {name: np.ones(1) for name in names})
    with pytest.raises(ValueError, match=r"nearest: model\.norm\.weight"):
        load(path, like={"model.nrom.weight": np.ones(1)})


def test_a_table_that_is_wrong_for_a_thousand_leaves_gives_a_short_error(path):
    write(path, {f"t{n}": np.ones(2, np.float32) for n in range(1000)})
    like = [abstract((3,), np.float32)] * 1000
    with pytest.raises(ValueError, match="for 1,000 leaves in all") as error:
        load(path, like=like, names={str(n): f"t{n}" for n in range(1000)})
    assert len(str(error.value).splitlines()) < 250


@pytest.mark.parametrize("rest", [{}, {"{x}": "{x}"}])
@pytest.mark.parametrize("typo", ["dense/kernal", "params/{x}/kernel"])
def test_a_misspelt_rule_is_refused(path, typo, rest):
    tree = {"dense": {"kernel": np.arange(4.0).reshape(2, 2), "bias": np.ones(2)}}
    names = {typo: Stored("dense.kernel", "o i -> i o"), **rest}
    message = r"No leaf matches the rule .* meant for dense\.kernel"
    with pytest.raises(ValueError, match=message):
        save(path, tree, names=names)
    assert not path.exists()
    save(path, tree)
    with pytest.raises(ValueError, match=message):
        load(path, like=tree, names=names)


def test_a_rule_for_a_part_that_the_model_lacks_may_be_idle(path):
    names = {"head": "lm_head", "layers/{x}/scale": "h.{x}.w", "layers/{x}/kernel": "h.{x}.w"}
    tree = {"layers": [{"kernel": np.ones(2, np.float32)}], "step": 3}
    save(path, tree, names=names)
    assert list(load(path)) == ["h.0.w", "step"]
    assert load(path, like=tree, names=names)["layers"][0]["kernel"].tolist() == [1, 1]
