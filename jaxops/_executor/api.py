"""Run a step that was written for one device on all of them."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

from jax.sharding import Mesh

from .._feed import Batch, Prefetcher, Splitter
from .._jax.tracing import is_transformed
from .._placement import Target
from .._report import Report, audited_by, doing
from .._tree import PyTree, unwrapped
from .auditing import audit_run, zeros_if_abstract
from .entries import check_is_batch
from .lockstep import Lockstep
from .mesh import choose_mesh, row_sharding
from .options import RunOptions, check_floats, run_options
from .runner import MeshRunner
from .state import StatePlacer, wrap_state
from .step import Step

_DEPTH = 2
_MOST_FUNCTIONS = 32  # For `evaluate`. Without a limit, a new lambda on each call would leak.


class ParallelExecutor:
    """Splits each batch over a mesh, runs a step on it, and fetches outputs by name.

    The result equals one device's on the same batch, for any number of rows, with no mask in the
    step. Each batch shape compiles once. Under `jax.distributed`, each process feeds its own rows,
    and all must make the same calls.

    The state, keywords and scalars must be the same in every process. Checksums are compared, and a
    `ValueError` names what differs. For global arrays in the state, or above 4 KiB in a keyword,
    that happens in `place` and the first call only. A batch may hold global arrays that are already
    split as needed. A process that has run out gets an empty batch from another, as a pickle.

    Args:
        step: A pure `step(state, batch, **extras) -> (state, outputs)`, written for one device.
            `outputs` is a dict.
        mesh: By default the policy's, or else all devices along `"data"`. That of `jax.set_mesh`
            comes before the latter if it has that axis, or if `policy` or `batch_axes` names one
            of its own. Its axes are treated as Auto.
        policy: Places the state: a placement, a tree of them, or a `Policy`. By default the state
            is replicated.
        reader: An iterable of batches, for a `run` that is given none. A thread reads ahead in it
            until the executor is closed or dropped. For epochs, use `batches` instead.
        route: `"direct"` sends each shard from the host to its device. `"first_device"` sends all
            to the first device, and scatters them from there: a second hop, and briefly the whole
            batch on one device. It uploads less only if a second mesh axis makes several devices
            take each shard. Try it there if they share one host link and have a faster one between
            them. That advice rests on byte counts; on one GPU both routes measure much the same.
        batch_axes: The mesh axes that rows are split along. By default `"data"` or, without that
            axis, the first.
        static_argnames: Keywords of `run` and `evaluate` that are not traced, as for `jax.jit`.
            Each new value compiles. A bool or a string is static anyway.

    Examples:
        >>> def step(total, batch):
        ...     x, y = batch
        ...     return total + x @ y, {"mean": x.mean()}
        >>> executor = jaxops.ParallelExecutor(step)
        >>> total = executor.place(0.0)
        >>> for batch in executor.batches([(np.arange(5.0), np.ones(5))]):
        ...     total, outputs = executor.run(total, batch)
        >>> print(total, outputs["mean"])
        10.0 2.0
    """

    def __init__(
        self,
        step: Step,
        mesh: Mesh | None = None,
        policy: Target | None = None,
        reader: Iterable[PyTree] | None = None,
        route: Literal["direct", "first_device"] = "direct",
        *,
        batch_axes: str | Sequence[str] | None = None,
        static_argnames: str | Iterable[str] = (),
    ) -> None:
        _check_callable("step", step)
        self._mesh = choose_mesh(mesh, policy, batch_axes is not None)
        self._placer = StatePlacer(policy, self._mesh)
        if route not in ("direct", "first_device"):
            raise ValueError(f'route must be "direct" or "first_device", not {route!r}.')
        self._new_splitter = functools.partial(
            Splitter, row_sharding(self._mesh, batch_axes), via_first=route == "first_device"
        )
        self._splitter = self._new_splitter("fill")
        self._hosts = self._splitter.hosts
        self._lockstep = Lockstep(self._splitter)
        names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
        self._static_names = frozenset(names)
        new_runner = functools.partial(MeshRunner, placer=self._placer)
        self._trainer = new_runner(step, returns_state=True)
        self._evaluator = functools.lru_cache(_MOST_FUNCTIONS)(
            functools.partial(new_runner, returns_state=False)
        )
        self._feeds: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self._unrun: list[PyTree] = []  # The reader's batch, from `next` until a step starts on it.
        self._consumed = 0
        self._reader = None if reader is None else self.batches(reader)

    @property
    def mesh(self) -> Mesh:
        """The mesh that the step runs on, with Auto axes."""
        return self._mesh

    @property
    def consumed(self) -> int:
        """The reader's batches that have been run: a restart skips this many."""
        return self._consumed

    def place(self, state: PyTree) -> PyTree:
        """A copy of `state` where the policy says, each leaf in its own buffer, safe to donate.

        It waits as `copy` does. Python numbers become arrays, and shared NNX variables stay shared.
        If only part of the state is in pinned memory, as with `offload`, that part stays there. If
        all is, as after `copy_to_host`, it goes to the devices. Under `jax.distributed` this is a
        collective, and refuses values that differ between processes.
        """
        with self._hosts:
            tree = wrap_state(state)
            placed = self._placer.copy(tree)
            self._lockstep.compare_replicas(tree)
        return unwrapped(placed)

    def batches(self, loader: Iterable[PyTree], depth: int = _DEPTH) -> Prefetcher:
        """The batches of `loader`, prefetched to where `run` and `evaluate` need each batch.

        As with `prefetch`, the thread starts now, each batch is an independent copy, and text stays
        on the host, in the batch. No batch is padded: one whose rows do not divide among the
        devices is whole on each, and the step's per-row outputs are then gathered. Under
        `jax.distributed`, each process gets its own rows, and one that has run out gets batches of
        no rows until all have.

        Args:
            loader: Any iterable of batches, such as a grain dataset or a torch `DataLoader`.
            depth: The most batches that are read but not yet handed out.
        """
        feed = Prefetcher(loader, self._new_splitter("keep"), depth)
        self._feeds.add(feed)
        return feed

    @audited_by("audit")
    def run(
        self,
        state: PyTree,
        feed: PyTree = None,
        fetch: str | Iterable[str] | None = None,
        **extras: Any,
    ) -> tuple[PyTree, dict[str, Any]]:
        """Start one step, and return the new state and the fetched outputs.

        It donates `state`, never the batch. NumPy arrays in the batch and the keywords are free on
        return. It waits for the reader's batch and for other processes, but not for this step. A
        call that is refused has donated nothing, and leaves the reader's batch unread. It cannot
        be called under `jit`.

        Args:
            state: From `place` or the last run. A leaf from elsewhere is first brought into place.
            feed: The batch: any pytree, mapping or dataclass, split along axis 0 with scalars
                replicated, or a list of one dict per device, whose rows are joined. Dicts with no
                name in common stay a list. Python numbers are traced. Text and other objects stay
                on the host: the step finds their entries, but is refused if it uses one. A step
                that takes every entry for an array gets only the arrays. A dict overrides the
                reader's batch by name.
            fetch: Names of outputs, or `None` for all. One program computes all, whatever is named.
            **extras: For the step, whole. The step may not update them. An `IterationCounter`
                gives its next iteration, and advances if the step starts.

        Raises:
            EOFError: At the end of the reader.
            RuntimeError: After the reader has failed or was interrupted, and in place of the
                reader's own `EOFError`. Any other error of the reader's is raised in its turn.
            TypeError: For a step that does not return `(state, dict)`, a keyword that cannot be
                traced, or a loader in place of a batch.
            ValueError: For unequal row counts, a missing input, an unknown fetch name, donated
                state, or a leaf that cannot be copied.
        """
        local, options = self._arguments(self._trainer, feed, fetch, extras)
        batch = self._lockstep.agree(self._trainer, state, local, options)
        state, outputs = self._trainer(state, batch, options)
        if self._reader:
            self._unrun.clear()
            self._consumed += 1
        for counter in options.counters:
            next(counter)
        return state, outputs if options.fetch is None else {x: outputs[x] for x in options.fetch}

    def evaluate(
        self, function: Callable[..., PyTree], /, state: PyTree, feed: PyTree = None, **extras: Any
    ) -> PyTree:
        """Start `function(state, batch, **extras)`, as `run` starts a step, and give its result.

        Nothing is donated, the reader is not read, and an `IterationCounter` does not advance. The
        state may be a part of the step's. The function may return any pytree of arrays. NNX
        variables in `state` that it updates or adds, as metrics and `sow` do, are kept there, as by
        `nnx.jit`. Pass the same function each time: a new lambda or `functools.partial` compiles.

        Examples:
            >>> executor = jaxops.ParallelExecutor(lambda w, x: (w + x.sum(), {}))
            >>> def error(w, x):
            ...     return jnp.abs(x - w).mean()
            >>> print(executor.evaluate(error, executor.place(1.0), np.arange(2.0)))
            0.5
        """
        with self._hosts:
            _check_callable("The first argument of evaluate", function)
            runner = self._evaluator(function)
        local, options = self._arguments(runner, feed, None, extras)
        batch = self._lockstep.agree(runner, state, local, options)
        return runner(state, batch, options)

    def audit(
        self,
        state: PyTree,
        feed: PyTree = None,
        fetch: str | Iterable[str] | None = None,
        **extras: Any,
    ) -> Report:
        """`jaxops.audit` of the program that `run` would start, and of where `state` is.

        It uploads the batch, or zeros for an abstract one, and blocks to compile. It never runs the
        step, and consumes neither the state, which may be abstract, nor the reader's batch, nor an
        iteration of a counter. The arguments are those of `run`.
        """
        local, options = self._arguments(self._trainer, zeros_if_abstract(feed), fetch, extras)
        batch = self._lockstep.join(self._trainer, local, options)
        with self._hosts:
            report = audit_run(self._trainer, state, batch, options)
        self._hosts.confirm()
        return report

    def close(self) -> None:
        """End the threads of the reader and of `batches`, and free what they read ahead.

        It waits up to 2 s for a loader that is in the middle of a batch.
        """
        for feed in list(self._feeds):
            feed.close()
        self._unrun.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _arguments(
        self,
        runner: MeshRunner,
        feed: PyTree,
        fetch: str | Iterable[str] | None,
        extras: dict[str, Any],
    ) -> tuple[Batch, RunOptions]:
        """This process's batch on its devices, and the rest of the call."""
        if is_transformed():
            raise ValueError("An executor cannot run under jit, vmap or grad: only its step can.")
        reader = self._reader if runner is self._trainer else None
        if reader is not None and not self._unrun:  # First, since it takes a vote of its own.
            self._unrun.append(_read(reader))
        with self._hosts, doing("loader"):
            options = run_options(runner.step, fetch, extras, self._static_names)
            check_is_batch(feed)
            batch = {} if feed is None else feed
            if reader is not None:
                batch = _overridden(self._unrun[0], self._splitter.plain(batch))
            local = self._splitter.upload(batch)
            check_floats(local.tree)
        return local, options


def _read(reader: Prefetcher) -> PyTree:
    try:
        return next(reader)
    except EOFError as error:  # As from a truncated file. It must not pass for the end.
        raise RuntimeError(f"The reader failed with {error!r}.") from error
    except StopIteration:
        message = f"The reader has ended or was closed, after {reader.consumed} batches."
        raise EOFError(message) from None


def _overridden(read: PyTree, fed: PyTree) -> PyTree:
    """The reader's batch, with what was fed in place of its entries of the same names."""
    if isinstance(fed, dict) and not fed:
        return read
    if not (isinstance(read, dict) and isinstance(fed, dict)):
        raise TypeError(
            "A feed overrides the reader's batch by name, so both must be dicts. For other "
            "batches, leave out the reader, and loop over executor.batches(loader)."
        )
    return read | fed


def _check_callable(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not a {type(function).__name__}.")
