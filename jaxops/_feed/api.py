"""An iterator of batches that are already on their devices."""

from collections.abc import Iterable
from typing import Literal

from .._placement import Target
from .._tree import PyTree
from .prefetcher import Prefetcher
from .splitter import Splitter


def prefetch(
    batches: Iterable[PyTree],
    to: Target | None = None,
    depth: int = 2,
    remainder: Literal["error", "drop", "pad"] = "error",
    *,
    mask: str | None = "mask",
) -> Prefetcher:
    """Iterate over `batches` while a thread reads and uploads the next ones.

    The thread starts now. Each batch is an independent, committed copy, so the loader may refill
    one buffer and the step may donate the batch. Unlike `copy`, it stages `pinned_empty` sources
    too, since a direct upload would hold the loader until the running step has ended.

    `next` blocks until its batch has arrived, and raises a loader's exception in its turn. Call it
    outside `jit`: inside, the batch would become a constant. Closing or dropping the iterator ends
    the thread.

    A torch `DataLoader` with persistent workers serves one loop at a time, so an older feed over it
    raises. If the `DataLoader` is behind a generator or a `map`, close the old feed yourself.

    If `to` spans processes, each gives its own rows and gets the global batch. Then `next` is a
    collective, and all processes raise when one fails. Call it from the thread that runs the steps.
    Such a feed is refused as a reader, or as another feed's source.

    Args:
        batches: Any iterable of pytrees, mappings or dataclasses. Their arrays may be NumPy's,
            JAX's, torch's, or anything with `__array__`. Python numbers, text and other objects
            stay on the host, and an object that hides arrays is refused. A mapping that is no
            pytree, such as a tokenizer's output, becomes a dict.
        to: A placement, a tree of them, or a `Policy`. `None` is the mesh of `jax.set_mesh` as of
            this call, or else the default device. Scalars are never split.
        depth: The most batches that are read but not yet handed out.
        remainder: For rows that do not divide among the devices: raise an `"error"`, `"drop"`
            those rows, or `"pad"` with zeros, to the most rows seen among batches of the same
            trailing shapes. To drop or pad, all arrays need the same number of rows. A column of
            text or ids is cut with them, or padded with `""`, 0 or `None`. Any list with one entry
            a row counts as a column, but the feed raises if a later batch shows it to be constant,
            or if it is named as constants are, such as `classes` or `label_names`.
            Between processes, the three choices raise, cut to the fewest rows, or pad to the most.
            When one runs out of batches, all raise, all stop, or it goes on with only padding.
        mask: The name of the boolean entry, true for real rows, that `"pad"` adds to every batch,
            which must then be a dict. `None` adds no entry.

    Examples:
        >>> batches = [{"x": np.ones(3)}, {"x": np.ones(2)}]
        >>> with jaxops.prefetch(batches, remainder="pad") as feed:
        ...     for batch in feed:
        ...         print(feed.rows, batch["x"], batch["mask"])
        3 [1. 1. 1.] [ True  True  True]
        2 [1. 1. 0.] [ True  True False]
    """
    if remainder not in ("error", "drop", "pad"):
        raise ValueError(f'remainder must be "error", "drop" or "pad", not {remainder!r}.')
    if not isinstance(mask, str | None):
        raise TypeError(f"mask must be the name of an entry, or None, not {mask!r}.")
    return Prefetcher(batches, Splitter(to, remainder, mask if remainder == "pad" else None), depth)
