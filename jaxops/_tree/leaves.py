"""What an array is, how the leaves of a tree are found and named, and one error for bad ones."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from .._jax.compat import eval_context
from .._text.wording import printable
from . import foreign
from .nodes import Container
from .problems import Problem, Refusal

PyTree = Any
Key = TypeVar("Key")


def is_native(leaf: object) -> bool:
    """Whether `leaf` is a JAX array, a tracer, or a NumPy array or number."""
    if isinstance(leaf, np.generic):  # Such as a bfloat16 scalar, which is no `np.number`.
        return not isinstance(leaf, np.character)
    return isinstance(leaf, (np.ndarray, jax.Array))


def is_array(leaf: object) -> bool:
    """Whether `leaf` is native, a torch tensor, or has `__array__`, a shape and a dtype."""
    return is_native(leaf) or foreign.is_foreign(leaf)


def has_shape(leaf: object) -> bool:
    """Whether `leaf` is an array, or stands for one."""
    return isinstance(leaf, (np.ndarray, jax.ShapeDtypeStruct)) or is_array(leaf)


def as_native(leaf: Any) -> Any:
    """A foreign array as a NumPy view or, if it is on a GPU, a JAX copy there. Raises `Refusal`.

    Any other leaf is returned as it is.
    """
    if not foreign.is_foreign(leaf):
        return leaf
    if foreign.gpu_of(leaf) is None:
        return foreign.read_on_host(leaf)
    view = foreign.view_on_gpu(leaf)
    with eval_context():
        return jax.device_put(view, view.sharding, may_alias=False).block_until_ready()


def native_leaves(tree: PyTree, convert: Callable[[Any], Any] = as_native) -> list[Any]:
    """The leaves of an `opened` tree, with `convert` applied to each foreign array.

    Raises:
        ValueError: Lists every array that cannot be read.
    """
    leaves, problems = jax.tree.leaves(tree), {}
    for index, leaf in enumerate(leaves):
        try:
            leaves[index] = convert(leaf) if foreign.is_foreign(leaf) else leaf
        except Refusal as refusal:
            problems[index] = refusal.problem
    raise_leaf_errors(tree, problems)
    return leaves


def placeable(leaf: Any) -> Any:
    """A native or abstract array with the shape and dtype of `leaf`, or `None` if it has none.

    A Python number counts as the scalar that `jit` makes of it. No data is read.
    """
    if foreign.is_foreign(leaf):
        return jax.ShapeDtypeStruct(tuple(leaf.shape), foreign.dtype_of(leaf))
    if has_shape(leaf):
        return leaf
    return np.asarray(leaf) if isinstance(leaf, (int, float, complex)) else None


def holds_numbers(dtype: np.dtype) -> bool:
    """False for NumPy's strings, objects, dates and durations, for which JAX has no dtype."""
    return dtype.kind not in "SUTOMm"


def is_key(array: Any) -> bool:
    """Whether `array` holds typed PRNG keys."""
    dtype = array.dtype
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def size_of(array: Any, sharding: jax.sharding.Sharding | None = None) -> int:
    """The bytes in an array or an abstract value, or in one shard of it. A token has none."""
    if not hasattr(array, "dtype"):
        return 0
    shape = sharding.shard_shape(array.shape) if sharding else array.shape
    return math.prod(shape) * array.dtype.itemsize


def nnx_types(*names: str) -> tuple[Any, ...]:
    """These classes of `flax.nnx`, for `isinstance`. There are none until the user imports it."""
    nnx = sys.modules.get("flax.nnx")
    return tuple(getattr(nnx, name) for name in names if hasattr(nnx, name))


def grouped(keys: Iterable[Key]) -> dict[Key, list[int]]:
    """The positions of each distinct key. Most leaves are like their neighbours, which is quick."""
    groups: dict[Key, list[int]] = {}
    end = 0
    for key, run in itertools.groupby(keys):
        start, end = end, end + len(list(run))
        groups.setdefault(key, []).extend(range(start, end))
    return groups


def leaf_paths(tree: PyTree, separator: str = "/") -> list[str]:
    """The path of each leaf, in the order of `jax.tree.leaves`."""
    variable = nnx_types("Variable")

    def is_variable(node: Any) -> bool:
        if type(node) is Container:
            return getattr(node.layout, "is_variable", False)
        return isinstance(node, variable)

    paths = []
    for keys, node in jax.tree.leaves_with_path(tree, is_variable):
        if is_variable(node):  # Users write `layer.kernel`, not `layer.kernel.value`.
            paths += [keys + inner[1:] for inner, _ in jax.tree.leaves_with_path(node)]
        else:
            paths.append(keys)
    return [path_text(keys, separator) for keys in paths]


def path_text(keys: Iterable[Any], separator: str = "/") -> str:
    """JAX's keys as users write a path, such as `layers/0/kernel`."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=separator)


def format_type(leaf: Any) -> str:
    """A leaf's type as JAX writes it, such as `uint8[10,32]`."""
    if not (hasattr(leaf, "dtype") and hasattr(leaf, "shape")):
        return type(leaf).__name__
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def raise_leaf_errors(
    tree: PyTree, problems: Mapping[int, Problem], most_rows: int | None = 20
) -> None:
    """Raise one `ValueError` for all of `problems`, which are keyed by leaf number, if any.

    It lists `most_rows` leaves for each cause.
    """
    if not problems:
        return
    paths, leaves = leaf_paths(tree), jax.tree.leaves(tree)
    groups: dict[tuple[str, str], list[tuple[str, str, str]]] = {}
    for index, (cause, remedy, detail) in sorted(problems.items()):
        row = printable(paths[index] or "(root)"), format_type(leaves[index]), printable(detail)
        groups.setdefault((cause, remedy), []).append(row)
    lines = []
    for (cause, remedy), rows in groups.items():
        shown = rows[:most_rows]
        path_width, type_width = (max(len(row[column]) for row in shown) for column in (0, 1))
        lines.append(f"{len(rows):,} {'leaf' if len(rows) == 1 else 'leaves'} {cause}:")
        lines += [f"  {p:{path_width}}  {t:{type_width}}  {d}".rstrip() for p, t, d in shown]
        if len(rows) > len(shown):
            lines.append(f"  and {len(rows) - len(shown):,} more")
        lines.append(remedy)
    raise ValueError("\n".join(lines))
