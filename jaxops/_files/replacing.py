"""Put newly written files in the place of old ones, so that a kill leaves one model or the other.

One file is renamed over the old one. A folder has several to swap, so its index is first replaced
by one that lists the new shards where they were written, in the staging folder. From then on the
new model loads. The old shards go, the new ones are linked to their names, and the index is
replaced again.
"""

import contextlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

from .folders import INDEX, STAGING_PREFIX, read_index
from .writing import sync_and_close

MODEL = "model.safetensors"
MODEL_INDEX = f"{MODEL}.index.json"


@contextlib.contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder in `folder`. It is removed afterwards, unless the index now needs it."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
    try:
        yield staging
    finally:
        if all(shard.parent.name != staging.name for shard in _listed_by(folder / MODEL_INDEX)):
            shutil.rmtree(staging, ignore_errors=True)


def replace_file(new: Path, path: Path) -> None:
    _copy_access(path, new)
    new.replace(path)
    _sync_folder(path.parent)


@contextlib.contextmanager
def one_at_a_time(folder: Path) -> Iterator[None]:
    """Two saves that swapped their shards into one folder at once would leave some of each."""
    import fcntl  # Windows lacks it, and can import the rest of the package.

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may hold it open.
        yield


def replace_model(staging: Path, shard_of: Mapping[str, str], nbytes: int) -> None:
    """Move a model from `staging` to the folder above. `shard_of` gives each tensor's file."""
    folder, shards = staging.parent, sorted(set(shard_of.values())) or [MODEL]
    index, is_sharded = folder / MODEL_INDEX, shards != [MODEL]
    old = _superseded(folder)
    for shard in shards:
        models = [folder / name for name in (shard, *sorted(old))]
        _copy_access(next(filter(Path.exists, models), models[0]), staging / shard)
    if os.path.lexists(index) or (is_sharded and old):
        _sync_folder(staging)
        staged = {name: f"{staging.name}/{shard}" for name, shard in shard_of.items()}
        # If this save is killed, the next one learns from the index what is still to be removed.
        _write_index(staging, staged, {"superseded": sorted(old | set(shards))})
        for name in old:
            (folder / name).unlink(missing_ok=True)
            if (parent := (folder / name).parent) != folder:
                with contextlib.suppress(OSError):
                    parent.rmdir()
        for shard in shards:
            _duplicate(staging / shard, staging / "duplicate").replace(folder / shard)
    else:
        for shard in shards:
            (staging / shard).replace(folder / shard)
    _sync_folder(folder)
    if is_sharded:
        _write_index(staging, shard_of, {"total_size": nbytes})
    else:
        index.unlink(missing_ok=True)
        _sync_folder(folder)


def _superseded(folder: Path) -> set[str]:
    """The files of the model that is in `folder`, but for any that another index lists too."""
    index = folder / MODEL_INDEX
    shards = _listed_by(index)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        shards += map(PurePath, read_index(index).metadata["superseded"])
    others = [path for path in folder.iterdir() if INDEX.search(path.name) and path != index]
    own = {
        str(shard)
        for shard in {*shards, PurePath(MODEL)}.difference(*map(_listed_by, others))
        if shard.suffix == ".safetensors"
        and (len(shard.parts) == 1 or _is_in_staging(folder, shard))
        and os.path.lexists(folder / shard)
    }
    return own | {MODEL} if os.path.lexists(folder / MODEL) else own


def _is_in_staging(folder: Path, shard: PurePath) -> bool:
    has_its_name = len(shard.parts) == 2 and shard.parts[0].startswith(STAGING_PREFIX)
    return has_its_name and not (folder / shard.parent).is_symlink()


def _listed_by(index: Path) -> list[PurePath]:
    try:
        return read_index(index).shards if index.is_file() else []
    except (OSError, ValueError):
        return []


def _write_index(staging: Path, shard_of: Mapping[str, str], metadata: object) -> None:
    content = {"metadata": metadata, "weight_map": dict(sorted(shard_of.items()))}
    with (staging / MODEL_INDEX).open("wb") as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
        sync_and_close(file)
    _copy_access(staging.parent / min(shard_of.values(), default=MODEL), staging / MODEL_INDEX)
    replace_file(staging / MODEL_INDEX, staging.parent / MODEL_INDEX)


def _duplicate(path: Path, other: Path) -> Path:
    try:
        other.hardlink_to(path)
    except OSError:  # FAT and the mounts of object stores have no links.
        with path.open("rb") as source, other.open("wb") as file:
            shutil.copyfileobj(source, file)
            sync_and_close(file)
        _copy_access(path, other)
        with contextlib.suppress(OSError):  # It must not seem newer than the index.
            os.utime(other, ns=(path.stat().st_mtime_ns,) * 2)
    return other


def _copy_access(old: Path, new: Path) -> None:
    """Keep the group, the owner and the mode, each as far as the user and the mount allow."""
    with contextlib.suppress(OSError):
        status = old.stat()
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
        os.chmod(new, stat.S_IMODE(status.st_mode))


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
