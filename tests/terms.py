"""For each element of a float64 reference, the size of the terms behind it, which is what rounding errors scale with.

The sum of 1 and -1 has terms of size 2. Nothing is pooled over a tensor, so a small element gets a small tolerance.
"""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from stridewise.runtime.operands import tensors_in

# These only move and add elements, so they do the same to sizes.
LINEAR = {"sum", "mean", "cat", "stack", "clone", "where", "_unsafe_view", "slice_backward", "select_backward"}
POINTWISE = {"copy", "_to_copy", "masked_fill", "floor_divide", "softplus_backward", "threshold_backward"}  # untagged
PRODUCTS = {"mm", "bmm", "addmm"}
# These subtract inside one operator. Each gives the terms that its own result is made of.
CANCELLING = {
    "sigmoid_backward": lambda g, y: g * y * (1 + y),
    "tanh_backward": lambda g, y: g * (1 + y * y),
    "silu_backward": lambda g, x: g * x.sigmoid() * (1 + x.abs() * (1 + x.sigmoid())),
    "gelu": lambda x: x * (1 + (x * math.sqrt(0.5)).erf().abs()) / 2,
    "gelu_backward": lambda g, x: g * (1 + (x * math.sqrt(0.5)).erf().abs()) / 2,
}
STEP = 2.0**-30


def is_double(x):
    return torch.is_tensor(x) and x.dtype == torch.float64


class Terms(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = WeakTensorKeyDictionary()

    def of(self, x):
        return self.sizes[x] if x in self.sizes else x.detach().abs() if is_double(x) else x

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        in_place = name.endswith("_")
        before = (args[0].clone(), *args[1:]) if in_place else args
        result = func(*args, **kwargs)
        if any(map(is_double, tensors_in(result))) and any(map(is_double, tensors_in(args))):
            pure = getattr(getattr(torch.ops.aten, name[:-1]), func._overloadname) if in_place else func
            sizes = self.propagated(pure, name.rstrip("_"), before, tree_map_only(torch.Tensor, self.of, args), kwargs)
            for y, size in zip(tensors_in(result), tensors_in(sizes), strict=True):
                self.sizes[y] = size
        return result

    def propagated(self, func, name, args, sizes, kwargs):
        if name in ("add", "sub", "rsub"):
            plain, scaled = (torch.as_tensor(x).double().abs() for x in (sizes[::-1] if name == "rsub" else sizes))
            return plain + scaled * abs(kwargs.get("alpha", 1))
        if name in LINEAR | PRODUCTS or func.is_view:
            return func(*sizes, **kwargs)
        result = func(*args, **kwargs)
        if name == "_softmax":  # the exponent's error is relative to the logit and to the maximum
            logits = sizes[0].nan_to_num(0, 0, 0)
            return result * (1 + logits + (result * logits).sum(args[1], keepdim=True))
        if name == "_softmax_backward_data":
            g, y = sizes[:2]
            return y * (g + (g * y).sum(args[2], keepdim=True))
        if "empty" in name:  # whatever the memory held is no term
            return torch.zeros_like(result)
        if name.endswith(("_like", "_zeros")) or name == "fill":
            return result.abs()
        assert torch.Tag.pointwise in func.tags or name in POINTWISE, f"no rule for {func}"
        total = (CANCELLING[name](*args[:2]) if name in CANCELLING else result).abs()
        for place, x in enumerate(args):
            if is_double(x):  # to first order, as far as its own terms can move it
                up, down = (
                    func(*args[:place], x + s * sizes[place], *args[place + 1 :], **kwargs) for s in (STEP, -STEP)
                )
                # The lesser side, since a jump is no rounding error.
                total = total + (torch.minimum((up - result).abs(), (down - result).abs()) / STEP).nan_to_num(0, 0, 0)
        return total
