"""Put JAX arrays where you say, move them at link speed, and find the line that undoes it."""

from ._audit import audit, checked
from ._copy import copy, copy_like, copy_to_device, copy_to_host, place, to_numpy
from ._counter import IterationCounter
from ._describe import TensorInfo, describe, validate
from ._executor import ParallelExecutor
from ._feedable import feedable
from ._pinned import pinned_empty, release_pinned, set_pinned_limit
from ._placement import pinned
from ._policy import Policy
from ._prefetch import prefetch
from ._report import Finding, Report
from ._weight_scale import weight_scale, with_weight_scale
from ._weight_scale_apply import apply_weight_scale

__all__ = [
    "Finding",
    "IterationCounter",
    "ParallelExecutor",
    "Policy",
    "Report",
    "TensorInfo",
    "apply_weight_scale",
    "audit",
    "checked",
    "copy",
    "copy_like",
    "copy_to_device",
    "copy_to_host",
    "describe",
    "feedable",
    "pinned",
    "pinned_empty",
    "place",
    "prefetch",
    "release_pinned",
    "set_pinned_limit",
    "to_numpy",
    "validate",
    "weight_scale",
    "with_weight_scale",
]
