"""Put JAX arrays where you say, move them at link speed, and find the line that undoes it."""

from ._placement import pinned
from ._policy import Policy

__all__ = [
    "Policy",
    "pinned",
]
