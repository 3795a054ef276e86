"""`load` gives what the safetensors library wrote, where it was asked to."""

import dataclasses
import os

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from link import finish_compiles
from weight_files import (
    DTYPES,
    assert_same_bits,
    entry,
    random_bits,
    write,
    write_raw,
    write_shards,
)

import jaxops
from jaxops import load, save
from jaxops._files import tensor
from jaxops._transfer import fill
from jaxops._transfer.pool import POOL

MIB = 2**20
abstract = jax.ShapeDtypeStruct


def test_every_dtype_keeps_its_bits_in_every_shape(path, link):
    shapes = [(), (0,), (3, 0, 2), (5,), (130, 257)]
    tensors = {
        f"{dtype}.{shape}": random_bits(shape, dtype) for dtype in DTYPES for shape in shapes
    }
    with jax.enable_x64(True):
        loaded = load(write(path, tensors), link)
        assert_same_bits(loaded, tensors)
    assert all(array.committed and array.devices() == {link} for array in loaded.values())


def test_four_bit_floats_are_unpacked_low_bits_first(path, mesh):
    write_raw(path, {"w": entry("F4", (4, 3), 0, 6)}, bytes([0x10, 0x32, 0x54, 0x76, 0xA9, 0xFB]))
    expected = [[0, 0.5, 1], [1.5, 2, 3], [4, 6, -0.5], [-1, -1.5, -6]]
    whole = load(path)["w"]
    assert whole.dtype == jnp.float4_e2m1fn
    assert np.asarray(whole).astype(float).tolist() == expected
    # Every other shard starts in the middle of a byte.
    like = {"w": abstract((4, 3), np.float32)}
    split = load(path, NamedSharding(mesh, P("data")), like=like)["w"]
    assert split.tolist() == expected


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_tensors_may_lie_at_odd_offsets(path, padding):
    values = random_bits((70_000,), np.float32)
    header = {"b": entry("F32", values.shape, 1, 1 + values.nbytes), "a": entry("U8", (), 0, 1)}
    write_raw(path, header, b"\x07" + values.tobytes(), padding)
    assert_same_bits(load(path), {"a": np.uint8(7), "b": values})


def test_shards_load_by_index_or_folder_through_the_links_of_a_cache(tmp_path):
    tensors = {f"layer.{number}": random_bits((4, 3), np.float32, number) for number in range(3)}
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    index = write_shards(blobs, *({name: array} for name, array in tensors.items()))
    for number, file in enumerate(list(blobs.iterdir())):
        file.rename(blobs / f"{number:040x}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number:040x}")
    write(snapshot / "consolidated.safetensors", {"other": np.ones(1)})
    (snapshot / "._model.safetensors.index.json").write_bytes(b"\0")
    assert_same_bits(load(snapshot), tensors)
    assert_same_bits(load(str(snapshot / index.name)), tensors)


@hypothesis.given(
    shape=st.lists(st.sampled_from([4, 8, 12]), min_size=1, max_size=3),
    axes=st.tuples(*[st.none() | st.integers(0, 2)] * 2),
    dtype=st.sampled_from([None, jnp.bfloat16]),
    limits=st.tuples(st.sampled_from([1, 50, MIB]), st.sampled_from([1, 20, MIB])),
)
def test_each_shard_holds_its_part_however_it_is_read(tmp_path_factory, shape, axes, dtype, limits):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    path = write(tmp_path_factory.getbasetemp() / "shards.safetensors", {"w": values})
    spec = [
        tuple(name for name, at in zip("xy", axes, strict=True) if at == axis) or None
        for axis in range(len(shape))
    ]
    sharding = NamedSharding(Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y")), P(*spec))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor, "_SCRATCH_BYTES", limits[0])
        patch.setattr(tensor, "_WIDE_GAP_BYTES", limits[1])
        loaded = load(path, sharding, dtype=dtype)["w"]
    assert loaded.sharding == sharding
    for shard in loaded.addressable_shards:
        assert_same_bits(shard.data, values[shard.index].astype(dtype or np.float32))


@pytest.mark.parametrize(("shape", "spec"), [((64, 64), P("data")), ((3, 2**16), P(None, "data"))])
def test_a_split_tensor_is_read_once(path, mesh, reads, shape, spec):
    values = random_bits(shape, np.float32)
    assert_same_bits(load(write(path, {"w": values}), NamedSharding(mesh, spec)), {"w": values})
    assert sum(nbytes for _, nbytes in reads) == values.nbytes


@pytest.mark.parametrize("pin", [False, True])
def test_a_shard_is_read_once_for_all_its_replicas(path, cpus, reads, pin):
    tensors = {f"w{number}": random_bits((2 * number, 3), np.int32) for number in range(9)}
    mesh = Mesh(np.reshape(cpus[::-1], (2, 2)), ("data", "model"))
    sharding = NamedSharding(mesh, P("model"), memory_kind="pinned_host" if pin else "device")
    write(path, tensors)
    for _ in range(3):  # The third is unpacked on the devices.
        reads.clear()
        for name, array in load(path, sharding).items():
            assert array.sharding == sharding
            for shard in array.addressable_shards:
                assert_same_bits(shard.data, tensors[name][shard.index])
        assert sum(nbytes for _, nbytes in reads) == sum(x.nbytes for x in tensors.values())
        finish_compiles()


def test_a_policy_matches_names_and_sees_the_cast_dtype(path, mesh):
    tensors = {name: np.ones((4, 4), np.float32) for name in ("h.0.w", "ema.w", "bias")}
    rules = {
        "h.*.w": lambda shape, dtype: P(None, "data") if dtype == jnp.bfloat16 else P(),
        "ema.*": jaxops.pinned(P("data")),
    }
    policy = jaxops.Policy(rules, mesh=mesh)
    loaded = load(write(path, tensors), policy, dtype=jnp.bfloat16)
    assert loaded["h.0.w"].sharding.spec == P(None, "data")
    assert loaded["ema.w"].sharding.memory_kind == "pinned_host"
    assert not jaxops.validate(loaded, policy).findings
    assert_same_bits(loaded, {name: x.astype(jnp.bfloat16) for name, x in tensors.items()})


def test_a_rule_that_misses_only_by_its_separator_is_a_warning(path, mesh):
    like = {"h": {"w": np.ones(4, np.float32)}}
    save(path, like)
    dots, slashes = (
        jaxops.Policy({glob: P("data"), "absent.*": P()}, mesh=mesh) for glob in ("h.*", "h/*")
    )
    assert load(path, dots)["h.w"].sharding == load(path, slashes, like=like)["h"]["w"].sharding
    with pytest.warns(UserWarning, match=r'"h/\*" places nothing.* are: h\.w'):
        load(path, slashes)
    with pytest.warns(UserWarning, match=r'"h\.\*" places nothing.* are: h/w') as caught:
        load(path, dots, like=like)
    assert [warning.filename for warning in caught] == [__file__]


def test_64_bits_narrow_but_an_integer_never_wraps(path):
    write(path, {"ids": np.arange(3), "w": np.ones(2), "hash": np.array([1, 2**32 + 5])})
    expected = {"ids": np.arange(3, dtype=np.int32), "w": np.ones(2, np.float32)}
    assert_same_bits(load(path, only=["ids", "w"]), expected)
    with pytest.raises(ValueError, match=r"'hash' in .*model.safetensors holds 4294967301.*x64"):
        load(path)


def test_only_reads_what_its_globs_match(path, reads):
    write(path, {name: np.ones(8, np.float32) for name in ("enc.0.w", "enc/1/w", "dec.w", "head")})
    assert list(load(path, only="enc.*")) == ["enc.0.w", "enc/1/w"]
    assert len(reads) == 2
    assert list(load(path, only=iter(["dec/*", "head"]))) == ["dec.w", "head"]
    with pytest.raises(ValueError, match=r"only='enc' matches nothing .*model.safetensors"):
        load(path, only=["head", "enc"])


def test_like_gives_the_structure_and_the_other_leaves(path, reads):
    @dataclasses.dataclass
    class Model:
        layers: list
        name: str

    w, b = random_bits((2, 3), np.float32), np.arange(3, dtype=np.int32)
    write(path, {"layers.0.w": w, "layers/1/b": b, "unused": np.ones(9)})
    like = Model([{"w": abstract((2, 3), np.float32)}, {"b": jnp.zeros(3, int), "rate": 0.5}], "m")
    loaded = load(path, like=like, skip="unused")
    assert (type(loaded), loaded.name, loaded.layers[1].pop("rate")) == (Model, "m", 0.5)
    assert_same_bits(loaded.layers, [{"w": w}, {"b": b}])
    assert len(reads) == 2


def test_a_leaf_goes_where_its_like_is_unless_told(path, mesh, cpus):
    write(path, {name: np.ones(4, np.float32) for name in "abcde"})
    split = NamedSharding(mesh, P("data"))
    like = {
        "a": jax.device_put(np.zeros(4, np.float32), cpus[2]),
        "b": abstract((4,), np.float32, sharding=split),
        "c": jaxops.copy(np.zeros(4, np.float32), jaxops.pinned(cpus[1])),
        "d": abstract((4,), np.float32),
        "e": np.zeros(4, np.float32),
    }
    like["a"].delete()
    loaded = load(path, like=like)
    assert [loaded[name].sharding for name in "abc"] == [like[name].sharding for name in "abc"]
    assert loaded["d"].devices() == loaded["e"].devices() == {cpus[0]}
    mixed = load(path, dict.fromkeys("acde", cpus[3]) | {"b": None}, like=like)
    assert (mixed["a"].devices(), mixed["b"].sharding) == ({cpus[3]}, split)
    assert all(x.devices() == {cpus[3]} for x in load(path, cpus[3], like=like).values())


def test_with_only_the_rest_of_like_stays_and_dtype_overrides_it(path):
    write(path, {"body.w": np.full(2, 3, np.float16), "head": np.ones(1000, np.float16)})
    like = {"body": {"w": jnp.zeros(2)}, "head": jnp.zeros(10), "adapter": jnp.zeros(1)}
    loaded = load(path, like=like, only="body.*", dtype=jnp.bfloat16)
    assert loaded["head"] is like["head"]
    assert loaded["adapter"] is like["adapter"]
    assert_same_bits(loaded["body"]["w"], np.full(2, 3, jnp.bfloat16))


def test_all_that_does_not_fit_like_is_one_error_before_any_read(path, mesh, reads):
    names = ["model.lost", "shape", "dtype", "ints", "odd", "x/y.z", "x.y/z"]
    write(path, {name: np.ones(3, np.float32) for name in names})
    three = abstract((3,), np.float32)
    like = {
        "lost": three,
        "shape": abstract((3, 1), np.float32),
        "dtype": abstract((3,), bool),
        "ints": abstract((3,), np.int32),
        "odd": three,
        "x": {"y": {"z": three}},
    }
    with pytest.raises(ValueError, match=r"model\.safetensors") as error:
        load(path, NamedSharding(mesh, P("data")), like=like)
    for words in (
        "1 leaf cannot be found",
        "no lost (nearest: model.lost)",
        "as no leaf takes them:\n  model.lost  float32[3]",
        "shape  float32[3,1]  the file has float32[3]",
        "2 leaves cannot be loaded",
        "cannot be split over 4 devices",
        "cannot be told apart",
    ):
        assert words in str(error.value)
    with pytest.raises(TypeError, match="like holds no arrays"):
        load(path, like=object())
    assert not reads


def test_an_nnx_model_comes_back_with_its_random_state(path):
    def build(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, x = build(1), np.ones((2, 3), np.float32)
    save(path, model)
    assert "layers.0.kernel" in safetensors.numpy.load_file(path)
    loaded = load(path, like=nnx.eval_shape(lambda: build(0)))
    assert_same_bits(loaded(x), model(x))


def test_an_equinox_model_comes_back(path):
    model, x = eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(1)), np.ones(3, np.float32)
    save(path, model)
    like = eqx.filter_eval_shape(eqx.nn.MLP, 3, 3, 3, 1, key=jax.random.key(0))
    assert_same_bits(load(path, like=like)(x), model(x))


def test_a_first_load_compiles_nothing(path, link, compiles):
    tensors = {f"w{number}": random_bits((number + 1, 1000), np.float32) for number in range(40)}
    loaded = load(write(path, tensors), link, dtype=jnp.bfloat16)
    assert not compiles
    assert len(loaded) == 40


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_a_file_larger_than_the_pool_goes_through_it(path, link, dtype):
    jaxops.set_pinned_limit(MIB)
    rng = np.random.default_rng(0)
    tensors = {f"w{n}": rng.random((100, 500 + n), np.float32) for n in range(12)}
    tensors["embedding"] = rng.random((1001, 777), np.float32)
    loaded = load(write(path, tensors), link, dtype=dtype)
    assert 0 < POOL.nbytes <= MIB
    assert_same_bits(loaded, {name: x.astype(dtype or x.dtype) for name, x in tensors.items()})


@pytest.mark.parametrize("pin", [False, True])
def test_the_result_owes_nothing_to_the_file(path, link, pin):
    tensors = {"large": random_bits((3 * MIB,), np.uint8), "small": random_bits((5,), np.uint8)}
    loaded = load(write(path, tensors), jaxops.pinned(link) if pin else link)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
        file.truncate(0)
    assert_same_bits(loaded, tensors)
    assert loaded["large"].sharding.memory_kind == ("pinned_host" if pin else "device")


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_large_tensors_are_read_and_rounded_without_python(path, link, reads, dtype):
    ties = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32(
        [0, 2**15 - 1, 2**15, 65535]
    )
    tensors = {"ties": ties.view(np.float32), "empty": np.ones((0, 2), np.float32)}
    tensors |= {f"w{n}": random_bits((n, 300_001), np.float32, n) for n in (1, 4, 9)}
    tensors |= {"odd": random_bits((MIB + 1,), np.uint8), "half": random_bits((MIB,), jnp.bfloat16)}
    for values in tensors.values():
        if values.dtype == np.float32:  # Such numbers would be refused, as they round to infinity.
            values[np.isfinite(values) & (np.abs(values) > 3.39e38)] = 1
    loaded = load(write(path, tensors), link, dtype=dtype)
    with np.errstate(all="ignore"):
        expected = {
            name: x.astype(dtype) if dtype and name != "odd" else x for name, x in tensors.items()
        }
    assert_same_bits(loaded, expected)
    assert not reads


@pytest.mark.parametrize("spec", [P("data"), P(None, "data")])
@pytest.mark.parametrize("has_module", [True, False])
def test_large_shards_are_right_with_and_without_the_c_module(
    path, mesh, spec, has_module, monkeypatch
):
    if not has_module:
        monkeypatch.setattr(fill, "_gather", None)
    weights = np.random.default_rng(0).standard_normal((1028, 2052), np.float32)
    loaded = load(write(path, {"w": weights}), NamedSharding(mesh, spec), dtype=jnp.bfloat16)
    assert_same_bits(loaded["w"], weights.astype(jnp.bfloat16))


def test_a_file_that_shrinks_is_an_error_and_the_next_load_works(path, link):
    tensors = {f"w{number}": random_bits((2 * MIB,), np.uint8, number) for number in range(4)}
    write(path, tensors)
    shrinks = jaxops.Policy(default=lambda *_: os.truncate(path, 3 * MIB) or link)
    with pytest.raises(OSError, match=r"model.safetensors shrank while 'w\d' was being read"):
        load(path, shrinks)  # A policy is asked after the headers are read, and before the tensors.
    assert_same_bits(load(write(path, tensors), link), tensors)


def test_a_file_that_is_overwritten_in_place_is_an_error(path, monkeypatch):
    os.utime(write(path, {"w": np.zeros(4, np.float32)}), (0, 0))
    preadv = os.preadv

    def overwrite(*arguments):
        path.write_bytes(safetensors.numpy.save({"w": np.ones(4, np.float32)}))
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", overwrite)
    with pytest.raises(OSError, match=r"model\.safetensors changed while it was being read"):
        load(path)


def test_short_reads_are_continued(path, monkeypatch):
    tensors, preadv = {"w": random_bits((1000,), np.float32)}, os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, into, at: preadv(file, [into[0][:333]], at))
    assert_same_bits(load(write(path, tensors)), tensors)


def test_a_file_that_is_saved_over_during_a_load_gives_the_old_weights(path):
    old = {name: np.zeros(MIB, np.uint8) for name in "ab"}
    write(path, old)
    saves_over = jaxops.Policy(default=lambda *_: save(path, {"c": np.ones(3 * MIB, np.uint8)}))
    assert_same_bits(load(path, saves_over), old)
    assert list(load(path)) == ["c"]


def test_load_is_an_explicit_transfer_and_works_under_a_trace(path):
    write(path, {"w": np.full(3, 2, np.float32)})
    with jax.transfer_guard("disallow"):
        loaded = load(path)
    assert loaded["w"].tolist() == [2, 2, 2]
    assert jax.jit(lambda x: x * load(path)["w"])(3).tolist() == [6, 6, 6]


def test_to_takes_a_tree_of_placements_and_the_ambient_mesh(path, mesh, cpus):
    write(path, {"a.w": np.ones(4, np.float32), "b": np.ones(4, np.float32)})
    like = {"a": {"w": abstract((4,), np.float32)}, "b": abstract((4,), np.float32)}
    loaded = load(path, {"a": cpus[1], "b": cpus[2]}, like=like)
    assert (loaded["a"]["w"].devices(), loaded["b"].devices()) == ({cpus[1]}, {cpus[2]})
    with jax.set_mesh(mesh):
        assert load(path, {"a.w": P("data"), "b": P()})["a.w"].sharding.spec == P("data")
        assert load(path)["b"].sharding == NamedSharding(mesh, P())
        assert load(path, like=like)["b"].sharding == NamedSharding(mesh, P())


def test_eval_shape_under_an_explicit_mesh_tells_each_leafs_split(path, explicit_mesh):
    def build():
        return {"w": jnp.zeros((4, 2), out_sharding=P("data")), "b": jnp.zeros(2)}

    tensors = {"w": random_bits((4, 2), np.float32), "b": np.ones(2, np.float32)}
    with jax.set_mesh(explicit_mesh):
        loaded = load(write(path, tensors), like=jax.eval_shape(build))
    assert loaded["w"].sharding.is_equivalent_to(NamedSharding(explicit_mesh, P("data")), 2)
    assert loaded["b"].sharding.is_equivalent_to(NamedSharding(explicit_mesh, P()), 1)
    assert_same_bits(loaded, tensors)


def test_every_missing_leaf_is_listed(path):
    like = {f"w{number}": abstract((), np.float32) for number in range(50)}
    with pytest.raises(ValueError, match="50 leaves cannot be found") as error:
        load(write(path, {"other": np.ones(1)}), like=like)
    assert all(f"  {name} " in str(error.value) for name in like)


def test_names_keep_their_slashes_through_a_load_and_a_save(path):
    tensors = {"mlp/linear.w": np.ones(1, np.float32), "mlp.linear.w": np.zeros(1, np.float32)}
    save(path, load(write(path, tensors), like=tensors))
    assert_same_bits(safetensors.numpy.load_file(path), tensors)


@pytest.mark.parametrize("spec", [P(), P("model")])
def test_replicas_that_were_read_once_can_be_donated(path, cpus, spec):
    values = np.arange(2**19, dtype=np.float32)
    sharding = NamedSharding(Mesh(np.reshape(cpus, (2, 2)), ("data", "model")), spec)
    loaded = load(write(path, {"w": values}), sharding)["w"]
    for shard in jax.jit(lambda w: w + 1, donate_argnums=0)(loaded).addressable_shards:
        assert_same_bits(shard.data, values[shard.index] + 1)
