"""Moves bytes between the host and a device, at the speed of the link."""

from .blocks import cut, is_byte_aligned, partition, view
from .cuda import is_cpu
from .downloads import download, read_into
from .fill import copied_quickly, surely_fits_int32
from .loans import require_host_memory
from .numpy_copies import download_in_place, download_key
from .own_pinned import has_host_views, host_views, new_pinned, owned_bytes, require_room_for
from .packing import pack_without_waiting, split_bundle
from .pinned import pinned_empty, release_pinned, set_pinned_limit
from .programs import bits, call
from .sinks import LazySink
from .sources import Cast, Extent, LazyArray
from .threads import TaskGroup
from .to_pinned import pin_array
from .uploads import Group, canonical_dtype, upload

__all__ = [
    "Cast",
    "Extent",
    "Group",
    "LazyArray",
    "LazySink",
    "TaskGroup",
    "bits",
    "call",
    "canonical_dtype",
    "copied_quickly",
    "cut",
    "download",
    "download_in_place",
    "download_key",
    "has_host_views",
    "host_views",
    "is_byte_aligned",
    "is_cpu",
    "new_pinned",
    "owned_bytes",
    "pack_without_waiting",
    "partition",
    "pin_array",
    "pinned_empty",
    "read_into",
    "release_pinned",
    "require_host_memory",
    "require_room_for",
    "set_pinned_limit",
    "split_bundle",
    "surely_fits_int32",
    "upload",
    "view",
]
