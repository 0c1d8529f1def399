"""Seeded programs for the `torch.compile` backend, each with the ways in which its caller uses it.

Every value has some rows of 8, so that any statement can follow any other, at any number of rows.
"""

import random
import re
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import stridewise as sw

# `a`, `b` and `c` stand for earlier values. The other names are the function's arguments.
ACTIVATIONS = ["{a}.sigmoid()", "{a}.tanh()", "F.gelu({a})", "F.silu({a})", "{a}.sin()", "{a}.softmax(-1)"]
ARITHMETIC = ["{a} + {b}", "{a} * {b}", "{a} - 0.5 * {b}", "{a} + bias", "{a} * scale", "{a} * buffer.clone()"]
ARITHMETIC += ["{a} - buffer", "{a} / {a}.shape[0] + 1", "{a} / (1 + {b}.square())", "{a} * {b}.detach()"]
MASKS = ["{a}.masked_fill(mask, 0)", "torch.where(mask, {a}, {b})", "torch.where(mask, {a}, {a} + {b})", "{a} * mask"]
DENSE = ["F.linear({a}, weight, bias)", "{a} @ weight", "torch.addmm(bias, {a}, weight)", "F.linear({a}, weight)"]
DENSE += ["sw.linear({a}, weight, bias, 'tanh')", "attend(*F.linear({a}, weight, bias).chunk(2, -1)) + {b}"]
ROWS = ["F.layer_norm({a}, (8,), scale, bias, 0.1)", "F.rms_norm({a}, (8,), scale, 0.1)", "{a}.log_softmax(-1)"]
ROWS += ["{a} - {b}.mean(0)", "{a} * {b}.mean(-1, keepdim=True)", "{a} + F.cross_entropy({b}, classes)"]
ROWS += ["{a}.cumsum(0) / 2", "{a} * torch.add(*torch.var_mean({b}, -1, keepdim=True))", "{a} + weight[classes]"]
ROWS += ["F.batch_norm({a}, buffer, torch.ones_like(buffer), scale, bias, True, eps=0.1)"]
VIEWS = ["{a}.view_as({a})", "{a}.contiguous()", "{a}.T.contiguous().T", "{a}.reshape(8, -1).T", "{a}.clone()"]
VIEWS += ["torch.cat({a}.chunk(2, -1)[::-1], -1)", "{a}[:1] + {b}", "{a}.flatten().view(-1, 8)", "{a}.detach()"]
VIEWS += ["F.pad({a}[1:], (0, 0, 0, 1))", "torch.stack([{a}[:, ::2], {b}[:, 1::2]], -1).flatten(1)"]
VIEWS += ["{a}.unbind()[1] * {b}", "{a}[:, :1].expand(-1, 8)", "{a}.as_strided({a}.shape, {a}.stride())"]
CASTS = ["{a}.to(torch.float32, copy=True).type_as({a})", "({a}.float() * 2).type_as({b})"]
CASTS += ["{a}.double().tanh().type_as({a})"]
CALLS = ["Cube.apply({a}.tanh())", "swish({a}, {b})"]
# With halves, one more or fewer rounding could put a value on the other side of a jump.
JUMPS = ["{a}.relu()", "{a}.relu()", "({a} * 2.7).long() * {b}", "{a} * ({b}.sin() > 0.1)", "{a}.clamp(-0.7, 0.6)"]
JUMPS += ["{a} - {b}.amax(-1, keepdim=True)", "{a}.detach() // 0.37 + {b}", "{a} * {b}.max(-1, keepdim=True).values"]
DRAWS = ["F.dropout({a}, 0.3)", "{a} * torch.rand_like({b})", "dropped({a})"]
DRAWS += ["F.dropout(F.linear({a}, weight, bias)) + {b}", "F.dropout({a} * 2, inplace=True)"]
WRITES = ["{a}.mul_(0.5)", "{a} += {b}.sin()", "{a}[:, :4] += 1", "{a}.tanh_()", "{a}.T.contiguous().mul_(2)"]
WRITES += ["{a}[0] = bias", "{a}.masked_fill_(mask, 1)", "buffer.add_({a}.detach().mean())", "{a}.copy_({b} * 2)"]
WRITES += ["{a}.detach().add_(1)", "with torch.no_grad(): {a}.mul_(2)", "{a}.reshape(-1)[::3].zero_()"]

SMOOTH = [ACTIVATIONS, ACTIVATIONS, ARITHMETIC, ARITHMETIC, MASKS, DENSE, DENSE, ROWS, VIEWS, VIEWS, CASTS, CALLS]
ARGUMENTS = "x, y, weight, bias, scale, buffer, mask, classes"


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return 3 * x * x * g


def doubled(g):
    return g * 2


def attend(query, key):
    return (query @ key.T).tanh().mean(-1, keepdim=True)


@sw.fuse
def swish(x, gate):
    return x * gate.sigmoid()


@sw.fuse
def dropped(x):
    return F.dropout(x + 1)


class Call(NamedTuple):
    """What the caller does around one call."""

    rows: int
    is_transposed: bool  # x
    alias: str | None  # y, as an expression of x
    is_checkpointed: bool
    hooked: int | None  # a result
    overwritten: tuple[int, ...]  # afterwards, if PyTorch allows it: places among results and then arguments
    is_tracked: bool  # whether autograd sees those writes
    has_a_backward_each: bool


class Model(NamedTuple):
    source: str
    dtype: torch.dtype
    autocasts: bool
    frozen: tuple[str, ...]
    dynamic: bool | None
    calls: list[Call]

    def function(self):
        names = {**globals(), "checkpoint": checkpoint}
        exec(self.source, names)
        return names["model"]


def random_model(seed):
    rng = random.Random(seed)
    precision = rng.choice(["double"] * 6 + ["bfloat16", "float16", "autocast"])
    families = [*SMOOTH, JUMPS, JUMPS, DRAWS] if precision == "double" else SMOOTH
    values, lines = ["x", "y"], []
    for nth in range(rng.randint(3, rng.choice([8, 8, 20]))):
        lines += _statement(rng, families, values, f"v{nth}")
    results = dict.fromkeys([values[-1], *rng.sample(values, rng.randint(0, 2))])
    returned = [rng.choice(["{}", "{}", "{}", "{}.mean()", "{}[1:]"]).format(name) for name in results]
    source = "\n    ".join([f"def model({ARGUMENTS}):", *lines, f"return [{', '.join(returned)}]"])
    is_pure = not any(word in source for word in ("_(", "+=", "] =", "batch_norm"))
    calls = [_call(rng, rows, len(results), is_pure) for rows in rng.choice([[4], [4], [4, 4], [4, 5], [3, 5, 6]])]
    frozen = tuple(name for name in ("x", "y", "weight", "bias", "scale") if rng.random() < 0.2)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    return Model(source, dtype, precision == "autocast", frozen, rng.choice([None, None, None, True]), calls)


def _filled(rng, template, values):
    """Mostly with recent values, so that chains form and values have several readers."""
    return template.format(**{name: rng.choice(values[-2:] if rng.random() < 0.7 else values) for name in "abc"})


def _statement(rng, families, values, name):
    kind = rng.random()
    if kind < 0.1:
        return [_filled(rng, rng.choice(WRITES), values)]
    if kind < 0.14:
        return ["torch._dynamo.graph_break()"]
    expression = _filled(rng, rng.choice(rng.choice(families)), values)
    if kind < 0.16:  # on a tensor that is never written, since Dynamo mishandles the hooks of those
        values.append(name)
        return [f"h = ({expression}) + 1", "if h.requires_grad: h.register_hook(doubled)", f"{name} = h.clone()"]
    if kind < 0.22:
        outer = _filled(rng, rng.choice(rng.choice(families)), [*values[-1:], f"({expression})"])
        # PyTorch would recompute with whatever a captured tensor holds by then. It checks only arguments for writes.
        given = ", ".join(x for x in (*ARGUMENTS.split(", "), *values[2:]) if re.search(rf"\b{x}\b", outer))
        expression = f"checkpoint(lambda {given}: {outer}, {given}, use_reentrant=False)"
    values.append(name)
    return ["with torch.no_grad():", f"    {name} = {expression}"] if kind > 0.97 else [f"{name} = {expression}"]


def _call(rng, rows, results, is_pure):
    return Call(
        rows,
        is_transposed=rng.random() < 0.2,
        alias=rng.choice([None] * 6 + ["x", "x.view_as(x)"]),
        is_checkpointed=is_pure and rng.random() < 0.1,
        hooked=rng.randrange(results) if rng.random() < 0.3 else None,
        overwritten=tuple(rng.sample(range(results + 6), rng.choice([0, 2, results + 6]))),
        is_tracked=rng.random() < 0.5,
        has_a_backward_each=rng.random() < 0.2,
    )
