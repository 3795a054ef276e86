"""What jaxops reads from the frames of Python and of JAX.

If JAX renames one of these functions, `watch` gives worse advice but never fails, and
`tests/insides/test_frames.py` says which name has gone.
"""

import contextlib
import dis
import functools
import gc
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import jax

# For a hit in the persistent cache too.
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# The functions in which JAX reads an array, waits for one, and uploads one.
_READS = frozenset({"__array__", "__format__", "__repr__", "__str__", "_item", "_value"})
WAITS = frozenset({"block_until_ready"})
UPLOADS = frozenset({"array", "asarray", "device_put"})


@contextlib.contextmanager
def frame_of(thread: int) -> Iterator[FrameType | None]:
    """The innermost frame of another thread. Read its callers and locals only inside the block."""
    # Python 3.11 may collect inside any allocation. In `_current_frames` that can deadlock
    # (CPython's issue 106883). In `f_back` or `f_locals` it lets the thread free what they read.
    pauses_collector = sys.version_info < (3, 12) and gc.isenabled()
    try:
        if pauses_collector:
            gc.disable()
        yield sys._current_frames().get(thread)
    finally:
        if pauses_collector:
            gc.enable()


@functools.lru_cache(maxsize=1024)
def expression_at(code: CodeType, offset: int) -> str:
    """The source of the call or operation that a frame runs, by its `f_lasti`. Empty if unknown.

    A function that is written in C has no frame, so only this shows that it is running.
    """
    position = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), None)
    first, last, start, end = position or (None,) * 4
    if not (first and last):
        return ""
    lines = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    return b"".join(lines)[start:].decode(errors="replace").strip()


def is_calling(frame: FrameType, *names: str) -> bool:
    """Whether `frame` is in a call, on a line that calls one of `names`.

    With no source, it is enough that the frame's code has such a name.
    """
    code = frame.f_code
    if code.co_code[frame.f_lasti] == dis.opmap["GET_ITER"]:  # A `for` calls nothing.
        return False
    line = linecache.getline(code.co_filename, frame.f_lineno)
    return not set(names).isdisjoint(re.findall(r"(\w+)\(", line) if line else code.co_names)


def callee_of(frame: FrameType) -> Any:
    """What `frame` is calling, if it calls that by a global name. Otherwise `None`.

    Locals are not read: before Python 3.13, `f_locals` would keep the user's old arrays alive.
    """
    name, bracket, _ = expression_at(frame.f_code, frame.f_lasti).partition("(")
    return frame.f_globals.get(name) if bracket and name in frame.f_code.co_names else None


def array_being_read(frame: FrameType) -> Any:
    """The array whose value this frame of JAX's reads, or `None`."""
    array = frame.f_locals.get("self") if frame.f_code.co_name in _READS else None
    return array if isinstance(array, jax.Array) else None


def is_moving_an_argument(frames: Iterable[FrameType]) -> bool:
    """Whether JAX is splitting an argument of a jitted call, which may compile a small program."""
    return any(frame.f_code.co_name == "shard_args" for frame in frames)


def any_pending(arrays: Sequence[jax.Array]) -> bool:
    """Whether the device is still computing one of `arrays`, which another thread may delete."""
    # `is_ready` of a deleted array crashes jax 0.10.2. With no Python code between the two
    # questions, no other thread can delete it in between.
    kind: Any = type(arrays[0])
    try:
        return not all(map(kind.is_ready, itertools.filterfalse(kind.is_deleted, arrays)))
    except jax.errors.JaxRuntimeError:  # Donated just now.
        return False


def hidden_bound_arguments(step: Any) -> int:
    """How many arguments `nnx.cached_partial` has bound, although its signature shows them."""
    if inspect.isfunction(step) and step.__code__.co_name == "cache_args_wrapper":
        return len(inspect.getclosurevars(step).nonlocals.get("cached_args", ()))
    return 0
