"""The two ways to run a traced call: as one program, or streamed under a budget."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from .._graph import Limits, flatten, type_of
from .._text.progress import progress_bar
from .._transfer import upload
from .._tree import size_of
from .advice import does_not_fit
from .arguments import Arguments
from .budget import Budget
from .donation import shared_leaves
from .forks import Fork, compile_graph
from .nans import naming_lines
from .places import Kind, Place
from .programs import Compiler, callable_form
from .segment import Segment, Setting
from .tracing import Trace

_GRAINS_IN_A_BUDGET = 32
_LARGEST_GRAIN = 2**30  # Larger stages gain nothing, and leave the link idle at a step's ends.
_GRAINS_IN_A_CALL = 1024  # At the finest, which does not depend on the budget.
_GRAINS_IN_A_WHOLE = 12  # A `scan`, a `cond` or a `checkpoint` of more is taken apart.
_QUICK_BYTES = 256 * 2**20  # These cross the link in less time than hiding them could save.


class OneProgram:
    """A call that fits and has nothing in pinned memory, which runs as `jit` would run it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        program = jax.jit(
            jaxpr_as_fun(trace.jaxpr),
            out_shardings=[place.sharding for place in trace.outputs],
            donate_argnums=tuple(trace.reused.values()),
        )
        compiled = program.lower(*trace.abstract).compile()
        self._call = naming_lines(callable_form(program, compiled), trace.jaxpr.eqns)
        use: Any = compiled.memory_analysis()
        made = use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes
        given = bytes_in(trace.abstract, trace.inputs, Kind.DEVICE, Kind.NUMPY)
        self.loads: tuple[int, ...] = (made + given + _constant_bytes(trace),)
        self._on_host = [n for n, place in enumerate(trace.inputs) if place.kind is Kind.NUMPY]

    def prepare(self, arguments: Arguments, leaves: list[Any]) -> Callable[[], list[jax.Array]]:
        if donated := set(self._trace.reused.values()):
            arguments.refuse(shared_leaves(leaves, donated, by_address=False))
        return functools.partial(self._run, leaves)

    def _run(self, leaves: list[Any]) -> list[jax.Array]:
        if self._on_host:
            copies = upload([([leaves[n]], self._trace.whole) for n in self._on_host])
            for number, (copy,) in zip(self._on_host, copies, strict=True):
                leaves[number] = copy
        return self._call(*leaves)


def as_one_program(trace: Trace, budget: int) -> OneProgram | None:
    """`None` unless that is the best way."""
    if any(place.kind in (Kind.PINNED, Kind.OPAQUE) for place in [*trace.inputs, *trace.outputs]):
        return None
    from_numpy = bytes_in(trace.abstract, trace.inputs, Kind.NUMPY) + _constant_bytes(trace)
    if (
        from_numpy > _QUICK_BYTES
        or from_numpy + bytes_in(trace.abstract, trace.inputs, Kind.DEVICE) > budget
    ):
        return None
    try:
        program = OneProgram(trace)
    except jax.errors.JaxRuntimeError as error:  # XLA tries its kernels out while it compiles.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    return program if max(program.loads) <= budget else None


def as_stages(
    trace: Trace, budget: Budget, compiler: Compiler, context: Hashable, name: str
) -> Segment | Fork:
    """The coarsest stages that fit in the budget's aim, or else those that need the least.

    Raises:
        ValueError: If those do not fit in its capacity.
    """

    values = (atom for equation in flatten(trace.jaxpr).equations for atom in equation.invars)
    if any(isinstance(type_of(value), jax.ref.AbstractRef) for value in values):
        raise TypeError(
            f"{name} uses a jax.Ref, which cannot be streamed. Pass and return arrays instead."
        )

    def cut(grain: float, keeps_checkpoints: bool) -> Segment | Fork:
        most = _GRAINS_IN_A_WHOLE * grain
        limits = Limits(most, most if keeps_checkpoints else 0, custom_derivative=0)
        with progress_bar(f"Compiling {name}", 100, in_bytes=False) as advance:
            setting = Setting(compiler, grain, limits, trace.whole, context, advance)
            graph = flatten(trace.jaxpr, limits)
            return compile_graph(graph, trace.inputs, trace.outputs, trace.reused, setting)

    quick, frugal = _cuts(trace, budget.aim)
    roots = {}
    for choice in [*quick, *frugal]:
        roots[choice] = root = cut(*choice)
        if root.least.nbytes <= budget.aim:
            return root
    root = min((roots[choice] for choice in frugal), key=lambda root: root.least.nbytes)
    if root.least.nbytes > budget.capacity:
        raise does_not_fit(name, budget.capacity, *root.least)
    return root


def _cuts(trace: Trace, budget: int) -> tuple[list[tuple[float, bool]], list[tuple[float, bool]]]:
    """Grains to try, each with whether checkpoints stay whole: the quick ones, and the frugal ones.

    Any larger budget tries the frugal ones too, so the least that they need is sure to do.
    """
    arrays, places = [*trace.abstract, *trace.types], [*trace.inputs, *trace.outputs]
    usual = min(budget / _GRAINS_IN_A_BUDGET, _LARGEST_GRAIN)
    finest = max((sum(map(size_of, arrays)) + _constant_bytes(trace)) / _GRAINS_IN_A_CALL, 256)
    # XLA fuses a layer best if it sees all of it.
    quick = [(usual, True), (usual, False)] if usual > finest / 4 else []
    traffic = bytes_in(arrays, places, Kind.PINNED, Kind.OPAQUE, Kind.NUMPY) + _constant_bytes(
        trace
    )
    if 0 < traffic <= _QUICK_BYTES and bytes_in(trace.abstract, trace.inputs, *Kind) <= budget / 2:
        quick.insert(0, (math.inf, True))
    grains = [grain for grain in (16 * finest, 4 * finest) if grain < usual]
    return quick, [(grain, False) for grain in [*grains, finest]]


def bytes_in(arrays: Sequence[Any], places: Sequence[Place], *kinds: Kind) -> int:
    """The bytes on each device of those `arrays` that are in such places."""
    pairs = zip(arrays, places, strict=True)
    return sum(size_of(array, place.sharding) for array, place in pairs if place.kind in kinds)


def _constant_bytes(trace: Trace) -> int:
    """Of the host's arrays that the function closes over, which `jit` keeps on the device."""
    return sum(size_of(value) for value in trace.jaxpr.consts if not isinstance(value, jax.Array))
