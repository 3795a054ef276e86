"""An executor's mesh, whose axes are all Auto, and placements carried over to it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from .._placement import (
    Placement,
    Policy,
    Target,
    ambient_mesh,
    flatten_placements,
    placements_in,
    to_sharding,
)
from .._tree import unwrapped
from .entries import quoted


def choose_mesh(mesh: Mesh | None, policy: Target | None, has_batch_axes: bool) -> Mesh:
    """`mesh`, or else the policy's, the ambient one, or all devices along "data"."""
    if mesh is None:
        mesh = _mesh_of(policy) or _ambient_if_meant(policy, has_batch_axes)
    if mesh is None:
        default: Any = next(iter(to_sharding(None).device_set))
        devices = sorted(jax.devices(default.platform), key=lambda device: device.process_index)
        return Mesh(np.array(devices), ("data",))
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}. "
            'Make one with Mesh(devices, "data").'
        )
    return _with_auto_axes(mesh)


def _ambient_if_meant(policy: Target | None, has_batch_axes: bool) -> Any:
    """A step or policy may count on the axis "data", so a mesh without it must be asked for."""
    mesh = ambient_mesh()
    if mesh is None or has_batch_axes or "data" in mesh.axis_names:
        return mesh
    specs = [tuple(spec) for spec in placements_in(policy) if isinstance(spec, PartitionSpec)]
    named = jax.tree.leaves(specs)
    return None if set(named).isdisjoint(mesh.axis_names) else mesh


def _mesh_of(policy: Target | None) -> Any:
    if isinstance(policy, Policy):
        return policy.mesh
    if isinstance(policy, Placement | None):
        return None
    entries, _ = flatten_placements(policy)
    return next((to.mesh for _, to in entries if isinstance(to, NamedSharding)), None)


def _with_auto_axes(mesh: Any) -> Mesh:
    """Only Auto axes allow rows that do not divide."""
    return Mesh(mesh.devices, mesh.axis_names)


def row_sharding(mesh: Mesh, batch_axes: str | Sequence[str] | None) -> NamedSharding:
    """Rows split along `batch_axes`, or else along "data" or the first axis."""
    if batch_axes is None:
        batch_axes = "data" if "data" in mesh.axis_names else mesh.axis_names[:1]
    axes = (batch_axes,) if isinstance(batch_axes, str) else tuple(batch_axes)
    if not set(axes) <= set(mesh.axis_names) or len(set(axes)) < len(axes):
        raise ValueError(
            f"batch_axes is {batch_axes!r}, but the mesh has {quoted(mesh.axis_names)}. "
            "Name some of those, each once."
        )
    return NamedSharding(mesh, PartitionSpec(axes or None))


def policy_on(mesh: Mesh, policy: Target | None) -> Target:
    """`policy` as a `Policy` or a tree of shardings, in which a spec refers to `mesh`."""
    if isinstance(policy, Policy):
        return dataclasses.replace(policy, mesh=mesh)
    if isinstance(policy, Placement | None):
        return Policy(default=policy, mesh=mesh)

    def on_mesh(placement: Placement | None) -> Sharding:
        # A tree of a model's own shardings has one device for what nobody placed, such as a count.
        if isinstance(placement, Sharding) and placement.num_devices == 1:
            return NamedSharding(mesh, PartitionSpec(), memory_kind=placement.memory_kind)
        return to_sharding(placement, mesh)

    entries, structure = flatten_placements(policy)
    return unwrapped(structure.unflatten(on_mesh(placement) for _, placement in entries))


def sharding_on(mesh: Mesh, sharding: Sharding) -> NamedSharding | None:
    """The same placement on `mesh`, or `None` if it has other devices or axes."""
    if isinstance(sharding, NamedSharding) and _with_auto_axes(sharding.mesh) == mesh:
        return sharding.update(mesh=mesh)
    if sharding.is_fully_replicated and sharding.device_set == set(mesh.devices.flat):
        return NamedSharding(mesh, PartitionSpec(), memory_kind=sharding.memory_kind)
    return None
