"""`Stored`, and the table of `names` that says how each leaf is stored."""

import collections
import dataclasses
import functools
import glob
import itertools
import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple

from .._text.wording import printable
from .._tree import Problem, Refusal
from .globs import NameIndex, dotted
from .layout import Layout, Misfit, Shape, fit, parse
from .messages import Suggestions, listed
from .parts import Part, as_part, spell_part, whole_part

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_MOST_STACKED = 100_000  # Four times the experts in all layers of the largest models.


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Stored:
    """How a leaf lies in a file: a value for the `names` of `load` and `save`.

    `load` takes the `part` of each named tensor, stacks a list of names, applies `layout`, and
    stacks what the name counts. `save` does the reverse.

    Args:
        name: The tensor's name. A `{x}` that the leaf's path has too is that text, with `.` for
            `/`. Any other `{x}` counts 0, 1, 2, ... and stacks those tensors. Such axes lead the
            leaf, in the order of the name, unless the right side of `layout` has them. A list of
            names stacks those tensors on a new first axis, before the layout.
        layout: An einops pattern from the stored tensor to the leaf, such as `"(h k) d -> d h k"`.
        part: Slices that take a piece of a fused tensor, such as `np.s_[:, :768]`.
        **sizes: The axes of `layout` that the leaf's shape does not give.

    Raises:
        ValueError: If `layout` is no pattern that can run backwards.

    Examples:
        >>> import tempfile
        >>> names = {"kernels": jaxops.Stored("layers.{n}.weight", "o i -> i o")}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxops.save(folder, {"kernels": jnp.ones((2, 3, 4))}, names=names)
        ...     jax.tree.map(jnp.shape, jaxops.load(folder))
        {'layers.0.weight': (4, 3), 'layers.1.weight': (4, 3)}
    """

    name: str | tuple[str, ...]
    layout: str | None
    part: Part | None
    sizes: tuple[tuple[str, int], ...]

    def __init__(
        self,
        name: str | Sequence[str],
        layout: str | None = None,
        *,
        part: slice | tuple[slice | EllipsisType, ...] | None = None,
        **sizes: int,
    ) -> None:
        names = tuple(name) if isinstance(name, list | tuple) else (name,)
        if not names or not all(isinstance(each, str) for each in names):
            raise TypeError(f"Stored takes a tensor's name, or a list of names, not {name!r}.")
        if not isinstance(layout, str | None):
            raise TypeError(f'layout is an einops pattern such as "o i -> i o", not {layout!r}.')
        vars(self).update(
            name=name if isinstance(name, str) else names,
            layout=layout,
            part=None if part is None else as_part(part),
            sizes=tuple((axis, operator.index(size)) for axis, size in sizes.items()),
        )
        try:
            _check(self)
        except Misfit as misfit:
            raise ValueError(f"{self!r} is not valid: {misfit}.") from None

    def __repr__(self) -> str:
        arguments = [repr(self.name if isinstance(self.name, str) else list(self.name))]
        arguments += [repr(self.layout)] if self.layout else []
        arguments += [] if self.part is None else [f"part=np.s_{spell_part(self.part)}"]
        return f"Stored({', '.join(arguments + [f'{axis}={size}' for axis, size in self.sizes])})"


Names = Mapping[str, str | Stored]


def _templates(stored: Stored) -> tuple[str, ...]:
    return (stored.name,) if isinstance(stored.name, str) else stored.name


def _placeholders(*templates: str) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*map(_PLACEHOLDER.findall, templates))))


def _check(stored: Stored) -> None:
    left, right = parse(stored.layout or "... -> ...")
    placeholders = set(_placeholders(*_templates(stored)))
    if invented := sorted(right.identifiers - left.identifiers - placeholders):
        raise Misfit(f"{invented[0]} is neither on the left nor counted by the name")
    for axis, size in stored.sizes:
        if axis not in right.identifiers | placeholders:
            raise Misfit(f"it has no axis {axis}")
        if size < 1:
            raise Misfit(f"{axis} must be 1 or more")


class Entry(NamedTuple):
    """How one leaf is stored."""

    names: Sequence[str]  # Along the first stored axis of `layout`.
    layout: Layout
    part: Part  # Of each tensor, with a slice for every axis.
    rule: str = ""  # As messages write it.
    rank: float = math.inf  # The place of the rule in its table.


class _Rule(NamedTuple):
    rank: int
    text: str
    path: str  # Dotted.
    pattern: re.Pattern[str] | None  # `None` for a path without placeholders.
    placeholders: list[str]  # Those of the path.
    counters: tuple[str, ...]  # Those that only the name has.
    stored: Stored


class NameTable:
    """The `names` of one call, checked."""

    def __init__(self, names: Names | None) -> None:
        if not isinstance(names, Mapping | None):
            raise TypeError(f"names is a dict from paths to names, not a {type(names).__name__}.")
        # Plain paths are looked up, so a table with a rule for each leaf is as quick as any.
        self._plain: dict[str, _Rule] = {}
        self._patterns: list[_Rule] = []
        for rank, (path, stored) in enumerate((names or {}).items()):
            rule = _rule(rank, path, stored)
            if rule.pattern:
                self._patterns.append(rule)
            else:
                self._plain.setdefault(rule.path, rule)

    def entry(self, path: str, shape: Shape) -> Entry:
        """How the leaf at `path` is stored. Raises `Refusal` if its rule does not suit `shape`."""
        rule, texts = self._find(dotted(path))
        if rule is None:
            return Entry([path], fit(None, shape), whole_part(None, len(shape)))
        stored = rule.stored
        count = None if isinstance(stored.name, str) else len(stored.name)
        try:
            layout = fit(stored.layout, shape, rule.counters, count, stored.sizes)
            part = whole_part(stored.part, len(layout.tensor_shape))
            if math.prod(layout.counts) > _MOST_STACKED:
                raise Misfit(f"it stacks more than {_MOST_STACKED:,} tensors")
        except Misfit as misfit:
            cause = f"cannot be laid out by {rule.text}"
            remedy = "Mend the rule, or put one for these leaves before it."
            raise Refusal(Problem(cause, remedy, str(misfit))) from None
        names = [
            _filled(template, texts | dict(zip(rule.counters, map(str, numbers), strict=True)))
            for numbers in itertools.product(*map(range, layout.counts))
            for template in _templates(stored)
        ]
        return Entry(names, layout, part, rule.text, rule.rank)

    def first_name(self, path: str) -> str:
        """The name of the leaf's first tensor, which needs no shape."""
        rule, texts = self._find(dotted(path))
        if rule is None:
            return path
        return _filled(_templates(rule.stored)[0], texts | dict.fromkeys(rule.counters, "0"))

    def refuse_misspelt_rules(
        self, paths: Sequence[Sequence[str]], stored: Collection[int], is_loading: bool
    ) -> None:
        """Raise for a rule that matches no leaf, if it may be meant for one of those `stored`.

        That is a leaf with no rule, or with a later rule that is a wider form of this one. On
        loading, it must also take a tensor that this rule names. Any other rule may be idle, as
        one table serves a model's parts and its variants.
        """
        if not (self._plain or self._patterns):
            return
        known = {dotted(path) for group in paths for path in group}
        idle = [rule for path, rule in self._plain.items() if path not in known]
        idle += [
            x for x in self._patterns if x.pattern and not any(map(x.pattern.fullmatch, known))
        ]
        # By the rank of their rule, or `None` for no rule: the path of the leaf for each name.
        takers = collections.defaultdict[int | None, dict[str, str]](dict)
        for index in stored if idle else ():
            ranks = {
                rule.rank: path for path in paths[index] if (rule := self._find(dotted(path))[0])
            }
            rank = min(ranks, default=None)
            path = paths[index][0] if rank is None else ranks[rank]
            takers[rank][self.first_name(path)] = path
        names = functools.cache(lambda rank: NameIndex(takers[rank]))
        for rule in sorted(idle):
            wider = [x.rank for x in self._patterns if x.pattern and x.pattern.fullmatch(rule.path)]
            globs = [_PLACEHOLDER.sub("*", glob.escape(name)) for name in _templates(rule.stored)]
            suspects = [
                takers[rank][name]
                for rank in (None, *(rank for rank in wider if rank > rule.rank))
                for name in sorted(names(rank).matching(*globs) if is_loading else names(rank))
            ]
            if suspects:
                near = Suggestions(suspects).near(rule.path) or suspects
                raise ValueError(
                    f"No leaf matches {rule.text}, which may be meant for {listed(near, 2)}. Mend "
                    "its path, which must match a leaf's from the root, or remove it."
                )

    def _find(self, path: str) -> tuple[_Rule | None, dict[str, str]]:
        plain = self._plain.get(path)
        for rule in self._patterns:
            if plain and plain.rank < rule.rank:
                break
            if rule.pattern and (match := rule.pattern.fullmatch(path)):
                return rule, dict(zip(rule.placeholders, match.groups(), strict=True))
        return plain, {}


def _filled(template: str, texts: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: texts[match[1]], template)


def _rule(rank: int, path: object, value: object) -> _Rule:
    if not (isinstance(path, str) and isinstance(value, str | Stored)):
        raise TypeError(
            f"names maps a leaf's path to a name or a jaxops.Stored, not {path!r} to {value!r}."
        )
    text = printable(f"the rule {path!r}: {value!r}")
    stored = Stored(value) if isinstance(value, str) else value
    placeholders = _placeholders(path)
    counters = [name for name in _placeholders(*_templates(stored)) if name not in placeholders]
    if any({"{", "}"} & set(_PLACEHOLDER.sub("", each)) for each in (path, *_templates(stored))):
        raise ValueError(f"A brace in {text} is no placeholder. Write those as {{layer}}.")
    if any(not set(counters) <= set(_placeholders(each)) for each in _templates(stored)):
        raise ValueError(f"Every name in {text} must count the same placeholders.")
    left, right = parse(stored.layout or "... -> ...")
    if invented := sorted(right.identifiers - left.identifiers - set(counters)):
        raise ValueError(
            f"{{{invented[0]}}} is in the path of {text}, so it is no axis. "
            "To stack along it, leave it out of the path."
        )
    return _Rule(rank, text, dotted(path), _pattern(path), placeholders, tuple(counters), stored)


def _pattern(path: str) -> re.Pattern[str] | None:
    """An earlier placeholder takes as little as it can, so that `{n}/{rest}` splits after `n`."""
    pieces = _PLACEHOLDER.split(dotted(path))
    seen: list[str] = []
    pattern = re.escape(pieces[0])
    for name, text in zip(pieces[1::2], pieces[2::2], strict=True):
        if name in seen:
            pattern += rf"(?:\{seen.index(name) + 1})"
        else:
            seen.append(name)
            pattern += "(.*?)"
        pattern += re.escape(text)
    return re.compile(pattern, re.DOTALL) if seen else None
