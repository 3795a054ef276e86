"""Find the files of a model and open them. No tensor is read here."""

import contextlib
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from .._text.wording import byte_size
from .headers import LONGEST_HEADER, Header, other_format, read_header
from .messages import listed, shown

STAGING_PREFIX = ".jaxops-save-"
SHARD = re.compile(r"-\d+-of-(\d+)(\.\w+)?\.safetensors$")
INDEX = re.compile(r"\.safetensors\.index(\.\w+)?\.json$")  # It may have a variant, such as fp16.
_INDEX_SUFFIX = ".safetensors.index.json"
_VARIANT = re.compile(r"(.*)(\.(?:fp\d+|bf16|ema|non_ema))\.safetensors")


class Index(NamedTuple):
    shard_of: dict[str, PurePath]  # By tensor, and relative to the index's folder.
    metadata: Any

    @property
    def shards(self) -> list[PurePath]:
        return sorted(set(self.shard_of.values()))

    @property
    def is_mid_swap(self) -> bool:
        """Whether a save has committed these shards, and has yet to clear away the older model."""
        return any(str(shard).startswith(STAGING_PREFIX) for shard in self.shards)


@contextlib.contextmanager
def open_model(path: Path) -> Iterator[Header]:
    """The headers of a file, an index or a folder, as one. Their files are open meanwhile."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Give a local file or folder. For a model on the Hugging Face "
            "Hub, give the result of huggingface_hub.snapshot_download."
        )
    if path.is_dir():
        path = _find_in_folder(path)
    if not path.is_file():
        raise ValueError(f"{path} is a pipe, a device or a broken link. Give a regular file.")
    with contextlib.ExitStack() as stack:
        if path.suffix == ".json":
            yield _open_shards(path, stack)
        else:
            yield read_header(stack.enter_context(_open_unchanged(path)))


def _open_shards(path: Path, stack: contextlib.ExitStack) -> Header:
    with path.open("rb") as held:  # While it is open, no other file gets its inode.
        index, model = read_index(path), Header({}, {})
        if missing := [str(shard) for shard in index.shards if not (path.parent / shard).is_file()]:
            raise FileNotFoundError(
                f"{path} lists shards that are missing: {listed(missing)}. Download them."
            )
        files = [stack.enter_context(_open_unchanged(path.parent / name)) for name in index.shards]
        # A save replaces the index before any shard, so those just opened are of one model.
        if not os.path.samestat(os.fstat(held.fileno()), path.stat()):
            raise _changed(path)
    for file in files:
        tensors, metadata = read_header(file)
        if twice := sorted(name for name in tensors if name in model.tensors):
            raise ValueError(
                f"{file.name} and {model.tensors[twice[0]].file.name} both hold {listed(twice)}. "
                "They may be shards of different saves. Download or save the model again."
            )
        model.tensors.update(tensors)
        model.metadata.update(metadata)
    if absent := [name for name in index.shard_of if name not in model.tensors]:
        raise ValueError(
            f"{path} lists {listed(absent)}, which no shard holds. It should be in "
            f"{shown(index.shard_of[absent[0]].name)}. Download or save the model again."
        )
    return model


@contextlib.contextmanager
def _open_unchanged(path: Path) -> Iterator[io.FileIO]:
    """The open file. Raises at the end if it was written to, as `cp` would mix old and new."""
    with io.FileIO(str(path)) as file:
        modified = os.fstat(file.fileno()).st_mtime_ns
        yield file
        if os.fstat(file.fileno()).st_mtime_ns != modified:
            raise _changed(path)


def _changed(path: Path) -> OSError:
    return OSError(
        f"{path} changed while it was being read. "
        "Wait for the program that writes it, and load it again."
    )


def read_index(path: Path) -> Index:
    if (size := path.stat().st_size) > LONGEST_HEADER:
        raise ValueError(
            f"{path} has {byte_size(size)}, and an index may have {byte_size(LONGEST_HEADER)}. "
            f"Give a *.safetensors file, or a *{_INDEX_SUFFIX}."
        )
    text = path.read_bytes()
    try:
        content = json.loads(text)
        paths = {file: PurePath(file) for file in set(content["weight_map"].values())}
        shard_of = {name: paths[file] for name, file in content["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        cause = other_format(text) or (
            'is not an index: JSON whose "weight_map" gives the file of each tensor. '
            f"Give a *.safetensors file, or a *{_INDEX_SUFFIX}."
        )
        raise ValueError(f"{path} {cause}") from None
    # Judged by name, not by where links lead: the files of a Hugging Face cache are all links.
    if outside := sorted(name for name, x in paths.items() if x.is_absolute() or ".." in x.parts):
        raise ValueError(
            f"{path} points outside its folder, to {listed(outside)}. "
            "Put the shards beside the index, and list them by name."
        )
    return Index(shard_of, content.get("metadata"))


def _find_in_folder(folder: Path) -> Path:
    # Hidden files, such as the "._model.safetensors" of macOS, are not weights.
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    files = [name for name in names if name.endswith(".safetensors")]
    candidates = (
        [name for name in names if name.endswith(_INDEX_SUFFIX)]
        # A variant's index counts only if there is no ordinary model.
        or [name for name in names if INDEX.search(name) and _whole_file(name) not in files]
        or [name for name in files if not any(map(INDEX.search, names)) or not SHARD.search(name)]
    )
    if not candidates:
        raise FileNotFoundError(
            f"{folder} holds no *.safetensors file and no *{_INDEX_SUFFIX}. "
            f"It holds {listed(names) or 'nothing'}. Give the path of the weights."
        )
    if len(candidates) == 1 and INDEX.search(candidates[0]):
        candidates += _rivals(folder / candidates[0], files)
    if len(candidates) > 1:
        raise ValueError(
            f"{folder} holds several sets of weights, or shards without their index: "
            f"{listed(candidates)}. That is ambiguous, so give the path of one file or index."
        )
    shard = SHARD.search(candidates[0])
    if shard and int(shard[1]) > 1:
        raise FileNotFoundError(
            f"{folder} holds the shard {candidates[0]}, but no *{_INDEX_SUFFIX}. "
            "Download the rest of the model, or give that shard's path to load it alone."
        )
    return folder / candidates[0]


def _whole_file(index_name: str) -> str:
    """The name that the index's model would have without shards."""
    return INDEX.sub(".safetensors", index_name)


def _is_other_variant(name: str, index_name: str) -> bool:
    """Whether the file is of the index's model in another variant, as `model.fp16.safetensors`."""
    match = _VARIANT.fullmatch(re.sub(r"-\d+-of-\d+", "", name))
    if not match or not index_name.startswith(f"{match[1]}.safetensors."):
        return False
    return not index_name.endswith(f"{match[2]}.json")


def _rivals(path: Path, files: list[str]) -> list[str]:
    """Those of `files` that the index would hide: other weights for the tensors that it lists."""
    if not path.is_file():
        return []
    index = read_index(path)
    own = set(map(str, index.shards))
    is_mid_swap, whole = index.is_mid_swap, _whole_file(path.name)

    def is_rival(other: Path) -> bool:
        # A file that was never downloaded, or is no model, hides nothing.
        with contextlib.suppress(OSError, ValueError):
            is_older = other.stat().st_mtime <= path.stat().st_mtime
            if is_older and (is_mid_swap or SHARD.search(other.name)):
                return False  # It is left over from the model that this one replaced.
            if other.name == whole:
                return True
            if other.is_file() and not _is_other_variant(other.name, path.name):
                with io.FileIO(str(other)) as file:
                    return not index.shard_of.keys().isdisjoint(read_header(file).tensors)
        return False

    return [name for name in files if name not in own and is_rival(path.with_name(name))]
