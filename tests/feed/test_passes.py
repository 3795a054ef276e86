"""Later loops over one feed, and threads that share it."""

import concurrent.futures
import contextlib
import itertools
import threading

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from jaxops import ParallelExecutor, prefetch

FEEDS = pytest.mark.parametrize(
    "make", [prefetch, lambda loader: ParallelExecutor(print).batches(loader)], ids=["own", "mesh"]
)


class Epochs:
    """Each pass gives other batches, as a loader that shuffles does."""

    def __init__(self, length):
        self.length, self.numbers = length, itertools.count()

    def __iter__(self):
        return itertools.islice(self.numbers, self.length)


@FEEDS
def test_each_loop_is_an_epoch_and_counts_from_zero(make):
    with make(Epochs(2)) as feed:
        seen = [[(number, feed.consumed) for number in feed] for _ in range(3)]
        assert next(feed, "end") == next(feed, "end") == "end"
    assert seen == [[(n, 1), (n + 1, 2)] for n in (0, 2, 4)]


def by_breaking(batches, size):
    chunk = []
    for batch in batches:
        chunk.append(batch)
        if len(chunk) == size:
            break
    return chunk


CHUNKERS = {
    "islice": lambda batches, size: list(itertools.islice(batches, size)),
    "zip": lambda batches, size: [x for _, x in zip(range(size), batches, strict=False)],
    "enumerate": lambda batches, size: [x for _, x in itertools.islice(enumerate(batches), size)],
    "break": by_breaking,
}


@pytest.mark.parametrize(
    ("how", "size"),
    [*itertools.product(CHUNKERS, [1, 2, 3, 4]), ("islice", 9), ("zip", 9), ("enumerate", 9)],
)
def test_a_loop_until_the_chunk_is_empty_raises_and_its_remedy_ends(how, size):
    def read(batches):
        seen.clear()
        for _ in range(20):
            if not (chunk := CHUNKERS[how](batches, size)):
                return
            seen.extend(chunk)

    seen = []
    with pytest.raises(RuntimeError, match=r"after 4 batches.* from one iter\(feed\)"):
        read(prefetch(range(4)))
    assert seen == [0, 1, 2, 3]
    read(batches := iter(prefetch(range(4))))
    assert (seen, batches.consumed) == ([0, 1, 2, 3], 4)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(1, 4), st.lists(st.integers(1, 5), max_size=6))
def test_loops_that_stop_anywhere_lose_no_batch_and_none_is_empty(length, limits):
    loops = []
    with prefetch(Epochs(length)) as feed, contextlib.suppress(RuntimeError):
        loops.extend(by_breaking(feed, limit) for limit in limits)
    seen = list(itertools.chain(*loops))
    assert all(loops)
    assert seen == list(range(len(seen)))
    assert len(loops) == len(limits) or len(seen) % length == 0


def test_epochs_follow_a_look_at_the_first_batch():
    feed = prefetch(range(3))
    assert next(iter(feed)) == 0
    assert [list(feed), [x for _, x in enumerate(feed)], [*feed]] == [[1, 2], *[[0, 1, 2]] * 2]


class Wrapper:
    """It looks as if it could start again, as `tqdm` of a generator does."""

    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        yield from self.batches


@FEEDS
@pytest.mark.parametrize("source", [iter, Wrapper])
def test_a_loader_that_cannot_start_again_raises(make, source):
    feed = make(source([0, 1]))
    assert list(feed) == [0, 1]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="new loader and feed for each epoch"):
            list(feed)


def test_a_feed_of_a_feed_starts_both_again():
    feed = prefetch(prefetch(Epochs(2)))
    assert [list(feed), list(feed)] == [[0, 1], [2, 3]]


def test_closing_ends_a_loop_and_refuses_the_next():
    feed = prefetch(range(5))
    assert [feed.close() for _ in feed] == [None]
    with pytest.raises(RuntimeError, match="feed that was closed, after 1 batches"):
        list(feed)


@FEEDS
def test_threads_get_each_batch_once_with_its_own_rows(make):
    feed, barrier = make([np.full(4 * (n % 3), n) for n in range(60)]), threading.Barrier(4)

    def work(_):
        loop = iter(feed)
        barrier.wait(60)
        return [(len(x), feed.rows, *x.tolist()[:1]) for x in map(next, itertools.repeat(loop))]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        seen = list(itertools.chain(*pool.map(work, range(4), timeout=60)))
    expected = [(4 * (n % 3),) * 2 + (n,) * (n % 3 > 0) for n in range(60)]
    assert sorted(seen) == sorted(expected)
    with pytest.raises(RuntimeError, match="threads share"):
        list(feed)


@pytest.mark.parametrize("how", ["ends", "fails", "is closed"])
def test_every_waiting_thread_returns_when_the_feed(how):
    release = threading.Event()

    def loader():
        release.wait(60)
        if how == "fails":
            raise OSError("gone")
        yield from ()

    feed = prefetch(loader())
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(next, feed, "end") for _ in range(3)]
        threading.Timer(0.05, release.set).start()
        if how == "is closed":
            feed.close()
        if how == "fails":
            assert all("gone" in str(future.exception(60)) for future in waiting)
        else:
            assert [future.result(60) for future in waiting] == ["end"] * 3
