"""Layers on the edges of a graph, as users write them. Each takes nodes (N, H, C), edges (E, H, C) and two indices."""

import torch
from torch.nn import functional as F


def convolution(x, e, senders, receivers):
    return torch.zeros_like(x).index_add(0, receivers, x[senders] * F.silu(e) * e[:, :1, :1].cos())


def distances(x, e, senders, receivers):
    length = (x[senders].flatten(1) - x[receivers].flatten(1) + 0.1).norm(dim=-1, keepdim=True)
    return torch.exp(-((length - x[0, 0]) ** 2))


def attention(x, e, senders, receivers):
    score = F.leaky_relu((x * x[0]).sum(-1)[senders] + x.sum(-1)[receivers], 0.2)
    spread, empty = receivers.long()[:, None].expand_as(score), score.new_zeros(len(x), x.shape[1])
    weight = (score - empty.scatter_reduce(0, spread, score.detach(), "amax", include_self=False)[receivers]).exp()
    weight = weight / (empty.scatter_add(0, spread, weight) + 1e-16).index_select(0, receivers)
    messages = weight[..., None] * x.index_select(0, senders)
    return torch.zeros_like(x).scatter_add_(0, receivers.long()[:, None, None].expand_as(messages), messages)


def dot_product_attention(x, e, senders, receivers):
    gate = ((x[receivers] * (x[senders] + e)).sum(-1, keepdim=True) / 2).sigmoid()
    return x.index_add(0, receivers, gate * x[senders], alpha=0.5)


def normed_messages(x, e, senders, receivers):
    gaps = x[senders] - x[receivers] + e
    messages = (gaps - gaps.mean(-1, keepdim=True)) * (gaps.var(-1, keepdim=True) + 1).rsqrt() * x[0, 0] + x[1, 0]
    return x.index_reduce(0, receivers, messages.softmax(-1), "mean", include_self=False)


def largest_message(x, e, senders, receivers):
    messages = (x[senders] + e).tanh()
    return x.index_reduce(0, receivers, messages, "amax"), x.index_reduce(
        0, senders, messages, "amin", include_self=False
    )


def both_ways(x, e, senders, receivers):
    force = (x[senders] - x[receivers]) * e.sum((1, 2), keepdim=True)
    total = x.clone()
    total.index_put_((receivers,), force, accumulate=True)
    return total.index_add_(0, senders, -force), force


def pair_forces(x, e, senders, receivers):
    force, zeros = (x[senders] - x[receivers]).tanh() * e, torch.zeros_like(x)
    return zeros.index_add(0, receivers, force) - zeros.index_add(0, senders, force)


def gated_halves(x, e, senders, receivers):
    gate, value = (x[senders] + e).flatten(1).chunk(2, -1)
    return torch.zeros_like(x.flatten(1).chunk(2, -1)[0]).index_add(0, receivers, gate.sigmoid() * value)


def in_a_batch(x, e, senders, receivers):
    x, e = x.transpose(0, 1), e.transpose(0, 1)
    return x.index_add(1, receivers, x[:, senders] * e)


def over_all_edges(x, e, senders, receivers):
    gaps = x[senders] - x[receivers]
    return gaps.square().mean(), (gaps * e).sum(0), gaps.softmax(0)


def in_two_hops(x, e, senders, receivers):
    return x[receivers[senders % len(receivers)]] * x[senders[:1]] if len(receivers) else e * 1


def lookups_and_a_norm(x, e, senders, receivers):
    tokens = senders[: len(senders) // 3 * 3].view(3, -1)
    rows = F.embedding(tokens, x.flatten(1), padding_idx=2) + F.embedding(receivers[: tokens.shape[1]], x.flatten(1))
    return F.rms_norm(rows, rows.shape[-1:])


def each_element(x, e, senders, receivers):
    index = (senders.long()[:, None, None] + torch.arange(x.shape[2], device=x.device)) % len(x)
    index = index.expand_as(e)
    return x.scatter_add(0, index, x.gather(0, index) * e)


LAYERS = [
    convolution,
    distances,
    attention,
    dot_product_attention,
    normed_messages,
    largest_message,
    both_ways,
    pair_forces,
    gated_halves,
    in_a_batch,
    over_all_edges,
    in_two_hops,
    lookups_and_a_norm,
    each_element,
]
