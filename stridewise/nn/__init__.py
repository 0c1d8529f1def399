"""Modules whose state dicts load into their `torch.nn` namesakes, and back."""

from .cells import GRUCell, LSTMCell
from .layers import Linear, SliceActivation
from .norms import LayerNorm, RMSNorm

__all__ = ["GRUCell", "LSTMCell", "LayerNorm", "Linear", "RMSNorm", "SliceActivation"]
