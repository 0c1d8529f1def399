"""One call of each kind, beside its plain twin. Each takes a matrix of four columns and a row."""

import pytest
import torch

import stridewise as sw
from bench.cases import lstm, modulate

fused_modulate = sw.fuse(modulate)


def rolled(x, w):
    return torch.cat([x[..., 2:] * w[:2], x[..., :2].sin()], -1) * (w[1:] - w[:-1])[0]


def scores(x, w):
    return (x * w).log_softmax(0).amax(-1) / x.std() + x.max(-1).values


def layer_norm(x, w):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, False, True) + 1e-5).rsqrt() * w + w


fused_rolled, fused_scores = sw.fuse(rolled), sw.fuse(scores)
TWINS = {
    "views": (lambda x, w: fused_rolled(x, w), rolled),
    "binary": (lambda x, w: sw.div(sw.tanh(x), sw.add(w, 1, alpha=2)), lambda x, w: x.tanh() / (w + 2)),
    "in place": (lambda x, w: sw.sigmoid_(sw.mul_(x * w, w)), lambda x, w: (x * w * w).sigmoid()),
    "slices": (
        lambda x, w: sw.activate_slices(x * w, {0: "tanh"}, chunks=2),
        lambda x, w: torch.cat([(x * w)[..., :2].tanh(), (x * w)[..., 2:]], -1),
    ),
    "gates": (lambda x, w: sw.lstm_gates(x, w[:1])[0], lambda x, w: lstm(x, w[:1])[0]),
    "fuse": (lambda x, w: fused_modulate(x, w, 0.5) ** 2, lambda x, w: modulate(x, w, 0.5) ** 2),
    "softmax": (lambda x, w: sw.softmax(x, scale=2.0, mask=w), lambda x, w: (2 * x + w).softmax(-1)),
    "reductions": (lambda x, w: fused_scores(x, w), scores),
    "norm": (lambda x, w: sw.layer_norm(x, (4,), w, w, 1e-5), layer_norm),
    "loss": (
        lambda x, w: sw.cross_entropy(x * w, x.detach().argmax(-1), label_smoothing=0.1),
        lambda x, w: torch.nn.functional.cross_entropy(x * w, x.detach().argmax(-1), label_smoothing=0.1),
    ),
    "linear": (lambda x, w: sw.linear(x, x, w[:1], "tanh"), lambda x, w: (x @ x.T + w[:1]).tanh()),
}
each_twin = pytest.mark.parametrize(("ours", "theirs"), TWINS.values(), ids=TWINS)
