"""`to_numpy_async` gives what `to_numpy` gives, whatever then becomes of the source."""

import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arrays import CPU_PLACEMENTS, GPU_PLACEMENTS, assert_same_bits, marked, placement, random_bits
from link import finish_compiles

import jaxops
from jaxops._copy import readback, to_numpy_async


@pytest.mark.parametrize("source", [marked(name) for name in CPU_PLACEMENTS + GPU_PLACEMENTS])
def test_the_source_may_be_deleted_or_overwritten_at_once(source):
    def values():
        return {
            "float": random_bits((8, 4), jnp.bfloat16),
            "int4": (np.arange(32).reshape(8, 4) % 8).astype(jnp.int4),
            "empty": np.ones((0, 4), np.int32),
        }

    arrays, on_host, gate = (
        jaxops.copy(values(), placement(source)),
        np.arange(3),
        threading.Event(),
    )
    readback._reader.submit(gate.wait)
    try:
        future = to_numpy_async([arrays, on_host, "text"])
        jax.tree.map(lambda array: array.delete(), arrays)
        on_host[:] = 0
    finally:
        gate.set()
    *results, text = future.result()
    assert_same_bits(results, [values(), np.arange(3)])
    assert all(type(x) is np.ndarray and x.flags.writeable for x in jax.tree.leaves(results))
    assert text == "text"


@pytest.mark.parametrize("source", ["third", "whole", "rows", marked("gpu")])
def test_a_key_stays_a_key(source, explicit_mesh):
    keys = jaxops.copy(jax.random.split(jax.random.key(7), 4), placement(source))
    with jax.set_mesh(explicit_mesh):
        future = to_numpy_async(keys)
    assert_same_bits(jax.random.key_data(future.result()), jax.random.key_data(keys))


@pytest.mark.parametrize("source", [marked("first"), marked("rows"), marked("gpu")])
def test_a_donating_loop_logs_every_step(source):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    state, logged = jaxops.copy(np.zeros((1024, 256), np.int32), placement(source)), []
    for _ in range(20):
        state = step(state)
        future = to_numpy_async(state)
        future.add_done_callback(lambda done: logged.append(np.unique(done.result()).tolist()))
    to_numpy_async(None).result()
    assert sorted(logged) == [[number] for number in range(1, 21)]


def test_metrics_that_come_again_share_one_snapshot(link, monkeypatch):
    def metrics(seed):
        tree = {f"m{n}": random_bits((n,) * (n % 2), jnp.bfloat16, seed + n) for n in range(9)}
        return tree | {"count": np.int32(seed), "large": random_bits(2**16, jnp.bfloat16, seed)}

    for seed in range(2):
        to_numpy_async(jax.device_put(metrics(seed), link)).result()
    finish_compiles()
    unpacked, snapshots = [], readback._snapshots
    monkeypatch.setattr(readback, "_snapshots", lambda x: unpacked.extend(x) or snapshots(x))
    arrays = jaxops.copy(metrics(2), link)
    with jax.transfer_guard("disallow"):
        future = to_numpy_async(arrays)
    jax.tree.map(lambda array: array.delete(), arrays)
    assert_same_bits(future.result(), metrics(2))
    assert all(leaf.flags.writeable for leaf in future.result().values())
    assert len(unpacked) == 2


@pytest.mark.gpu
def test_it_returns_while_the_gpu_is_busy():
    @jax.jit
    def slow(x):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ x), None), x, length=40)[0][0, 0]

    matrix = jnp.ones((8192, 8192))
    to_numpy_async(slow(matrix)).result()
    loss = slow(matrix)
    future = to_numpy_async(loss)
    assert not loss.is_ready()
    assert future.result() == 1


def test_a_bad_leaf_is_refused_in_the_caller():
    deleted = jnp.ones(4)
    deleted.delete()
    with pytest.raises(ValueError, match=r"deleted or donated:\n  w "):
        to_numpy_async({"w": deleted})
    with pytest.raises(TypeError, match="w is traced"):
        jax.jit(to_numpy_async)({"w": 1.0})


def test_to_numpy_names_a_leaf_that_is_deleted_while_it_reads(monkeypatch):
    array, download = jnp.ones(4), readback.download_in_place
    monkeypatch.setattr(readback, "download_in_place", lambda *a: (array.delete(), download(*a)))
    with pytest.raises(ValueError, match=r"deleted or donated:\n  w "):
        jaxops.to_numpy({"w": array})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_a_thread_of_its_own():
    to_numpy_async(np.ones(1)).result()
    child = os.fork()
    if not child:
        try:
            os._exit(int(to_numpy_async(np.array(7)).result(timeout=30)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_it_works_once_python_takes_no_more_background_work():
    script = """
import atexit, jax, jaxops
array = jax.numpy.arange(2)
atexit.register(lambda: print(jaxops.to_numpy_async(array).result()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[0 1]\n"
