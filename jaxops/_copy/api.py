"""The public copies. They differ only in where they send each leaf."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from .._jax.compat import is_tracer
from .._jax.tracing import is_staged, is_transformed
from .._placement import (
    DEVICE_MEMORY,
    PINNED_MEMORY,
    Target,
    describe_sharding,
    is_pinned,
    resolve,
    sharding_problem,
    to_sharding,
    with_memory,
)
from .._report import LARGE
from .._text.warn import warn_once
from .._text.wording import byte_size, some_paths
from .._tree import Problem, PyTree, every_path, gpu_of, is_foreign, leaf_paths, opened
from .routes import Planner, copy_tree
from .transforms import Destination, resolve_destination, sharding_under


def copy(tree: PyTree, to: Target | None = None) -> PyTree:
    """An independent, committed copy of each array in `tree`. Other leaves pass through.

    Once the call returns, the source may be overwritten, donated or deleted. The call waits only
    for its source or for a free staging buffer. 64-bit input narrows as JAX's setting says.
    Other arrays keep their bits, also if they are strided, big-endian or typed PRNG keys.

    It is pure. Under `grad` the gradient returns to where the source was, and under `vmap` a spec
    describes one example. Under `jit` and `scan` a placement is honoured or refused, never ignored,
    but commitment and the gradient's placement are left to the compiler. There, a spec that splits
    one axis along Explicit and Auto mesh axes must name the Explicit ones first.

    A shared NNX variable, module or `Rngs` is copied once, and stays shared. Its entries in a tree
    of placements must agree. Any other array that is at two paths gets two copies, so that each can
    be donated.

    Each shard goes straight to its device, and a CUDA tensor or a CuPy array does not pass through
    the host. There are two exceptions. A copy that changes both the split and the devices, or their
    order, briefly puts the whole array on each source device. Integers of under 4 bits change their
    split on the host.

    Under `jax.distributed`, a copy of local arrays to a sharding that spans processes is a
    collective, as `jax.device_put` is: all must make it, and it refuses values that differ.

    Copies are safe from several threads, after Ctrl-C and at exit. Rarely, Ctrl-C fixes a JAX
    setting at its present value for that thread, which then ignores `jax.config.update` of it. A
    block such as `with jax.enable_x64(True)` still works.

    Args:
        tree: Any pytree, `Mapping`, dataclass, namespace or deque. A dataclass's `__post_init__`
            does not run again. A mapping comes back as a dict if its own type cannot be built from
            one. An array is JAX's, NumPy's, a dense torch tensor, or anything with `__array__`, a
            shape and a dtype. The call waits for the copy of another library's array on a GPU.
        to: A placement, a tree of them or a prefix of one, or a `Policy`. `None` is where each
            leaf already is or, for a leaf on the host, the default placement. In a tree of
            placements, entries are matched by key, and a missing or stray entry is an error. `None`
            there leaves a committed array where it is, and otherwise means the default placement.
            Under `jax.set_mesh`, an uncommitted array counts as being on the mesh.

    Raises:
        ValueError: Lists every leaf that cannot be copied, such as for an absent device, a shape
            that does not divide, a number that does not fit, a masked or deleted array, a dtype
            that JAX lacks, or arrays hidden in an object. Nothing has been moved.

    Examples:
        >>> source = np.arange(3)
        >>> result = jaxops.copy(source, "cpu")
        >>> source[:] = 0
        >>> result
        Array([0, 1, 2], dtype=int32)
    """
    return copy_tree(tree, _all_to(None) if to is None else functools.partial(resolve, to))


def copy_to_device(tree: PyTree, to: Target | None = None) -> PyTree:
    """`copy`, by default to the default placement. A pinned leaf returns to its own devices.

    The default placement is all of the mesh of `jax.set_mesh` or, without one, JAX's default
    device. So a split leaf is gathered, with one warning if it has 1 MiB or more. Under `jit`,
    `grad` and `vmap`, a leaf that is not pinned stays where it is.

    Examples:
        >>> jaxops.copy_to_device({"x": np.ones(2), "name": "batch"})
        {'name': 'batch', 'x': Array([1., 1.], dtype=float32)}
    """
    if to is not None:
        return copy(tree, to)
    if is_transformed():
        return copy_tree(tree, _all_to(DEVICE_MEMORY))
    return copy_tree(tree, _plan_default)


def copy_to_host(tree: PyTree) -> PyTree:
    """`copy` to the pinned host memory of each leaf's devices: the fastest way off a GPU.

    It waits only for a tree of over 1 GiB. `np.asarray` of an unsplit result is a read-only view,
    which costs nothing more but keeps the result from being donated. Pinned memory is scarce and
    slow to get, so drop results soon; to keep them, use `to_numpy`.

    Examples:
        >>> np.asarray(jaxops.copy_to_host(jnp.arange(3)))
        array([0, 1, 2], dtype=int32)
    """
    return copy_tree(tree, _all_to(PINNED_MEMORY))


def copy_like(tree: PyTree, like: PyTree) -> PyTree:
    """`copy` to where `like` is.

    Args:
        tree: As for `copy`.
        like: One array, or a tree with the same paths. Only its placement counts, so it may be
            deleted, or abstract with a sharding. A NumPy array is on the CPU.

    Raises:
        TypeError: Under `jit` or `scan`, if `like` is traced and its mesh is not Explicit.

    Examples:
        >>> weights = jaxops.copy(np.ones(3), "cpu")
        >>> jaxops.copy_like(np.zeros(5), weights).devices() == weights.devices()
        True
    """
    return copy_tree(tree, functools.partial(_plan_like, opened(like)))


def place(tree: PyTree, to: Target) -> PyTree:
    """`tree` at `to`, committed. JAX leaves that are already there are not copied.

    Other arrays are snapshots, as from `copy`. A JAX leaf may share its source's memory, so
    donating the result may delete the source.

    Examples:
        >>> weights = jaxops.place(np.ones(3), "cpu")
        >>> jaxops.place(weights, "cpu") is weights
        True
    """
    return copy_tree(tree, functools.partial(resolve, to), independent=False)


def _all_to(destination: Destination) -> Planner:
    return lambda _, arrays: ([destination] * len(arrays), {})


def _plan_default(tree: PyTree, arrays: list[Any]) -> tuple[list[Destination], dict[int, Problem]]:
    default = to_sharding(None)
    destinations: list[Destination] = [default] * len(arrays)
    gathered = []
    for index, array in enumerate(arrays):
        if array is None or isinstance(array, np.ndarray):
            continue
        if is_pinned(array):
            destinations[index] = DEVICE_MEMORY
        elif not array.sharding.is_fully_replicated and array.nbytes >= LARGE:
            gathered.append(index)
    if gathered:
        paths = leaf_paths(tree)
        warn_once(
            f"copy_to_device gathers {some_paths([paths[i] or 'the array' for i in gathered])} "
            f"({byte_size(sum(arrays[i].nbytes for i in gathered))}, now split) to "
            f"{describe_sharding(default)}. Use jaxops.copy(tree) to keep the split, or name the "
            "placement with to= if you mean to gather."
        )
    return destinations, {}


def _plan_like(
    like: PyTree, tree: PyTree, arrays: list[Any]
) -> tuple[list[Destination], dict[int, Problem]]:
    structure: Any
    models, structure = jax.tree.flatten(like)
    if jax.tree_util.treedef_is_leaf(structure) and models:
        models *= len(arrays)
    elif structure != jax.tree.structure(tree):
        models = _by_path(tree, like)
    destinations: list[Destination] = [None] * len(arrays)
    problems = {}
    for index, (array, model) in enumerate(zip(arrays, models, strict=True)):
        if array is None:
            continue
        if (sharding := _sharding_like(model)) is None:
            raise TypeError(
                f"like gives no placement for {leaf_paths(tree)[index] or 'the array'}: it must be "
                "an array, or have a sharding. If it is traced under jit or scan, it must be on "
                "an Explicit mesh. Name the placement instead, as in copy(tree, sharding)."
            )
        destinations[index] = sharding = _trim(sharding, array.ndim)
        if problem := sharding_problem(array.shape, sharding):
            problems[index] = problem
    return destinations, problems


def _by_path(tree: PyTree, like: PyTree) -> list[Any]:
    """The leaves of `like` in the order of `tree`, whose containers may be of other types."""
    paths = every_path(tree)
    models = dict(zip(leaf_paths(like), jax.tree.leaves(like), strict=True))
    known = [path for group in paths for path in group]
    differing = [group[0] for group in paths if models.keys().isdisjoint(group)]
    differing = sorted({*differing, *(models.keys() - known)})
    if differing or len(set(known)) < len(known):
        raise ValueError(
            f"like differs from the tree in {some_paths(differing) if differing else 'its keys'}. "
            "Give one array, or a tree with the same paths."
        )
    return [next(models[path] for path in group if path in models) for group in paths]


def _sharding_like(model: Any) -> Sharding | None:
    if isinstance(model, (np.ndarray, np.generic)):
        return to_sharding("cpu")
    if is_foreign(model):
        return to_sharding(gpu_of(model) or "cpu")
    if not isinstance(model, jax.Array):
        sharding = getattr(model, "sharding", None)
        return None if sharding is None else to_sharding(sharding)
    if not is_tracer(model):
        return resolve_destination(None, model)
    if not is_staged():
        return sharding_under(model)
    sharding = jax.typeof(model).sharding
    if sharding.mesh.empty or not sharding.mesh.are_all_axes_explicit:
        return None
    return with_memory(sharding, PINNED_MEMORY) if is_pinned(model) else sharding


def _trim(sharding: Sharding, ndim: int) -> Sharding:
    """`sharding` without trailing `None`s, so that P("data", None) serves one axis too."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = tuple(sharding.spec)
    is_padded = len(spec) > ndim and not any(spec[ndim:])
    return sharding.update(spec=PartitionSpec(*spec[:ndim])) if is_padded else sharding
