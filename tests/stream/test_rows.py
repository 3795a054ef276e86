"""A graph that is flattened and cut into rows computes what the function does."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from jaxops._graph import Limits, Stage, cut_into_rows, flatten

STACK = np.random.default_rng(0).standard_normal((12, 4, 4), np.float32) / 2


def running(stack, reverse=False):
    def body(x, w):
        return jnp.tanh(x @ w / 2 + 1), w * x

    return lax.scan(jax.checkpoint(body), jnp.ones((4, 4)), stack, reverse=reverse)[1]


# Each gives an array of the same shape. `n` is from 1 to 11.
OPERATIONS = {
    "scan": lambda w, n: running(w, reverse=n % 2 == 1),
    "nested scans": lambda w, n: lax.map(running, w.reshape(2 + n % 3, -1, 4, 4)).reshape(w.shape),
    "two scans": lambda w, n: jnp.concatenate([running(w[n:]), running(w[:n])]),
    "flat scan": lambda w, n: lax.map(jnp.cumsum, w.reshape(6 << n % 3, -1)).reshape(w.shape),
    "split": lambda w, n: jnp.concatenate(jnp.split(w, [n // 2, n])[::-1]),
    "unstack": lambda w, n: jnp.stack(jnp.unstack(w)[::-1]),
    "pad": lambda w, n: jnp.pad(w[:n][n // 2 :], [(n // 2, 12 - n), (0, 0), (0, 0)]) + w,
    "flat": lambda w, n: jnp.sin(w.reshape(-1, 2 ** (n % 7))).reshape(w.shape),
    "flat rows": lambda w, n: w + w.reshape(-1, 4)[4 * (n // 2) : 4 * n].sum(0),
    "sums": lambda w, n: w - w.mean(n % 3, keepdims=True) * jnp.vdot(w, w) / 200,
    "matmul": lambda w, n: w @ w.mT / 2,
    "lookup": lambda w, n: w[np.arange(12) * n % 12],
    "noise": lambda w, n: w * jax.random.uniform(jax.random.key(n), w.shape),
}


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    st.lists(
        st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(1, 11)), min_size=1, max_size=3
    ),
    st.sampled_from([0, 600, 1200, 2500]),
    st.sampled_from([64, 128, 191]),
)
def test_any_chain_of_operations_and_its_gradient(chain, limit, piece_bytes):
    def forward(w):
        for name, n in chain:
            w = OPERATIONS[name](w, n)
        return w

    def step(w):
        result, backward = jax.vjp(forward, w)
        return result, w - backward(result)[0]

    graph = flatten(jax.make_jaxpr(step)(STACK), Limits(limit, limit, 0))
    graph, inputs, outputs = cut_into_rows(graph, [0], [0, 1], [], piece_bytes)
    stage = Stage(graph.equations, [*graph.inputs, *graph.constants], graph.outputs)

    @jax.jit
    def in_pieces(w):
        pieces = [w if rows is None else w[rows.start : rows.stop] for _, rows in inputs]
        results = stage.run(dict(zip(graph.inputs, pieces, strict=True)) | graph.constants)
        numbered = list(zip(outputs, results.values(), strict=True))
        return [jnp.concatenate([x for (k, _), x in numbered if k == n]) for n in range(2)]

    assert len(inputs) > 1
    for found, expected in zip(in_pieces(STACK), jax.jit(step)(STACK), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())
