import collections
import dataclasses
import gc
import itertools
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
import types
import weakref

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import prefetch
from jaxops._feed.read_ahead import ReadAhead

PATIENCE = 60  # Only a failing test waits this long.


def feed_threads():
    return [thread for thread in threading.enumerate() if thread.name == "jaxops-feed"]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before = feed_threads()
    yield
    assert set(feed_threads()) <= set(before)


@pytest.fixture
def split(mesh):
    return NamedSharding(mesh, P("data"))


def numbered(*sizes):
    """Batches whose rows are numbered from 1, so that none looks like padding."""
    ends = itertools.accumulate(sizes)
    return [{"x": np.arange(end - n, end) + 1} for n, end in zip(sizes, ends, strict=True)]


class Counting:
    """An endless loader that can be waited for."""

    def __init__(self):
        self.count = 0
        self.changed = threading.Condition()

    def __iter__(self):
        while True:
            with self.changed:
                self.count += 1
                self.changed.notify_all()
            yield np.full((7, 11), self.count)

    def wait_for(self, count):
        with self.changed:
            assert self.changed.wait_for(lambda: self.count >= count, PATIENCE)


def live_batches():
    return sum(array.shape == (7, 11) for array in jax.live_arrays("cpu"))


def test_any_pytree_arrives_in_order_and_committed(cpus):
    Pair = collections.namedtuple("Pair", "left right")
    batches = [(Pair(np.full(3, n), jnp.full(2, -n)), {"name": f"file{n}"}) for n in range(20)]
    results = list(prefetch(batches))
    assert len(results) == 20
    for n, (pair, labels) in enumerate(results):
        assert (pair.left.tolist(), pair.right.tolist()) == ([n] * 3, [-n] * 2)
        assert labels == {"name": f"file{n}"}
        assert all(x.committed and x.devices() == {cpus[0]} for x in pair)


def test_empty_batches_do_not_end_the_feed():
    assert list(prefetch([None, {}, (), 0])) == [None, {}, (), 0]
    assert list(prefetch([])) == []


@pytest.mark.parametrize("size", [16, 2**19])
@pytest.mark.parametrize("spread", [False, True])
def test_a_loader_may_refill_one_buffer(size, spread, split):
    memory = np.empty(size + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:size]  # Aligned, so JAX would share it.

    def loader():
        for n in range(8):
            buffer[:] = n
            yield buffer

    results = list(prefetch(loader(), split if spread else None, depth=3))
    assert [np.unique(np.asarray(x)).tolist() for x in results] == [[n] for n in range(8)]


def test_the_step_may_donate_a_batch_that_the_loader_keeps():
    kept = jnp.arange(4.0)
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    assert [step(x).tolist() for x in prefetch([kept] * 3)] == [[1, 2, 3, 4]] * 3
    assert not kept.is_deleted()


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_it_reads_depth_batches_ahead_and_no_more(depth):
    loader = Counting()
    with prefetch(loader, depth=depth) as feed:
        for taken in range(4):
            loader.wait_for(taken + depth)
            assert live_batches() <= depth
            next(feed)
        loader.wait_for(4 + depth)
    assert loader.count == 4 + depth


def test_an_exception_arrives_in_its_turn_with_its_traceback():
    def broken_loader():
        yield from numbered(1, 1)
        raise OSError("bad sector")

    feed = prefetch(broken_loader(), depth=5)
    assert [next(feed)["x"].item(), next(feed)["x"].item()] == [1, 2]
    with pytest.raises(OSError, match="bad sector") as caught:
        next(feed)
    assert traceback.extract_tb(caught.tb)[-1].name == "broken_loader"
    assert feed.consumed == 2
    for use in list, next, list:
        with pytest.raises(RuntimeError, match=r"stopped by OSError.*bad sector.* after 2 batches"):
            use(feed)


def test_a_loader_that_cannot_start_or_that_exits_does_not_hang():
    class Unopenable:
        def __iter__(self):
            raise FileNotFoundError("shard-0")

    with pytest.raises(FileNotFoundError, match="shard-0"):
        next(prefetch(Unopenable()))
    with pytest.raises(SystemExit):
        next(prefetch(map(sys.exit, [3])))


@pytest.mark.parametrize("how", ["close", "with", "drop", "error"])
def test_leaving_early_leaves_no_thread_buffer_or_loader(how):
    counting = Counting()
    loader = iter(counting)
    feed, loader = prefetch(loader, depth=3), weakref.ref(loader)
    next(feed)
    counting.wait_for(4)
    gc.disable()  # It must not depend on the collector.
    try:
        if how == "close":
            feed.close()
            feed.close()
        elif how == "with":
            with feed:
                pass
        elif how == "error":
            with pytest.raises(ZeroDivisionError), feed:
                raise ZeroDivisionError
        else:
            del feed
        assert (feed_threads(), live_batches(), loader()) == ([], 0, None)
    finally:
        gc.enable()


@pytest.fixture
def ctrl_c():
    """An event that the first SIGINT sets as it raises. Later ones are ignored."""
    handled = threading.Event()

    def handle(*_):
        if not handled.is_set():
            handled.set()
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, handle)
    yield handled
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_while_the_thread_starts_leaves_nothing(monkeypatch):
    loader, start = Counting(), threading.Thread.start

    def interrupted_start(thread):
        start(thread)
        if thread.name == "jaxops-feed":
            loader.wait_for(2)
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt) as kept:  # As a notebook keeps the last traceback.
        prefetch(loader)
    assert (feed_threads(), live_batches(), bool(kept.tb)) == ([], 0, True)


def test_ctrl_c_while_waiting_ends_the_thread_when_the_loader_returns(ctrl_c):
    main = threading.main_thread().ident

    def is_in_next():
        stack = traceback.walk_stack(sys._current_frames()[main])
        return any(frame.f_code.co_name == "__next__" for frame, _ in stack)

    def stuck():
        for _ in range(100 * PATIENCE):
            if is_in_next():
                break
            time.sleep(0.01)
        while not ctrl_c.wait(0.05):  # Python misses a signal that comes just before it blocks.
            signal.pthread_kill(main, signal.SIGINT)
        yield from Counting()

    feed = prefetch(stuck())
    (thread,) = feed_threads()
    with pytest.raises(KeyboardInterrupt):
        next(feed)
    thread.join(PATIENCE)
    assert (thread.is_alive(), live_batches()) == (False, 0)
    with pytest.raises(RuntimeError, match="stopped by KeyboardInterrupt"):
        list(feed)


def test_exit_is_clean_with_one_feed_stuck_and_another_uploading():
    script = """
import itertools, threading, numpy as np
from jaxops import prefetch
stuck = prefetch(iter(threading.Event().wait, None))
busy = prefetch(itertools.repeat([np.ones(8)] * 5), depth=10**6)
print(len(next(busy)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=2 * PATIENCE
    )
    assert (done.returncode, done.stdout) == (0, "5\n"), done.stderr
    assert "Traceback" not in done.stderr


def test_a_restart_goes_on_with_the_next_unseen_batch(split):
    batches = numbered(4, 2, 4, 4, 4)  # Nothing is left of the second.
    with prefetch(batches, split, depth=4, remainder="drop") as feed:
        seen = [next(feed)["x"][0].item() for _ in range(2)]
    rest = prefetch(batches[feed.consumed :], split, remainder="drop")
    assert seen + [batch["x"][0].item() for batch in rest] == [1, 7, 11, 15]


class Resumable:
    """Keeps its state in one dict, which it updates in place."""

    def __init__(self, sizes):
        self.batches, self.state = numbered(*sizes), {"next": 0}

    def __iter__(self):
        for batch in self.batches:
            self.state["next"] += 1
            yield batch

    def get_state(self):
        return self.state


def test_get_state_is_as_of_the_batch_last_handed_out(split):
    feed = prefetch(Resumable([4, 2, 5, 1]), split, depth=4, remainder="drop")
    assert (feed.get_state(), feed.rows) == ({"next": 0}, None)
    assert [(feed.get_state()["next"], feed.rows) for _ in feed] == [(1, 4), (3, 4)]
    assert feed.get_state() == {"next": 3}


def test_a_loader_without_a_working_get_state_fails_only_if_asked():
    loader = Resumable([1, 1])
    loader.get_state = lambda: 1 / 0
    for source, error in (loader, ZeroDivisionError), (numbered(1, 1), TypeError):
        feed = prefetch(source)
        assert len(list(feed)) == 2
        with pytest.raises(error, match=r"zero|Save the feed's consumed"):
            feed.get_state()


def test_wait_seconds_adds_up_the_waits():
    requests = queue.SimpleQueue()  # Such a loader, which waits for the caller, must not hang.
    start = time.perf_counter()
    with prefetch(iter(requests.get, None)) as feed:
        waits = [feed.wait_seconds]
        for request in 1, 2:
            threading.Timer(0.05, requests.put, [request]).start()
            assert next(feed) == request
            waits.append(feed.wait_seconds)
        requests.put(None)
        assert 0 == waits[0] < waits[1] < waits[2] < time.perf_counter() - start
        assert repr(feed) == f"<prefetch: 2 consumed, {waits[2]:.3f} s waited>"


@pytest.mark.parametrize("depth", [1, 2])
def test_behind_a_busy_device_the_next_upload_is_queued_before_a_step_is(depth):
    asked, uploads = threading.Semaphore(2), []

    def arrive():  # Only once a batch has kept the caller waiting does the loader go on.
        time.sleep(0.2)
        if len(uploads) == 2 and feed.position.batches == 1:
            threading.Timer(0.005, asked.release).start()

    def upload(number):
        asked.acquire(timeout=PATIENCE)
        uploads.append(number)
        return types.SimpleNamespace(tree=types.SimpleNamespace(block_until_ready=arrive))

    feed = ReadAhead(range(3), upload, depth)
    feed.start()
    feed.take(), feed.take()
    assert uploads == [0, 1, 2]
    feed.close()


def test_the_callers_settings_reach_the_thread(cpus):
    with jax.default_device(cpus[2]), jax.enable_x64(True):
        feed = prefetch((np.array([2**40]), jnp.zeros(1).device) for _ in range(4))
    for big, device in feed:
        assert (np.asarray(big).item(), big.device, device) == (2**40, cpus[2], cpus[2])


def test_a_policy_places_each_leaf_and_scalars_are_never_split(mesh, split):
    policy = jaxops.Policy({"table": P(), "big": jaxops.pinned(P("data"))}, P("data"), mesh)
    batch = {"x": np.ones((8, 2)), "table": np.ones(3), "big": np.ones(4), "t": np.float32(2)}
    (result,) = prefetch([batch], policy)
    assert result["x"].sharding == split
    assert result["big"].sharding == split.with_memory_kind("pinned_host")
    assert result["table"].sharding == result["t"].sharding == NamedSharding(mesh, P())


def test_a_tree_of_specs_is_on_the_mesh_in_force_at_the_call(explicit_mesh):
    batches = [{"x": np.ones((3, 2)), "y": [np.ones(3)], "id": list("abc")}] * 4
    with jax.set_mesh(explicit_mesh):
        by_tree = prefetch(batches, {"x": P("data", None), "y": P()}, remainder="pad")
        by_default = prefetch(batches)
    for batch, whole in zip(by_tree, list(by_default), strict=True):
        assert whole["x"].sharding == batch["y"][0].sharding == NamedSharding(explicit_mesh, P())
        assert batch["mask"].sharding == NamedSharding(explicit_mesh, P("data"))
        assert batch["x"].sharding.shard_shape((4, 2)) == (1, 2)


@dataclasses.dataclass(frozen=True)
class Record:
    x: object
    ids: object
    names: object


def test_a_dataclass_and_its_text_are_snapshots(split):
    def loader():
        batch = Record(np.zeros(4), [""] * 4, np.array(["-"] * 4))
        for n in range(3):
            batch.x[:], batch.ids[:], batch.names[:] = n, [str(n)] * 4, str(n)
            yield batch

    for n, batch in enumerate(list(prefetch(loader(), split))):
        assert batch.x.sharding == split
        assert list(map("{:.0f}".format, batch.x.tolist())) == [str(n)] * 4
        assert batch.ids == batch.names.tolist() == [str(n)] * 4


@pytest.mark.parametrize(
    ("pack", "find"),
    [
        (lambda x: types.SimpleNamespace(x=x), lambda batch: batch.x),
        (lambda x: {"past": collections.deque([x])}, lambda batch: batch["past"][0]),
        (lambda x: np.array([x, x[:1]], object), lambda batch: batch[0]),
        (lambda x: [x.base, "name"], lambda batch: batch[0]),
    ],
)
def test_a_buffer_is_copied_out_of_whatever_can_be_looked_into(pack, find):
    buffer = np.ndarray(2, np.uint8, bytearray(2))

    def loader():
        for value in 5, 6, 7:
            buffer[:] = value
            yield pack(buffer)

    assert [int(find(batch)[0]) for batch in list(prefetch(loader()))] == [5, 6, 7]


def test_a_refilled_record_without_arrays_is_a_snapshot():
    def loader():
        row, tags, info = np.zeros(1, [("id", int)]), set(), types.SimpleNamespace(ids=[0])
        record = dataclasses.make_dataclass("Info", ["id"])(0)
        for n in range(3):
            row["id"] = info.id = info.ids[0] = record.id = n
            tags.add(n)
            yield row[0], tags, info, record, np.ones(2)

    for n, (row, tags, info, record, _) in enumerate(list(prefetch(loader()))):
        assert row["id"] == max(tags) == info.id == info.ids[0] == record.id == n


def test_nnx_objects_in_a_batch_stay_shared():
    from flax import nnx

    rngs = nnx.Rngs(0)
    (batch,) = prefetch([{"a": rngs, "b": rngs, "name": "text"}])
    assert batch["a"] is batch["b"] is not rngs


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("hide", [Slotted, lambda x: [Slotted(x)], lambda x: lambda: x])
def test_an_object_that_hides_arrays_is_refused(hide):
    with pytest.raises(ValueError, match=r"cannot be looked into, but hold arrays:\n +boxes"):
        next(prefetch([{"id": ["a"], "boxes": hide(np.ones(2))}]))


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
@pytest.mark.parametrize("entries", [{}, {"x": np.ones(4)}])
def test_a_batch_that_contains_itself_is_refused(kind, entries):
    batch = kind(entries)
    batch["again"] = [batch]
    executor = jaxops.ParallelExecutor(lambda state, batch: (state, {}))
    for use in lambda: next(prefetch([batch])), lambda: executor.run((), batch):
        with pytest.raises(ValueError, match="contains itself"):
            use()


COLUMNS = {
    "strings": (list("abcdef"), ""),
    "a tuple of bytes": (tuple(bytes([n]) for n in range(6)), b""),
    "an array of strings": (np.array(list("abcdef")), ""),
    "an array of objects": (np.array(list("abcdef"), object), ""),
    "dates": (np.arange(1, 7).astype("M8[D]"), np.datetime64(0, "D")),
    "integers": (list(range(1, 7)), 0),
    "a tuple of integers": (tuple(range(1, 7)), 0),
    "NumPy integers": (list(np.arange(1, 7)), 0),
    "records": ([{"file": name, "size": 3} for name in "abcdef"], None),
    "ragged lists": ([[1] * n for n in range(6)], None),
    "some missing": ([None, "b", None, "d", None, "f"], None),
}


@pytest.mark.parametrize(("column", "blank"), COLUMNS.values(), ids=COLUMNS)
def test_a_column_on_the_host_stays_in_line_with_its_rows(column, blank, split):
    batch = Record(np.arange(6), column, ("source", ["not", "by", "row"], [list("ABCDEF")]))
    feed = prefetch([batch], split, remainder="pad", mask=None)
    (padded,), (dropped,) = feed, prefetch([batch], split, remainder="drop")
    assert (len(padded.x), feed.rows, type(padded.ids)) == (8, 6, type(column))
    assert (list(padded.ids), list(dropped.ids)) == ([*column, blank, blank], list(column[:4]))
    assert dropped.names == ("source", ["not", "by", "row"], [list("ABCD")])


@pytest.mark.parametrize(("remainder", "size"), [("pad", 8), ("drop", 4)])
def test_a_list_is_no_column_because_a_short_batch_has_as_many_rows(remainder, size, split):
    constants = {"weights": [0.2] * 5, "shape": (1, 2, 3, 4, 5), "classes": list("abcde")}
    loader = (
        {"x": np.ones(n), "captions": [("a",) * n] * 5, "ids": ([7] * n, [8] * n), **constants}
        for n in (8, 5)
    )
    _, last = prefetch(loader, split, remainder=remainder)
    assert {name: last[name] for name in constants} == constants
    assert [len(column) for column in (*last["captions"], *last["ids"])] == [size] * 7


@pytest.mark.parametrize("remainder", ["pad", "drop"])
@pytest.mark.parametrize(("rows", "evidence"), [(5, "the same in"), (8, "5 entries for 8 rows")])
@pytest.mark.parametrize("xp", [np, jax.numpy])
def test_a_constant_that_was_taken_for_a_column_is_refused(remainder, rows, evidence, xp, split):
    loader = [{"x": x, "kinds": list("abcde")} for x in (xp.zeros(5), xp.ones(rows))]
    with pytest.raises(ValueError, match=f'"kinds" had one entry a row.* {evidence}'):
        list(prefetch(loader, split, remainder=remainder))
    assert len(list(prefetch(loader[:1] * 2, split, remainder=remainder))) == 2


@pytest.mark.parametrize(("remainder", "size"), [("pad", 8), ("drop", 4)])
@pytest.mark.parametrize("name", ["classes", "labelNames", "loss_class_weights"])
def test_a_list_that_is_named_as_a_constant_is_not_resized_on_a_guess(remainder, size, name, split):
    def last(*rows, kind=list):
        loader = [{"x": np.ones(n), "info": {name: kind(range(n))}} for n in rows]
        return list(prefetch(loader, split, remainder=remainder))[-1]["info"][name]

    with pytest.raises(ValueError, match=f'"info/{name}" had one entry a row.* named as a const'):
        last(5)
    assert len(last(8, 5)) == len(last(5, kind=np.array)) == size


def test_each_bucket_is_padded_to_its_own_most_rows(split):
    shapes = [(8, 32), (64, 4), (3, 32), (50, 4), (2, 9)]
    feed = prefetch([{"mask": np.ones(x)} for x in shapes], split, remainder="pad", mask="real")
    seen = [(len(batch["mask"]), batch["real"].sum(), feed.rows) for batch in feed]
    assert seen == [(8, 8, 8), (64, 64, 64), (8, 3, 3), (64, 50, 50), (4, 2, 2)]


def test_rows_are_those_of_the_split_arrays(mesh):
    batches = [{"x": np.ones(8), "table": np.ones(3)}, {"t": np.float32(1)}]
    feed = prefetch(batches, jaxops.Policy({"table": P()}, P("data"), mesh))
    assert [feed.rows for _ in feed] == [8, None]


def test_rows_that_do_not_divide_are_refused_in_their_turn(split):
    feed = prefetch([{"image": np.ones((n, 2), "u1"), "label": np.ones(n)} for n in (8, 10)], split)
    assert next(feed)["image"].shape == (8, 2)
    with pytest.raises(
        ValueError, match='2 leaves cannot be split over 4 devices along "data"'
    ) as e:
        next(feed)
    assert "image  uint8[10,2]  10 rows" in str(e.value)
    assert 'remainder="pad"' in str(e.value)


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.lists(st.integers(0, 13), max_size=5), st.sampled_from([1, 2, 3, 4]))
def test_pad_keeps_every_row_and_drop_only_the_remainder(sizes, count):
    to = NamedSharding(Mesh(np.array(jax.devices("cpu")[:count]), "data"), P("data"))
    batches = numbered(*sizes)
    padded = jax.device_get(list(prefetch(batches, to, remainder="pad")))
    for number, (batch, result) in enumerate(zip(batches, padded, strict=True)):
        size = count * int(np.ceil(max(sizes[: number + 1]) / count))
        assert result["x"].tolist() == [*batch["x"], *[0] * (size - sizes[number])]
        assert result["mask"].dtype == bool
        assert result["mask"].tolist() == (result["x"] > 0).tolist()
        assert list(batch) == ["x"]
    kept = [
        batch["x"][: n // count * count].tolist() for batch, n in zip(batches, sizes, strict=True)
    ]
    dropped = [batch["x"].tolist() for batch in prefetch(batches, to, remainder="drop")]
    assert dropped == list(filter(None, kept))


def test_padding_compiles_the_step_once_on_one_device_too(compiles):
    def masked_mean(batch):
        return (batch["x"] * batch["mask"]).sum() / batch["mask"].sum()

    means = [jax.jit(masked_mean)(b).item() for b in prefetch(numbered(5, 5, 2), remainder="pad")]
    assert means == [3, 8, 11.5]
    assert compiles.count("jit(masked_mean)") == 1


def test_jax_arrays_and_keys_are_padded_and_dropped(explicit_mesh):
    to = NamedSharding(explicit_mesh, P("data"))
    keys = jax.random.split(jax.random.key(0), 6)
    batch = {"x": jnp.arange(6), "key": keys}
    (padded,) = prefetch([batch], to, remainder="pad")
    (dropped,) = prefetch([batch], to, remainder="drop")
    assert padded["x"].tolist() == [0, 1, 2, 3, 4, 5, 0, 0]
    assert padded["key"].shape == (8,)
    assert dropped["key"].sharding.is_equivalent_to(to, 1)
    np.testing.assert_array_equal(*map(jax.random.key_data, (dropped["key"], keys[:4])))
    larger = {"x": jaxops.copy(np.arange(12), to)}
    _, smaller = prefetch([larger, {"x": dropped["x"]}], to, remainder="pad")
    assert smaller["x"].tolist() == [0, 1, 2, 3] + [0] * 8


@pytest.mark.parametrize(
    ("batch", "remainder", "message"),
    [
        ((np.ones(3),), "pad", "this batch is a tuple"),
        ({"x": np.ones(3), "mask": np.ones(3)}, "pad", "this batch has one"),
        ({"t": np.float32(1)}, "pad", "only scalars"),
        ({"x": np.ones(3), "y": np.ones(4)}, "pad", r"x +float64\[3\] +3 rows\n +y"),
        ({"x": np.ones(5), "y": np.ones(4)}, "drop", "differ in their number of rows"),
        ({"id": np.full(4, 2**40)}, "error", r"id +int64\[4\] +holds"),
        ({"energy": np.full(4, 1e39)}, "error", r"energy +float64\[4\] +holds"),
        ({"x": np.ma.masked_all(3)}, "pad", "losing a mask"),
    ],
)
def test_a_bad_batch_is_refused_by_name(batch, remainder, message, split):
    with pytest.raises(ValueError, match=message):
        next(prefetch([batch], split, remainder=remainder))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batches": {"x": np.ones(2)}}, TypeError, "dict is not a source of batches"),
        ({"batches": numbered}, TypeError, "calling a generator function"),
        ({"depth": 0}, ValueError, "depth is 0"),
        ({"remainder": "keep"}, ValueError, '"error", "drop" or "pad"'),
        ({"mask": False}, TypeError, "name of an entry, or None"),
        ({"to": "tpu"}, ValueError, "cpu:3"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        prefetch(**{"batches": []} | arguments)


def test_other_mappings_and_array_likes_become_dicts_and_arrays():
    class Column:
        def __array__(self, dtype=None, copy=None):
            return np.arange(3)

    for batch in prefetch(collections.UserDict(ids=ids) for ids in (Column(), np.arange(3))):
        assert (type(batch), batch["ids"].tolist()) == (dict, [0, 1, 2])
        assert isinstance(batch["ids"], jax.Array)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_a_refilled_buffer_is_safe_beside_a_busy_gpu(pinned):
    buffer = (jaxops.pinned_empty if pinned else np.empty)((64, 2**17), np.int32)

    def loader():
        for n in range(40):
            buffer[:] = n
            yield buffer

    @jax.jit
    def step(w, x):
        return jax.lax.fori_loop(0, 20, lambda _, w: jnp.tanh(w @ w), w), (x.min(), x.max())

    w, extremes = jnp.ones((4096, 4096)), []
    for x in prefetch(loader()):
        assert x.is_ready()
        w, pair = step(w, x)
        extremes.append(pair)
    assert np.array(extremes).tolist() == [[n, n] for n in range(40)]
