"""The planner, with no device: a schedule is replayed on a model of the memories."""

import dataclasses

import hypothesis
from hypothesis import strategies as st

from jaxops._stream.heap import footprint
from jaxops._stream.planner import least_memory, plan, plan_for_pool
from jaxops._stream.schedule import Action, Job, Schedule, Task, Verb
from jaxops._stream.timing import LINK_RATE, estimate_seconds


@st.composite
def jobs(draw):
    random = draw(st.randoms(use_true_random=True))

    def some(values, most):
        return random.sample(list(values), random.randint(0, min(most, len(values))))

    given = random.randint(1, 12)
    sizes = [random.choice([0, 4, 64, 256, 256, 1000]) for _ in range(given)]
    on_host, tasks = frozenset(some(range(given), given)), []
    for _ in range(random.randint(0, 30)):
        reads, first = tuple(some(range(len(sizes)), 4)), len(sizes)
        sizes += [random.choice([4, 64, 256, 256, 1000]) for _ in range(random.randint(0, 3))]
        seconds = random.choice([0, 100, 3000]) / LINK_RATE
        tasks.append(
            Task(reads, tuple(range(first, len(sizes))), (), random.choice([0, 0, 700]), 0, seconds)
        )
    results = some(range(given, len(sizes)), 12)
    places = random.sample(sorted(on_host), len(on_host))
    stored = {value: [places.pop()] if places else [] for value in results[2:]}
    last_reads = {value: number for number, task in enumerate(tasks) for value in task.reads}
    for number, task in enumerate(tasks):
        spent = [
            value for value in task.reads if last_reads[value] == number and value not in results
        ]
        donated = tuple(some(spent, 1))
        reused = min(sum(sizes[value] for value in values) for values in (donated, task.writes))
        tasks[number] = task._replace(donated=donated, reused=reused)
    immovable = frozenset(some(range(len(sizes)), 2)) - on_host - set(stored)
    return Job(
        sizes, tasks, on_host, stored, tuple(results[:2]), immovable, random.choice([0, 500])
    )


def overlap(a, b):
    return max(a[1], b[1]) < min(a[2], b[2]) if a[0] == b[0] == "scratch" else a == b


def replay(job, schedule):
    """The peak. A download clobbers its place at once, and arrives only at its wait."""
    written = {value for task in job.tasks for value in task.writes}
    device = set(range(len(job.sizes))) - job.on_host - written
    host = {value: ("own", value) for value in job.on_host}
    sending, used_up, ran = {}, set(), []

    def held():
        return job.held + sum(job.sizes[value] for value in device)

    peak = held()
    for verb, number in schedule.actions:
        if verb is Verb.UPLOAD:
            assert number in host
            assert number not in device
            device.add(number)
        elif verb is Verb.RUN:
            task = job.tasks[number]
            assert device - used_up >= set(task.reads)
            assert sending.keys().isdisjoint(task.donated)
            device.update(task.writes)
            peak = max(peak, held() + task.temporaries - task.reused)
            used_up.update(task.donated)
            ran.append(number)
            continue
        elif verb in (Verb.STORE, Verb.SPILL):
            assert number in device - used_up - job.immovable
            assert number not in sending
            if verb is Verb.STORE:
                place = "own", *(job.stored[number] or [number])
            else:
                start = schedule.offsets[number]
                place = "scratch", start, start + job.sizes[number]
                assert place[2] <= schedule.scratch
            if job.sizes[number]:
                assert not any(overlap(place, other) for other in sending.values())
                host = {value: where for value, where in host.items() if not overlap(where, place)}
            sending[number] = place
        elif verb is Verb.WAIT:
            host[number] = sending.pop(number)
        else:
            assert number not in sending
            device.remove(number)
        peak = max(peak, held() - sum(job.sizes[value] for value in used_up & device))
    assert ran == list(range(len(job.tasks)))
    assert device == set(job.returned)
    assert not sending
    assert all(host[value][0] == "own" for value in job.stored)
    return peak


@hypothesis.settings(max_examples=300)
@hypothesis.given(jobs(), st.sampled_from([0, 1, 300, 1500, 5000, 10**6]))
def test_a_schedule_keeps_its_budget_and_reads_only_what_is_there(job, spare):
    budget = least_memory(job)[0] + spare
    schedule = plan(job, budget)
    assert replay(job, schedule) == schedule.peak <= budget


@hypothesis.given(jobs())
def test_with_ample_memory_nothing_moves_twice(job):
    verbs = [verb for verb, _ in plan(job, 10**9).actions]
    read = {value for task in job.tasks for value in task.reads}
    assert verbs.count(Verb.UPLOAD) == len(job.on_host & read)
    assert verbs.count(Verb.STORE) == len(job.stored)
    assert Verb.SPILL not in verbs


def test_copies_hide_behind_the_programs():
    """Each of 50 layers uploads a weight and stores another, in two thirds of its time."""
    count, size, seconds = 50, 10**6, 1.5e6 / LINK_RATE
    tasks = [Task((n,), (count + n,), seconds=seconds) for n in range(count)]
    job = Job(
        [size] * 2 * count, tasks, frozenset(range(count)), {count + n: [n] for n in range(count)}
    )
    assert estimate_seconds(job, plan(job, 4 * size)) < 1.05 * count * seconds
    assert estimate_seconds(job, plan(job, 2 * size)) > 1.5 * count * seconds


@hypothesis.given(jobs(), st.sampled_from([0, 300, 1500, 5000]), st.sampled_from([0, 300, 10**6]))
def test_a_schedule_for_a_pool_fits_with_its_holes_or_is_the_smallest(job, spare, for_holes):
    job = dataclasses.replace(job, sizes=[256 * size for size in job.sizes])
    least = least_memory(job)[0]
    budget = least + 256 * spare
    schedule = plan_for_pool(job, budget, pool := budget + 256 * for_holes)
    loads, extent = footprint(job, schedule)
    assert replay(job, schedule) <= budget
    assert schedule.peak <= budget
    assert (max(loads) <= budget and extent <= pool) or replay(job, schedule) == least


def test_a_hole_is_taken_whole_unless_it_is_twice_the_size_and_too_small_a_one_is_passed_over():
    def after_a_hole_of_ten(kib):
        job = Job([10 * 1024, 1024, kib * 1024], [Task((2,))], frozenset({2}))
        actions = [Action(Verb.DROP, 0), Action(Verb.UPLOAD, 2), Action(Verb.RUN, 0)]
        loads, extent = footprint(job, Schedule(actions, (), {}, 0))
        return loads[1] / 1024, extent / 1024

    assert after_a_hole_of_ten(5) == (6, 11)
    assert after_a_hole_of_ten(6) == (11, 11)
    assert after_a_hole_of_ten(12) == (13, 23)


def test_few_uploads_are_queued_before_the_first_program_and_none_is_late():
    """With room for all of 300 weights, each of which goes up in two thirds of a layer's time."""
    count, size, seconds = 300, 10**8, 1.5e8 / LINK_RATE
    tasks = [Task((n,), seconds=seconds) for n in range(count)]
    job = Job([size] * count, tasks, frozenset(range(count)))
    schedule = plan(job, count * size)
    assert schedule.actions.index(Action(Verb.RUN, 0)) < 30
    assert estimate_seconds(job, schedule) < 1.01 * count * seconds


def test_scratch_memory_that_small_values_have_left_serves_a_large_one():
    kib = 1024
    sizes = [4 * kib, 4 * kib, 8 * kib]
    crowded = Task(temporaries=8 * kib)
    tasks = [Task(writes=(0, 1)), crowded, Task((0, 1)), Task(writes=(2,)), crowded, Task((2,))]
    schedule = plan(Job(sizes, tasks), 8 * kib)
    assert schedule.offsets.keys() == {0, 1, 2}
    assert schedule.scratch == 8 * kib
