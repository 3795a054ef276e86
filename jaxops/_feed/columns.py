"""Lists and arrays on the host that have one entry for each row of a batch, such as its ids."""

import collections
import re
import weakref
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from .._text.wording import printable
from .._tree import PyTree, path_text
from .batch import HostValue, has_rows

Path = tuple[Hashable, ...]

_SAMPLED_NUMBERS = 1024  # Of each array, to tell a new batch from one that is repeated.
# How the data sets of torchvision, scikit-learn, pandas and Hugging Face name their constant lists.
_CONSTANT_NAME = re.compile(
    r"(.*[_/])?(classes|categories|columns|vocab(ulary)?|id2label"
    r"|(class|category|column|feature|label|target)_?(names|weights))",
    re.IGNORECASE,
)


class Column(HostValue):
    """A `HostValue` that is cut or padded with the arrays."""

    def __init__(self, value: Any, blank: object = None) -> None:
        super().__init__(value)
        entries = value.flat if isinstance(value, np.ndarray) else value
        self._blank = next(map(_blank, entries), blank)  # An empty column shows no blank.

    def resized(self, size: int) -> "Column":
        old, rows = self.value, len(self.value)
        if rows == size:
            return self
        if isinstance(old, np.ndarray):
            new = np.zeros((size, *old.shape[1:]), old.dtype)
            if old.dtype == object:
                new[:] = self._blank
            new[:rows] = old[:size]
            return Column(new, self._blank)
        entries = [*old, *[self._blank] * (size - rows)][:size]
        return Column(tuple(entries) if isinstance(old, tuple) else entries, self._blank)


class ColumnFinder:
    """Finds the columns in one loader's batches: what has had one entry a row in all so far.

    One batch is not enough to tell, since a short last batch may have as many rows as there are
    class names, say. `check` refuses what only a later batch shows to be no column. Since there
    may be none, it also refuses a list that is named as constants are and has had only one length.
    """

    def __init__(self) -> None:
        self._ruled_out: set[Path] = set()
        self._marked: dict[Path, Any] = {}  # The columns of the latest batch.
        self._resized: dict[Path, Any] = {}  # Those of the last batch that was cut or padded.
        self._data: list[Any] = []  # What tells the arrays of that batch from others.
        self._lengths = collections.defaultdict[Path, set[int]](set)  # That each column has had.

    def mark(self, batch: PyTree, rows: int) -> PyTree:
        """The plain `batch`, with a `Column` for each of its columns."""
        self._marked = {}
        return self._mark(batch, rows, ())

    def check(self, batch: PyTree) -> None:
        """Call it before the marked `batch` is resized. Raises for a list that seems constant."""
        if not self._marked:
            return
        data = [_fingerprint(leaf) for leaf in jax.tree.leaves(batch) if has_rows(leaf)]
        for path, value in self._marked.items() if data != self._data else ():
            if _is_constant(value, self._resized.get(path)):
                raise _no_column(path, "is the same in batches of other data")
        self._resized, self._data, self._marked = self._marked, data, {}
        for path, value in self._resized.items():
            is_named_so = _CONSTANT_NAME.fullmatch(path_text(path))
            if is_named_so and len(self._lengths[path]) == 1 and _is_constant(value, value):
                raise _no_column(path, "is named as a constant is")

    def _mark(self, batch: PyTree, rows: int, prefix: Path) -> PyTree:
        def visit(keys: Path, node: Any) -> PyTree:
            is_wrapped, path = isinstance(node, HostValue), (*prefix, *keys)
            value = node.value if is_wrapped else node
            if not _may_be_column(node) or entry_count(value) is None:
                return node
            if len(value) == rows and path not in self._ruled_out:
                self._marked[path] = value
                self._lengths[path].add(rows)
                return Column(value)
            if path in self._resized:
                raise _no_column(path, f"now has {len(value)} entries for {rows} rows")
            self._ruled_out.add(path)
            if type(value) not in (list, tuple):
                return node
            # torch collates a list of strings in each row to a list of columns.
            children = dict(enumerate(map(HostValue, value) if is_wrapped else value))
            return type(value)(self._mark(children, rows, path).values())

        return jax.tree.map_with_path(visit, batch, is_leaf=_may_be_column)


def entry_count(value: Any) -> int | None:
    """The length of a sequence or an array. Text, and any other value, has none."""
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else None
    has_entries = isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray))
    return len(value) if has_entries else None


def _fingerprint(array: Any) -> Hashable:
    """A JAX array is not read, since that would wait for the step. It equals only itself."""
    if isinstance(array, np.ndarray):
        return zlib.crc32(array.flat[:_SAMPLED_NUMBERS].tobytes())
    return id(weak := weakref.ref(array)), weak  # Python reuses a live array's weak reference.


def _is_constant(value: Any, earlier: Any) -> bool:
    """Whether a list repeats, as class names do. So may a true column whose entries are alike."""
    if type(value) not in (list, tuple) or type(earlier) is not type(value):
        return False
    is_plain = all(type(entry) in (str, bytes, int, float) for entry in (*value, *earlier))
    return is_plain and value == earlier and len(set(value)) > 1


def _no_column(path: Path, evidence: str) -> ValueError:
    name = printable(path_text(path))
    return ValueError(
        f'"{name}" had one entry a row, as a column to cut or pad has, but it {evidence}. '
        "Keep a constant, such as class names, out of the batch. If it does have an entry for "
        "each row, make it a NumPy array."
    )


def _may_be_column(node: Any) -> bool:
    """Whether `node` is a `HostValue`, or a list or tuple of nothing but numbers."""
    if type(node) not in (list, tuple):
        return isinstance(node, HostValue)
    return not any(has_rows(x) or isinstance(x, HostValue) for x in jax.tree.leaves(node))


def _blank(example: object) -> object:
    """The padding for a column of values like `example`: an empty string, a zero, or `None`."""
    has_blank = type(example) in (str, bytes, int, float, bool) or isinstance(example, np.number)
    return type(example)() if has_blank else None
