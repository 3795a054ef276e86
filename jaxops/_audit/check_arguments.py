"""Mistakes in what a step is given: where its arguments are, and which are donated."""

import collections
from collections.abc import Collection, Iterator, Sequence

import jax
from jax.sharding import Sharding

from .._jax.addresses import buffer_addresses
from .._placement import DEVICE_MEMORY, devices_of, is_concrete, same_placement
from .._report import NUMPY_MEMORY, Finding, TensorInfo, contrast, device_list
from .._text.wording import some_paths
from .dataflow import Dataflow
from .trace import Argument, TracedStep

_WORTH_PREFETCHING = 2**14  # Bytes. Below this, the size hardly adds to the cost of a call.
_UPLOAD = (
    "A NumPy argument is uploaded on every call, while the step waits. Put it on the device once "
    "with jaxops.place or, if it is a batch that does not depend on the step before, ahead with "
    "jaxops.prefetch."
)
_SMALL_UPLOAD = (
    "A small NumPy argument is uploaded on every call. If it never changes, put it on the device "
    "once with jaxops.place. If it is new each time, as an observation is, ignore its path."
)


def is_tiny(info: TensorInfo) -> bool:
    """Whether moving it is the ordinary cost of a call, as for an iteration or a random key."""
    return not info.shape or info.nbytes <= 8


def host_argument(info: TensorInfo, source: str | None) -> Iterator[Finding]:
    """The finding for an argument that is in NumPy."""
    if not is_tiny(info):
        message = _SMALL_UPLOAD if info.nbytes < _WORTH_PREFETCHING else _UPLOAD
        yield Finding("host-argument", info.path, info.nbytes, source, message)


def transfers(program: TracedStep, inputs: Sequence[Sharding | None]) -> Iterator[Finding]:
    """Arguments that are not where the compiled step takes them. An unused one is never sent."""
    for argument, wanted in zip(program.arguments, inputs, strict=True):
        info = argument.info
        if wanted is None or is_tiny(info):
            continue
        if info.memory_kind == NUMPY_MEMORY:
            yield from host_argument(info, program.source)
        elif info.sharding and not same_placement(info.sharding, wanted, len(info.shape)):
            found, needed = contrast(info, wanted)
            message = (
                f"Found {found}, but the step needs {needed}, so it is moved by every call that "
                "passes it. Put it there once with jaxops.place."
            )
            yield Finding("moved-argument", info.path, info.nbytes, program.source, message)


def cpu_fallback(
    program: TracedStep, inputs: Sequence[Sharding | None], devices: Collection[jax.Device]
) -> Iterator[Finding]:
    accelerator = jax.default_backend()
    if accelerator == "cpu" or any(device.platform != "cpu" for device in devices):
        return
    used = [a.info for a, wanted in zip(program.arguments, inputs, strict=True) if wanted]
    start = f"The step will run on the CPU although a {accelerator.upper()} is present, because"
    end = 'If the CPU is meant, ignore "cpu-fallback".'
    committed = [info for info in used if info.committed]
    if committed:
        fix = f'Move it with jaxops.place(tree, "{accelerator}").'
        message = f"{start} this argument is committed to the CPU. {fix} {end}"
        for info in committed:
            yield Finding("cpu-fallback", info.path, info.nbytes, program.source, message)
    else:
        message = f"{start} jax.default_device or a sharding in the step says so. Remove it. {end}"
        yield Finding("cpu-fallback", "", sum(i.nbytes for i in used), program.source, message)


def unused_donations(program: TracedStep, reused: Collection[int]) -> Iterator[Finding]:
    message = (
        "This is donated, but no output reuses its buffer, so the donation saves no memory. Donate "
        "only what the step updates, and return that with the same shape, dtype and sharding."
    )
    for number, (_, info, _, donated, _) in enumerate(program.arguments):
        has_buffer = info.memory_kind != NUMPY_MEMORY and not is_tiny(info)
        if donated and has_buffer and number not in reused:
            yield Finding("unused-donation", info.path, info.nbytes, program.source, message)


def shared_buffers(program: TracedStep) -> Iterator[Finding]:
    """Each argument that shares memory with a donated one, as an EMA that starts as the weights."""
    if not any(argument.donated for argument in program.arguments):
        return
    owners: dict[tuple[jax.Device, int], Argument] = {}
    for argument in sorted(program.arguments, key=lambda argument: not argument.donated):
        if not (
            isinstance(argument.value, jax.Array) and argument.info.devices and argument.info.nbytes
        ):
            continue
        buffers = buffer_addresses(argument.value)
        owner = next((owners[buffer] for buffer in buffers if buffer in owners), None)
        if owner:
            path, nbytes = argument.info.path, argument.info.nbytes
            message = (
                f"{owner.info.path} is donated and shares its buffer with {path}, so JAX will "
                "refuse the call or delete both. Give one its own buffer with jaxops.copy."
            )
            yield Finding("shared-buffer", path, nbytes, program.source, message)
        elif argument.donated:
            owners.update(dict.fromkeys(buffers, argument))


def unplaced(program: TracedStep) -> Iterator[str]:
    """What an abstract argument keeps from the audit."""
    paths = [a.info.path for a in program.arguments if a.info.memory_kind is None]
    if paths:
        yield f"{some_paths(paths)}: abstract, with no sharding, so a move or drift is unseen."
    abstract = [a for a in program.arguments if isinstance(a.value, jax.ShapeDtypeStruct)]
    if abstract and any(argument.donated for argument in program.arguments):
        paths = [argument.info.path for argument in abstract]
        yield f"{some_paths(paths)}: abstract, so a buffer shared with a donated one is unseen."


def refusals(program: TracedStep, dataflow: Dataflow) -> Iterator[Finding]:
    """Why JAX would not lower `program`, as far as its arguments' places explain that."""
    named = [*(argument.declared for argument in program.arguments), *program.declared_outputs]
    for op in dataflow.operations:
        params = op.eqn.params
        named += op.shardings
        if op.name == "shard_map" and isinstance(params["mesh"], jax.sharding.Mesh):
            named.append(jax.NamedSharding(params["mesh"], jax.P()))
    required = next(filter(is_concrete, named), None)
    infos = [argument.info for argument in program.arguments]
    strays = {f.path: f for f in out_of_line(infos, program.source, required)}
    yield from strays.values()
    for _, info, _, _, declared in program.arguments:
        if not (declared and info.sharding) or info.path in strays:
            continue
        differs = not same_placement(info.sharding, declared, len(info.shape))
        if differs and (info.committed or info.memory_kind != declared.memory_kind):
            found, wanted = contrast(info, declared)
            yield _refusal(info, program.source, f"found {found}, but in_shardings says {wanted}")


def out_of_line(
    infos: Sequence[TensorInfo], source: str | None, required: Sharding | None = None
) -> Iterator[Finding]:
    """Committed arrays that are not on the devices of `required`, or else of most of the bytes."""
    committed = [info for info in infos if info.committed]
    weights: collections.Counter[tuple[jax.Device, ...]] = collections.Counter()
    for info in committed:
        weights[info.devices] += info.nbytes
    mesh = jax.sharding.get_mesh()
    if not mesh.empty:
        devices, why = tuple(mesh.devices.flat), "the mesh that is set is"
    elif required:
        devices, why = devices_of(required), "the step's own shardings are"
    else:
        devices = max(weights, key=lambda devices: (len(devices), weights[devices]), default=())
        why = "other arguments are"
    for info in committed:
        if info.devices != devices:
            cause = f"this is on {device_list(info.devices)}, but {why} on {device_list(devices)}"
            yield _refusal(info, source, cause)


def host_operands(program: TracedStep, dataflow: Dataflow) -> Iterator[Finding]:
    """Arguments in host memory with which the step computes before it has fetched them."""
    for argument, value in zip(program.arguments, dataflow.inputs, strict=True):
        info = argument.info
        user = next((op for op in value.users if op.name != "device_put"), None)
        if user and info.sharding and info.memory_kind != DEVICE_MEMORY:
            message = (
                f"JAX would refuse the call: the step computes with this while it is in "
                f"{info.memory_kind} memory. Fetch it first with jaxops.copy_to_device."
            )
            yield Finding("incompatible-devices", info.path, info.nbytes, user.source, message)


def _refusal(info: TensorInfo, source: str | None, cause: str) -> Finding:
    fix = "Move it there with jaxops.place or, if it is a batch, with prefetch(..., to=sharding)."
    message = f"JAX would refuse the call: {cause}. {fix}"
    return Finding("incompatible-devices", info.path, info.nbytes, source, message)
