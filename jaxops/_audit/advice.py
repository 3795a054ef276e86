"""What may be meant, but usually is not. None of it makes a report raise."""

from collections.abc import Iterator, Sequence

from jax.sharding import Sharding

from .._report import LARGE, NUMPY_MEMORY, Finding
from .._text.wording import byte_size
from .check_arguments import is_tiny
from .dataflow import Dataflow
from .state import State
from .trace import TracedStep


def undonated_state(program: TracedStep, state: State) -> Iterator[Finding]:
    avals = program.jaxpr.out_avals
    infos = []
    for number, position in state.pairs.items():
        _, info, before, donated, _ = program.arguments[number]
        reusable = (before.shape, before.dtype) == (avals[position].shape, avals[position].dtype)
        if reusable and not (donated or is_tiny(info) or info.memory_kind == NUMPY_MEMORY):
            infos.append(info)
    total = sum(info.nbytes for info in infos)
    if total >= LARGE:
        message = (
            f"{byte_size(total)} of state goes in and comes out without being donated, so memory "
            "holds it twice. Unless the old value is used again, donate it, as with "
            "jax.jit(step, donate_argnums=...)."
        )
        for info in infos:
            yield Finding("undonated-state", info.path, info.nbytes, program.source, message)


def replicated_work(
    program: TracedStep,
    dataflow: Dataflow,
    inputs: Sequence[Sharding | None],
    outputs: Sequence[Sharding],
) -> Iterator[Finding]:
    used = [(a.info, wanted) for a, wanted in zip(program.arguments, inputs, strict=True) if wanted]
    shardings = {*outputs, *(wanted for _, wanted in used)}
    devices = max((sharding.num_devices for sharding in shardings), default=1)
    # Even a small batch that is split, such as one of tokens, divides the work.
    if devices == 1 or not all(sharding.is_fully_replicated for sharding in shardings):
        return
    if dataflow.splits_arrays() or sum(info.nbytes for info, _ in used) < LARGE:
        return
    message = (
        f"Every argument is whole on each of {devices} devices, so they all do the same work. "
        'Split the batch, as with P("data"). If a Policy should, check its rules with '
        "jaxops.validate."
    )
    for info, _ in used:
        if not is_tiny(info):
            yield Finding("replicated-work", info.path, info.nbytes, program.source, message)
