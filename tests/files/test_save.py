"""`save` writes what other readers expect, and never leaves half a file."""

import errno
import functools
import os
import resource
import signal
import subprocess
import sys
import tracemalloc
import types

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from weight_files import DTYPES, assert_same_bits, random_bits, write

import jaxops
from jaxops import load, save
from jaxops._files import writing

OLD = {"old": np.arange(3, dtype=np.int32)}


@pytest.fixture
def path(tmp_path):
    """A file that holds `OLD`."""
    return write(tmp_path / "model.safetensors", OLD)


def assert_untouched(path):
    assert_same_bits(safetensors.numpy.load_file(path), OLD)
    assert os.listdir(path.parent) == [path.name]


def test_the_library_reads_every_dtype_from_a_device(path, link):
    shapes = [(), (0, 2), (33, 700)]
    tensors = {f"{dtype}{shape}": random_bits(shape, dtype) for dtype in DTYPES for shape in shapes}
    with jax.enable_x64(True):
        save(path, jax.device_put(tensors, link))
    found = dict(safetensors.deserialize(path.read_bytes()))
    assert found == dict(safetensors.deserialize(safetensors.numpy.save(tensors)))


def test_names_are_paths_and_arrays_of_any_layout_are_written_in_order(path, mesh):
    values = np.arange(12, dtype=np.float32).reshape(4, 3)
    tree = {
        "layers": [{"split": jax.device_put(values, NamedSharding(mesh, P("data")))}, None],
        "views": (values.T, values[::-2], values.astype(">f4"), np.float32(2)),
        "pinned": jaxops.copy_to_host(values),
        "name": "mlp",
    }
    save(path, tree, metadata={"format": "pt", "é": "\n"})
    expected = {"layers.0.split": values, "pinned": values, "views.0": values.T}
    expected |= {"views.1": values[::-2], "views.2": values, "views.3": np.float32(2)}
    assert_same_bits(safetensors.numpy.load_file(path), expected)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"format": "pt", "é": "\n"}


_leaves = st.builds(
    random_bits,
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.sampled_from(["bfloat16", "float32", "int8", "bool"]),
    st.integers(0, 9),
)
_keys = st.text('ab"é \n\\', min_size=1, max_size=3)
_trees = st.recursive(
    _leaves, lambda nodes: st.lists(nodes) | st.dictionaries(_keys, nodes), max_leaves=6
)


@hypothesis.settings(max_examples=30)
@hypothesis.given(tree=_trees)
def test_any_tree_comes_back(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "new" / "folder" / "tree.safetensors"
    save(path, tree)
    assert_same_bits(load(path, like=tree), tree)


def test_keys_and_four_bit_floats_come_back(path, mesh):
    keys = jax.device_put(jax.random.split(jax.random.key(1), 4), NamedSharding(mesh, P("data")))
    tree = {"keys": keys, "f4": np.array([[0.5, -6], [1, 3]], jnp.float4_e2m1fn)}
    save(path, tree)
    assert dict(safetensors.deserialize(path.read_bytes()))["f4"]["data"] == b"\xf1\x52"
    loaded = load(path, like=tree)
    assert (loaded["keys"].dtype, loaded["keys"].shape) == (keys.dtype, keys.shape)
    assert loaded["keys"].sharding.is_equivalent_to(keys.sharding, 1)
    assert_same_bits(jax.random.key_data(loaded["keys"]), jax.random.key_data(keys))
    assert_same_bits(loaded["f4"], tree["f4"])


def test_what_cannot_be_saved_is_refused_before_any_write(path, monkeypatch):
    one, deleted = np.ones(1), jax.device_put(np.ones(1))
    deleted.delete()
    for tree, words in [
        ({"a.b": one, "a": {"b": one}}, "2 leaves cannot be saved, as the name"),
        ({"__metadata__": one}, "cannot be saved, as the name"),
        ({"w": jax.ShapeDtypeStruct((1,), np.float32)}, "without values:\n  w "),
        ({"w": np.array(["text"]), "q": np.ones(2, jnp.int4)}, "2 leaves .* no such dtype"),
        ({"w": np.ones(3, jnp.float4_e2m1fn)}, "two values in each byte"),
        ({"layer": {"w": deleted}}, "deleted or donated:\n  layer/w "),
        ({"w": np.ma.masked_array([1], [True])}, "mask"),
    ]:
        with pytest.raises(ValueError, match=words):
            save(path, tree)
    with pytest.raises(TypeError, match="only text, not 'step': 3"):
        save(path, OLD, metadata={"step": 3})
    with pytest.raises(TypeError, match="holds no arrays"):
        save(path, object())
    with pytest.raises(TypeError, match="holds no arrays"):
        save(path, {}, metadata={"a": "b"})
    with pytest.raises(TypeError, match="traced"):
        jax.eval_shape(lambda x: save(path, {"w": x}), one)
    with pytest.raises(NotADirectoryError, match="shards need a folder"):
        save(path, OLD, max_shard_size="5GB")
    for size in ("5 bananas", 0, True, float("nan")):
        with pytest.raises(ValueError, match="max_shard_size"):
            save(path.parent, OLD, max_shard_size=size)
    monkeypatch.chdir(path.parent)
    with pytest.raises(ValueError, match=r"gs://bucket/model\.safetensors is a URL"):
        save("gs://bucket/model.safetensors", OLD)
    assert_untouched(path)


def test_a_write_that_runs_out_of_room_leaves_the_old_file(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.safetensors") as error:
            save(path, {"w": np.ones(2**21, np.uint8)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert_untouched(path)


def test_a_disk_that_reports_being_full_only_when_synced_leaves_the_old_file(path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*model\.safetensors"):
        save(path, {"w": np.ones(3)})
    assert_untouched(path)


def test_a_kill_during_the_write_leaves_the_old_file(path):
    # The kernel kills the process when its file passes 1 MiB.
    script = f"""
import resource, signal, numpy
from jaxops import save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
save({str(path)!r}, {{"w": numpy.ones(2**21, "uint8")}})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGXFSZ
    assert_same_bits(load(path.parent), OLD)


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(path):
    ordinary, new = path.with_name("ordinary"), path.with_name("new.safetensors")
    ordinary.touch()
    save(new, OLD)
    assert new.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    save(path, OLD)
    assert path.stat().st_mode & 0o777 == 0o640


def test_saving_over_a_link_spares_the_cached_file_behind_it(path):
    link = path.with_name("link.safetensors")
    link.symlink_to(path)
    save(link, {"new": np.ones(1)})
    assert list(load(link)) == ["new"]
    assert_same_bits(load(path), OLD)


def test_an_open_npz_file_keeps_each_array_under_its_name(path):
    arrays = {"z": np.zeros(2, np.float32), "a": np.ones(2, np.float32)}
    np.savez(path.with_name("weights.npz"), **arrays)
    with np.load(path.with_name("weights.npz")) as file:
        save(path, file)
        assert_same_bits(load(path, like=file), arrays)
    assert_same_bits(safetensors.numpy.load_file(path), arrays)


def test_a_pipe_is_neither_replaced_nor_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe is a device or a pipe"):
        save(tmp_path / "pipe", OLD)
    with pytest.raises(ValueError, match="pipe is a pipe"):
        load(tmp_path / "pipe")


@pytest.mark.parametrize(
    "make",
    [
        lambda: jax.new_ref(jnp.ones(2)),
        lambda: functools.partial(jnp.add, np.ones(2)),
        lambda table=np.ones(2): lambda x: x + table,  # noqa: B008
    ],
)
def test_weights_that_an_object_hides_are_neither_dropped_nor_passed_over(path, make):
    with pytest.raises(ValueError, match=r"but hold arrays:\n  model"):
        save(path, {"model": make(), "step": jnp.array(3)})
    like = OLD | {"model": make()}
    with pytest.raises(ValueError, match=r"but hold arrays:\n  model"):
        load(path, like=like)
    assert load(path, like=like, skip="model")["model"] is like["model"]


@pytest.mark.parametrize("form", ["ref", "hijax"])
def test_so_are_those_of_nnx_variables_that_are_references(path, form):
    model = nnx.with_vars(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), **{form: True})
    with pytest.raises(ValueError, match="model/kernel"):
        save(path, {"model": model, "step": jnp.array(3)})


def test_a_mesh_or_a_config_is_no_hidden_weight(path, mesh):
    tree = OLD | {"mesh": mesh, "config": types.SimpleNamespace(rate=np.float64(0.1), mesh=mesh)}
    save(path, tree)
    assert load(path, like=tree)["mesh"] is mesh


def test_a_mount_without_owners_and_modes_takes_a_save(path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "chown", refuse)
    save(path, {"new": np.ones(1)})
    assert list(load(path)) == ["new"]


def test_the_descriptor_that_wrote_is_the_one_that_is_synced(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.lseek(file, 0, os.SEEK_CUR)))
    save(path, OLD)
    assert synced[0] == path.stat().st_size


@pytest.mark.parametrize("pin", [False, True])
def test_a_save_holds_no_copy_and_leaves_its_arrays_fit_to_donate(path, link, monkeypatch, pin):
    monkeypatch.setattr(writing, "_WAVE_BYTES", 2**20)
    values = np.random.default_rng(0).normal(size=(16, 1024, 512)).astype(jnp.bfloat16)
    stack = jaxops.copy(values, jaxops.pinned(link) if pin else link)
    names = {"w": jaxops.Stored("{n}", "o i -> i o")}
    tracemalloc.start()
    with jax.transfer_guard("disallow"):
        save(path, {"w": stack}, names=names)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert_same_bits(safetensors.numpy.load_file(path)["15"], values[15].T)
    if not pin:
        jax.jit(jnp.negative, donate_argnums=0)(stack)
        assert stack.is_deleted()


def test_a_leaf_that_is_donated_during_the_save_stops_it(path, monkeypatch):
    weights = jnp.ones(3)
    monkeypatch.setattr(os, "fsync", lambda _: weights.delete())
    with pytest.raises(ValueError, match="deleted or donated:\n  w "):
        save(path, {"w": weights})
    assert_untouched(path)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_small_array_can_be_donated_after_a_save(path, dtype):
    weights = jnp.arange(4, dtype=dtype)
    save(path, {"w": weights})
    jax.jit(jnp.negative, donate_argnums=0)(weights)
    assert weights.is_deleted()
    assert load(path)["w"].tolist() == [0, 1, 2, 3]
