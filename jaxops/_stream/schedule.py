"""What the planner takes and gives. Values are numbers, and sizes are bytes on one device."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

SCRATCH_ALIGNMENT = 64  # A cache line.


class Task(NamedTuple):
    """A program. All that it reads and writes is on the device while it runs."""

    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    donated: tuple[int, ...] = ()  # Those of `reads` that it uses up.
    temporaries: int = 0
    reused: int = 0  # The bytes of the donated values that its writes take over.
    seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class Job:
    """Tasks to run in order.

    Attributes:
        sizes: The size of each value.
        on_host: The values that start on the host. Any other that no task writes starts on the
            device.
        stored: The values that end on the host, each with those that it overwrites there.
        returned: The values that end on the device.
        immovable: The values that cannot wait on the host.
        held: The bytes that the caller keeps on the device throughout.
    """

    sizes: Sequence[int]
    tasks: Sequence[Task]
    on_host: frozenset[int] = frozenset()
    stored: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    returned: tuple[int, ...] = ()
    immovable: frozenset[int] = frozenset()
    held: int = 0

    def new_bytes(self, task: Task) -> int:
        """What a task's program allocates."""
        return task.temporaries - task.reused + sum(self.sizes[value] for value in task.writes)


class Verb(enum.Enum):
    UPLOAD = enum.auto()  # Start to bring a value to the device.
    RUN = enum.auto()  # Wait for a task's uploads, and queue its program.
    STORE = enum.auto()  # Start to send a result to its place on the host.
    SPILL = enum.auto()  # Start to send a value to scratch memory on the host.
    WAIT = enum.auto()  # Wait until a value that is being sent has arrived.
    DROP = enum.auto()  # Free a value's memory on the device.


class Action(NamedTuple):
    verb: Verb
    number: int  # Of a task for `RUN`, and otherwise of a value.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What the host does, in order.

    Attributes:
        loads: The bytes on the device at the start, while each task runs, and at the end.
        offsets: Where in the scratch memory each spilled value waits.
        scratch: The size of the scratch memory.
    """

    actions: Sequence[Action]
    loads: tuple[int, ...]
    offsets: Mapping[int, int]
    scratch: int

    @property
    def peak(self) -> int:
        return max(self.loads)


def aligned(nbytes: int) -> int:
    """The room that a value takes in scratch memory."""
    return nbytes + -nbytes % SCRATCH_ALIGNMENT
