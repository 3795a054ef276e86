"""One function's programs: which of them suits a call, and the checks before its first."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax

from .._feed import is_number
from .._jax.settings import keep_mesh
from .._placement import is_committed
from .._report import note_arguments
from .._text.warn import warn
from .._tree import PyTree, leaf_paths, unwrapped, wrapped, wrapped_and_arrays
from .entries import quoted
from .in_place import write_back
from .options import RunOptions
from .state import (
    StatePlacer,
    pinned_leaves,
    refuse_deleted,
    safe_to_donate,
    seems_donated,
    state_type,
    wrap_state,
)
from .step import OtherState, Variant, bind, jit_step

_MOST_NUMBERS = 100  # Python numbers in a batch. More are surely lists that should be arrays.
_ROWS = "batch/(real rows)"
_ROWS_CHANGED = (
    "The number of rows changed, and an executor compiles once for each. Keep it fixed, or raise "
    "max_compiles, as for a short last batch."
)


class StepBatch(NamedTuple):
    """The batch of all processes, as a program takes it."""

    tree: PyTree
    rows: tuple[int, ...]  # As in `Variant`.


class MeshRunner:
    """Runs `step` on the mesh. If it `returns_state`, it returns `(state, outputs)` and donates."""

    def __init__(
        self, step: Callable[..., PyTree], placer: StatePlacer, returns_state: bool
    ) -> None:
        self.step = step
        self.placer = placer
        self._returns_state = returns_state
        self._programs: dict[Hashable, jax.stages.Wrapped] = {}
        self._checked: dict[Hashable, jax.stages.Wrapped] = {}  # By `_key`.
        self._returned_pinned: set[str] = set()  # Paths in the state.
        self._reported_typos: set[str] = set()
        self._has_functions = False  # Whether the state has any. Asking each run is slow.

    def __call__(self, state: PyTree, batch: StepBatch, options: RunOptions) -> PyTree:
        """Start the step on the user's `state`, and give what the step returns."""
        if self._has_functions:
            leaves = jax.tree.leaves(tree := wrap_state(state))
        else:
            tree, leaves = wrapped_and_arrays(state)
        if seems_donated(leaves):
            refuse_deleted(tree)
        if self._returns_state:
            tree = safe_to_donate(tree, leaves, (batch.tree, options.traced))
        _tell_watch(tree, batch, options)
        new_state, result = self._call(tree, batch, options)
        if self._returns_state:
            is_wrapped = self._has_functions or tree is not state
            return unwrapped(new_state) if is_wrapped else new_state, unwrapped(result)
        if new_state is not None:
            write_back(state, new_state)
        return unwrapped(result)

    def prepare(
        self, state: PyTree, batch: StepBatch, options: RunOptions
    ) -> tuple[PyTree, jax.stages.Wrapped]:
        """`state` in its place, and its program, which has been traced and checked."""
        with keep_mesh(), jax.set_mesh(self.placer.mesh):
            state, program = self.program_for(state, batch, options)
            if program is not self._checked.get(_key(batch, options)):
                _warn_of_lists(batch.tree)
                traced = program.trace(state, batch.tree, **options.traced)  # The call reuses it.
                check_fetch(traced, options)
                self._checked[_key(batch, options)] = program
        return state, program

    def program_for(
        self, state: PyTree, batch: StepBatch, options: RunOptions, for_any_state: bool = False
    ) -> tuple[PyTree, jax.stages.Wrapped]:
        """`state` in its place, and the program for it."""
        tree = wrap_state(state)
        self._has_functions |= any(map(callable, jax.tree.leaves(wrapped(state))))
        state, shardings = tree, None
        if self._applies_policy(tree):
            state, shardings = self.placer.adopt(tree, self._staying_pinned(tree, batch, options))
        key = _variant(batch, options), None if for_any_state else state_type(state)
        if key not in self._programs or for_any_state:
            self._programs[key] = jit_step(
                self.step, *key, self._returns_state, shardings, self._reported_typos
            )
        return state, self._programs[key]

    def check_state(self, state: PyTree) -> None:
        """Raise if the wrapped `state` cannot be placed. Nothing is moved."""
        if self._applies_policy(state):
            self.placer.shardings(state)

    def _applies_policy(self, state: PyTree) -> bool:
        """`evaluate` leaves state on the mesh alone: a policy's paths do not fit a part of it."""
        return self._returns_state or not all(map(self.placer.is_on_mesh, jax.tree.leaves(state)))

    def _staying_pinned(self, state: PyTree, batch: StepBatch, options: RunOptions) -> set[int]:
        """The pinned leaves that the step returns pinned, as it does an offloaded optimizer's."""
        pinned = pinned_leaves(state)
        # `jax.eval_shape` drops the memory kind, so an abstract leaf in no place may be one too.
        candidates = pinned | {
            index
            for index, leaf in enumerate(jax.tree.leaves(state))
            if isinstance(leaf, jax.ShapeDtypeStruct) and not is_committed(leaf)
        }
        if not (candidates and self._returns_state):
            return pinned
        as_policy_says = self.placer.abstract(state)
        paths, step = leaf_paths(state), bind(self.step, _variant(batch, options), True)

        def probe(state: PyTree, batch: PyTree, extras: PyTree) -> None:
            new_state, _ = step(state, batch, extras)
            self._returned_pinned.update(paths[index] for index in pinned_leaves(new_state))

        against_policy = {paths[index] for index in candidates - pinned_leaves(as_policy_says)}
        if not against_policy <= self._returned_pinned:
            try:
                jax.eval_shape(probe, as_policy_says, batch.tree, options.traced)
            except (TypeError, ValueError, KeyError):
                return pinned  # The step is at fault, and its own trace will say how.
        return {index for index in candidates if paths[index] in self._returned_pinned}

    def _call(self, state: PyTree, batch: StepBatch, options: RunOptions) -> PyTree:
        program = self._checked.get(_key(batch, options))
        with keep_mesh(), jax.set_mesh(self.placer.mesh):
            if program is not None:  # The usual call, in which only `jit` checks each leaf.
                try:
                    return program(state, batch.tree, **options.traced)
                except Exception as error:
                    if seems_donated(jax.tree.leaves(state)):
                        raise  # The step started, and failed as it ran.
                    refuse_deleted(state)
                    # These may mean that the state needs placing. If not, they come again below.
                    if not isinstance(error, (OtherState, TypeError, ValueError)):
                        raise
            state, program = self.prepare(state, batch, options)
            _tell_watch(state, batch, options)
            return program(state, batch.tree, **options.traced)


def check_fetch(traced: jax.stages.Traced, options: RunOptions) -> None:
    if not options.fetch:
        return
    _, outputs = traced.out_info
    unknown = [name for name in options.fetch if name not in outputs]
    if unknown:
        raise ValueError(
            f"Cannot fetch {quoted(unknown)}, as the step has no such output. "
            f"It returns {quoted(outputs)}."
        )


def _tell_watch(state: PyTree, batch: StepBatch, options: RunOptions) -> None:
    """Tell `watch` what the program is given, so that it can name the cause of a compile."""
    static = {name: value for name, _, value in options.static}
    traced = {"state": state, "batch": batch.tree, **options.traced}
    note_arguments(traced, {_ROWS: batch.rows, **static}, {_ROWS: _ROWS_CHANGED})


def _variant(batch: StepBatch, options: RunOptions) -> Variant:
    return Variant(batch.rows, options.static, "batch" in options.traced)


def _key(batch: StepBatch, options: RunOptions) -> Hashable:
    """All that the checks of `prepare` depend on, but the state."""
    names = options.fetch, tuple(options.traced)
    return batch.rows, options.static, names, jax.tree.structure(batch.tree)


def _warn_of_lists(batch: PyTree) -> None:
    if sum(map(is_number, jax.tree.leaves(batch))) > _MOST_NUMBERS:
        warn(
            f"The batch holds over {_MOST_NUMBERS} Python numbers. Each is an argument of its own, "
            "is not split, and compiles the step again if their count changes. Make arrays of the "
            'lists, as a tokenizer does with return_tensors="np".'
        )
