"""Make a new size cheap: run a function once on symbolic sizes, and repeat only its arithmetic for others."""

from .replays import recall, replayed
from .tracing import gcd, opaque, pinned

__all__ = ["gcd", "opaque", "pinned", "recall", "replayed"]
