"""Mistakes inside a step: callbacks, captured constants and placements that JAX ignores."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from .._placement import describe_sharding, device_name, is_concrete, same_placement
from .._report import LARGE, Finding
from .._tree import format_type, size_of
from .closures import closed_over
from .dataflow import OPAQUE, Dataflow, Operation, StepArray
from .trace import TracedStep


def host_callbacks(program: TracedStep, dataflow: Dataflow) -> Iterator[Finding]:
    for op in dataflow.operations:
        if op.name.endswith("_callback") or op.name == "debug_print":
            nbytes = sum(size_of(atom.aval) for atom in (*op.eqn.invars, *op.eqn.outvars))
            often = f", {op.repeats} times a call" if op.repeats > 1 else ""
            message = (
                f"A {op.name} makes the device wait for Python{often}. Remove it, or return the "
                'value from the step and use it outside. If it is meant, ignore "host-callback".'
            )
            path = _first_path(program, op.inputs)
            yield Finding("host-callback", path, nbytes * op.repeats, op.source, message)


def captured_constants(step: Any, program: TracedStep, dataflow: Dataflow) -> Iterator[Finding]:
    large = {
        id(value.constant): value
        for value in reversed(dataflow.constants)
        if value.users or value in dataflow.outputs
        if size_of(value.constant) >= LARGE and not isinstance(value.constant, jax.Ref)
    }
    names: dict[Any, list[str]] = {}
    for path, array in dict(closed_over(step)).items() if large else ():
        names.setdefault(_identity(array), []).append(path)
        if isinstance(array, np.ndarray):
            names.setdefault(array.shape, []).append(path)
    message = (
        "The step closes over this array, so JAX keeps it with the compiled program, where you "
        "cannot place, donate or replace it. Pass it as an argument."
    )
    for value in reversed(large.values()):
        array = value.constant
        alike = names.get(array.shape, [])  # JAX copies a NumPy array to narrow it.
        paths = names.get(_identity(array)) or (alike if len(alike) == 1 else [format_type(array)])
        source = value.users[0].source if value.users else program.source
        yield Finding("captured-constant", paths[0], size_of(array), source, message)


def ignored_placements(
    program: TracedStep, dataflow: Dataflow, devices: set[jax.Device], outputs: Sequence[Sharding]
) -> Iterator[Finding]:
    """Each `device_put` that leaves an array elsewhere than it says, or to the compiler."""
    returned = dict(zip(dataflow.outputs, outputs, strict=True))
    puts = [
        (op, *parts)
        for op in dataflow.operations
        if op.name == "device_put"
        for parts in zip(
            op.inputs,
            op.outputs,
            op.eqn.invars,
            op.eqn.outvars,
            op.eqn.params["devices"],
            strict=True,
        )
    ]
    # An accelerator honours every sharding in a step that also moves arrays between memories.
    honours = any(device.platform != "cpu" for device in devices) and any(
        before.aval.memory_space != after.aval.memory_space for *_, before, after, _ in puts
    )
    for op, operand, result, before, after, target in puts:
        if isinstance(target, jax.Device) and devices != {target}:
            message = (
                f"Under jit, device_put to {device_name(target)} has no effect: the array stays "
                "on the step's devices. Move it outside the step, with jaxops.copy."
            )
        elif (
            _is_auto(target) and not honours and before.aval.memory_space == after.aval.memory_space
        ):
            number = operand.argument
            came = None if number is None else program.arguments[number].info.sharding
            known = returned.get(result, came)
            if known and same_placement(known, target, after.aval.ndim):
                continue
            if any(map(_constrains, (operand.producer, *result.users))):
                continue
            message = (
                f"Under jit, device_put to {describe_sharding(target)} does not split the array "
                "so: on an Auto mesh the compiler chooses. Use jax.lax.with_sharding_constraint."
            )
        else:
            continue
        path = _first_path(program, [operand])
        yield Finding("ignored-placement", path, size_of(after.aval), op.source, message)


def opaque_calls(dataflow: Dataflow) -> Iterator[str]:
    for op in dataflow.operations:
        if op.name in OPAQUE:
            yield f"The inside of the {op.name} at {op.source or 'an unknown line'}."


def _is_auto(target: Any) -> bool:
    if not (isinstance(target, NamedSharding) and is_concrete(target)):
        return False
    return target.mesh.size > 1 and not target.mesh.explicit_axes


def _constrains(op: Operation | None) -> bool:
    return op is not None and op.name == "sharding_constraint"


def _first_path(program: TracedStep, values: Sequence[StepArray]) -> str:
    numbers = (value.argument for value in values if value.argument is not None)
    return next((program.arguments[number].info.path for number in numbers), "")


def _identity(array: Any) -> int:
    # JAX keeps a view of a NumPy constant, not the array itself.
    return id(array) if isinstance(array, jax.Array) else np.asarray(array).ctypes.data
