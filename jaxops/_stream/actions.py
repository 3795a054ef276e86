"""Turn the planner's decisions into actions, and count every byte on the way."""

from collections.abc import Collection, Mapping, Sequence

from .heap import Heap
from .schedule import SCRATCH_ALIGNMENT, Action, Schedule, Verb
from .timeline import Timeline


def write_schedule(
    timeline: Timeline,
    budget: int,
    uploads: Mapping[int, Sequence[int]],
    leaves: Collection[tuple[int, int]],
    sends: Mapping[int, tuple[int, int]],
) -> Schedule:
    """The schedule that makes these moves. It waits for a download if its memory is needed.

    Args:
        uploads: The values whose uploads are queued before each step.
        leaves: A value and a step, if the value leaves the device after it and comes back later.
        sends: For each value that is sent to the host, the step after which that first starts, and
            the step before which it should have ended.
    """
    job, writer = timeline.job, _Writer(timeline, budget)
    for step, (task, number) in enumerate(timeline.steps):
        writer.loads.append(0)
        reserve = int(timeline.reserves[step])
        for value in [value for value in writer.leaving if sends[value][1] <= step]:
            writer.finish(value)
        for value in uploads.get(step, ()):
            writer.finish(value)
            writer.allocate(job.sizes[value], reserve + task.temporaries)
            writer.write(Verb.UPLOAD, value)
        for value in task.donated:
            writer.finish(value)
        writer.allocate(job.new_bytes(task), reserve)
        writer.used -= task.temporaries - task.reused
        if number is not None:
            writer.write(Verb.RUN, number)
        for value in dict.fromkeys([*task.writes, *task.reads]):
            if timeline.stores.get(value) == step:
                writer.finish(value)
                writer.send(Verb.STORE, value)
            elif value in sends and sends[value][0] == step:
                writer.spill(value)
            is_last = timeline.uses[value][-1] == step
            if (is_last and step < len(timeline.steps) - 1) or (value, step) in leaves:
                writer.drop(value)
            if is_last:
                writer.free_scratch(value)
    for value in list(writer.sending):
        writer.finish(value)
    offsets = {value: block.start for value, block in writer.spilled.items()}
    return Schedule(writer.actions, tuple(writer.loads), offsets, writer.scratch.extent)


class _Writer:
    def __init__(self, timeline: Timeline, budget: int) -> None:
        self.actions: list[Action] = []
        self.used = timeline.job.held
        self.loads: list[int] = []
        self.sending: dict[int, None] = {}
        self.leaving: dict[int, None] = {}  # Those of `sending` that are there only for that.
        self.spilled: dict[int, range] = {}
        self.scratch = Heap(SCRATCH_ALIGNMENT)
        self._sizes, self._budget = timeline.job.sizes, budget

    def write(self, verb: Verb, number: int) -> None:
        self.actions.append(Action(verb, number))

    def allocate(self, size: int, reserve: int) -> None:
        while self.used + size + reserve > self._budget and self.leaving:
            self.finish(next(iter(self.leaving)))
        self.used += size
        self.loads[-1] = max(self.loads[-1], self.used)

    def send(self, verb: Verb, value: int) -> None:
        self.write(verb, value)
        self.sending[value] = None

    def spill(self, value: int) -> None:
        self.spilled[value] = self.scratch.take(self._sizes[value])
        self.send(Verb.SPILL, value)

    def free_scratch(self, value: int) -> None:
        """By its last use, a value that was spilled has been uploaded again."""
        if value in self.spilled:
            self.scratch.give_back(self.spilled[value])

    def finish(self, value: int) -> None:
        """Wait for its download, if one is under way."""
        if value in self.sending:
            self.write(Verb.WAIT, value)
            del self.sending[value]
        if value in self.leaving:
            del self.leaving[value]
            self.drop(value)

    def drop(self, value: int) -> None:
        if value in self.sending:
            self.leaving[value] = None
        else:
            self.write(Verb.DROP, value)
            self.used -= self._sizes[value]
