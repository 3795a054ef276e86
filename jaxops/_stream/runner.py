"""Carry out a schedule: queue programs and uploads from this thread, and download on others."""

import concurrent.futures
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding

from .._placement import devices_of
from .budget import UNLIMITED, largest_free_block
from .places import Home, Scratch, send_down, send_up
from .schedule import Job, Schedule, Verb

_DOWNLOADERS = 3  # The next copy is then queued already while a thread waits for the GIL.


class Value(NamedTuple):
    type_: Any
    sharding: Sharding


class Launch(NamedTuple):
    """A task's program, and the scalars that it takes after the task's values."""

    program: Callable[..., Sequence[jax.Array]]
    scalars: Sequence[jax.Array]


class Runner:
    """One run. `on_host` has a source and rows for each value that starts or ends there.

    The values in `held` are the caller's, and are never deleted.
    """

    def __init__(
        self,
        job: Job,
        values: Sequence[Value],
        on_device: dict[int, jax.Array],
        on_host: dict[int, tuple[Any, range | None]],
        held: set[int],
        whole: Sharding,
    ) -> None:
        self._job, self._values, self._held = job, values, held
        self._on_device, self._places = on_device, on_host
        self._sources: dict[int, Any] = {number: on_host[number] for number in job.on_host}
        self._uploading: set[int] = set()
        self._downloads: dict[int, concurrent.futures.Future[None]] = {}
        self._whole, self._room, self._out_of_reach = whole, 0, UNLIMITED
        self._is_cpu = devices_of(whole)[0].platform == "cpu"
        self.was_fragmented = False

    def run(
        self, schedule: Schedule, launches: Sequence[Launch], scratch: Scratch
    ) -> Mapping[int, jax.Array]:
        """The values that end on the device."""
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOADERS, "jaxops-stream") as threads:
            for verb, number in schedule.actions:
                if verb is Verb.UPLOAD:
                    self._upload(number)
                elif verb is Verb.RUN:
                    self._launch(number, launches[number])
                elif verb is Verb.STORE:
                    self._download(threads, number, *self._places[number])
                elif verb is Verb.SPILL:
                    home = scratch.home(schedule.offsets[number], *self._values[number])
                    self._download(threads, number, home, None)
                elif verb is Verb.WAIT:
                    self._downloads.pop(number).result()
                else:
                    self._drop(number)
        self._await_uploads(list(self._uploading))
        return self._on_device

    def _upload(self, number: int) -> None:
        self._make_room(self._job.sizes[number])
        self._on_device[number] = self._fetch(number, *self._sources[number])
        self._uploading.add(number)

    def _fetch(self, number: int, source: Any, rows: range | None) -> jax.Array:
        return send_up(source, rows, self._values[number].sharding)

    def _await_uploads(self, numbers: Sequence[int]) -> None:
        """After this their sources may be overwritten, and dropping them frees their memory."""
        for number in self._uploading.intersection(numbers):
            self._on_device[number].block_until_ready()
            self._uploading.remove(number)

    def _launch(self, number: int, launch: Launch) -> None:
        task = self._job.tasks[number]
        self._make_room(self._job.new_bytes(task))
        self._await_uploads(task.reads)
        results = launch.program(*[self._on_device[n] for n in task.reads], *launch.scalars)
        self._on_device.update(zip(task.writes, results, strict=True))
        if self._is_cpu:
            # It would run several programs at once, and take their memory when they start.
            jax.block_until_ready(results)

    def _download(
        self, threads: concurrent.futures.Executor, number: int, home: Home, rows: range | None
    ) -> None:
        self._await_uploads([number])
        shards = home.downloads(self._on_device[number], rows)
        self._downloads[number] = threads.submit(send_down, shards)
        self._sources[number] = home, rows

    def _drop(self, number: int) -> None:
        array = self._on_device.pop(number)
        if number not in self._held:
            array.delete()

    def _make_room(self, nbytes: int) -> None:
        """JAX's allocator cannot move arrays, so the holes between them may all be too small.

        That has to be seen ahead: a program that gets no memory has used up its donated inputs.
        """
        if nbytes > self._room:
            self._room = largest_free_block(self._whole)
        if self._room < nbytes < self._out_of_reach:
            self.was_fragmented = True
            self._close_holes()
            self._room = largest_free_block(self._whole)
            if self._room < nbytes:  # Other arrays are in the way. The holes may do nonetheless.
                self._out_of_reach = nbytes
        self._room -= nbytes

    def _close_holes(self) -> None:
        """Take our arrays off the device, and put them back side by side."""
        concurrent.futures.wait(self._downloads.values())
        self._await_uploads(list(self._uploading))
        movable = [number for number in self._on_device if number not in self._job.immovable]
        sources: dict[int, Any] = {number: self._sources.get(number) for number in movable}
        for number in movable:
            array, (type_, sharding) = self._on_device[number], self._values[number]
            if not sources[number]:
                home = Scratch.allocate(self._job.sizes[number], self._whole).home(
                    0, type_, sharding
                )
                send_down(home.downloads(array, None))
                sources[number] = home, None
            array.delete()
        for number, source in sources.items():
            self._on_device[number] = self._fetch(number, *source)
        jax.block_until_ready([self._on_device[number] for number in movable])
