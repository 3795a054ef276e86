"""`stream` on four CPU devices, and on two processes. This shows no speed."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax import P
from streaming import KIB, WIDTH, assert_close, block, memories, size, training_step, weights

import jaxops

TX = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2, eps=1e-3))
BATCH = np.random.default_rng(0).standard_normal((8, WIDTH), np.float32)


def loss(layers, x):
    @jax.checkpoint
    def layer(x, weights):
        if jax.sharding.get_abstract_mesh().explicit_axes:
            weights = jax.sharding.reshard(weights, P())
        return block(x, weights), None

    if isinstance(layers, list):
        return (functools.reduce(lambda *pair: layer(*pair)[0], layers, x) ** 2).mean()
    return (jax.lax.scan(layer, x, layers)[0] ** 2).mean()


def split_last_axis(shape, dtype):
    return jaxops.pinned(P(*[None] * (len(shape) - 1), "data"))


def train(mesh, stacked, tx=TX):
    layers = weights(12, stacked)["layers"]
    step = training_step(tx, loss)
    expected = jax.jit(step)(layers, tx.init(layers), BATCH)
    with jax.set_mesh(mesh):
        params = jaxops.place(layers, jaxops.Policy(default=split_last_axis))
        state = params, jaxops.stream(tx.init, to=jaxops.pinned(), device_memory=64 * KIB)(params)
        shardings = [leaf.sharding for leaf in jax.tree.leaves(state)]
        streamed = jaxops.stream(step, donate_argnums=(0, 1), device_memory=72 * KIB)
        batch = jaxops.place(BATCH, P("data"))
        memory = jaxops.audit(streamed, *state, batch).memory
        found = streamed(*state, batch)
    assert [leaf.sharding for leaf in jax.tree.leaves(found[:2])] == shardings
    assert memory.peak < size(expected) / 8 < memory.pinned < size(expected) / 2
    return found, expected


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("kind", ["mesh", "explicit_mesh"])
def test_each_device_streams_its_own_shards(request, kind, stacked):
    found, expected = train(request.getfixturevalue(kind), stacked)
    assert_close(found, expected)
    assert memories(found[:2]) == {"pinned_host"}


@pytest.mark.parametrize("kind", ["mesh", "explicit_mesh"])
def test_a_cond_on_a_mesh(request, kind):
    assert_close(*train(request.getfixturevalue(kind), False, optax.apply_if_finite(TX, 1)))


def test_a_lookup_that_sees_an_explicit_mesh_as_auto(explicit_mesh):
    def looked_up(table, batch):
        return (table.at[batch].get(out_sharding=P("data")) ** 2).sum()

    step, table = training_step(TX, looked_up), weights(words=2048)["embed"]
    with jax.set_mesh(explicit_mesh):
        batch = jaxops.place(np.arange(0, 2048, 128), P("data"))
        placed = jaxops.place(table, P(None, "data"))
        expected = jax.jit(step)(placed, TX.init(placed), batch)
        params = jaxops.place(table, jaxops.pinned(P(None, "data")))
        state = params, jaxops.stream(TX.init, to=jaxops.pinned())(params)
        found = jaxops.stream(step, donate_argnums=(0, 1), device_memory=96 * KIB)(*state, batch)
    assert_close(found, expected)


def test_a_device_put_in_the_step_still_splits_on_an_explicit_mesh(explicit_mesh):
    def step(w):
        split = jax.device_put(w, jax.NamedSharding(explicit_mesh, P(None, "data")))
        return split + jax.sharding.reshard(w, P(None, "data"))

    w = np.arange(16 * 32 * 32, dtype=np.float32).reshape(16, 32, 32)
    with jax.set_mesh(explicit_mesh):
        found = jaxops.stream(step, to=jaxops.pinned(), device_memory=32 * KIB)(w)
    assert_close(found, 2 * w)
    assert found.sharding.shard_shape(w.shape) == (16, 8, 32)


def test_leaves_that_are_split_by_rows_or_not_placed(mesh):
    w = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    split = jaxops.place(w, jaxops.pinned(jax.NamedSharding(mesh, P("data"))))
    step = jaxops.stream(
        lambda w, a, b: (w * a + b, w.sum()), donate_argnums=0, device_memory=32 * KIB
    )
    found = step(split, jax.numpy.float32(2), w[0])
    assert_close(found, (2 * w + w[0], w.sum()))
    assert found[0].sharding.spec == P("data")


HOST = """
import json, sys, jax, numpy as np
address, process = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import jaxops
from test_stream_mesh import train

found, expected = train(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), stacked=True)
for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
    for shard in ours.addressable_shards:
        np.testing.assert_allclose(shard.data, np.asarray(theirs)[shard.index], 1e-4, 1e-5)

# The processes are given different budgets, and must plan with the smaller.
budget = 2**15 << process
step = jaxops.stream(lambda tree: jax.tree.map(abs, tree), donate_argnums=0, device_memory=budget)
memory = jaxops.audit(step, found[0]).memory
print(json.dumps([memory.capacity, memory.timeline]))
"""


def test_two_processes_make_the_same_plan():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hosts = [
        subprocess.Popen([sys.executable, "-c", HOST, address, n], env=env, **pipes) for n in "01"
    ]
    try:
        outputs = [host.communicate(timeout=200) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], [errors[-3000:] for _, errors in outputs]
    first, second = (json.loads(printed.splitlines()[-1]) for printed, _ in outputs)
    assert first == second
    assert first[0] == 2**15
