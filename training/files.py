"""Read images and labels from an `.npz` file or a folder of IDX files, as people save them."""

import contextlib
import gzip
import math
import struct
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from .settings import RunError

# Each array, and the pattern of its IDX file's name.
ARRAYS = {
    "x_train": "*train*images*",
    "y_train": "*train*labels*",
    "x_test": "*t[1e][0s][kt]*images*",  # "t10k" or "test".
    "y_test": "*t[1e][0s][kt]*labels*",
}
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MAX_CLASSES = 100_000
_GZIP, _ZIP = b"\x1f\x8b", b"PK"
_DAMAGED = (
    *(OSError, EOFError, ValueError, struct.error, zlib.error),
    *(zipfile.BadZipFile, RuntimeError),  # An archive's index.
    *(SyntaxError, tokenize.TokenError),  # An array's header.
)


def read(path: Path) -> dict[str, np.ndarray]:
    """The four `ARRAYS`: images as uint8 or float32 [rows, height, width, channels], int32 labels.

    Raises:
        RunError: Names the path, what is wrong with it, and the remedy.
    """
    try:
        if not path.exists():
            raise RunError("no such file. --data is digits, synthetic, an .npz or an IDX folder.")
        return _tidy(_read_folder(path) if path.is_dir() else _read_npz(path))
    except (RunError, PermissionError) as error:
        raise RunError(f"{path}: {error}") from error


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    remedy = f"Save {', '.join(ARRAYS)} as arrays of numbers with numpy.savez."
    with path.open("rb") as file:
        if not _ZIP.startswith((start := file.read(512))[:2]):
            raise RunError(f"the file is {_describe(start)}. {remedy}")
        file.seek(0)
        try:
            with NpzFile(file, allow_pickle=False) as archive:
                if missing := [name for name in ARRAYS if name not in archive]:
                    held = ", ".join(archive) or "nothing"
                    raise RunError(f"missing {', '.join(missing)}; it holds {held}. {remedy}")
                arrays = {name: archive[name] for name in ARRAYS}
        except _DAMAGED as error:
            if "allow_pickle" in str(error):
                raise RunError(
                    f"it holds pickled objects, which could run code. {remedy}"
                ) from None
            raise RunError(f"truncated or damaged ({error}). Save or copy it again.") from error
    if others := [name for name in ARRAYS if not isinstance(arrays[name], np.ndarray)]:
        raise RunError(f"{others[0]} is not a NumPy array. {remedy}")
    return arrays


def _describe(start: bytes) -> str:
    """What a file that is not a zip archive is, by its first bytes."""
    if start.startswith(_GZIP):
        with contextlib.suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start)
    # The second is what numpy.save makes of a dict.
    if start.startswith(b"\x80") or (start.startswith(b"\x93NUMPY") and b"'|O'" in start):
        return "a pickle, which could run code"
    return "neither an .npz nor a folder of IDX files"


def _read_folder(folder: Path) -> dict[str, np.ndarray]:
    arrays = {}
    for name, pattern in ARRAYS.items():
        files = sorted(f for f in folder.glob(pattern) if f.is_file() and f.name[0] != ".")
        if not files:
            example = f"{'train' if 'train' in name else 't10k'}-"
            example += "images-idx3-ubyte" if name[0] == "x" else "labels-idx1-ubyte"
            raise RunError(f"missing the IDX file for {name}. Add it, as {example} or its .gz.")
        # Some tools unzip MNIST's train-images-idx3-ubyte.gz as train-images.idx3-ubyte.
        if len({file.name.removesuffix(".gz").replace(".", "-") for file in files}) > 1:
            names = " and ".join(file.name for file in files)
            raise RunError(f"{names} could each be {name}. Keep one in the folder.")
        arrays[name] = _read_idx(files[0])
    return arrays


def _read_idx(path: Path) -> np.ndarray:
    content = path.read_bytes()
    try:
        if content.startswith(_GZIP):  # Browsers unzip these, and keep the name.
            content = gzip.decompress(content)
        zero, code, ndim = struct.unpack_from(">HBB", content)
        if zero or code not in _IDX_DTYPES:
            raise RunError(f"{path.name} is not an IDX file. Replace it.")
        shape = struct.unpack_from(f">{ndim}I", content, 4)
        values = np.frombuffer(content, _IDX_DTYPES[code], offset=4 + 4 * ndim)
        if values.size != math.prod(shape):
            raise ValueError(f"{values.size:,} values for the shape {shape}")
    except _DAMAGED as error:
        raise RunError(f"{path.name} is truncated or damaged ({error}). Copy it again.") from error
    return values.reshape(shape)


def _tidy(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for name, array in arrays.items():
        if array.dtype.kind not in "buif" or array.size == 0:
            raise RunError(f"{name} is {array.dtype}{list(array.shape)}. It must hold numbers.")
        largest = np.abs([float(array.min()), float(array.max())]).max()
        if not np.isfinite(largest):
            raise RunError(f"{name} holds NaN or infinity. Remove or fill those rows.")
        if largest > np.finfo(np.float32).max:
            raise RunError(f"{name} holds values too large for float32. Scale them down.")
    x_train, x_test = (_images(name, arrays[name]) for name in ("x_train", "x_test"))
    y_train, y_test = (_labels(name, arrays[name]) for name in ("y_train", "y_test"))
    for part, x, y in (("train", x_train, y_train), ("test", x_test, y_test)):
        if len(x) != len(y):
            raise RunError(
                f"x_{part} has {len(x)} rows but y_{part} has {len(y)}. "
                "Their lengths must match: one label for each image."
            )
    if x_train.shape[1:] != x_test.shape[1:]:
        raise RunError(
            f"images are {x_train.shape[1:]} in x_train but {x_test.shape[1:]} in x_test. "
            "Resize them alike."
        )
    x_train, x_test = _narrow(x_train, x_test)
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}


def _images(name: str, x: np.ndarray) -> np.ndarray:
    if x.ndim not in (3, 4):
        raise RunError(
            f"{name} has the shape {x.shape}. "
            "Reshape it to (rows, height, width) or (rows, height, width, channels)."
        )
    if x.ndim == 3:
        return x[..., None]
    channels_first = x.shape[1] <= 4 < x.shape[3]
    return np.moveaxis(x, 1, 3) if channels_first else x


def _labels(name: str, y: np.ndarray) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.ndim != 1:
        raise RunError(
            f"{name} has the shape {y.shape} and is not one-hot. Give each row one class."
        )
    y = y.astype(np.float64)
    if (bad := np.flatnonzero((y < 0) | (y >= _MAX_CLASSES) | (y % 1 != 0))).size:
        raise RunError(
            f"{name}[{bad[0]}] is {y[bad[0]]:g}. Number the classes 0, 1, 2, ... "
            f"(at most {_MAX_CLASSES:,})."
        )
    return y.astype(np.int32)


def _narrow(train: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
    """Bytes that were saved as wider numbers, or divided by 255, become the same bytes again."""
    for scale in (1, 255):
        if _are_bytes(train, scale) and _are_bytes(test, scale):
            whole = [np.rint(x * scale) if x.dtype.kind == "f" else x for x in (train, test)]
            return [np.ascontiguousarray(x, np.uint8) for x in whole]
    if (train.dtype.kind == "f") != (test.dtype.kind == "f"):
        raise RunError(
            f"x_train is {train.dtype} but x_test is {test.dtype}, so their scales may differ. "
            "Save them alike."
        )
    return [np.ascontiguousarray(x, np.float32) for x in (train, test)]


def _are_bytes(x: np.ndarray, scale: int) -> bool:
    if x.min() < 0 or x.max() > 255 / scale:
        return False
    if x.dtype.kind != "f":
        return scale == 1
    rounding = max(np.finfo(x.dtype).eps, 1e-6)
    pieces = (x[row : row + 256].astype(np.float32) * scale for row in range(0, len(x), 256))
    return all(np.allclose(piece, np.rint(piece), rtol=rounding, atol=0) for piece in pieces)
