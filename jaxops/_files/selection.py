"""Decide for every leaf and every tensor of a `load` whether it is read, left out, or an error."""

import collections
import dataclasses
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from .._tree import Flat, Problem, Refusal, has_shape, path_text, same_arrays
from .globs import NameIndex, dotted
from .layout import Box
from .matching import Matcher, Missing, Source, unscaled
from .messages import MOST_ROWS, Suggestions, listed, shown, summarized
from .notes import hidden_state, is_noted, leaf_names
from .parts import covers


@dataclasses.dataclass
class Selection:
    """Each dict is keyed by leaf number."""

    sources: dict[int, Source] = dataclasses.field(default_factory=dict)
    values: dict[int, Any] = dataclasses.field(default_factory=dict)  # From the file's numbers.
    # What the file holds under the further names of a tied leaf, which must be the same.
    duplicates: list[tuple[int, Source]] = dataclasses.field(default_factory=list)
    problems: dict[int, Problem] = dataclasses.field(default_factory=dict)
    unused: str = ""  # The message about what no leaf takes.


def chosen_names(names: NameIndex, only: Sequence[str], where: object) -> set[str]:
    """The names that `only` matches. Every glob must match some."""
    chosen: set[str] = set()
    for glob in only:
        if not (matches := names.matching(glob)):
            raise ValueError(
                f"only={glob!r} matches nothing to load from {where}. A glob must match a whole "
                f"name, and the names are {listed(list(names), 3) or 'none'}."
            )
        chosen |= matches
    return chosen


def select_tensors(
    like: Flat, matcher: Matcher, only: Sequence[str] | None, skip: Sequence[str]
) -> Selection:
    """What to read for each leaf of `like`."""
    paths = leaf_names(like)
    hidden = hidden_state(like.leaves)
    stored = [i for i, leaf in enumerate(like.leaves) if has_shape(leaf) or is_noted(leaf)]
    if matcher.tensors and not (hidden or stored):
        raise TypeError(
            f"like holds no arrays, so nothing would be read from {matcher.path}. Give a pytree of "
            "arrays or abstract arrays, such as the result of jax.eval_shape."
        )

    def names_of(index: int) -> list[str]:
        return [] if index in hidden else matcher.wanted_names(paths[index], like.leaves[index])

    skipped = NameIndex(itertools.chain(*paths) if skip else ()).matching(*skip)
    wanted = {index for index in (*stored, *hidden) if not skipped.issuperset(paths[index])}
    if only is not None:
        known_as = {index: paths[index] + names_of(index) for index in (*stored, *hidden)}
        chosen = chosen_names(NameIndex(itertools.chain(*known_as.values())), only, matcher.path)
        wanted = {index for index in wanted if not chosen.isdisjoint(known_as[index])}
    selection = Selection(problems={i: problem for i, problem in hidden.items() if i in wanted})
    missing: dict[int, Missing] = {}
    for index in filter(wanted.__contains__, stored):
        try:
            kept = [path for path in paths[index] if path not in skipped]
            _match_leaf(selection, matcher, index, kept, like.leaves[index])
        except Missing as absent:
            missing[index] = absent
        except Refusal as refusal:
            selection.problems[index] = refusal.problem
    _share_among_same_arrays(selection, like.leaves, missing)

    excused = matcher.names.matching(*skip)
    if only is not None:
        excused |= set(matcher.names) - matcher.names.matching(*only)
    # A leaf that is left out, or has its own error, answers for its tensors.
    for index in stored:
        if index not in selection.sources or not skipped.isdisjoint(paths[index]):
            excused.update(names_of(index))
    _account_for_the_file(selection, matcher, excused, missing, like)
    if not (selection.problems or selection.unused):
        matcher.table.refuse_misspelt_rules(paths, selection.sources, is_loading=True)
    return selection


def _account_for_the_file(
    selection: Selection,
    matcher: Matcher,
    excused: set[str],
    missing: dict[int, Missing],
    like: Flat,
) -> None:
    """Add the problems of what the file lacks, and of what it has that is not `excused`."""
    taken = _taken([*selection.sources.values(), *(source for _, source in selection.duplicates)])
    tensors = {tensor.name: tensor for tensor in matcher.tensors.values()}  # Each tied one once.
    spared = {tensor.name for name, tensor in matcher.tensors.items() if name in excused}
    unread = [name for name in tensors if name not in taken]
    unused = [
        name
        for name, tensor in tensors.items()
        if name not in spared and not (name in taken and covers(taken[name], tensor.shape))
    ]
    # A published model has no numbers. But if the file has one to spare, it may be a renamed one.
    spare_numbers = [name for name in matcher.numbers if name not in excused]
    missing = {i: x for i, x in missing.items() if has_shape(like.leaves[i]) or spare_numbers}
    selection.problems |= unscaled(selection.sources, unread)
    selection.problems |= _missing_problems(missing, unused + spare_numbers or unread, matcher)
    messages = _unused_message(unused, taken, matcher), _lost_numbers(spare_numbers, like, matcher)
    selection.unused = "\n".join(filter(None, messages))


def _lost_numbers(spare: Sequence[str], like: Flat, matcher: Matcher) -> str:
    """The message about numbers in whose place `like` has `None`, say, or too short a list."""
    if not spare:
        return ""

    # In an Equinox module, `None` says that a field was filtered out on purpose.
    module = getattr(sys.modules.get("equinox"), "Module", ())

    def is_end(node: object) -> bool:
        is_empty = isinstance(node, list | dict) and not node
        return node is None or is_empty or isinstance(node, module)

    places = {
        matcher.table.first_name(path_text(keys, "."))
        for keys, node in jax.tree.leaves_with_path(like.tree, is_end)
        if not isinstance(node, module)
    }
    lost = [
        name
        for name in spare
        if re.sub(r"(?<![^.])\d+$", "0", name) in places
        or not places.isdisjoint(itertools.accumulate(name.split("."), "{}.{}".format))
    ]
    return bool(lost) * (
        f"The numbers {listed(lost)} in {matcher.path} would be lost, as like has something else "
        "in their place. Give like a number for each, or leave them out with skip=."
    )


def _match_leaf(
    selection: Selection, matcher: Matcher, index: int, paths: Sequence[str], leaf: Any
) -> None:
    """A tied leaf takes whichever of its paths the file has."""
    found, absent = [], []
    for path in paths:
        try:
            found.append(matcher.match(path, leaf))
        except Missing as missing:
            absent.append(missing)
    if not found:
        raise absent[0]
    if isinstance(found[0], Source):
        selection.sources[index] = found[0]
        others = [other for other in found if isinstance(other, Source) and other != found[0]]
        selection.duplicates += [(index, other) for other in others]
    else:
        selection.values[index] = found[0]


def _share_among_same_arrays(
    selection: Selection, leaves: Sequence[Any], missing: dict[int, Missing]
) -> None:
    """One array at two paths of `like` needs only one name. An abstract one is just reused."""
    first = same_arrays(leaves)
    sources = collections.defaultdict(set)
    for index, source in selection.sources.items() if missing else ():
        sources[first[index]].add(source)
    for index in list(missing):
        # If the file has several tensors for the array, it is a reused first value, and no tie.
        if len(sources[first[index]]) == 1 and not isinstance(leaves[index], jax.ShapeDtypeStruct):
            (selection.sources[index],) = sources[first[index]]
            del missing[index]


def _taken(sources: Iterable[Source]) -> dict[str, list[Box]]:
    taken = collections.defaultdict(list)
    for source in sources:
        for tensor, box in zip(source.tensors, source.boxes, strict=True):
            taken[tensor.name].append(box)
    return dict(taken)


def _missing_problems(
    missing: dict[int, Missing], spare: Sequence[str], matcher: Matcher
) -> dict[int, Problem]:
    suggestions = Suggestions(spare or list(matcher.names) if missing else [])
    problems = {}
    for row, (index, absent) in enumerate(sorted(missing.items())):
        near = suggestions.near(dotted(absent.names[0])) if row < MOST_ROWS else []
        detail = [f"no {listed(absent.names, 1)}"]
        detail += [f"for {absent.rule}"] * bool(absent.rule)
        detail += [f"(nearest: {listed(near)})"] * bool(near)
        problems[index] = Problem(
            f"cannot be found in {matcher.path}",
            "Give each a rule in names=, or keep them as they are in like with skip=.",
            " ".join(detail),
        )
    return problems


def _unused_message(unused: Sequence[str], taken: dict[str, list[Box]], matcher: Matcher) -> str:
    if not unused:
        return ""
    notes = {
        shown(name): f"  {matcher.tensors[name]}{'  only a part is taken' * (name in taken)}"
        for name in unused[:MOST_ROWS]
    }
    count = "1 tensor" if len(unused) == 1 else f"{len(unused):,} tensors"
    rows = [f"  {row}{notes.get(row, '')}" for row in summarized(unused)]
    remedy = "Give each a leaf in like and a rule in names=, or leave them out with skip=."
    return "\n".join(
        [f"{count} in {matcher.path} would be lost, as no leaf takes them:", *rows, remedy]
    )
