"""Memory-bound PyTorch operations as Triton kernels that touch each byte once, forward and backward.

The names below and those in `stridewise.nn` are the public API. Submodules are internal.
"""

from . import nn
from .backends import backend
from .dynamo.registration import register as _register
from .fusion.fuse import fuse
from .models.acceleration import accelerate
from .models.compilation import compile
from .models.explanation import explain
from .ops.activations import sigmoid, sigmoid_, tanh, tanh_
from .ops.binary import (
    add,
    add_,
    atan2,
    atan2_,
    div,
    div_,
    floor_divide,
    floor_divide_,
    fmax,
    fmin,
    fmod,
    fmod_,
    heaviside,
    heaviside_,
    maximum,
    minimum,
    mul,
    mul_,
    pow,
    pow_,
    remainder,
    remainder_,
    rsub,
    sub,
    sub_,
)
from .ops.gates import glu, gru_gates, lstm_gates
from .ops.linear import linear
from .ops.losses import cross_entropy, linear_cross_entropy
from .ops.norms import layer_norm, rms_norm
from .ops.slices import activate_slices, activate_slices_
from .ops.softmax import log_softmax, softmax

__version__ = "0.2.0"

_register()

logistic = sigmoid
logistic_ = sigmoid_

__all__ = [
    "accelerate",
    "activate_slices",
    "activate_slices_",
    "add",
    "add_",
    "atan2",
    "atan2_",
    "backend",
    "compile",
    "cross_entropy",
    "div",
    "div_",
    "explain",
    "floor_divide",
    "floor_divide_",
    "fmax",
    "fmin",
    "fmod",
    "fmod_",
    "fuse",
    "glu",
    "gru_gates",
    "heaviside",
    "heaviside_",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "logistic",
    "logistic_",
    "lstm_gates",
    "maximum",
    "minimum",
    "mul",
    "mul_",
    "nn",
    "pow",
    "pow_",
    "remainder",
    "remainder_",
    "rms_norm",
    "rsub",
    "sigmoid",
    "sigmoid_",
    "softmax",
    "sub",
    "sub_",
    "tanh",
    "tanh_",
]
