"""The torch functions, methods and operators that a recording knows, by name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import torch_internals as internals
from ..graph import Traced
from . import distances, joins, layers, losses, norms, products, random, rearranging, reductions, views
from .arguments import CASTS, OF_VALUES, to
from .elementwise import clone, copy_into, emit, overwrite
from .fallback import ours_or_torchs


class Spelling(NamedTuple):
    add: Callable[..., Any]  # takes the function's own arguments, with `Traced` tensors
    passes_numbers: bool  # they are values; otherwise sizes or dimensions, which are part of the recording
    constants: tuple[int, ...] = ()  # the values that are not passed, since they have a cheaper form
    in_place: bool = False
    is_view: bool = False

    def writes(self, keywords: Sequence[tuple[str, Any]]) -> bool:
        """Whether a call with these patterns of keywords writes to its first argument."""
        return self.in_place or ("inplace", (bool, True)) in keywords


# PyTorch's functions are added as they are met.
KNOWN: dict[Callable[..., Any], Spelling] = {
    random.random_integers: Spelling(random.add_random_integers, True),
    random.checked: Spelling(random.add_checked, True),
    random.scaled_where: Spelling(partial(emit, "scaled_where"), True),
}
# Another library's `relu` is not PyTorch's.
_TORCHS_OWN = {
    id(value): value
    for owner in (torch, functional, torch.special, torch.linalg, *Tensor.__mro__)
    for value in list(vars(owner).values())
}


def name_of(func: Any) -> str:
    """For a property's getter or setter, that of the property."""
    name = getattr(func, "__name__", None) or repr(func)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[no-any-return]


def is_torchs_own(func: Any) -> bool:
    """Whether it is in `torch`, `torch.nn.functional`, `torch.special` or `torch.linalg`, or a tensor's method."""
    return id(func) in _TORCHS_OWN


def spelling_of(func: Any) -> Spelling | None:
    """`torch.add`, `Tensor.add_`, `Tensor.__iadd__` and `Tensor.__radd__` are all spellings of "add"."""
    name, is_getter = name_of(func), getattr(func, "__name__", "") == "__get__"
    if not is_torchs_own(func.__self__ if is_getter else func) and not internals.is_aten_operator(func):
        return None
    base = "where_method" if func is Tensor.where else "refilled" if name == "fill" else name.strip("_")
    in_place, reflected = name.endswith("_") and not name.startswith("_"), name.startswith("__r") and base != "rshift"
    if name.startswith("__i") and base[1:] in OF_VALUES:
        base, in_place = base[1:], True
    if reflected:
        base, reflected = ("reflected_div", False) if base in ("rdiv", "rtruediv") else (base[1:], True)
    if name == "__rmatmul__":
        return None
    if name == "copy_":
        return KNOWN.setdefault(func, Spelling(copy_into, True, in_place=True))
    if base in OF_VALUES:
        add = partial(_of_values, OF_VALUES[base], reflected, in_place)
        return KNOWN.setdefault(
            func,
            Spelling(
                add, base not in ("round", "special_round", "hardtanh"), (2, 3) if base == "pow" else (), in_place
            ),
        )
    if name in _LAYERS:
        return KNOWN.setdefault(func, Spelling(partial(ours_or_torchs, *_LAYERS[name], func), False))
    if in_place or name in ("__bool__", "__int__", "__float__") or not (base in _OF_SHAPES or base in views.VIEWS):
        return None
    return KNOWN.setdefault(
        func, Spelling(_OF_SHAPES.get(base) or partial(views.view, func), False, is_view=base in views.VIEWS)
    )


def _of_values(
    add: Callable[..., Traced], reflected: bool, in_place: bool, *args: Any, inplace: bool = False, **kwargs: Any
) -> Traced:
    kwargs = kwargs and {key: x for key, x in kwargs.items() if x is not None}
    result = add(*(args[::-1] if reflected else args), **kwargs)
    return overwrite(args[0], result) if in_place or inplace else result


# By the name of a torch function, method or operator, without its underscores.
_OF_SHAPES: dict[str, Callable[..., Any]] = {
    **{name: partial(to, dtype=dtype) for name, dtype in CASTS.items()},
    **dict.fromkeys(("cat", "concat", "concatenate"), joins.cat),
    "stack": joins.stack,
    "linear": products.linear,
    "matmul": products.matmul,
    "mm": products.mm,
    "gather": reductions.gather,
    "repeat_interleave": views.repeat_interleave,
    "detach": views.detach,
    "data": views.data,
    "clone": clone,
    "to": to,
    "type": lambda input, dtype: to(input, dtype),
}
# Each with the ATen operator whose autocast it follows.
_LAYERS: dict[str, tuple[Callable[..., Any], str]] = {
    "sum": (reductions.total, "sum"),
    "mean": (reductions.mean, "mean"),
    **{name: (partial(reductions.extremum, name), name) for name in ("amax", "amin")},
    **{name: (partial(reductions.max_or_min, name), name) for name in ("max", "min")},
    **{f"arg{name}": (partial(reductions.position, f"a{name}"), f"arg{name}") for name in ("max", "min")},
    "any": (partial(reductions.any_or_all, "amax"), "any"),
    "all": (partial(reductions.any_or_all, "amin"), "all"),
    **{name: (partial(reductions.spread, name), name) for name in ("var", "std", "var_mean", "std_mean")},
    **dict.fromkeys(("logsumexp", "special_logsumexp"), (reductions.logsumexp, "logsumexp")),
    "norm": (reductions.norm, "linalg_vector_norm"),
    "linalg_norm": (reductions.linalg_norm, "linalg_vector_norm"),
    "linalg_vector_norm": (reductions.vector_norm, "linalg_vector_norm"),
    "normalize": (reductions.normalize, "linalg_vector_norm"),
    **{
        prefix + name: (partial(reductions.softmax, name), f"{name}.int")
        for name in ("softmax", "log_softmax")
        for prefix in ("", "special_")
    },
    **{name: (getattr(norms, name), name) for name in ("rms_norm", "layer_norm", "group_norm")},
    **{name: (getattr(losses, name), "nll_loss") for name in ("nll_loss", "cross_entropy")},
    **{name: (getattr(rearranging, name), name) for name in ("repeat", "tile")},
    **{name: (partial(rearranging.triangle, keeps), name) for name, keeps in (("tril", "le"), ("triu", "ge"))},
    "softmin": (partial(layers.softmin, partial(reductions.softmax, "softmax")), "softmax.int"),
    **{name: (getattr(layers, name), name) for name in ("glu", "prelu", "batch_norm", "pad", "constant_pad_nd")},
    **{
        name: (getattr(distances, name), name)
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div")
    },
    **{name: (getattr(distances, name), name) for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits")},
}
_REREADING = {"exp", "exp2", "expm1", "sqrt", "rsqrt", "reciprocal", "tan", "tanh", "sigmoid", "expit", "hypot"}
_REREADING |= {"copysign", "softmax", "log_softmax", "softmin", "logsumexp", "std", "std_mean", "norm", "vector_norm"}


def rereads_its_result(name: str, args: Sequence[Any], is_in_place: bool) -> bool:
    """Whether PyTorch's backward of this call computes with the saved result, in a way that has a gradient."""
    base = name.strip("_").removeprefix("special_").removeprefix("linalg_")
    if base in ("pow", "ipow", "rpow"):  # for the exponent's gradient
        return base == "rpow" or not args[1:] or isinstance(args[1], Traced)
    return base in _REREADING or (is_in_place and base in ("elu", "selu", "celu"))
