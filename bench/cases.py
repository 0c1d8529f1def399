"""What is measured: layouts named for where they occur, each at any size."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

import stridewise as sw

Function = Callable[..., Any]
Draw = Callable[..., Tensor]  # (*shape, dtype=the row's)
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_ZEROS = WeakTensorKeyDictionary()  # made once for each input, outside the timed calls
_OPTIMIZERS = WeakTensorKeyDictionary()  # likewise
_EPS = 1e-6
_GATES = ["sigmoid", "sigmoid", "tanh", "sigmoid"]


class Case(NamedTuple):
    group: str
    ours: Function
    eager: Function
    inputs: Callable[[Draw, int], list[Tensor]]  # given the elements of one full-size tensor
    passes: float  # over such a tensor in the forward, to turn a size in bytes into elements
    peer: tuple[str, Function] | None = None
    trained: int | None = None  # how many of the inputs, from the first, get a gradient; all by default
    eager_is_countable: bool = True  # not where a GPU runs one kernel for what is several operators elsewhere
    is_random: bool = False  # so that implementations can agree only in the size of their results
    # The peer finds the gradient in its forward, and waits for the GPU, so that no CUDA graph can capture it.
    peer_is_joint: bool = False


def _fit(count: int, *inner: int) -> tuple[int, ...]:
    """A shape of about `count` elements. Small counts halve the longest inner size until it fits."""
    sizes = list(inner)
    while math.prod(sizes) > count:
        sizes[sizes.index(max(sizes))] = -(-max(sizes) // 2)
    outer = count // math.prod(sizes)
    return (outer - outer % 16 if outer > 256 else outer, *sizes)  # round, as batch sizes are


def _broadcast(op: str, inner: tuple[int, ...], kept: str, **small: Any) -> Case:
    """`kept` has a 1 for each dimension that the second operand shares with the first."""

    def inputs(draw: Draw, count: int) -> list[Tensor]:
        shape = _fit(count, *inner)
        return [draw(*shape), draw(*(n if keep == "1" else 1 for n, keep in zip(shape, kept, strict=True)), **small)]

    return Case("broadcast", getattr(sw, op), getattr(torch, op), inputs, 3 if small else 2)


def _pair(group: str, inputs: Callable[..., list[Tensor]], passes: float, *inner: int) -> Case:
    return Case(group, sw.mul, torch.mul, lambda draw, count: inputs(draw, *_fit(count, *inner)), passes)


def _widths(*factors: int, width: int = 1024) -> Callable[[Draw, int], list[Tensor]]:
    def inputs(draw: Draw, count: int) -> list[Tensor]:
        rows, columns = _fit(count, width)
        return [draw(rows, columns * factor) if factor else draw(columns) for factor in factors]

    return inputs


def _slices(names: list[str], shape: Callable[[int], tuple[int, ...]], dim: int = -1) -> Case:
    def eager(x: Tensor) -> Tensor:
        parts = zip(names, x.chunk(len(names), dim), strict=True)
        return torch.cat([getattr(torch, name)(part) for name, part in parts], dim)

    def ours(x: Tensor) -> Tensor:
        return sw.activate_slices(x, names, dim, len(names))

    return Case("slices", ours, eager, lambda draw, count: [draw(*shape(count))], 2)


def _fused(function: Function, inputs: Any, passes: float, peer: tuple[str, Function] | None = None) -> Case:
    return Case("fused", sw.fuse(function), function, inputs, passes, peer)


def lstm(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, forget, candidate, emit = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def gru(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> Tensor:
    a, b = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return new + (a[1] + b[1]).sigmoid() * (h - new)


def swiglu(gate: Tensor, value: Tensor) -> Tensor:
    return functional.silu(gate) * value


def dynamic_tanh(x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor) -> Tensor:
    return torch.tanh(alpha * x) * weight + bias


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * (1 + scale) + shift


def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    wide = total.float() if total.dtype != torch.float64 else total
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + _EPS).rsqrt()).to(x.dtype), total


def _add_and_norm_cloned(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The clone lets `fuse` give both results from one pass. It would cost the peers another."""
    normed, total = add_and_norm(*inputs)
    return normed, total.clone()


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half = q.shape[-1] // 2
    return tuple(x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None] for x in (q, k))


def drop_add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(functional.dropout(x, 0.1) + residual, x.shape[-1:], weight, bias)


def adamw(p: Tensor, mean: Tensor, square: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """The first step of `torch.optim.AdamW`, with its defaults."""
    p.mul_(1 - 1e-3 * 1e-2)
    mean.lerp_(grad, 1 - 0.9)
    square.mul_(0.999).addcmul_(grad, grad, value=1 - 0.999)
    p.addcdiv_(mean, (square.sqrt() / (1 - 0.999) ** 0.5).add_(1e-8), value=-1e-3 / (1 - 0.9))
    return p, mean, square


def _builtin_adamw(p: Tensor, mean: Tensor, square: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    if p not in _OPTIMIZERS:
        _OPTIMIZERS.clear()  # each refers to its own key
        optimizer = _OPTIMIZERS[p] = torch.optim.AdamW([p], fused=True, capturable=p.is_cuda)
        optimizer.state[p] = {"step": torch.zeros((), device=p.device), "exp_avg": mean, "exp_avg_sq": square}
        p.grad = grad
    _OPTIMIZERS[p].step()
    return p, mean, square


def _heads(draw: Draw, count: int) -> list[Tensor]:
    """Queries with four times the keys' heads, and angles whose two halves are equal, as in Llama."""
    batch, tokens, heads, half = _fit(count // 8, 1024, 8, 64)
    q, k = (draw(batch, tokens, heads * factor, 2 * half).transpose(1, 2) for factor in (4, 1))
    return [q, k, *(draw(1, tokens, half).repeat(1, 1, 2) for _ in range(2))]


def _norm(name: str, width: int, parameters: int, peer: tuple[str, Function]) -> Case:
    def calling(library: Any) -> Function:
        return lambda x, *given: getattr(library, name)(x, x.shape[-1:], *given, eps=_EPS)

    inputs = _widths(1, *[0] * parameters, width=width)
    return Case("rows", calling(sw), calling(functional), inputs, 2, peer, eager_is_countable=name != "rms_norm")


def _cross_entropy(classes: int) -> Case:
    def inputs(draw: Draw, count: int) -> list[Tensor]:
        logits = draw(*_fit(count, classes))
        return [logits, torch.arange(len(logits), device=logits.device) * 7919 % logits.shape[1]]

    name, liger = _liger("cross_entropy", "LigerCrossEntropyFunction", 0, 1, then=(None,))
    peer = name, lambda *given: liger(*given)[0]
    return Case("rows", sw.cross_entropy, functional.cross_entropy, inputs, 1, peer, trained=1, peer_is_joint=True)


def _builtin_lstm(gates: Tensor, cell: Tensor) -> Any:
    # It adds two sets of gates. Zeros of stride 0 would send it down its slow indexing path, so they are dense.
    if gates not in _ZEROS:
        _ZEROS[gates] = torch.zeros_like(gates)
    return torch.ops.aten._thnn_fused_lstm_cell(gates, _ZEROS[gates], cell)[:2]


def _liger(module: str, name: str, *order: int, then: tuple[Any, ...] = ()) -> tuple[str, Function]:
    def call(*inputs: Tensor) -> Any:
        function = getattr(__import__(f"liger_kernel.ops.{module}", fromlist=[name]), name)
        return function.apply(*(inputs[place] for place in order), *then)

    return "Liger", call


def _with_small(full: tuple[int, ...], *small: Callable[..., tuple[int, ...]]) -> Callable[[Draw, int], list[Tensor]]:
    return lambda draw, count: [draw(*_fit(count, *full)), *(draw(*shape(*_fit(count, *full))) for shape in small)]


_SWIGLU = _liger("swiglu", "LigerSiLUMulFunction", 0, 1)
_RMS_NORM = _liger("rms_norm", "LigerRMSNormFunction", 0, 1, then=(_EPS,))
CASES = {
    "same shape (mul)": Case("dense", sw.mul, torch.mul, _widths(1, 1), 3),
    "tanh": Case("dense", sw.tanh, torch.tanh, _widths(1), 2),
    "bias (add)": _broadcast("add", (4096,), "01"),
    "LayerScale (mul)": _broadcast("mul", (4096,), "01"),
    "per-feature divisor (div)": _broadcast("div", (4096,), "01"),
    "row normalizer (div)": _broadcast("div", (4096,), "10"),
    "row floor (maximum)": _broadcast("maximum", (4096,), "01"),
    "NCHW channel (mul)": _broadcast("mul", (64, 56, 56), "0100"),
    "7x7 channel (mul)": _broadcast("mul", (512, 7, 7), "0100"),
    "per-sample gate (mul)": _broadcast("mul", (256, 1024), "101"),
    "attention mask (add)": _broadcast("add", (8, 512, 512), "1001"),
    "learned scalar (mul)": _broadcast("mul", (4096,), "00"),
    "width 1000 (mul)": _broadcast("mul", (1000,), "01"),
    "width 1001 (mul)": _broadcast("mul", (1001,), "01"),
    "RGB, width 3 (mul)": _broadcast("mul", (3,), "01"),
    "odd-width normalizer (div)": _broadcast("div", (1001,), "10"),
    "fp32 weight (mul)": _broadcast("mul", (4096,), "01", dtype=torch.float32),
    "channels_last (mul)": _pair(
        "broadcast", lambda draw, n, h, w, c: [draw(n, h, w, c).permute(0, 3, 1, 2), draw(c, 1, 1)], 2, 56, 56, 64
    ),
    "outer product (mul)": _pair("broadcast", lambda draw, m, n: [draw(m, 1), draw(1, n)], 1, 4096),
    "transposed (mul)": _pair("strided", lambda draw, m, n: [draw(m, n), draw(n, m).T], 3, 3072),
    "two halves (mul)": _pair("strided", lambda draw, m, n: list(draw(m, 2 * n).chunk(2, 1)), 3, 1024),
    "stacked slices": _slices(_GATES[:3], lambda count: (3, *_fit(count // 3, 512)), 0),
    "gate-block slices": _slices(_GATES, lambda count: _fit(count, 4096)),
    "interleaved slices": _slices(_GATES[:3], lambda count: (count // 3, 3)),
    "LSTM gates": Case("gates", sw.lstm_gates, lstm, _widths(4, 1), 7, ("built-in cell", _builtin_lstm)),
    "GRU gates": Case(
        "gates",
        sw.gru_gates,
        gru,
        _widths(3, 3, 1),
        8,
        ("built-in cell", lambda *t: torch.ops.aten._thnn_fused_gru_cell(*t)[0]),
    ),
    "GLU": Case("fused", sw.glu, functional.glu, _widths(2), 3),
    "SwiGLU": _fused(swiglu, _widths(1, 1, width=4096), 3, _SWIGLU),
    "SwiGLU, width 1000": _fused(swiglu, _widths(1, 1, width=1000), 3, _SWIGLU),
    "DyT": _fused(
        dynamic_tanh,
        lambda draw, count: [*_widths(1, 0, 0, width=4096)(draw, count), draw(1)],
        2,
        _liger("dyt", "LigerDyTFunction", 0, 3, 1, 2),
    ),
    "modulate": _fused(modulate, _with_small((256, 1024), *[lambda b, t, d: (b, 1, d)] * 2), 2),
    "softmax": Case(
        "softmax",
        sw.softmax,
        lambda x: x.softmax(-1),
        _widths(1, width=4096),
        2,
        _liger("softmax", "LigerSoftmaxFunction", 0),
    ),
    "attention softmax": Case(
        "softmax",
        lambda x, mask: sw.softmax(x, scale=0.125, mask=mask.detach()),
        lambda x, mask: (x * 0.125 + mask.detach()).softmax(-1),
        _with_small((8, 512, 512), lambda b, h, q, k: (b, 1, 1, k)),
        2,
    ),
    "log-softmax": Case("softmax", sw.log_softmax, lambda x: x.log_softmax(-1), _widths(1, width=32000), 2),
    "RMSNorm": _norm("rms_norm", 4096, 1, _RMS_NORM),
    "RMSNorm of heads": _norm("rms_norm", 128, 1, _RMS_NORM),
    "LayerNorm": _norm("layer_norm", 768, 2, _liger("layer_norm", "LigerLayerNormFunction", 0, 1, 2, then=(_EPS,))),
    "add and RMSNorm": _fused(
        add_and_norm,
        _widths(1, 1, 0, width=4096),
        4,
        _liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", 0, 1, 2, then=(_EPS,)),
    )._replace(ours=sw.fuse(_add_and_norm_cloned)),
    "dropout, add and LayerNorm": _fused(drop_add_norm, _widths(1, 1, 0, 0), 3)._replace(
        is_random=True, eager_is_countable=False
    ),
    "AdamW": _fused(adamw, _widths(1, 1, 1, 1), 7, ("fused optimizer", _builtin_adamw))._replace(trained=0),
    "cross-entropy, 32000 classes": _cross_entropy(32000),
    "cross-entropy, 50257 classes": _cross_entropy(50257),
    "rotary": _fused(rotary, _heads, 2.5, _liger("rope", "LigerRopeFunction", 0, 1, 2, 3))._replace(trained=2),
}


def seeded(device: torch.device | str, seed: int) -> torch.Generator | None:
    """Not the default generator, which a failed graph capture can leave unusable."""
    return None if str(device) == "meta" else torch.Generator(device).manual_seed(seed)


def make_inputs(name: str, dtype: str, size: int, device: str) -> list[Tensor]:
    """Leaves, for a forward that moves about `size` bytes."""

    def draw(*shape: int, dtype: torch.dtype = DTYPES[dtype]) -> Tensor:
        # Away from 0, for divisors.
        return torch.empty(shape, dtype=dtype, device=device).uniform_(0.5, 1.5, generator=generator)

    generator = seeded(device, 0)
    case = CASES[name]
    passes = 2 if case.group == "broadcast" and case.passes == 3 and dtype == "fp32" else case.passes
    inputs = case.inputs(draw, int(size / passes / DTYPES[dtype].itemsize))
    trained = len(inputs) if case.trained is None else case.trained
    return [x.detach().requires_grad_(place < trained) for place, x in enumerate(inputs)]


def directions(inputs: Sequence[Tensor]) -> list[str]:
    return ["forward", "backward"][: 1 + any(x.requires_grad for x in inputs)]
