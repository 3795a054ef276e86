"""Order a graph's equations so that a layer's update follows its gradient at once.

Heavy equations, such as matmuls and loops, keep their order. A light one waits until it is needed,
unless it lets memory go: a result, a reduction or a sum of two arrays runs as soon as it can. The
cheapest equations have no place of their own, and each stage that needs one repeats it.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax.extend.core import JaxprEqn, Var

from .._graph import (
    ELEMENTWISE,
    REDUCTIONS,
    Graph,
    Groups,
    bytes_of,
    is_checkpointed,
    type_of,
    variables,
)

_VIEWS = frozenset("broadcast_in_dim dynamic_slice iota reshape slice squeeze".split())  # noqa: SIM905
_LIGHT = ELEMENTWISE.union(
    _VIEWS,
    REDUCTIONS,
    """
    concatenate pad random_bits random_fold_in random_seed random_split
    random_unwrap random_wrap rev split threefry2x32 transpose unstack
    """.split(),  # noqa: SIM905
)
_RESHARDS = "reshard", "sharding_constraint"
_FEW_ELEMENTS = 64  # Whatever has no more is light, as the `cond` of a schedule is.
_LONGEST_REPEAT = 12

# The last heavy equation that a value depends on, and how many reductions have followed it.
_Time = tuple[int, int]
_START: _Time = (-1, 0)


class Order:
    """The equations of `graph`, by number. `overwrites` has the inputs that an output replaces."""

    def __init__(self, graph: Graph, overwrites: Mapping[Var, Sequence[Var]]) -> None:
        self.equations = equations = graph.equations
        self._makers = {var: n for n, equation in enumerate(equations) for var in equation.outvars}
        self._parents = [self._makers_of(variables(equation.invars)) for equation in equations]
        self._results = set(self._makers_of(variables(graph.outputs)))
        self._heavy, self._repeated = self._classify()
        self._ranks = {number: rank for rank, number in enumerate(self._heavy)}
        self._times = self._find_times(overwrites)

    def units(self) -> Iterator[list[int]]:
        """Lists of equations that XLA should fuse: a heavy one with what it needs, or an update."""
        eager, placed = self._eager_groups(), set[int]()
        for rank in range(-1, len(self._heavy)):
            groups = eager[rank]
            if rank >= 0:  # XLA folds a transpose into the matmul before it.
                folded = [n for group in groups for n in group if self._is_transposed_heavy(n)]
                groups = [[self._heavy[rank], *folded], *groups]
            for group in groups:
                if unit := self._ancestors(group, placed, self._repeated):
                    placed.update(unit)
                    yield unit

    def with_repeats(self, numbers: Iterable[int]) -> list[JaxprEqn]:
        """These equations, and the cheap ones that they need, each just before its first use."""
        found: dict[int, None] = {}

        def visit(number: int) -> None:
            for parent in self._parents[number]:
                if parent in self._repeated and parent not in found:
                    visit(parent)
            found[number] = None

        for number in numbers:
            visit(number)
        return [self.equations[number] for number in found]

    def is_heavy(self, number: int) -> bool:
        return number in self._ranks

    def _makers_of(self, values: Iterable[Var]) -> list[int]:
        return [self._makers[var] for var in values if var in self._makers]

    def _ancestors(self, numbers: list[int], placed: set[int], skipped: set[int]) -> list[int]:
        waiting = [number for number in numbers if number not in placed]
        found = set(waiting)
        while waiting:
            for parent in self._parents[waiting.pop()]:
                if parent not in found and parent not in placed:
                    found.add(parent)
                    waiting.append(parent)
        return sorted(found - skipped)

    def _classify(self) -> tuple[list[int], set[int]]:
        """The heavy equations, and the repeated ones.

        A view is repeated. So is an elementwise function of one array that is no larger, as `silu`
        is, and a short chain from the arguments, such as a weight's cast or its sum with LoRA's.
        """
        heavy, from_arguments = [], set[int]()
        lengths: dict[int, int] = {}  # Of the chain of repeated equations that ends in each.
        sources: dict[Var, set[Var]] = {}  # What that chain starts from.
        for number, equation in enumerate(self.equations):
            name, parents = equation.primitive.name, self._parents[number]
            is_early, size = from_arguments.issuperset(parents), bytes_of(equation.outvars)
            is_thin_product = name == "dot_general" and size > 4 * bytes_of(equation.invars)
            if _is_heavy(equation) and not (is_early and is_thin_product):
                heavy.append(number)
                continue
            length = 1 + max((lengths.get(parent, 0) for parent in parents), default=0)
            if number in self._results or _reduces(equation) or len(equation.outvars) != 1:
                continue
            starts = set().union(*(sources.get(var, [var]) for var in variables(equation.invars)))
            is_local = name in ELEMENTWISE and name not in _RESHARDS
            is_cheap = is_early or (
                is_local and bytes_of(v for v in starts if _has_axes(v)) <= size
            )
            is_repeated = name in _VIEWS or (is_cheap and _has_axes(equation.outvars[0]))
            if is_repeated and length <= _LONGEST_REPEAT:
                lengths[number], sources[equation.outvars[0]] = length, starts
                if is_early:
                    from_arguments.add(number)
        return heavy, set(lengths)

    def _find_times(self, overwrites: Mapping[Var, Sequence[Var]]) -> list[_Time]:
        # An input's last heavy reader. Its replacement would otherwise have to wait somewhere.
        last_reads: dict[Var, int] = collections.defaultdict(lambda: -1)
        for number, equation in reversed(list(enumerate(self.equations))):
            if number in self._ranks or number in self._repeated:
                rank = self._ranks.get(number)
                rank = last_reads[equation.outvars[0]] if rank is None else rank
                for var in variables(equation.invars):
                    last_reads[var] = max(last_reads[var], rank)
        times: list[_Time] = []
        latest = -1
        for number, equation in enumerate(self.equations):
            latest = self._ranks.get(number, latest)
            # What a checkpoint computes again must not move back to the forward pass.
            bounds = [(latest, 0) if number in self._ranks or is_checkpointed(equation) else _START]
            olds = [old for var in equation.outvars for old in overwrites.get(var, ())]
            bounds += [(last_reads[old], 0) for old in olds]
            for parent in self._parents[number]:
                rank, reductions = times[parent]
                bounds.append((rank, reductions + _reduces(self.equations[parent])))
            times.append(max(bounds))
        return times

    def _eager_groups(self) -> dict[int, list[list[int]]]:
        """By the heavy equation that they follow, the eager equations that share arrays."""
        first_needs = [math.inf] * len(self.equations)
        for number in reversed(range(len(self.equations))):
            for parent in self._parents[number]:
                need = self._ranks.get(number, first_needs[number])
                first_needs[parent] = min(first_needs[parent], need)
        sharing: Groups[object] = Groups()
        eager = []
        for number, (equation, time) in enumerate(zip(self.equations, self._times, strict=True)):
            if number not in self._ranks:
                sharing.join([number, *((var, time) for var in _shared_arrays(equation))])
                is_early = first_needs[number] > time[0] + 1 and self._frees_memory(number)
                if is_early or number in self._results or self._is_transposed_heavy(number):
                    eager.append(number)
        groups: dict[object, list[int]] = {}
        for number in sorted(eager, key=self._times.__getitem__):
            groups.setdefault(sharing.leader(number), []).append(number)
        by_rank = collections.defaultdict(list)
        for group in groups.values():
            by_rank[self._times[group[0]][0]].append(group)
        return by_rank

    def _frees_memory(self, number: int) -> bool:
        """Whether it reduces or splits an array, or merges two computed at different times."""
        equation = self.equations[number]
        if equation.primitive.name in _RESHARDS:
            return number not in self._repeated
        if equation.primitive.name in ELEMENTWISE:
            shape = type_of(equation.outvars[0]).shape
            arrays = [var for var in variables(equation.invars) if type_of(var).shape == shape]
            ranks = {self._times[parent][0] for parent in self._makers_of(arrays)}
            return bool(shape) and len(ranks - {-1}) > 1
        return _reduces(equation)

    def _is_transposed_heavy(self, number: int) -> bool:
        is_transpose = self.equations[number].primitive.name == "transpose"
        return is_transpose and any(
            self.equations[parent].primitive.name == "dot_general" and parent in self._ranks
            for parent in self._parents[number]
        )


def _is_heavy(equation: JaxprEqn) -> bool:
    if equation.effects:
        return True
    if equation.primitive.name in _LIGHT or _reduces(equation):
        return False
    atoms = [*equation.invars, *equation.outvars]
    return any(getattr(type_of(atom), "size", 0) > _FEW_ELEMENTS for atom in atoms)


def _reduces(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name in REDUCTIONS or (name == "dot_general" and not _has_axes(equation.outvars[0]))


def _has_axes(var: Var) -> bool:
    return bool(getattr(type_of(var), "shape", ()))


def _shared_arrays(equation: JaxprEqn) -> list[Var]:
    """The arrays through which it joins a group. The pieces of one array are not joined by it."""
    is_piece = equation.primitive.name in ("dynamic_slice", "slice", "broadcast_in_dim")
    values = variables([*equation.outvars, *([] if is_piece else equation.invars)])
    return list(filter(_has_axes, values))
