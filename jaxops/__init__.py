"""Put JAX arrays where you say, move them at link speed, and find the line that undoes it."""

from ._copy import copy, copy_like, copy_to_device, copy_to_host, place, to_numpy
from ._counter import IterationCounter
from ._pinned import pinned_empty, release_pinned, set_pinned_limit
from ._placement import pinned
from ._policy import Policy
from ._weight_scale import weight_scale, with_weight_scale
from ._weight_scale_apply import apply_weight_scale

__all__ = [
    "IterationCounter",
    "Policy",
    "apply_weight_scale",
    "copy",
    "copy_like",
    "copy_to_device",
    "copy_to_host",
    "pinned",
    "pinned_empty",
    "place",
    "release_pinned",
    "set_pinned_limit",
    "to_numpy",
    "weight_scale",
    "with_weight_scale",
]
