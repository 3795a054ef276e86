"""Tell the compiler when each array may cross between the host and the device.

Left alone, XLA starts every upload at once, and no memory is saved. So transfers go in rounds of
one upload and one download, which use both directions of the link together. A barrier holds each
round back until the round before it is done. Larger rounds are slower, since XLA runs only two
transfers at a time, and would pair two uploads.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Var

from .._jax.calls import call_apart
from .._jax.tracing import is_staged
from .._placement import has_pinned_type


class _Download(NamedTuple):
    name: Var
    value: jax.Array
    rows: range | None


@dataclasses.dataclass(frozen=True)
class _Round:
    """Uploads some rows of `source`, and downloads `value` into some rows of `target`."""

    source_rows: range | None
    target_rows: range | None

    def __call__(self, source: Any, value: Any, target: Any) -> tuple[Any, Any]:
        if source is not None:
            if self.source_rows is not None:
                source = lax.slice_in_dim(source, self.source_rows.start, self.source_rows.stop)
            source = to_device(source)
        if value is not None:
            value = to_host(value)
            if self.target_rows is not None:
                value = write_rows(target, self.target_rows, value)
        return source, value


class Rounds:
    """The transfers of one step. A stage's uploads pair with the downloads of the stage before.

    If `overlaps`, XLA may run them beside the rest of the step, and reorders the step to do so.
    """

    def __init__(self, pinned: dict[Var, jax.Array], overlaps: bool) -> None:
        self.pinned = pinned
        self._overlaps = overlaps
        self._downloads: list[_Download] = []
        self._awaited: list[jax.Array] = []
        self._awaited_later: list[jax.Array] = []
        self._is_staged = is_staged()

    def fetch(self, names: Sequence[Var], rows: range | None = None) -> list[jax.Array]:
        """Upload `names`, or some rows of each, and meanwhile download all that was stored."""
        downloads, self._downloads = self._downloads, []
        fetched = []
        # XLA would copy an array that one round both reads and writes. Reversing mostly avoids it.
        for name, download in itertools.zip_longest(names, reversed(downloads)):
            if download is not None and download.name is name:
                self._round(None, None, download)
                fetched += self._round(name, rows, None)
            else:
                fetched += self._round(name, rows, download)
        return fetched

    def store(self, name: Var, value: jax.Array, rows: range | None = None) -> None:
        """Download `value` as `name`, or as some rows of it, during the next `fetch`."""
        self._downloads.append(_Download(name, value, rows))

    def wait_for(self, value: jax.Array, twice: bool = False) -> None:
        """Hold the next round back until `value` is computed.

        XLA drops a barrier's operand that has no other use, unless it is waited for `twice`.
        """
        self._awaited.append(value)
        if twice:
            self.overlap_with(value)

    def overlap_with(self, value: jax.Array) -> None:
        """Have `value` computed by the end of the next round."""
        self._awaited_later.append(value)

    def _round(
        self, name: Var | None, rows: range | None, download: _Download | None
    ) -> list[jax.Array]:
        source = None if name is None else self.pinned[name]
        value = target = target_rows = None
        if download is not None:
            value, target_rows = download.value, download.rows
            target = None if target_rows is None else self.pinned[download.name]
        transfer = _Round(rows, target_rows)
        if self._is_staged:
            (source, value), _ = lax.optimization_barrier(((source, value), self._awaited))
        if self._is_staged and not self._overlaps:
            source, value = call_apart(transfer, source, value, target)
        else:
            source, value = transfer(source, value, target)
        fetched = [] if source is None else [source]
        self._awaited, self._awaited_later = fetched + self._awaited_later, []
        if download is not None and value is not None:
            self.pinned[download.name] = value
            self.wait_for(value)
        return fetched


def to_device(array: jax.Array) -> jax.Array:
    return jax.device_put(array, jax.memory.Space.Device)


def to_host(array: jax.Array) -> jax.Array:
    return array if has_pinned_type(array) else jax.device_put(array, jax.memory.Space.Host)


def write_rows(array: jax.Array, rows: range, values: jax.Array) -> jax.Array:
    """`array` with `values` at `rows`, which XLA writes in place."""
    return lax.dynamic_update_slice_in_dim(array, values, rows.start, 0)
