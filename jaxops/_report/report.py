"""What `audit`, `validate` and `watch` report, and how it prints."""

import dataclasses
import difflib
import fnmatch
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from .._text.table import Table
from .._text.warn import warn
from .._text.wording import byte_size, some_paths

LARGE = 2**20
NOTHING_EXAMINED = "The whole step"  # `raise_if_any` raises for a note that starts so.
KINDS = (
    "captured-constant",
    "cpu-fallback",
    "drift",
    "host-argument",
    "host-callback",
    "idle-device",
    "ignored-placement",
    "incompatible-devices",
    "moved-argument",
    "no-checkpoint",
    "recompile",
    "replicated-work",
    "reshard",
    "shared-buffer",
    "undonated-state",
    "unmatched-rule",
    "unused-donation",
    "wrong-placement",
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem with one array.

    Attributes:
        kind: Which mistake, such as `"host-argument"`.
        path: The array as its owner names it, such as `"batch/image"`; empty if it has no name.
        nbytes: The bytes at stake in each call. They count every turn of a loop whose length is
            known, one turn of any other loop, and all branches of a `cond`.
        source: The user's `file:line`, or `None` if it is not known. It is that of the operation to
            blame or, for a mistake in an argument, that of the step's definition. Before jax
            0.12.2, the backward rule of a `custom_vjp` has the line of the forward call.
        message: What is wrong, and the fix.

    Examples:
        >>> (finding,) = jaxops.validate({"w": np.ones(4, np.float32)}, "cpu").findings
        >>> finding.kind, finding.path, finding.nbytes
        ('wrong-placement', 'w', 16)
    """

    kind: str
    path: str
    nbytes: int
    source: str | None
    message: str


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange between devices in a compiled step.

    Attributes:
        kind: XLA's name for it, such as `"all-reduce"`.
        nbytes: The size of the array that is exchanged, times how often that happens in a call.
        source: The user's `file:line`, or `None` if it is not known.
        serves: What needs it, such as `"matmul"`, `"constraint"` or `"top_k"`.
    """

    kind: str
    nbytes: int
    source: str | None
    serves: str


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes that one call of a step needs on each of its devices, by the compiler's count.

    For a streamed step, the figures are those of its plan. Leave room for every other array that
    you hold: prefetched batches, closed-over arrays, and arguments that the step never reads.

    Attributes:
        arguments: The device's share of the arguments that the step reads.
        outputs: Its share of the outputs, with those that reuse a donated buffer.
        temporaries: What the step needs only while it runs.
        peak: The sum of those three, in which a reused buffer counts once.
        pinned: The same sum for pinned host memory, which the other figures leave out.
        capacity: The most that JAX may allocate on the device, or `None` if it does not say.
        largest: The bytes on the device of the five largest arguments, by path.
        timeline: For a streamed step, the bytes on the device while each of its programs runs.

    Examples:
        >>> w = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
        >>> memory = jaxops.audit(jax.jit(lambda w: 2 * w, donate_argnums=0), w).memory
        >>> memory.peak, memory.largest
        (4194304, {'w': 4194304})
    """

    arguments: int
    outputs: int
    temporaries: int
    peak: int
    pinned: int
    capacity: int | None
    largest: Mapping[str, int]
    timeline: Sequence[int] = dataclasses.field(default=(), repr=False)

    @property
    def fits(self) -> bool | None:
        """Whether `peak` is within `capacity`, or `None` if the capacity is not known."""
        return None if self.capacity is None else self.peak <= self.capacity

    def __str__(self) -> str:
        text = f"Memory on each device: {byte_size(self.peak)} at the peak"
        if self.capacity is not None:
            verdict = "of" if self.fits else "which does NOT fit in"
            text += f", {verdict} {byte_size(self.capacity)}"
        parts = {name: getattr(self, name) for name in ("arguments", "outputs", "temporaries")}
        text += f" ({_sizes(parts)})"
        if self.pinned:
            text += f", and {byte_size(self.pinned)} pinned on the host"
        return f"{text}. Largest: {_sizes(self.largest)}." if self.largest else f"{text}."


@dataclasses.dataclass(frozen=True)
class Timing:
    """Where the host's time has gone since the first call of a watched step.

    Attributes:
        calls: How often the step was called.
        compiles: How many of those calls compiled.
        compile_seconds: The time in the calls that compiled, and in the audit.
        call_seconds: The time in the other calls. A host that is far ahead waits here.
        between_seconds: The time from the end of each call to the start of the next.
        lines: The five `file:line`s that take most of the time between calls, each with its
            share. Only the calls that were sampled count.
        idle: The share of the time for which the device waited when that was last measured,
            or `None` until it has been.
    """

    calls: int
    compiles: int
    compile_seconds: float
    call_seconds: float
    between_seconds: float
    lines: Mapping[str, float]
    idle: float | None

    def __str__(self) -> str:
        text = (
            f"Calls: {self.calls:,}. Compiles: {self.compiles:,}. The host spent "
            f"{self.compile_seconds:.2f} s compiling, {self.call_seconds:.2f} s in the other "
            f"calls and {self.between_seconds:.2f} s between them"
        )
        shares = [f"{share:.0%} at {os.path.basename(line)}" for line, share in self.lines.items()]
        text += f" ({', '.join(shares)})." if shares else "."
        return (
            text if self.idle is None else f"{text} The device waits {self.idle:.0%} of the time."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `audit`, `validate` or `watch`. It prints as a table, in a notebook too.

    Attributes:
        findings: The problems, costliest first. A healthy step has none.
        collectives: All traffic between devices, healthy too, costliest first.
        unchecked: A sentence for each thing that could not be examined: kernels, FFI calls,
            exported functions, what abstract arguments hide, and the compiled program of a step
            that JAX refuses or that uses a `jax.Ref`.
        advice: Findings for what may be meant, but usually is not. They never raise.
        memory: What a call needs, or `None` if no step was compiled.
        timing: Where a watched loop's time went, or `None` if the report is not from `watch`.

    Examples:
        >>> report = jaxops.audit(jax.jit(lambda batch: batch["x"].sum()), {"x": np.ones(100)})
        >>> [finding.path for finding in report.findings]
        ['batch/x']
        >>> report.without("batch").raise_if_any()
    """

    findings: Sequence[Finding] = ()
    collectives: Sequence[Collective] = ()
    unchecked: Sequence[str] = ()
    # These are not compared, so that the report of a healthy step equals `Report()`.
    advice: Sequence[Finding] = dataclasses.field(default=(), compare=False)
    memory: Memory | None = dataclasses.field(default=None, compare=False)
    timing: Timing | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        vars(self).update(
            findings=sorted(self.findings, key=lambda finding: -finding.nbytes),
            collectives=sorted(self.collectives, key=lambda collective: -collective.nbytes),
            unchecked=list(dict.fromkeys(self.unchecked)),
            advice=sorted(self.advice, key=lambda finding: -finding.nbytes),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        Report.__init__(self, **state)  # An old pickle lacks the newer fields.

    def without(self, *kinds_or_paths: str) -> "Report":
        """A report without the findings and advice of these kinds, or at or under these paths.

        A path may be a glob. A name that looks like a misspelt kind gets a warning.
        """
        check_names(kinds_or_paths, [*self.findings, *self.advice])
        return drop(self, kinds_or_paths)

    def raise_if_any(self) -> None:
        """Raise `ValueError` if there is a finding, or if the step could not be traced at all."""
        if self.findings or any(note.startswith(NOTHING_EXAMINED) for note in self.unchecked):
            raise ValueError(f"jaxops found a problem.\n{dataclasses.replace(self, memory=None)}")

    def to_dict(self) -> dict[str, Any]:
        """The whole report as lists, dicts, strings and numbers, ready for `json.dumps`."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> Table:
        rows = []
        numbers: dict[str, list[str]] = {}
        for number, group in enumerate(_by_cause(self.findings), 1):
            first = group[0]
            where = os.path.basename(first.source or "")
            is_about_arrays = first.path or first.kind not in ("idle-device", "recompile")
            what = (_paths(group), byte_size(_total(group))) if is_about_arrays else ("", "")
            rows.append((str(number), first.kind, *what, where))
            numbers.setdefault(first.message, []).append(str(number))
        notes = [f"{', '.join(of)}. {message}" for message, of in numbers.items()]
        if not rows:
            notes.append("No findings in what was examined." if self.unchecked else "No findings.")
        for group in _by_cause(self.advice):
            first = group[0]
            is_about_a_line = first.source and not first.path
            subject = os.path.basename(first.source or "") if is_about_a_line else _paths(group)
            notes.append(f"Advice ({first.kind}) for {subject}: {first.message}")
        notes += [str(part) for part in (self.timing, self.memory) if part]
        if self.collectives:
            notes.append(f"Between devices, per call: {_traffic(self.collectives)}.")
        notes += [f"Unchecked: {note}" for note in self.unchecked]
        return Table(("#", "kind", "path", "bytes", "source"), rows, notes)


def drop(report: Report, kinds_or_paths: Collection[str]) -> Report:
    """`report.without(*kinds_or_paths)`, for names that have been checked."""

    def kept(findings: Iterable[Finding]) -> list[Finding]:
        return [f for f in findings if not any(_matches(f, name) for name in kinds_or_paths)]

    return dataclasses.replace(report, findings=kept(report.findings), advice=kept(report.advice))


def check_names(kinds_or_paths: Iterable[object], findings: Sequence[Finding] = ()) -> None:
    """Refuse a name that is no string, and warn of a misspelt kind that matches no finding."""
    for name in kinds_or_paths:
        if not isinstance(name, str):
            raise TypeError(f'Give each kind or path as a string, such as "drift", not {name!r}.')
        if name in KINDS or "/" in name or any(_matches(finding, name) for finding in findings):
            continue
        # A parameter's name has no hyphen, so a name with a hyphen is probably meant for a kind.
        likeness = 0.6 if "-" in name else 0.8
        for kind in difflib.get_close_matches(name.lower(), KINDS, 1, likeness):
            warn(f'"{name}" is no kind of finding, so it is taken for a path. Is it "{kind}"?')


def _matches(finding: Finding, name: str) -> bool:
    under = any(fnmatch.fnmatchcase(finding.path, glob) for glob in (name, f"{name}/*"))
    return under or name in (finding.kind, finding.path)


def _by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    causes: dict[tuple[str | None, ...], list[Finding]] = {}
    for finding in findings:
        # These messages differ only in the pair of leaves that they name.
        message = None if finding.kind == "shared-buffer" else finding.message
        causes.setdefault((finding.kind, finding.source, message), []).append(finding)
    return sorted(causes.values(), key=_total, reverse=True)


def _sizes(nbytes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {byte_size(size)}" for name, size in nbytes.items())


def _total(items: Sequence[Finding | Collective]) -> int:
    return sum(item.nbytes for item in items)


def _paths(group: Sequence[Finding]) -> str:
    return some_paths([finding.path or "(unnamed)" for finding in group])


def _traffic(collectives: Sequence[Collective]) -> str:
    kinds: dict[str, list[Collective]] = {}
    for collective in collectives:
        kinds.setdefault(collective.kind, []).append(collective)
    return ", ".join(f"{len(of)} {kind} ({byte_size(_total(of))})" for kind, of in kinds.items())
