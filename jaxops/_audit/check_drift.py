"""State that comes out of a step otherwise than it went in, so that the next call recompiles."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from .._placement import describe_sharding, is_concrete, same_placement
from .._report import NUMPY_MEMORY, Finding, contrast
from .._text.wording import some_paths
from .._tree import format_type
from .check_arguments import is_tiny
from .dataflow import Dataflow
from .state import State
from .trace import Argument, TracedStep

_IF_NOT_STATE = "If this output is not passed back in, ignore its path."


def drifts(
    program: TracedStep,
    dataflow: Dataflow,
    state: State,
    inputs: Sequence[Sharding | None],
    outputs: Sequence[Sharding],
) -> Iterator[Finding]:
    commits = _commits(program, dataflow, inputs, outputs)
    avals = program.jaxpr.out_avals  # Each access makes the list anew.
    for number, position in state.pairs.items():
        argument, aval = program.arguments[number], avals[position]
        changes = [
            *_placement_change(argument, aval, outputs[position], commits),
            *_type_change(argument, aval),
        ]
        if changes:
            fixes = " ".join(fix for _, fix in changes)
            message = f"State {changes[0][0]}, so the next call compiles again. {fixes}"
            producer = dataflow.outputs[position].producer
            source = (producer and producer.source) or program.source
            info = argument.info
            yield Finding("drift", info.path, info.nbytes, source, f"{message} {_IF_NOT_STATE}")
    for path, new in state.gained.items():
        message = (
            f"State comes out with {some_paths(new)}, which it did not have, so the next call "
            f"compiles again. Start it with every array that it will hold. {_IF_NOT_STATE}"
        )
        yield Finding("drift", path, 0, program.source, message)
    for path, types in state.rebuilt.items():
        before, after = (f"a {kind.__name__}" for kind in types)
        message = (
            f"State goes in as {before} and comes out as {after}, so the next call compiles again. "
            f"Start it in the containers that the step returns. {_IF_NOT_STATE}"
        )
        yield Finding("drift", path, 0, program.source, message)


def _placement_change(
    argument: Argument, aval: Any, after: Sharding, commits: bool
) -> Iterator[tuple[str, str]]:
    """How a leaf of the state moves, if it does, and the fix."""
    info = argument.info
    if info.memory_kind is None or len(info.shape) != aval.ndim:
        return
    if info.memory_kind == NUMPY_MEMORY and not is_tiny(info):
        return  # A `host-argument`, with the same fix.
    if info.committed and info.sharding:
        if not same_placement(info.sharding, after, len(info.shape)):
            found, becomes = contrast(info, after)
            fix = "Hold it where it is with out_shardings, or start it where it ends up."
            yield f"goes in as {found} and comes out as {becomes}", fix
    # With `in_shardings` on one device, being committed changes nothing.
    elif commits and not (argument.declared and len(after.device_set) == 1):
        found = "uncommitted" if info.sharding else "as a host scalar"
        fix = "Commit all of the state first, with jaxops.place."
        if isinstance(argument.value, (int, float, complex)):
            fix = (
                "jaxops.place leaves a Python number alone: make this an array, as in "
                f"jnp.array({argument.value!r}, jnp.{aval.dtype}), and then place the state."
            )
        yield f"goes in {found} and comes out committed to {describe_sharding(after)}", fix


def _type_change(argument: Argument, after: Any) -> Iterator[tuple[str, str]]:
    """How the shape or dtype of a leaf of the state changes, if it does, and the fix."""
    before = argument.aval
    with_dtype = f"Start it with that dtype, as in jnp.asarray(value, jnp.{after.dtype})"
    if before.shape != after.shape:
        change = f"goes in as {format_type(before)} and comes out as {format_type(after)}"
        yield change, "Start it with the shape that it ends up with, and update it in place."
    elif before.dtype != after.dtype:
        change = f"goes in as {before.dtype} and comes out as {after.dtype}"
        cast = "" if before.weak_type else f", or cast the new value to {before.dtype} in the step"
        yield change, f"{with_dtype}{cast}."
    elif before.weak_type and not after.weak_type:
        change = "goes in weakly typed, like a Python number, and comes out with a dtype"
        yield change, f"{with_dtype}."
    elif after.weak_type and not before.weak_type:
        change = "goes in with a dtype and comes out weakly typed, like a Python number"
        yield change, f"Give the new value a dtype, as in jnp.asarray(value, jnp.{after.dtype})."


def _commits(
    program: TracedStep,
    dataflow: Dataflow,
    inputs: Sequence[Sharding | None],
    outputs: Sequence[Sharding],
) -> bool:
    """Whether the step's outputs are committed: they are if anything in it names a device."""
    used = [argument for argument, wanted in zip(program.arguments, inputs, strict=True) if wanted]
    return (
        any(argument.info.committed or argument.declared for argument in used)
        or any(program.declared_outputs)
        or any(len(sharding.device_set) > 1 for sharding in outputs)
        or not jax.sharding.get_mesh().empty
        or any(is_concrete(s) for op in dataflow.operations for s in op.shardings)
    )
