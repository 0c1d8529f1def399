"""Make a new size cheap: run a function of sizes once on stand-ins, and repeat only its arithmetic for other sizes."""

from .replays import recall, replayed
from .tracing import gcd, opaque, pinned

__all__ = ["gcd", "opaque", "pinned", "recall", "replayed"]
