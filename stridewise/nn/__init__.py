"""Modules whose state dicts load into their `torch.nn` namesakes, and back."""

from .cells import GRUCell, LSTMCell
from .layers import Linear, SliceActivation

__all__ = ["GRUCell", "LSTMCell", "Linear", "SliceActivation"]
