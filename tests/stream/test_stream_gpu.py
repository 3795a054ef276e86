"""`stream` on a GPU, where copies run beside programs and memory really runs out."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from streaming import assert_close, memories, pin, training_step, trains_as_under_jit

import jaxops

pytestmark = pytest.mark.gpu
MIB = 2**20


def residual_loss(params, x):
    block = jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w), None))
    if isinstance(params, list):
        for w in params:
            x, _ = block(x, w)
    else:
        x, _ = jax.lax.scan(block, x, params)
    return (x**2).mean()


def residual_state(tx, layers, width, stacked):
    params = np.random.default_rng(0).standard_normal((layers, width, width), np.float32) / width
    params = params if stacked else list(params)
    return params, jaxops.to_numpy(tx.init(params))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("wrap", ["plain", "clipped", "skipping"])
def test_it_trains_as_under_jit(stacked, wrap):
    tx = optax.adamw(1e-3, eps=1e-3)
    tx = {
        "plain": tx,
        "clipped": optax.chain(optax.clip_by_global_norm(0.1), tx),
        "skipping": optax.apply_if_finite(tx, 1),
    }[wrap]
    batches = list(np.random.default_rng(1).standard_normal((2, 256, 1024), np.float32))
    with jax.default_matmul_precision("highest"):
        state, _ = trains_as_under_jit(
            training_step(tx, residual_loss),
            residual_state(tx, 16, 1024, stacked),
            batches,
            96 * MIB,  # Half of the state. cuBLAS may ask for 32 MiB of its own.
        )
    assert memories(state) == {"pinned_host"}


@pytest.mark.parametrize("ours", [False, True])
def test_a_result_has_the_memory_of_its_donated_leaf(ours):
    w = pin(np.ones(MIB, np.float32))
    w = w if ours else jax.device_put(jnp.ones(MIB), w.sharding)
    address = w.unsafe_buffer_pointer()
    result = jaxops.stream(lambda w: w + 1, donate_argnums=0)(w)
    assert w.is_deleted()
    assert result.unsafe_buffer_pointer() == address
    assert (jaxops.to_numpy(result) == 2).all()


def test_a_numpy_view_of_a_donated_leaf_does_not_change():
    state = pin([np.ones(MIB, np.float32), np.ones(MIB, np.float32), np.ones(3, np.float32)])
    views = [np.asarray(state[1]), np.asarray(state[2])]
    step = jaxops.stream(lambda state: [w + 1 for w in state], donate_argnums=0)
    state = step(step(state))
    assert all((view == 1).all() for view in views)
    assert all((w == 3).all() for w in jaxops.to_numpy(state))


def test_keys_int4_and_numpy_leaves():
    def step(key, count, packed, frozen):
        noise = jax.random.normal(key, (4,))
        return (
            jax.random.split(key)[0],
            count + 1,
            packed.astype(jnp.float32).sum() + frozen.sum() + noise,
        )

    arguments = jax.random.key(0), np.int32(1), np.ones((64, 64), jnp.int4), np.ones(8 * MIB)
    expected = jax.jit(step)(*arguments)
    streamed = jaxops.stream(step, donate_argnums=(0, 1), device_memory=16 * MIB)
    assert_close(streamed(*pin(arguments[:3]), arguments[3]), expected)


UNDER_A_CAP = """
import json, jax, numpy as np, optax, jaxops
from streaming import pin, training_step
from test_stream_gpu import residual_loss

tx = optax.sgd(0.1, momentum=0.9)
params = pin([np.full((4096, 4096), 1e-4, np.float32)] * 24)
state = params, jaxops.stream(tx.init, to=jaxops.pinned())(params)
step = jaxops.stream(training_step(tx, residual_loss), donate_argnums=(0, 1))
x, losses = np.ones((2048, 4096), np.float32), []
plan = jaxops.audit(step, *state, x).memory.peak
for _ in range(3):
    *state, loss = step(*state, x)
    losses.append(float(loss))
print(json.dumps({"plan": plan, "losses": losses} | jax.devices()[0].memory_stats()))
"""


def test_three_gib_of_state_train_under_a_cap_of_one():
    memory = subprocess.check_output(
        ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    )
    variables = {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": str(1024 / int(memory.split()[0])),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
        "XLA_FLAGS": "--xla_gpu_autotune_level=0",  # Its trials would count in the peak.
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
    }
    run = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert found["losses"][-1] < found["losses"][0]
    assert found["bytes_limit"] < 1.05 * 2**30
    assert found["plan"] == pytest.approx(found["peak_bytes_in_use"], rel=0.1)
