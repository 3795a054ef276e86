"""What a plan has to tell the user: why it does not fit, and what makes it wait for the link."""

import collections
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from .._graph import bytes_of, is_checkpointed, line_of, type_of, variables
from .._report import Finding
from .._text.wording import byte_size
from .._tree import format_type, size_of
from .segment import Segment
from .timing import LINK_RATE, estimate_seconds

_NOTICEABLE_SHARE = 0.05  # Of a step's time.
# These only get an operand ready, so the equation that they serve is the one to name.
_PREPARATIONS = "concatenate", "convert_element_type", "transpose"
_NAMES = {
    "while": "while_loop",
    "remat2": "checkpoint",
    "dot_general": "matmul",
    "dynamic_slice": "indexing",
    "concatenate": "operation",  # As a rule it joins pieces, for an operation in the next stage.
}


def does_not_fit(name: str, budget: int, least: int, equations: Sequence[JaxprEqn]) -> ValueError:
    text = (
        f"{name} cannot run in {byte_size(budget)} of device memory. It needs at least "
        f"{byte_size(least)} (device_memory={least})"
    )
    if not equations:
        return ValueError(
            f"{text}, for the arguments and results that are on the device. Put arguments in "
            "jaxops.pinned() memory and donate those that it updates, or give to=jaxops.pinned()."
        )
    chain = _neediest(equations)
    operation = _NAMES.get(chain[-1].primitive.name, chain[-1].primitive.name)
    types = [type_of(atom) for e in chain for atom in [*e.invars, *e.outvars]]
    largest = max(types, key=size_of)
    remedy = "Give it more memory, make its arrays smaller, or keep fewer arguments on the device."
    if largest.sharding.mesh.size > 1:
        remedy += " A leaf that the mesh splits along its first axis stays whole, so split another."
    return ValueError(
        f"{text}, for the {operation} at {line_of(chain[-1]) or 'an unknown line'}, which cannot "
        f"be cut. Its largest array is {format_type(largest)}. {remedy}"
    )


def _neediest(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """The equation with the most bytes and, if that only prepares an operand, those it serves."""
    chain = [max(equations, key=lambda e: bytes_of([*e.invars, *e.outvars]))]
    for equation in equations:
        last = chain[-1]
        if last.primitive.name in _PREPARATIONS and last.outvars[0] in variables(equation.invars):
            chain.append(equation)
    return chain


def missing_checkpoints(segment: Segment) -> list[Finding]:
    """The lines whose activations go to the host and back, if the step waits for that."""
    job, schedule = segment.job, segment.schedule
    seconds = estimate_seconds(job, schedule)
    if seconds <= (1 + _NOTICEABLE_SHARE) * sum(task.seconds for task in job.tasks):
        return []
    activations: set[int] = set()
    spilled: dict[str | None, int] = collections.Counter()
    for stage, task in zip(segment.stages, job.tasks, strict=True):
        backward = [e for e in stage.equations if "transpose(" in str(e.source_info.name_stack)]
        if not backward:
            activations.update(value for value in task.writes if value in schedule.offsets)
        elif not any(map(is_checkpointed, backward)):
            line = line_of(max(backward, key=lambda equation: bytes_of(equation.invars)))
            spilled[line] += sum(job.sizes[value] for value in activations.intersection(task.reads))
            activations.difference_update(task.reads)
    total = sum(spilled.values())
    if not total or total / LINK_RATE < _NOTICEABLE_SHARE * seconds:
        return []
    message = (
        "The backward pass keeps activations that have to wait in host memory, so the step waits "
        "for the link. Put jax.checkpoint around each layer."
    )
    return [Finding("no-checkpoint", "", total, max(spilled, key=spilled.__getitem__), message)]
