"""Work out which outputs of a step are the next values of its arguments.

Nothing declares state. So it is what the step updates in place, a container that comes back with
the same keys, or an array that comes back and is donated, added to, or a random key.
"""

import collections
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp

from .._tree import is_key
from .dataflow import Dataflow, StepArray
from .trace import TracedStep

_ADDS = {"add", "sub"}
_MOVES = {"convert_element_type", "copy", "device_put", "reshard", "sharding_constraint"}
_KEEPS = {"mul", "select_n", *_ADDS, *_MOVES}
_MOST_STEPS = 6  # From an argument to its update.
_MOST_RIVALS = 8  # Outputs with the same keys that are compared with each argument.

Entry = TypeVar("Entry")
Keys = tuple[str, ...]
Subtree = dict[Keys, int]  # The number of each leaf, by its keys inside the subtree.


class State(NamedTuple):
    """What goes into a step and comes out again."""

    pairs: dict[int, int]  # The position of the output that is each argument's next value.
    gained: dict[str, list[str]]  # By a container's path, the leaves that only its next value has.
    rebuilt: dict[str, tuple[type, type]]  # Containers' types, before and after.


def state_pairs(program: TracedStep, dataflow: Dataflow) -> State:
    return _StateFinder(program, dataflow).match()


class _StateFinder:
    def __init__(self, program: TracedStep, dataflow: Dataflow) -> None:
        self._arguments, self._results = program.arguments, program.results
        self._avals = program.jaxpr.out_avals
        self._outputs = dataflow.outputs
        self._terms = [dict(_terms(output)) for output in dataflow.outputs]
        self._state = State({}, {}, {})
        self._containers = _subtrees(program.containers.items())
        self._taken: set[int] = set()

    def match(self) -> State:
        numbers = {argument.info.path: n for n, argument in enumerate(self._arguments)}
        self._pair(
            (numbers[r.path], r.position) for r in self._results if r.in_place and r.path in numbers
        )
        given = _subtrees(numbers.items())
        returned = _subtrees((f"/{r.path}", r.position) for r in self._results if not r.in_place)
        self._match_same_keys(given, returned)
        self._match_grown(given, returned)
        self._match_lone([tree[()] for tree in returned.values() if () in tree])
        return self._state

    def _match_same_keys(self, given: dict[Keys, Subtree], returned: dict[Keys, Subtree]) -> None:
        offers: dict[frozenset[Keys], list[Keys]] = collections.defaultdict(list)
        for new, tree in reversed(returned.items()):
            offers[frozenset(tree)].append(new)
        for old, before in given.items():
            if () in before or not self._state.pairs.keys().isdisjoint(before.values()):
                continue
            free = offers[frozenset(before)]
            while free and not self._taken.isdisjoint(returned[free[-1]].values()):
                free.pop()
            rivals = {
                new: [(number, returned[new][keys]) for keys, number in before.items()]
                for new in itertools.islice(reversed(free), _MOST_RIVALS)
                if self._taken.isdisjoint(returned[new].values())
            }
            evidence = {new: self._evidence(pairs) for new, pairs in rivals.items()}
            if any(evidence.values()):
                best = max(evidence, key=evidence.__getitem__)
                self._pair(rivals[best])
                # Without a donation, new containers are more likely a conversion than a mistake.
                if all(self._arguments[number].donated for number in before.values()):
                    self._compare_containers(old, best)

    def _compare_containers(self, old: Keys, new: Keys) -> None:
        """Note the outermost container that comes back as another type."""
        before, after = (dict(self._containers.get(root, {})) for root in (old, new))
        if new == ("",) and after.get(()) is tuple:  # The caller takes several results apart.
            del after[()]
        for keys in sorted(before, key=len):
            if after.get(keys, before[keys]) is not before[keys]:
                self._state.rebuilt["/".join(old + keys)] = before[keys], after[keys]
                return

    def _match_grown(self, given: dict[Keys, Subtree], returned: dict[Keys, Subtree]) -> None:
        """Containers with a leaf that is donated or added to, which come back with more leaves."""
        compared = set()
        for result in self._results:
            for number, steps in self._terms[result.position].items():
                if _ADDS.isdisjoint(steps) and not self._arguments[number].donated:
                    continue  # As when a function adds an entry to a batch.
                old = tuple(self._arguments[number].info.path.split("/"))
                new = tuple(f"/{result.path}".split("/"))
                while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
                    old, new = old[:-1], new[:-1]
                if result.position in self._taken or (old, new) in compared:
                    continue
                compared.add((old, new))
                before, after = given.get(old, {}), returned.get(new, {})
                # A step that returns `w, m, loss` has not added to its state `(w, m)`.
                is_return_tuple = len(new) == 1 and all(keys[0].isdigit() for keys in after if keys)
                if before and before.keys() < after.keys() and not is_return_tuple:
                    self._pair((n, after[keys]) for keys, n in before.items())
                    gained = ["/".join(keys) for keys in after if keys not in before]
                    self._state.gained["/".join(old)] = gained

    def _match_lone(self, positions: list[int]) -> None:
        unmatched: dict[Any, list[int]] = collections.defaultdict(list)
        for position in positions:
            if position not in self._taken:
                number = self._updated_by(position)
                if number is None:
                    aval = self._avals[position]
                    unmatched[aval.shape, aval.dtype].append(position)
                else:
                    self._pair([(number, position)])
        for number, argument in enumerate(self._arguments):
            free = unmatched[argument.aval.shape, argument.aval.dtype]
            is_declared = argument.donated or _is_any_key(argument.aval)
            if free and is_declared and number not in self._state.pairs:
                self._pair([(number, free.pop(0))])

    def _updated_by(self, position: int) -> int | None:
        """A donated argument that this output scales or adds to, or else its first summand."""
        terms, after = self._terms[position], self._avals[position]
        numbers = [
            number
            for number, steps in sorted(terms.items())
            if number not in self._state.pairs
            if not _ADDS.isdisjoint(steps) or (self._arguments[number].donated and "mul" in steps)
            if self._may_become(self._arguments[number].aval, after)
        ]
        if donated := [number for number in numbers if self._arguments[number].donated]:
            return min(donated, key=lambda n: self._arguments[n].aval.dtype != after.dtype)
        # What is given another sharding before it is added is an operand, not the running total.
        totals = [number for number in numbers if not _is_constrained_first(terms[number])]
        return next(iter(totals), None)

    def _evidence(self, pairs: list[tuple[int, int]]) -> int:
        """How sure it is that these outputs follow these arguments, from 0, which means no."""
        types = [(self._arguments[n].aval, self._avals[position]) for n, position in pairs]
        alike = [self._may_become(before, after) for before, after in types]
        for (number, position), fits in zip(pairs, alike, strict=True):
            steps = self._terms[position].get(number, ())
            is_cast = steps[:1] == ("convert_element_type",) and _ADDS.isdisjoint(steps)
            if fits and not (is_cast or _MOVES.issuperset(steps)):
                return 2
            if self._arguments[number].donated and _appends_to(number, self._outputs[position]):
                return 2
        if all(self._outputs[position].is_gradient for _, position in pairs):
            return 0
        same = [a.shape == b.shape and a.dtype == b.dtype for a, b in types]
        donated = any(self._arguments[number].donated for number, _ in pairs)
        # Leaves that only pass through do not make a changed neighbour, such as a crop, state.
        is_computed = [self._outputs[position].argument is None for _, position in pairs]
        is_mostly_same = 2 * sum(same) > len(same) and any(map(operator.and_, same, is_computed))
        return int(all(same) or is_mostly_same or (donated and any(alike)))

    @staticmethod
    def _may_become(before: Any, after: Any) -> bool:
        """Whether promotion explains the change. Pixels that become floats are not state."""
        floats = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in (before, after)]
        return before.shape == after.shape and (floats[0] == floats[1] or not before.shape)

    def _pair(self, pairs: Iterable[tuple[int, int]]) -> None:
        for number, position in pairs:
            self._state.pairs.setdefault(number, position)
            self._taken.add(position)


def _subtrees(entries: Iterable[tuple[str, Entry]]) -> dict[Keys, dict[Keys, Entry]]:
    """Every subtree by its own keys, outermost first."""
    trees: dict[Keys, dict[Keys, Entry]] = collections.defaultdict(dict)
    for path, entry in entries:
        keys = tuple(path.rstrip("/").split("/"))
        for depth in range(1, len(keys) + 1):
            trees[keys[:depth]][keys[depth:]] = entry
    return {prefix: trees[prefix] for prefix in sorted(trees, key=len)}


def _terms(value: StepArray, steps: tuple[str, ...] = ()) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each argument that is a term of `value`, with the operations between them, last first."""
    op = value.producer
    if value.argument is not None:
        yield value.argument, steps
    elif op and op.name in _KEEPS and len(steps) < _MOST_STEPS and not value.is_gradient:
        # One `device_put` can move many arrays.
        operands = [op.inputs[op.outputs.index(value)]] if op.name == "device_put" else op.inputs
        for operand in operands:
            yield from _terms(operand, (*steps, op.name))


def _appends_to(argument: int, value: StepArray) -> bool:
    op = value.producer
    return bool(op and op.name == "concatenate" and argument in (x.argument for x in op.inputs))


def _is_constrained_first(steps: tuple[str, ...]) -> bool:
    last_add = next(n for n, name in enumerate(steps) if name in _ADDS)
    return not {"reshard", "sharding_constraint"}.isdisjoint(steps[last_add:])


def _is_any_key(aval: Any) -> bool:
    is_raw_key = aval.shape == (2,) and aval.dtype == "uint32"
    return is_raw_key or is_key(aval)
