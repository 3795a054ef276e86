"""`load`: choose the tensors, decide where each goes, and upload them."""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from .._jax.compat import eval_context
from .._placement import Target
from .._text.progress import progress_bar
from .._transfer import canonical_dtype, cut, upload
from .._tree import Flat, Problem, PyTree, same_arrays
from .dtypes import DTYPES, as_cast, cast_for
from .folders import open_model
from .globs import as_globs
from .matching import Matcher, Source, unsupported
from .messages import raise_problems, shown
from .names import Names, NameTable
from .notes import flatten_stored, read_notes
from .placing import choose_shardings, is_key_leaf
from .selection import Selection, chosen_names, select_tensors

_COMPARED_VALUES = 2**22


def load(
    path: str | os.PathLike[str],
    to: Target | None = None,
    *,
    like: PyTree = None,
    names: Names | None = None,
    dtype: DTypeLike | None = None,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    progress: bool = True,
) -> PyTree:
    """Read safetensors weights straight to their devices, as committed arrays.

    Once the call returns, the file may be changed or deleted. Under `jax.distributed`, every
    process makes the call, and reads the shards of its own devices. 64-bit tensors narrow as JAX's
    setting says. In paths, names and globs, `.` and `/` are alike.

    Plain copies, transposes and casts between float32 and bfloat16 are read fastest. Other layouts,
    other casts and shards that cut a stored row go through NumPy. All shards are open at once, so
    hundreds may need a higher `ulimit -n`.

    Args:
        path: A file, a sharded model's `*.safetensors.index.json`, or a folder that holds either.
        to: A placement, a tree of them, or a `Policy`, which matches the paths of the result.
            `None` is where each leaf of `like` is, or else the default placement.
        like: A tree of arrays or abstract arrays, whose structure, ties and floating-point dtypes
            the result gets. Every array needs a tensor, and every tensor a leaf. A Python number
            or an `IterationCounter` gets the saved value, if there is one. Without `like`, the
            result is a flat dict by name.
        names: How the leaves of `like` are stored: a dict from paths to names or `Stored`s. The
            first rule that matches wins, and a leaf without one has its path for a name. `{x}` in
            a path matches any text, but no more than it must. A rule that matches no leaf is an
            error if its tensor goes to a leaf with no rule, or with a wider and later one.
        dtype: Casts the floating-point tensors of more than 8 bits, whichever dtype `like` has.
        only: A glob, or several, of the paths or names to read. Other leaves stay as they are in
            `like`, and other tensors may go unused. A glob that matches nothing is an error.
        skip: A glob, or several. Leaves that it matches stay as they are in `like`. Their tensors,
            and those that it matches, may go unused. A tied leaf loads from its other paths.
        progress: Whether to show a bar, on a terminal or in a notebook, after a second.

    Raises:
        FileNotFoundError: If the file, or a shard, is missing.
        ValueError: If a file is damaged or of another format. Or it lists the leaves and tensors
            that do not match or cannot be placed, before any is read. Or, during the read, if a
            cast would wrap an integer or make a finite number infinite or NaN.
        OSError: If a file shrinks, or is written to, during the read.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxops.save(folder, {"dense": {"w": np.ones(2, "float32")}})
        ...     jaxops.load(folder, dtype=jnp.bfloat16)
        {'dense.w': Array([1, 1], dtype=bfloat16)}
    """
    path, table, cast = Path(path).expanduser(), NameTable(names), as_cast(dtype)
    only = None if only is None else as_globs(only, "only")
    skip = [] if skip is None else as_globs(skip, "skip")
    if names and like is None:
        raise TypeError("names maps the paths of like, so give like too, as from jax.eval_shape.")
    with open_model(path) as (tensors, metadata), eval_context():
        numbers, ties = read_notes(metadata, path)
        tied = {name: tensors[target] for name, target in ties.items() if target in tensors}
        matcher = Matcher(path, tied | tensors, numbers, table, cast)
        if like is None:
            flat, selection = _select_by_name(matcher, only, skip)
        else:
            flat = flatten_stored(like)
            selection = select_tensors(flat, matcher, only, skip)
        return _read(flat, selection, to, f"Loading {shown(path.name)}" if progress else None)


def _select_by_name(
    matcher: Matcher, only: Sequence[str] | None, skip: Sequence[str]
) -> tuple[Flat, Selection]:
    """The flat dict that stands in for `like`, and what to read for it."""
    chosen = set(matcher.names) if only is None else chosen_names(matcher.names, only, matcher.path)
    names = sorted(chosen - matcher.names.matching(*skip))
    like: dict[str, Any] = {}
    selection, abstract = Selection(), functools.cache(jax.ShapeDtypeStruct)
    for index, name in enumerate(names):
        if (tensor := matcher.tensors.get(name)) is None:
            like[name] = matcher.numbers[name]
        elif tensor.code not in DTYPES:
            like[name], selection.problems[index] = object(), unsupported(tensor)
        else:
            dtype = canonical_dtype(cast_for(tensor.dtype, matcher.cast, tensor.dtype))
            like[name] = abstract(tensor.shape, dtype)
            selection.sources[index] = Source.whole(tensor, dtype)
    return flatten_stored(like), selection


def _read(like: Flat, selection: Selection, to: Target | None, label: str | None) -> PyTree:
    leaves, arrays = list(like.leaves), dict[int, Any](selection.sources)
    for index, value in selection.values.items():
        (arrays if isinstance(value, np.ndarray) else leaves)[index] = value
    shardings, misplaced = choose_shardings(to, like, arrays)
    raise_problems(like, misplaced | selection.problems, selection.unused)
    raise_problems(like, _broken_ties(selection))
    # Leaves that are one array in `like`, and have one source and placement, are read once.
    same, first = same_arrays(leaves), dict[Any, int]()
    read_as = {
        index: first.setdefault((same[index], source, shardings[index]), index)
        for index, source in selection.sources.items()
        if not isinstance(leaves[index], jax.ShapeDtypeStruct)
    }
    arrays = {index: x for index, x in arrays.items() if read_as.get(index, index) == index}
    for index, array in _upload(arrays, shardings, label).items():
        if is_key_leaf(leaves[index]):
            array = jax.random.wrap_key_data(array, dtype=leaves[index].dtype)
        leaves[index] = array
    return like.rebuild(leaves[read_as.get(index, index)] for index in range(len(leaves)))


def _broken_ties(selection: Selection) -> dict[int, Problem]:
    """A problem for each tied leaf that has other values under one name than under another."""
    problems = {}
    for index, duplicate in selection.duplicates:
        source = selection.sources[index]
        view = source.view()
        blocks = cut(source.shape, _COMPARED_VALUES, view.order)
        pairs = zip(blocks.of(view), blocks.of(duplicate.view()), strict=True)
        if any(one.read().tobytes() != other.read().tobytes() for one, other in pairs):
            problems[index] = Problem(
                "are tied in like, but not in the file",
                "Build the model without the tie, or leave one of its paths out with skip=.",
                f"{shown(source.tensors[0].name)} and {shown(duplicate.tensors[0].name)} differ",
            )
    return problems


def _upload(
    sources: Mapping[int, Source | np.ndarray], shardings: Sequence[Sharding], label: str | None
) -> dict[int, jax.Array]:
    """The array for each leaf number. With a `label`, a slow upload shows its progress."""
    groups: dict[tuple[type, np.dtype, Sharding], list[int]] = {}
    total = 0
    for index in sorted(sources, key=lambda index: _position(sources[index])):
        source, sharding = sources[index], shardings[index]
        groups.setdefault((type(source), source.dtype, sharding), []).append(index)
        total += _local_size(source.shape, sharding) * source.dtype.itemsize
    with progress_bar(label, total) as advance:
        views = {i: x.view(advance) if isinstance(x, Source) else x for i, x in sources.items()}
        results = upload([([views[i] for i in group], key[-1]) for key, group in groups.items()])
    return {
        index: array
        for indices, arrays in zip(groups.values(), results, strict=True)
        for index, array in zip(indices, arrays, strict=True)
    }


def _position(source: Source | np.ndarray) -> tuple[str, int]:
    """A disk reads fastest in the order of the files."""
    if isinstance(source, Source) and source.tensors:
        return str(source.tensors[0].file.name), source.tensors[0].offset
    return "", 0


@functools.lru_cache(maxsize=256)
def _local_size(shape: tuple[int, ...], sharding: Sharding) -> int:
    """How many elements of an array this process holds. A replica is read once, and counts once."""
    shards = sharding.addressable_devices_indices_map(shape).values()
    return len(set(map(str, shards))) * math.prod(sharding.shard_shape(shape))
