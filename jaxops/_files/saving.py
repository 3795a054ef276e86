"""`save`: check the tree, share its tensors among files, write those, and swap them in."""

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
from jax.typing import DTypeLike

from .._copy import DELETED
from .._jax.compat import eval_context
from .._text.progress import progress_bar
from .._tree import Flat, PyTree
from .dtypes import as_cast, bits_of
from .headers import byte_count, format_header
from .messages import raise_problems, shown
from .names import Names, NameTable
from .notes import flatten_stored, without_notes
from .outputs import Output, plan_outputs
from .replacing import MODEL, one_at_a_time, replace_file, replace_model, staging_folder
from .writing import File, write_files

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B\s*")


def save(
    path: str | os.PathLike[str],
    tree: PyTree,
    *,
    names: Names | None = None,
    dtype: DTypeLike | None = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: bool = True,
) -> None:
    """Write `tree` as safetensors, to one file or to a folder in the Hugging Face Hub's layout.

    It returns when the weights are on the disk. Old weights are replaced whole or not at all, and
    keep their owner and mode. The call takes a few hundred MiB of memory, whatever the tree's size.
    A kill can leave a `.jaxops-save-*` folder, which you may delete once a later save has ended.

    Python numbers and `IterationCounter`s go in the header's metadata. Tied leaves, and one array
    at several paths, are stored once, under the name of the earliest rule. A typed PRNG key is
    stored as its data. Other leaves are not written, as the `like` of `load` supplies them.
    The metadata has the numbers as JSON under `jaxops.numbers`, and a tied tensor's other names
    under `jaxops.ties`. Other readers ignore both.

    Args:
        path: A file, or a folder if it is one, ends in a slash, or `max_shard_size` is given.
            Missing folders are made. A symbolic link to a file is replaced, not followed.
        tree: Any pytree, `Mapping` or dataclass.
        names: How the leaves are stored, as for `load`. A leaf without a rule has its path,
            joined by `.`, for a name.
        dtype: Casts the floating-point arrays of more than 8 bits.
        max_shard_size: The bytes of tensors in each file, as a number or as `"5GB"` or `"2GiB"`.
            A larger tensor has a file to itself. A folder gets `model.safetensors` or, if that
            would be larger, numbered shards and their index. Its old shards are removed.
        metadata: Text to store in each header. In a folder, or beside numbers or ties,
            `"format"` is `"pt"` unless it is given, as transformers requires one.
        progress: Whether to show a bar, on a terminal or in a notebook, after a second.

    Raises:
        ValueError: Lists every leaf that cannot be saved, such as one that does not suit its rule,
            is deleted or partly on another host, or is a closure that hides arrays or a counter.
            Or if a rule matches no leaf while an array has no rule, or only a wider and later one.
            Nothing has then been written. Or if `dtype` would make a finite number infinite or NaN.
        OSError: If a file cannot be written, such as on a full disk.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxops.save(folder, {"layers": [jnp.ones(2)], "step": 7, "name": "mlp"})
        ...     jaxops.load(folder)
        {'layers.0': Array([1., 1.], dtype=float32), 'step': 7}
    """
    path, is_folder = _destination(os.fspath(path), is_sharded=max_shard_size is not None)
    shard_bytes, metadata = _shard_bytes(max_shard_size), _checked_metadata(metadata)
    flat = flatten_stored(tree, is_saved=True)
    outputs, notes = plan_outputs(flat, NameTable(names), as_cast(dtype))
    if not (outputs or notes.numbers) and (flat.leaves or metadata or is_folder):
        raise TypeError(
            f"The tree holds no arrays, so {path} would be empty. Give a pytree of them."
        )
    if is_folder or notes.numbers or notes.ties:  # transformers asks any metadata for a format.
        metadata = {"format": "pt"} | metadata
    shards = _shards(outputs, shard_bytes)
    files = {
        name: _file(shard, metadata if number else metadata | notes.as_metadata())
        for number, (name, shard) in enumerate(shards.items())
    }
    nbytes = sum(byte_count(output.shape, output.dtype) for output in outputs.values())
    try:
        with staging_folder(path if is_folder else path.parent) as staging:
            label = f"Saving {shown(path.name)}" if progress else None
            with progress_bar(label, nbytes) as advance, eval_context():
                _write({staging / name: file for name, file in files.items()}, flat, advance)
            if is_folder:
                shard_of = {name: file for file, shard in shards.items() for name in shard}
                with one_at_a_time(path):
                    replace_model(staging, shard_of, nbytes)
            else:
                replace_file(staging / MODEL, path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def _write(files: Mapping[Path, File], flat: Flat, on_write: Callable[[int], None]) -> None:
    try:
        write_files(files, flat, on_write)
    finally:  # A step on another thread may have donated a leaf, and reused its memory.
        arrays = ((i, leaf) for i, leaf in enumerate(flat.leaves) if isinstance(leaf, jax.Array))
        raise_problems(flat, {index: DELETED for index, leaf in arrays if leaf.is_deleted()})


def _destination(text: str, is_sharded: bool) -> tuple[Path, bool]:
    """The path, and whether it is to be a folder."""
    if re.match(r"[a-z][a-z0-9]+://", text):  # As a path, it would make a local folder "gs:".
        raise ValueError(f"{text} is a URL. Save to a local or mounted file, and upload that.")
    if not text:
        raise ValueError('The path is empty. Name a file, or a folder such as ".".')
    path = Path(text).expanduser()
    if path.is_dir():
        return path, True
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a device or a pipe, which save would replace. Name a file.")
    is_folder = is_sharded or text.endswith(os.sep)
    if is_folder and (path.exists() or path.suffix == ".safetensors"):
        raise NotADirectoryError(f"{path} names a file, and shards need a folder. Name a folder.")
    if path.suffix == ".json" and not is_folder:  # `load` takes a model's index, so users pass it.
        raise ValueError(f"{path} names an index. Give its folder, or a *.safetensors file.")
    return path, is_folder


def _shard_bytes(size: int | str | None) -> float:
    if size is None:
        return math.inf
    nbytes = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.upper())):
        nbytes = float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        nbytes = float(size)
    if not nbytes >= 1:
        raise ValueError(f'max_shard_size is {size!r}. Give bytes, or a size such as "5GB".')
    return nbytes


def _checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a dict of text, not a {type(metadata).__name__}.")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(
                f"metadata holds only text, not {key!r}: {value!r}. Use str() or json.dumps()."
            )
    return without_notes(metadata or {})


def _shards(outputs: Mapping[str, Output], most: float) -> dict[str, dict[str, Output]]:
    """The tensors of each file, by its name."""
    shards: list[dict[str, Output]] = [{}]
    filled = 0
    for name, output in outputs.items():
        nbytes = byte_count(output.shape, output.dtype)
        if shards[-1] and filled + nbytes > most:
            shards.append({})
            filled = 0
        shards[-1][name] = output
        filled += nbytes
    if len(shards) == 1:
        return {MODEL: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": x for n, x in enumerate(shards, 1)}


def _file(outputs: Mapping[str, Output], metadata: Mapping[str, str]) -> File:
    """The widest dtypes come first, so that every tensor is aligned."""
    ordered = dict(sorted(outputs.items(), key=lambda item: -bits_of(item[1].dtype)))
    types = {name: (output.shape, output.dtype) for name, output in ordered.items()}
    return File(format_header(types, metadata), list(ordered.values()))
