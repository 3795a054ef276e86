"""The names in JAX, and the behaviour of CPython, by which `watch` reads a stack."""

import concurrent.futures
import gc
import inspect
import itertools
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxops._jax import frames
from jaxops._text.source import is_jax, stack


def jax_frames_of(function):
    """The name of each function of JAX's that `function` runs, and the array that it reads."""
    seen = []

    def note(frame, event, _):
        if event == "call" and is_jax(frame.f_code.co_filename):
            seen.append((frame.f_code.co_name, frames.array_being_read(frame)))

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return seen


@pytest.mark.parametrize(
    "read", [float, int, repr, "{:.1f}".format, lambda x: x.item(), jax.device_get]
)
def test_a_read_runs_a_function_that_has_the_array(read):
    x = jnp.ones(())
    assert any(array is x for _, array in jax_frames_of(lambda: read(x)))


def test_waits_and_uploads_run_the_functions_that_are_listed():
    x = jnp.ones(2)
    assert frames.WAITS & dict(jax_frames_of(lambda: jax.block_until_ready(x))).keys()
    for upload in jnp.array, jnp.asarray, jax.device_put:
        assert frames.UPLOADS & dict(jax_frames_of(lambda f=upload: f(np.ones(2)))).keys()


def test_a_compile_is_announced_and_one_that_splits_an_argument_can_be_told_apart(mesh):
    step = jax.jit(lambda x: 2 * x, in_shardings=jax.NamedSharding(mesh, jax.P("data")))
    x, moves = jnp.ones((12, 13)), []

    def listen(event, _value, **_):
        if event == frames.COMPILE_EVENT:
            moves.append(frames.is_moving_an_argument(stack(inspect.currentframe())))

    jax.monitoring.register_scalar_listener(listen)
    try:
        step(x)
    finally:
        jax.monitoring.unregister_scalar_listener(listen)
    assert moves.count(False) == 1


def test_the_running_call_is_found_within_its_line():
    def caller():
        frame = inspect.currentframe().f_back
        return frames.expression_at(frame.f_code, frame.f_lasti)

    assert ("é", str(caller()))[1] == "caller()"


def test_a_frame_shows_which_built_in_it_calls():
    class Source:
        def __iter__(self):
            seen.append(frames.is_calling(inspect.currentframe().f_back, "islice"))
            return iter([1])

    seen = []
    for _ in Source():
        itertools.islice(Source(), 1)
    list(Source())
    exec("itertools.islice(source, 1)\nfor _ in source: pass", globals(), {"source": Source()})
    assert seen == [False, True, False, True, False]


def test_a_deleted_array_is_not_asked_whether_it_is_ready():
    gone = jnp.ones(4)
    gone.delete()
    assert not frames.any_pending([gone])


def test_the_arguments_that_a_cached_partial_binds_are_counted():
    step = nnx.cached_partial(nnx.jit(lambda model, x: x), nnx.Dict())
    assert (frames.hidden_bound_arguments(step), frames.hidden_bound_arguments(abs)) == (1, 0)


@pytest.mark.parametrize("collects", [False, True])
def test_a_threads_frame_is_found_and_the_collector_is_left_as_it_was(collects):
    def read(thread):
        with frames.frame_of(thread) as frame:
            return list(stack(frame))

    (gc.enable if collects else gc.disable)()
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            assert inspect.currentframe() in other.submit(read, threading.get_ident()).result()
        assert gc.isenabled() == collects
    finally:
        gc.enable()


@pytest.mark.skipif(sys.version_info >= (3, 11, 12), reason="Python has been mended")
def test_no_collection_starts_while_python_holds_its_lock_on_the_threads():
    # The callback takes that lock again, so a collection under it would hang.
    script = """
import gc, sys, threading
from jaxops._jax.frames import frame_of
gc.callbacks.append(lambda *_: sys._current_frames())
kept = []
for threshold in range(1, 4):
    gc.set_threshold(threshold)
    for _ in range(20):
        with frame_of(threading.get_ident()) as frame:
            kept.append(frame)
gc.callbacks.pop()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_a_collection_cannot_let_a_thread_free_the_frames_that_are_being_read():
    # The callback releases the GIL, as JAX's may, so the other thread returns from its calls.
    script = """
import gc, sys, threading, time, types
from jaxops._jax.frames import frame_of
from jaxops._text.source import stack

def down(depth):
    return across(depth - 1, 1, 2, 3) if depth else 0
def across(depth, a, b, c):
    return down(depth) if depth % 3 else other(depth)
def other(depth, *rest):
    return down(depth)
def loop():
    while not done:
        for depth in range(30):
            down(depth)

done, thread = False, threading.Thread(target=loop, daemon=True)
thread.start()
sys.setswitchinterval(1e-5)
gc.freeze()
gc.callbacks.append(lambda *_: time.sleep(1e-5))
gc.set_threshold(1)
for _ in range(2000):
    with frame_of(thread.ident) as frame:
        assert all(type(each) is types.FrameType and each.f_code for each in list(stack(frame)))
gc.callbacks.pop()
done = True
thread.join()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
