"""Fine-tune models that are larger than your GPU in JAX, and put arrays where you say."""

from ._audit import audit
from ._copy import copy, copy_like, copy_to_device, copy_to_host, place, to_numpy, to_numpy_async
from ._executor import ParallelExecutor, feedable
from ._feed import Prefetcher, prefetch
from ._files import Stored, load, save
from ._offload import offload
from ._old_paths import restore_old_paths as _restore_old_paths
from ._placement import Pinned, Placement, Policy, pinned
from ._report import (
    Collective,
    Description,
    Finding,
    Memory,
    Report,
    TensorInfo,
    Timing,
    describe,
    validate,
)
from ._stream import stream
from ._text.table import Table
from ._transfer import pinned_empty, release_pinned, set_pinned_limit
from ._watch import Watched, checked, watch
from ._weight_scale import (
    Iteration,
    IterationCounter,
    WeightScaleState,
    apply_weight_scale,
    weight_scale,
    with_weight_scale,
)

__version__ = "0.3.0"
__all__ = [
    "Collective",
    "Description",
    "Finding",
    "Iteration",
    "IterationCounter",
    "Memory",
    "ParallelExecutor",
    "Pinned",
    "Placement",
    "Policy",
    "Prefetcher",
    "Report",
    "Stored",
    "Table",
    "TensorInfo",
    "Timing",
    "Watched",
    "WeightScaleState",
    "apply_weight_scale",
    "audit",
    "checked",
    "copy",
    "copy_like",
    "copy_to_device",
    "copy_to_host",
    "describe",
    "feedable",
    "load",
    "offload",
    "pinned",
    "pinned_empty",
    "place",
    "prefetch",
    "release_pinned",
    "save",
    "set_pinned_limit",
    "stream",
    "to_numpy",
    "to_numpy_async",
    "validate",
    "watch",
    "weight_scale",
    "with_weight_scale",
]

# A pickle names the module of a class or function. This name stays, wherever its file moves.
for _name in __all__:
    if _name != "Placement":  # A union of types.
        globals()[_name].__module__ = __name__

_restore_old_paths()
