"""Write the HLO text that tests/test_hlo.py reads, compiled for four devices and never run.

    XLA_FLAGS=--xla_force_host_platform_device_count=4 python capture.py DIR
    XLA_FLAGS=--xla_gpu_autotune_level=0 python capture.py DIR

The files here are from jax 0.11.2. Those for the GPU come from its real compiler on one H100,
which the mocked topology presents as four. Only the folder of this script is cut from the text.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.update("jax_mock_gpu_topology", "1x4x1")
mesh = Mesh(np.array(jax.devices()), ("data",))


def split(*shape, axis=0):
    sharding = NamedSharding(mesh, P(*[None] * axis, "data"))
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


def top_k(logits):
    return jax.lax.top_k(2 * logits, 4)[0]


def layers(x, w1, w2):
    return jnp.tanh(x @ w1) @ w2


def ring(x):
    def turn(x, _):
        return jax.lax.ppermute(x, "data", [(n, (n + 1) % 4) for n in range(4)]), None

    x, _ = jax.lax.scan(turn, x, length=5)
    x = jax.lax.all_to_all(x, "data", 1, 0, tiled=True)
    return jax.lax.psum(x, "data"), jax.lax.psum_scatter(x, "data", tiled=True)


ring_of_shards = jax.shard_map(ring, mesh=mesh, in_specs=P("data"), out_specs=(P(), P("data")))
PROGRAMS = {
    "top_k": (jax.jit(top_k), [split(512, 1024, axis=1)]),
    "layers": (jax.jit(layers, donate_argnums=0), [split(8192, 512), *[split(512, 512)] * 2]),
    "ring": (jax.jit(ring_of_shards), [split(1024, 256)]),
}

if __name__ == "__main__":
    for name, (step, arguments) in PROGRAMS.items():
        text = step.lower(*arguments).compile().as_text()
        text = text.replace(f"{Path(__file__).resolve().parent}/", "")
        Path(sys.argv[1], f"{name}.{jax.default_backend()}.txt").write_text(text)
