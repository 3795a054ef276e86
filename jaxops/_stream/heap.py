"""Lay values out in memory: in the host's scratch memory, and as JAX's allocator would on a GPU."""

from typing import NamedTuple

from .schedule import Job, Schedule, Task, Verb

_JAX_ALIGNMENT, _JAX_PADDING = 256, 128 * 2**20


class Heap:
    """A value gets the smallest hole that it fits, or else goes on top.

    It takes all of a hole if the rest would be smaller than both itself and `padding`.
    """

    def __init__(self, alignment: int, padding: int = 1) -> None:
        self._alignment, self._padding = alignment, padding
        self.used = self.extent = self._top = 0
        self._holes: set[range] = set()

    def expect(self, nbytes: int) -> None:
        """The runner starts a program only if one free block could hold all that it allocates."""
        if all(len(hole) < nbytes for hole in self._holes):
            self.extent = max(self.extent, self._top + nbytes)

    def take(self, nbytes: int) -> range:
        if not (nbytes := nbytes + -nbytes % self._alignment):
            return range(0)
        if holes := [hole for hole in self._holes if len(hole) >= nbytes]:
            block = min(holes, key=lambda hole: (len(hole), hole.start))
            self._holes.remove(block)
            if len(block) - nbytes >= min(nbytes, self._padding):
                self._holes.add(block[nbytes:])
                block = block[:nbytes]
        else:
            block = range(self._top, self._top + nbytes)
            self._top, self.extent = block.stop, max(self.extent, block.stop)
        self.used += len(block)
        return block

    def give_back(self, block: range) -> None:
        if not block:
            return
        self.used -= len(block)
        for hole in [h for h in self._holes if block.start == h.stop or block.stop == h.start]:
            self._holes.remove(hole)
            block = range(min(block.start, hole.start), max(block.stop, hole.stop))
        if block.stop == self._top:
            self._top = block.start
        else:
            self._holes.add(block)


class Footprint(NamedTuple):
    """What a schedule takes of JAX's pool, if that is empty at first.

    Attributes:
        loads: The bytes in use, with their padding, as `Schedule.loads` has them.
        extent: The smallest pool in which no holes have to be closed.
    """

    loads: tuple[int, ...]
    extent: int


def footprint(job: Job, schedule: Schedule) -> Footprint:
    heap = Heap(_JAX_ALIGNMENT, _JAX_PADDING)
    written = {value for task in job.tasks for value in task.writes}
    given = (v for v in range(len(job.sizes)) if v not in written and v not in job.on_host)
    blocks = {value: heap.take(job.sizes[value]) for value in given}
    loads = [heap.used]
    for verb, number in schedule.actions:
        if verb is Verb.UPLOAD:
            blocks[number] = heap.take(job.sizes[number])
        elif verb is Verb.RUN:
            loads.append(_run(job, job.tasks[number], heap, blocks))
        elif verb is Verb.DROP and number in blocks:
            heap.give_back(blocks.pop(number))
    loads.append(heap.used)
    return Footprint(tuple(job.held + load for load in loads), job.held + heap.extent)


def _run(job: Job, task: Task, heap: Heap, blocks: dict[int, range]) -> int:
    """XLA allocates a program's results, the largest first, and then its temporaries."""
    heap.expect(job.new_bytes(task))
    donated = list(task.donated)
    for value in sorted(task.writes, key=job.sizes.__getitem__, reverse=True):
        if alike := [old for old in donated if job.sizes[old] == job.sizes[value]]:
            donated.remove(alike[0])
            blocks[value] = blocks.pop(alike[0])
        else:
            blocks[value] = heap.take(job.sizes[value])
    temporaries = heap.take(task.temporaries)
    load = heap.used
    heap.give_back(temporaries)
    return load
