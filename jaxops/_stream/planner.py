"""Decide when each value is on the device: a pure function from a job and a budget to a schedule.

Between two uses of a value lies a gap. The planner keeps the value on the device through the gaps
that save the most traffic for their memory, and leaves a share of the budget for copies that are
under way. It then starts each upload early enough to hide it, as far as the memory allows.
"""

import collections
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from .actions import write_schedule
from .heap import footprint
from .schedule import Job, Schedule, Task
from .timeline import Timeline
from .timing import LINK_RATE, estimate_seconds

_SHARES_FOR_COPIES = 0.0, 0.125, 0.25, 0.375, 0.5
_SPILL_COST = 4  # Against one more upload of a weight. A spill also takes host memory.
_SLOW_RATE = LINK_RATE / 2  # Copies get this much time, since the model of time is rough.
_FAST_RATE = LINK_RATE * 1.3  # With no downloads beside it.
_QUEUED_SECONDS = 0.03  # Of uploads, beyond the end of the program that they run beside.
_NOTICEABLE = 1.01


class _Gap(NamedTuple):
    """The steps from `start` to before `stop` do not need `value`, and the step `stop` does."""

    value: int
    start: int
    stop: int


def least_memory(job: Job) -> tuple[int, Task]:
    """The smallest budget under which `job` can run, and the task that needs it."""
    timeline = Timeline(job)
    step = int(timeline.needs.argmax())
    return int(timeline.needs[step]), timeline.steps[step].task


def plan_for_pool(job: Job, budget: int, pool: int) -> Schedule:
    """A schedule that keeps `budget` with JAX's padding, and fits in `pool` with its holes too.

    If there is none, it is the one that needs the least.
    """
    least, aim, least_cut = least_memory(job)[0], budget, budget // 64 + 1
    while True:
        schedule = plan(job, aim)
        loads, extent = footprint(job, schedule)
        excess = max(max(loads) - budget, extent - pool)
        if excess <= 0 or aim == least:
            return dataclasses.replace(schedule, loads=tuple(min(n, budget) for n in loads))
        aim = max(min(aim, schedule.peak) - max(excess // 4, least_cut), least)
        least_cut += least_cut // 8


def plan(job: Job, budget: int) -> Schedule:
    """The quickest schedule found. `budget` is at least `least_memory(job)`."""
    timeline = Timeline(job)
    schedules = [_plan(timeline, budget, share * budget) for share in _SHARES_FOR_COPIES]
    seconds = [estimate_seconds(job, schedule) for schedule in schedules]
    good = (s for s, t in zip(schedules, seconds, strict=True) if t <= _NOTICEABLE * min(seconds))
    return next(good)  # The first moves the least.


def _plan(timeline: Timeline, budget: int, for_copies: float) -> Schedule:
    load = np.minimum(timeline.needs + timeline.reserves, budget)
    gaps = _leave_out(timeline, load, budget, for_copies)
    sends = _sends(timeline, gaps)
    # Downloads that are under way may have half of the spare memory, and uploads the rest.
    backlog = np.zeros(len(load) + 1)
    for value, (step, end) in sends.items():
        backlog[step + 1] += timeline.job.sizes[value]
        backlog[end] -= timeline.job.sizes[value]
    load += np.minimum(backlog.cumsum()[:-1], (budget - load) // 2).astype(load.dtype)
    uploads = _paced(timeline, _start_uploads(timeline, gaps, load, budget))
    absences = [gap for gap in gaps if gap in uploads]
    starts = collections.defaultdict(list)
    for gap in absences:
        starts[uploads[gap]].append(gap.value)
    leaves = {(gap.value, gap.start - 1) for gap in absences}
    return write_schedule(timeline, budget, starts, leaves, _sends(timeline, absences))


def _leave_out(timeline: Timeline, load: np.ndarray, budget: int, for_copies: float) -> list[_Gap]:
    """The gaps in which a value is not on the device, by when they end. The rest join `load`."""
    job, clock = timeline.job, timeline.clock
    inner, absent = [], []
    for value, uses in timeline.uses.items():
        if value in job.on_host:
            absent.append(_Gap(value, 0, uses[0]))
        if value not in job.immovable:
            inner += [_Gap(value, a + 1, b) for a, b in itertools.pairwise(uses) if b > a + 1]

    def seconds(gap: _Gap) -> float:
        return clock[gap.stop] - clock[gap.start]

    def is_short(gap: _Gap) -> bool:
        return seconds(gap) < job.sizes[gap.value] / _SLOW_RATE

    def priority(gap: _Gap) -> tuple[bool, float]:
        is_on_host = gap.value in job.on_host or timeline.is_stored_before(gap.value, gap.start)
        return not is_short(gap), seconds(gap) / (1 if is_on_host else _SPILL_COST)

    # A copy of a tiny value costs far more than its bytes, so these come first.
    tiny = budget // 4096
    for gap in sorted(inner, key=lambda gap: (job.sizes[gap.value] > tiny, priority(gap))):
        size, span = job.sizes[gap.value], load[gap.start : gap.stop]
        if span.max() + size <= budget - (0 if size <= tiny or is_short(gap) else for_copies):
            span += size
        else:
            absent.append(gap)
    return sorted(absent, key=lambda gap: (gap.stop, gap.value))


def _sends(timeline: Timeline, gaps: list[_Gap]) -> dict[int, tuple[int, int]]:
    """For each value's first download, the step that it follows and the first one after its end."""
    job, clock = timeline.job, timeline.clock
    steps = dict(timeline.stores)
    for value, start, _ in gaps:
        if value not in job.on_host and not timeline.is_stored_before(value, start):
            steps[value] = timeline.uses[value][0]
    sends, end = {}, 0.0
    for value, step in sorted(steps.items(), key=lambda item: item[1]):
        end = max(end, clock[step + 1]) + job.sizes[value] / _SLOW_RATE
        # The host waits for it before it queues a step, and so while the step before that runs.
        sends[value] = (
            step,
            min(max(int(clock.searchsorted(end)), step + 1) + 1, len(timeline.steps)),
        )
    return sends


def _start_uploads(
    timeline: Timeline, gaps: list[_Gap], load: np.ndarray, budget: int
) -> dict[_Gap, int]:
    """The step before which each upload is queued. A value that would not have left gets none."""
    sizes, clock = timeline.job.sizes, timeline.clock
    wishes, begin = [], np.inf
    for gap in reversed(gaps):
        begin = min(begin, clock[gap.stop]) - sizes[gap.value] / _SLOW_RATE
        wishes.append(int(clock.searchsorted(begin)) - 1)
    starts, previous = {}, 0
    for gap, wish in zip(gaps, reversed(wishes), strict=True):
        size = sizes[gap.value]
        # The link takes uploads in turn, so none overtakes one that is needed sooner.
        start = min(max(wish, previous, gap.start), gap.stop)
        if (full := np.flatnonzero(load[start : gap.stop] + size > budget)).size:
            start += int(full[-1]) + 1
        load[start : gap.stop] += size
        if start > gap.start or not gap.start:
            starts[gap] = previous = start
    return starts


def _paced(timeline: Timeline, starts: dict[_Gap, int]) -> dict[_Gap, int]:
    """Put off the uploads that would only wait for the link.

    Once a hundred or so are waiting, XLA launches no program until they have all arrived.
    """
    waiting, paced = collections.deque(starts), {}
    arrivals: dict[int, float] = {}  # Of the last upload that each step needs.
    now = link = 0.0
    for step, (task, _) in enumerate(timeline.steps):
        link = max(link, now)
        while waiting and starts[gap := waiting[0]] <= step:
            end = max(now, arrivals.get(step, 0)) + task.seconds
            if gap.stop > step and link > end + _QUEUED_SECONDS:
                break
            link += timeline.job.sizes[gap.value] / _FAST_RATE
            paced[waiting.popleft()], arrivals[gap.stop] = step, link
        now = max(now, arrivals.get(step, 0)) + task.seconds
    return paced
