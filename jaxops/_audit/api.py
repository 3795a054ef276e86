"""Compile a step without running it, and name the arrays and lines that would make it slow."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .._jax.compat import is_tracer
from .._placement import DEVICE_MEMORY, PINNED_MEMORY, with_memory
from .._report import (
    NOTHING_EXAMINED,
    NUMPY_MEMORY,
    Collective,
    Finding,
    Report,
    describe,
    own_audit,
    tensor_info,
)
from .._text.wording import some_paths
from .._tree import holds_numbers
from . import check_arguments as arguments
from . import check_body as body
from .advice import replicated_work, undonated_state
from .check_drift import drifts
from .check_reshard import traffic
from .closures import definition
from .dataflow import Dataflow
from .hlo import Module
from .memory import memory_of
from .state import State, state_pairs
from .steps import check_step, is_jitted, named_arguments, unbind
from .trace import StepCall, TracedStep, is_traceable

_NOT_COMPILED = "All that needs the compiled step, since JAX refuses these arguments."
_STATIC_ARRAYS = (
    f"{NOTHING_EXAMINED}: a static argument holds arrays, real or abstract, and the audit takes "
    "every array for an input. Pass them in an argument that is not static."
)
_AUDIT_INNER = "Audit the jitted function that it calls."
_NOT_TRACED = (
    "The inside of the step: it is not jitted, and to trace it would run its Python twice. Put "
    "watch or checked on the jitted function that it calls."
)
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def audit(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report what would make `step(*args, **kwargs)` slow, or make JAX refuse it.

    It traces and compiles the step, and blocks while it does. It never runs the step, and it
    moves, changes and consumes no argument. A later call of a jitted step reuses the compile. It
    looks inside `scan`, `cond`, `while`, nested jits, `remat`, `shard_map` and custom derivatives.

    For `drift` and `undonated-state`, it takes these outputs for state, unless they are gradients:

    - A variable that an NNX step updates in place.
    - A single array that comes back, if it is donated, is added to, or is a random key.
    - A container that comes back with the same keys, if it is donated, has a leaf that is scaled or
      added to, or keeps the types of most leaves.
    - A container that comes back with more keys, if a leaf of it is donated or added to.

    An all-gather, all-to-all or permute of at least 1 MiB is a `reshard` if it feeds an operation
    that needs a whole axis (`top_k`, `sort`, `cumsum`, an FFT, indexing, a custom call), shifts
    rows between devices, joins arrays that are split differently or, outside a backward pass,
    gathers an array only to cut it up again. It is only listed in `collectives` if the step asks
    for it, or if it serves a matmul, a convolution, a lookup in an argument or a declared output
    sharding. So is any all-reduce, and a shuffle of an argument's rows.

    A step cannot be examined if it needs concrete values, has arrays in a static argument, or
    updates NNX state that it closes over. `raise_if_any` then raises. That state stays whole.

    Args:
        step: A function under `jax.jit`, `nnx.jit`, `eqx.filter_jit` or `stream`, or an executor's
            `run`. A plain function is examined as `jax.jit` would compile it, with all but its
            arrays static. Its Python then runs once, and the tracers that it stores are taken back.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array. State with no
            sharding counts as pinned if the step returns it pinned, as with `offload`.
        **kwargs: Its keyword arguments.

    Returns:
        A `Report`, in which a path starts with the name of the step's parameter.

    Raises:
        TypeError: For a traced argument, as under `jit`: a tracer is in no known place.

    Examples:
        >>> @jax.jit
        ... def loss(w, batch):
        ...     return jnp.mean((batch["x"] @ w) ** 2)
        >>> batch = {"x": np.ones((8, 4), np.float32)}
        >>> [(f.kind, f.path, f.nbytes) for f in jaxops.audit(loss, jnp.ones(4), batch).findings]
        [('host-argument', 'batch/x', 128)]
    """
    check_step(step)
    step, args, kwargs = unbind(step, args, kwargs)
    if account := own_audit(step):
        return account(*args, **kwargs)
    return _examine(StepCall(step, args, kwargs))[0]


class Examined(NamedTuple):
    """What `watch` and `checked` learn of a step before its first call."""

    report: Report
    traced: set[str] | None = None  # The paths of a jitted step's arguments that are not static.
    only_arguments: bool = False  # The step is not jitted, so its inside was not examined.


def audit_before_call(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Examined:
    """As much of the audit as runs none of the step's code that the call will run again."""
    step, args, kwargs = unbind(step, args, kwargs)
    if account := own_audit(step):
        return Examined(account(*args, **kwargs))
    if is_jitted(step) and not jax.config.values["jax_disable_jit"]:
        return Examined(*_examine(StepCall(step, args, kwargs)))
    advice: list[Finding] = []  # The function may have a good use for NumPy, as an executor has.
    for name, value in named_arguments(step, args, kwargs).items():
        with contextlib.suppress(TypeError, ValueError):  # A plain function takes any object.
            for info in describe({name: value}):
                if info.memory_kind == NUMPY_MEMORY and holds_numbers(info.dtype):
                    advice += arguments.host_argument(info, definition(step))
    return Examined(Report(unchecked=[_NOT_TRACED], advice=advice), only_arguments=True)


def _examine(call: StepCall) -> tuple[Report, set[str] | None]:
    """The audit, and the paths of the arguments that are not static."""
    _check_leaves(call)
    try:
        program = call.trace(call.leaves)
    except _NEEDS_VALUES as error:
        if call.jitted:
            raise
        note = (
            f"{NOTHING_EXAMINED}: it needs the values of its arrays ({type(error).__name__}), so "
            f"it cannot be traced. {_AUDIT_INNER}"
        )
        return Report(unchecked=[note]), None
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()):
        if call.jitted:
            raise
        note = (
            f"{NOTHING_EXAMINED}: it updates NNX state that is bound to it, as by a closure or "
            "nnx.cached_partial. Audit the nnx.jit function, with that state as arguments."
        )
        return Report(unchecked=[note]), None
    except (TypeError, ValueError):
        findings = _why_untraceable(call)
        if findings:
            return Report(findings, unchecked=[_NOT_COMPILED]), None
        if call.lowers_by_itself():
            return Report(unchecked=[_STATIC_ARRAYS]), None
        raise

    traced = {argument.info.path for argument in program.arguments}
    return _report(call, program), traced


def _report(call: StepCall, program: TracedStep) -> Report:
    dataflow = Dataflow(program.jaxpr)
    findings = [
        *arguments.shared_buffers(program),
        *body.host_callbacks(program, dataflow),
        *body.captured_constants(call.step, program, dataflow),
    ]
    unchecked = [*program.unchecked, *arguments.unplaced(program), *body.opaque_calls(dataflow)]
    given = [*(a.value for a in program.arguments), *(v.constant for v in dataflow.constants)]
    if any(isinstance(value, jax.Ref) for value in given):
        note = "All that needs the compiled step: JAX gives no shardings for one with a jax.Ref."
        return Report(findings, unchecked=[*unchecked, note])
    try:
        with warnings.catch_warnings():  # The report says this, and names the leaves.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            lowered = program.lower()
    except ValueError:
        refusals = list(arguments.refusals(program, dataflow))
        if refusals:
            return Report(findings + refusals, unchecked=[*unchecked, _NOT_COMPILED])
        raise
    if lowered.in_tree.num_leaves != len(program.arguments):
        return Report(unchecked=[_STATIC_ARRAYS])
    compiled, state = lowered.compile(), state_pairs(program, dataflow)
    if offloaded := _offloaded(call, program, state, compiled):
        call = call.with_leaves(offloaded)
        return _report(call, call.trace(call.leaves))
    rest = _compiled_checks(program, dataflow, state, compiled, call.repeated_paths())
    return dataclasses.replace(
        rest, findings=[*findings, *rest.findings], unchecked=[*unchecked, *rest.unchecked]
    )


def _offloaded(call: StepCall, program: TracedStep, state: State, compiled: Any) -> dict[str, Any]:
    """Abstract state with no sharding that the step returns pinned, as it will be passed in.

    `jax.eval_shape` does not keep the memory kind of the state that `offload` makes.
    """
    outputs = compiled.out_tree.flatten_up_to(compiled.output_shardings)
    avals, pinned = program.jaxpr.out_avals, {}
    for number, position in state.pairs.items():
        info, after = program.arguments[number].info, outputs[position]
        is_alike = info.shape == avals[position].shape
        if info.memory_kind is None and after.memory_kind == PINNED_MEMORY and is_alike:
            pinned[info.path] = jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=after)
    return {path: pinned[path] for path in call.paths if path in pinned}


def _compiled_checks(
    program: TracedStep, dataflow: Dataflow, state: State, compiled: Any, repeated: set[str]
) -> Report:
    """The part of the audit that needs the compiler's decisions."""
    inputs = compiled.in_tree.flatten_up_to(compiled.input_shardings)  # `None` where unused.
    outputs = compiled.out_tree.flatten_up_to(compiled.output_shardings)
    devices = {d for sharding in {*inputs, *outputs} if sharding for d in sharding.device_set}
    advice = [
        *undonated_state(program, state),
        *replicated_work(program, dataflow, inputs, outputs),
    ]
    memory = memory_of(program, compiled, inputs, outputs, repeated)
    findings = [
        *arguments.transfers(program, inputs),
        *arguments.cpu_fallback(program, inputs, devices),
        *drifts(program, dataflow, state, inputs, outputs),
        *body.ignored_placements(program, dataflow, devices, outputs),
    ]
    try:
        module = Module(compiled.as_text() or "")
    except ValueError as error:
        note = f"Collectives and donations: the compiled program cannot be read, as {error}."
        return Report(findings, unchecked=[note], advice=advice, memory=memory)
    # The program lacks the unused arguments, and may have tokens and constants in front.
    used = [number for number, sharding in enumerate(inputs) if sharding]
    parameters = dict(enumerate(used, len(module.entry.parameters) - len(used)))
    reused = {parameters[n] for n in module.reused_parameters() if n in parameters}
    findings += arguments.unused_donations(program, reused)
    items = list(traffic(program, dataflow, module, parameters))
    findings += [item for item in items if isinstance(item, Finding)]
    collectives = [item for item in items if isinstance(item, Collective)]
    return Report(findings, collectives, advice=advice, memory=memory)


def _why_untraceable(call: StepCall) -> list[Finding]:
    """The arguments to blame, if the step can be traced once they are placed alike."""
    pairs = enumerate(zip(call.paths, call.leaves, strict=True))
    infos = {n: tensor_info(path, leaf) for n, (path, leaf) in pairs if is_traceable(leaf)}
    strays = list(arguments.out_of_line(list(infos.values()), call.source))
    stray_paths = {finding.path for finding in strays}
    leaves = list(call.leaves)
    for number, info in infos.items():
        if info.sharding:
            sharding = (
                None if info.path in stray_paths else with_memory(info.sharding, DEVICE_MEMORY)
            )
            leaves[number] = jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=sharding)
    try:
        program = call.trace(leaves)
    except (TypeError, ValueError):
        return []
    return [*strays, *arguments.host_operands(program, Dataflow(program.jaxpr))]


def _check_leaves(call: StepCall) -> None:
    arrays = [
        (p, x) for p, x in zip(call.paths, call.leaves, strict=True) if isinstance(x, jax.Array)
    ]
    paths = [path for path, x in arrays if is_tracer(x)]
    if paths:
        raise TypeError(
            f"{some_paths(paths)}: a tracer is in no known place. Audit outside jit, grad and vmap."
        )
    paths = [path for path, x in arrays if x.is_deleted()]
    if paths:
        raise ValueError(
            f"{some_paths(paths)}: deleted, perhaps by a call that donated it. Pass what that call "
            "returned."
        )
