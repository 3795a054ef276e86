"""Take a tree to its destinations: check every leaf, then send each by its best route."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from ._checks import jax_problem, numpy_problem
from ._leaves import Problem, PyTree, is_array, refuse
from ._relocate import relocate
from ._traced import Destination, constrain, copy_under, is_staged, is_transformed, settle
from ._upload import narrowed, upload

# From a tree's arrays (`None` for its other leaves) to their destinations, and any problems.
Planner = Callable[[list[Any]], tuple[list[Destination], dict[int, Problem]]]


def move(tree: PyTree, plan: Planner, independent: bool = True, overlap: bool = False) -> PyTree:
    """`tree`, with its arrays where `plan` says. For `overlap`, see `upload`."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf if type(leaf) is np.ndarray else _as_array(leaf) for leaf in leaves]
    destinations, problems = plan(arrays)
    on_host, on_device, traced = [], [], []
    for index, array in enumerate(arrays):
        problem = None
        if isinstance(array, np.ndarray):
            on_host.append(index)
            problem = numpy_problem(array)
        elif isinstance(array, jax.core.Tracer):
            traced.append(index)
        elif array is not None:
            on_device.append(index)
            problem = jax_problem(array, settle(destinations[index], array))
        if problem:
            problems.setdefault(index, problem)
    refuse(tree, problems)

    def send(indices: list[int], route: Callable[..., list[jax.Array]], option: bool) -> None:
        sources = [arrays[index] for index in indices]
        targets = [
            to if isinstance(to := destinations[index], Sharding) else settle(to, arrays[index])
            for index in indices
        ]
        for index, result in zip(indices, route(sources, targets, option), strict=True):
            leaves[index] = result

    def send_concrete() -> None:
        if on_device:  # First, as they do not wait.
            send(on_device, relocate, independent)
        if on_host:
            send(on_host, upload, overlap)

    if not is_transformed():
        send_concrete()
    elif is_staged():
        for index in on_host:  # A constant is read when it is compiled, so it needs a snapshot too.
            arrays[index] = np.array(arrays[index], narrowed(arrays[index].dtype))
        for index in on_host + on_device + traced:
            leaves[index] = constrain(arrays[index], destinations[index])
    else:
        with jax.core.eval_context():
            send_concrete()
        for index in traced:
            leaves[index] = copy_under(arrays[index], destinations[index])
    return jax.tree.unflatten(structure, leaves)


def _as_array(leaf: Any) -> Any:
    if not is_array(leaf):
        return None
    return leaf if isinstance(leaf, (jax.Array, np.ma.MaskedArray)) else np.asarray(leaf)
