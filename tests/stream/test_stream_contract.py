"""Where results go, what is refused, and what a call leaves behind."""

import collections
import functools
import importlib
import io
import os
import re
import signal
import sys
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from streaming import (
    KIB,
    assert_close,
    loss,
    memories,
    pin,
    size,
    tokens,
    training_step,
    weights,
)

import jaxops
from jaxops._text import progress

ONES = np.ones((64, 64), np.float32)  # 16 KiB.
SGD = optax.sgd(0.1, momentum=0.9)


def values(tree):
    return [float(leaf.max()) for leaf in jax.tree.leaves(jaxops.to_numpy(tree))]


def increment(tree):
    return jax.tree.map(lambda w: w + 1, tree)


@pytest.fixture(params=[None, 64 * KIB], ids=["ample", "tight"])
def stream(request):
    return functools.partial(jaxops.stream, device_memory=request.param)


def test_a_result_is_where_its_donated_leaf_was_and_others_are_on_the_device(stream):
    state = {"pinned": pin(ONES), "device": jnp.array(ONES), "numpy": ONES.copy(), "number": 1.0}
    # The CPU back end may have adopted NumPy's memory, which it never donates.
    state["pinned"] = stream(abs, donate_argnums=0)(state["pinned"])
    address = state["pinned"].unsafe_buffer_pointer()
    new, total = stream(lambda state: (increment(state), state["pinned"].sum(0)), donate_argnums=0)(
        state
    )
    assert {name: leaf.sharding.memory_kind for name, leaf in new.items()} == {
        **dict.fromkeys(["pinned", "numpy"], "pinned_host"),
        **dict.fromkeys(["device", "number"], "device"),
    }
    assert (values(new), values(total), memories(total)) == ([2] * 4, [64], {"device"})
    assert new["pinned"].unsafe_buffer_pointer() == address
    assert state["pinned"].is_deleted()
    assert state["device"].is_deleted()
    assert (state["numpy"] == 1).all()


def test_what_the_user_still_holds_never_changes(stream):
    first = stream(increment, to=jaxops.pinned())(pin([ONES, ONES]))
    second = stream(increment, to=jaxops.pinned())(first)
    view = np.asarray(second[0])
    step = stream(increment, donate_argnums=0)
    assert values(step(step(second))) == [5, 5]
    assert values([first, view]) == [2, 2, 3]


def test_results_may_be_arguments_constants_or_each_other(stream):
    def step(a, b, c):
        return b, a, c, jnp.zeros_like(a), a.T + 1, 7.0

    arguments = ONES * np.arange(64), 2 * ONES, 3 * ONES
    assert_close(
        stream(step, donate_argnums=(0, 1, 2), to=jaxops.pinned())(*pin(arguments)),
        jax.jit(step)(*arguments),
    )


def test_a_leaf_is_not_overwritten_while_it_is_still_needed():
    def step(w, x):
        new = w.T * 2
        for _ in range(4):
            x = jnp.tanh(x @ new) @ w
        return new, x

    w = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 16
    found = jaxops.stream(step, donate_argnums=0, device_memory=64 * KIB)(pin(w), ONES[:8])
    assert_close(found, jax.jit(step)(w, ONES[:8]))


def test_a_state_that_comes_back_in_another_order_keeps_its_places():
    params, moments = (
        jaxops.copy_to_device([ONES, ONES]),
        pin({"mu": [ONES, ONES], "nu": [ONES, ONES]}),
    )
    step = jaxops.stream(lambda a, b: increment((b, a)), donate_argnums=(0, 1))
    moments, params = step(params, moments)
    assert (memories(moments), memories(params)) == ({"pinned_host"}, {"device"})


def test_to_takes_a_policy_a_tree_or_another_device(cpus):
    tree = {"a": ONES, "b": ONES}
    for to in jaxops.Policy({"a": jaxops.pinned()}), {"a": jaxops.pinned(), "b": cpus[0]}:
        result = jaxops.stream(increment, to=to, donate_argnums=0)(pin(tree))
        assert [leaf.sharding.memory_kind for leaf in result.values()] == ["pinned_host", "device"]
    result = jaxops.stream(increment, to=cpus[1])(pin(tree))
    assert (result["a"].devices(), values(result)) == ({cpus[1]}, [2, 2])


def test_an_optimizer_state_is_made_in_pinned_memory():
    params, tx = weights(8), optax.adam(0.1)
    init = jaxops.stream(tx.init, to=jaxops.pinned(), device_memory=32 * KIB)
    state = init(pin(params))
    assert_close(state, tx.init(params))
    assert memories(state) == {"pinned_host"}


@pytest.mark.parametrize("keys", [(), (16,)], ids=["one key", "a key for each layer"])
def test_a_random_stack_is_made_in_pinned_memory(keys):
    def init(key):
        return jax.random.normal(key, (16, 64, 64)[len(keys) :])

    init, key = jax.vmap(init) if keys else init, jax.random.split(jax.random.key(0), keys)
    found = jaxops.stream(init, to=jaxops.pinned(), device_memory=128 * KIB)(key)
    assert_close(found, init(key))


def test_static_arguments_keywords_methods_and_closures():
    class Model:
        @jaxops.stream(static_argnums=(0, 2), static_argnames="mode", donate_argnums=1)
        def scale(self, w, times, *, mode, shift=0.0):
            """Its docstring."""
            return (w * times if mode == "up" else w / times) + shift + ONES, mode

    model, w = Model(), pin(ONES)
    assert values(model.scale(w=w, times=3, mode="up", shift=2.0)[0]) == [6]
    assert w.is_deleted()
    result, mode = model.scale(pin(ONES), 2, mode="down")
    assert (values(result), mode, model.scale.__doc__) == ([1.5], "down", "Its docstring.")


def test_effects_happen_once_and_in_order(stream):
    seen = []

    def step(state):
        for number, w in enumerate(state):
            jax.debug.callback(
                lambda x, n=number: seen.append((n, float(x))), w.sum(), ordered=True
            )
        return increment(state)

    stream(step, donate_argnums=0)(pin([ONES, 2 * ONES, 3 * ONES]))
    jax.effects_barrier()
    assert seen == [(0, 4096), (1, 8192), (2, 12288)]


def test_a_step_that_fits_is_one_program_and_is_traced_once(compiles):
    traces, step = [], training_step(SGD)
    state = jaxops.copy_to_device((weights(), SGD.init(weights())))
    streamed = jaxops.stream(lambda *args: traces.append(1) or step(*args), donate_argnums=(0, 1))
    compiles.clear()
    for _ in range(3):
        *state, _ = streamed(*state, tokens())
    assert (len(traces), len(compiles)) == (1, 1)


def abstract_state(layers, stacked=False, tx=SGD):
    params = weights(layers, stacked, words=32)
    sharding = pin(ONES).sharding
    shapes = jax.eval_shape(lambda: (params, tx.init(params)))
    return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), shapes)


@pytest.mark.parametrize("stacked", [False, True])
def test_more_layers_need_no_more_programs(compiles, stacked):
    step = jaxops.stream(training_step(SGD), donate_argnums=(0, 1), device_memory=128 * KIB)
    jaxops.audit(step, *abstract_state(4, stacked), tokens())
    compiles.clear()
    memory = jaxops.audit(step, *(state := abstract_state(16, stacked)), tokens()).memory
    assert not compiles
    assert max(memory.timeline) == memory.peak <= 128 * KIB == memory.capacity
    state_bytes = sum(4 * leaf.size for leaf in jax.tree.leaves(state))
    assert state_bytes <= memory.pinned < 1.1 * state_bytes


def test_a_scan_that_fits_stays_whole_and_a_long_one_runs_in_chunks():
    def step(xs, carry):
        return jax.lax.scan(lambda c, x: (jnp.tanh(c + x), c * x), carry, xs, reverse=True)[::-1]

    xs = np.random.default_rng(0).standard_normal((1000, 64), np.float32)
    for budget, programs in (None, range(1, 2)), (128 * KIB, range(4, 300)):
        streamed = jaxops.stream(step, donate_argnums=0, device_memory=budget)
        assert len(jaxops.audit(streamed, pin(xs), xs[0]).memory.timeline) - 2 in programs
        assert_close(streamed(pin(xs), xs[0]), jax.jit(step)(xs, xs[0]))


def test_state_that_a_branch_passes_on_does_not_move(monkeypatch):
    def step(state, flag):
        return jax.lax.cond(flag, increment, lambda state: state, state)

    streamed, uploads = jaxops.stream(step, donate_argnums=0, device_memory=64 * KIB), []
    state, put = streamed(pin([ONES] * 8), True), jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *a, **k: uploads.append(x) or put(x, *a, **k))
    state = streamed(state, False)
    assert size(uploads) < KIB
    assert values(state) == [2] * 8


def test_audit_advises_a_checkpoint_where_activations_cross_the_link():
    def advice(checkpoint):
        step = training_step(SGD, functools.partial(loss, checkpoint=checkpoint))
        step = jaxops.stream(step, donate_argnums=(0, 1), device_memory=2048 * KIB)
        report = jaxops.audit(step, *abstract_state(12), tokens(shape=(8, 32)))
        assert not report.findings
        return [(found.kind, found.source.rsplit("/")[-1].split(":")[0]) for found in report.advice]

    assert advice(False) == [("no-checkpoint", "streaming.py")]
    assert advice(True) == []


def test_a_slow_first_call_shows_progress_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def slow(event, *_, **__):
        time.sleep(1.3 * event.endswith("backend_compile_duration"))

    state = pin(ONES)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    jax.monitoring.register_event_duration_secs_listener(slow)
    try:
        jaxops.audit(jaxops.stream(increment, donate_argnums=0), state)
    finally:
        jax.monitoring.unregister_event_duration_listener(slow)
    assert "Compiling increment" in sys.stderr.getvalue()


def test_a_slow_first_call_shows_progress_in_a_notebook(monkeypatch):
    shown = []
    output = types.SimpleNamespace(update=lambda bar, raw=False: shown.append(bar))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.001)
    monkeypatch.setattr(pytest.importorskip("IPython.display"), "display", lambda *_, **__: output)
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", cell)
    importlib.import_module("rich.progress")
    jaxops.audit(jaxops.stream(increment, donate_argnums=0), pin(ONES[:3]))
    assert "Compiling increment" in shown[0]._repr_mimebundle_([], [])["text/html"]
    assert (shown[-1], cell.getvalue()) == ({}, "")


def test_watch_counts_one_compile():
    step, state = (
        jaxops.watch(jaxops.stream(increment, donate_argnums=0, device_memory=32 * KIB)),
        pin([ONES, ONES[:8]]),
    )
    for _ in range(3):
        state = step(state)
    assert values(state) == [4, 4]
    assert (step.report().timing.compiles, step.report().findings) == (1, [])


class TestRefusals:
    def test_the_least_memory_is_given_with_its_line_and_will_do(self):
        def step(state):
            return jax.lax.while_loop(lambda s: s[0][0, 0] < 3, increment, state)

        state = pin([ONES] * 4)
        with pytest.raises(ValueError, match=r"cannot run in 32\.0 KiB") as refusal:
            jaxops.stream(step, donate_argnums=0, device_memory=32 * KIB)(state)
        line = step.__code__.co_firstlineno + 1
        assert re.search(rf"while_loop at \S*test_stream_contract.py:{line}\b", str(refusal.value))
        least = int(re.search(r"device_memory=(\d+)", str(refusal.value))[1])
        with pytest.raises(ValueError, match=f"device_memory={least}"):
            jaxops.stream(step, donate_argnums=0, device_memory=0.9 * least)(state)
        assert values(jaxops.stream(step, donate_argnums=0, device_memory=least)(state)) == [3] * 4

    def test_the_line_is_the_callers_if_a_library_function_needs_the_memory(self):
        with pytest.raises(ValueError, match=r"the sort at \S*test_stream_contract.py:\d+"):
            jaxops.stream(lambda w: jnp.sort(w, 0)[0], device_memory=8 * KIB)(pin(ONES))

    def test_the_whole_stack_is_named_and_not_the_row_that_is_taken_from_it(self):
        def step(layers, x):
            return jax.lax.fori_loop(0, 16, lambda n, x: x @ layers[n], x)

        with pytest.raises(ValueError, match=r"the indexing at .* is float32\[16,64,64\]"):
            jaxops.stream(step, device_memory=96 * KIB)(pin(np.stack([ONES] * 16)), ONES[:2])

    def test_results_that_do_not_fit_on_the_device(self):
        with pytest.raises(ValueError, match=r"results that are on the device.*donate"):
            jaxops.stream(increment, device_memory=64 * KIB)(pin([ONES] * 8))

    def test_too_little_host_memory(self):
        w = pin(ONES)
        step = jaxops.stream(
            lambda w: (w + 1, jnp.zeros((2**12, 2**28))), donate_argnums=0, to=jaxops.pinned()
        )
        with pytest.raises(MemoryError, match="host memory"):
            step(w)
        assert values(w) == [1]

    @pytest.mark.parametrize(
        ("other", "message"),
        [
            (lambda w: w, r"same memory:\n  state/a .*\n  state/b "),
            (lambda w: jax.device_put(w, w.sharding), "same memory"),
            (lambda w: np.array([2**40]), r"narrowed to int32:\n  state/b"),
            (lambda w: 1e300, r"narrowed to float32:\n  state/b"),
            (lambda w: jax.device_put(ONES, jax.devices("cpu")[1]), "same devices"),
            (lambda w: functools.partial(jnp.add, ONES), r"hold arrays:\n  state/b"),
            (lambda w: jax.ShapeDtypeStruct((), jnp.float32), "only shapes"),
            (lambda w: (x := pin(ONES), x.delete())[0], r"deleted or donated:\n  state/b"),
        ],
    )
    def test_a_bad_leaf_is_named_and_nothing_is_donated(self, other, message):
        w = pin(ONES)
        with pytest.raises(ValueError, match=message):
            jaxops.stream(lambda state: increment(state), donate_argnums=0)({"a": w, "b": other(w)})
        assert values(w) == [1]

    @pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
    def test_a_transformation_outside(self, transform):
        with pytest.raises(TypeError, match="inside the function"):
            transform(jaxops.stream(jnp.sum))(jnp.ones(3))

    @pytest.mark.parametrize(
        "options",
        [
            {"device_memory": "16GB"},
            {"device_memory": 0.5},
            {"donate_argnums": 1},
            {"static_argnames": "other"},
            {"donate_argnums": 0, "static_argnums": 0},
            {"to": 3},
        ],
    )
    def test_a_bad_option(self, options):
        with pytest.raises((TypeError, ValueError)):
            jaxops.stream(increment, **options)


@pytest.fixture
def interrupt():
    """Sends Ctrl-C from inside a step. A shell's background job would ignore it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda after: jax.debug.callback(
        lambda _: os.kill(os.getpid(), signal.SIGINT), after.sum()
    )
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("place", [jax.device_put, pin])
def test_after_ctrl_c_the_donated_arrays_hold_one_whole_step(stream, place, interrupt):
    def step(state):
        interrupt(after=state[2])
        return increment(state)

    state = [place(np.int32(0)), *pin([0 * ONES] * 4)]
    streamed, handler = stream(step, donate_argnums=0), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        streamed(state)
    assert values(state) == [1] * 5
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("odd", ["viewed", "key", "weak", "mesh"])
def test_ctrl_c_loses_no_leaf_however_it_was_made(stream, odd, interrupt, mesh):
    def step(state):
        interrupt(after=state[0])
        last = jax.random.fold_in(state[-1], 1) if odd == "key" else state[-1] + np.float32(1)
        return [*increment(state[:-1]), last]

    state = pin([0 * ONES] * 5)
    if odd == "viewed":
        view = np.asarray(state[-1])
    elif odd == "mesh":
        split = jax.NamedSharding(mesh, jax.P("data", None), memory_kind="pinned_host")
        state = jaxops.copy([0 * ONES for _ in state], split)
        assert all(leaf.addressable_shards for leaf in state)
    else:
        state[-1] = jax.random.key(0) if odd == "key" else jnp.asarray(0.0)
    streamed = stream(step, donate_argnums=0)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        for _ in range(3):
            state = streamed(state)
    if odd == "key":
        assert state.pop() == jax.random.fold_in(jax.random.key(0), 1)
    assert values(state) == [1] * len(state)
    assert values([shard.data for shard in state[0].addressable_shards[:1]]) == [1]
    assert odd != "viewed" or not view.any()


@pytest.mark.parametrize("goes_on", ["stepping", "sleeping"])
@pytest.mark.parametrize("doubt", ["a number", "gradients", "undonated", "swapped"])
def test_ctrl_c_waits_for_the_variables_where_a_pair_is_in_doubt(doubt, goes_on, interrupt):
    def step(a, b):
        interrupt(after=b)
        results = (
            {"a": a + 1 + 0 * b, "b": b + 1 + 0 * a}
            if doubt == "swapped"
            else increment({"a": a, "b": b})
        )
        if doubt == "gradients":
            return {"_": 0 * a - 1} | results
        return collections.OrderedDict(sorted(results.items(), reverse=doubt == "swapped"))

    state = {"a": 0 if doubt == "a number" else pin(0 * ONES), "b": pin(10 * ONES)}
    streamed = jaxops.stream(step, donate_argnums=1 if doubt == "undonated" else (0, 1))
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        for _ in range(3):
            state = streamed(state["a"], state["b"])
            time.sleep(10 * (goes_on == "sleeping"))
    assert values([state["a"], state["b"]]) == [1, 11]


@pytest.mark.parametrize("read", [jaxops.to_numpy, np.asarray])
def test_after_an_error_what_was_not_overwritten_is_unchanged(read):
    def step(state):
        total = jax.pure_callback(lambda _: 1 / 0, jax.typeof(state[0]), state[0])
        return [w + total for w in state]

    state = pin([ONES] * 4)
    view = read(state[1])
    with pytest.raises(Exception, match="division by zero"):
        jaxops.stream(step, donate_argnums=0, device_memory=96 * KIB)(state)
    assert values(state) == [1] * 4
    assert (view == 1).all()


def test_ctrl_c_waits_until_watch_has_handed_the_results_on(interrupt, monkeypatch):
    """`watch` reads the clock after the step, while nobody else has the results."""
    state, clock = pin([0 * ONES] * 2), time.perf_counter
    step = jaxops.watch(jaxops.stream(increment, donate_argnums=0))
    state = step(state)

    def interrupting():
        if threading.current_thread() is threading.main_thread() and state[0].is_deleted():
            signal.raise_signal(signal.SIGINT)
        return clock()

    monkeypatch.setattr(time, "perf_counter", interrupting)
    with pytest.raises(KeyboardInterrupt):
        step(state)
    assert values(state) == [2, 2]


@pytest.mark.parametrize("place", [jax.device_put, pin])
def test_debug_nans_names_the_line_and_keeps_the_state(place):
    def step(state):
        return increment(state), jnp.log(-state[0].sum())

    streamed, line = jaxops.stream(step, donate_argnums=0), step.__code__.co_firstlineno + 1
    state, _ = streamed(place([-2.5 * ONES, 2 * ONES]))
    with jax.debug_nans(True):
        for _ in range(2):
            state, _ = streamed(state)
        with pytest.raises(FloatingPointError, match=f"test_stream_contract.py:{line}"):
            streamed(state)
    assert values(state) == [0.5, 5]


def test_a_setting_that_changes_the_trace_changes_the_plan():
    def noisy(w, key):
        return w + jax.random.normal(key, w.shape)

    streamed, key = jaxops.stream(noisy), jax.random.key(0)
    streamed(pin(ONES), key)
    with jax.threefry_partitionable(False), jax.disable_jit():
        assert_close(streamed(pin(ONES), key), noisy(ONES, key))


def test_closed_over_weights_are_streamed_but_not_donated():
    frozen, w = [ONES / 64 + n for n in range(8)], jnp.array(ONES)
    step = jaxops.stream(lambda x: functools.reduce(jnp.matmul, frozen, x), device_memory=64 * KIB)
    assert len(jaxops.audit(step, ONES[:2]).memory.timeline) > 8
    assert_close(step(ONES[:2]), functools.reduce(np.matmul, frozen, ONES[:2]))
    with pytest.raises(ValueError, match="closes over"):
        jaxops.stream(lambda a, b: (a + w, b), donate_argnums=0)(w, pin(ONES))


def test_weak_types_float0_and_a_few_lines_of_64_bits():
    def step(scalar, state, integers):
        grads = jax.grad(lambda w, n: (w * n).sum(), (0, 1), allow_int=True)(state[0], integers)
        with jax.enable_x64():
            total = sum((w.astype(np.float64) ** 2).sum(0) for w in state).astype(np.float32)
        return scalar + total.sum(), grads

    arguments = jnp.asarray(1.0), [ONES] * 6, ONES.astype(np.int8)
    found = jaxops.stream(step, donate_argnums=np.int64(0), device_memory=96 * KIB)(*pin(arguments))
    assert (values([found[0], found[1][0]]), found[0].weak_type) == ([1 + 6 * ONES.size, 1], False)
    assert found[1][1].dtype == jax.dtypes.float0


def test_the_outputs_of_an_unrolled_scan_can_be_reduced():
    def step(layers, x):
        ys = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), x.sum(0)), x, layers)[1]
        return ys.sum(1), ys.max(0), ys.mean()

    layers = np.random.default_rng(0).standard_normal((8, 64, 64), np.float32) / 8
    found = jaxops.stream(step, device_memory=100 * KIB)(pin(layers), ONES[:4])
    assert_close(found, jax.jit(step)(layers, ONES[:4]))


def test_a_sum_over_pieces_of_bfloat16_does_not_stall():
    w, scale = np.full((2048, 64), 0.1, jnp.bfloat16), np.ones(64, jnp.bfloat16)
    gradient = jax.grad(lambda scale, w: (w * scale).astype(np.float32).sum())
    assert values(jaxops.stream(gradient, device_memory=20 * KIB)(scale, pin(w))) == [205]


def test_int4_and_a_broadcast_that_permutes():
    def step(w, packed):
        return w + jax.lax.broadcast_in_dim(w[..., 0] * packed.astype(w.dtype), w.shape, (1, 0))

    w, packed = (
        np.arange(32 * 32 * 8, dtype=np.float32).reshape(32, 32, 8),
        np.ones((32, 32), jnp.int4),
    )
    found = jaxops.stream(step, donate_argnums=0, device_memory=48 * KIB)(pin(w), packed)
    assert_close(found, w + w[..., :1].swapaxes(0, 1))


def test_a_ref_is_refused():
    total = jax.new_ref(jnp.zeros(64))
    with pytest.raises(TypeError, match=r"jax\.Ref"):
        jaxops.stream(lambda w: jax.ref.addupdate(total, ..., w.sum(0)))(pin(ONES))
