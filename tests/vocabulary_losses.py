"""Losses over a vocabulary as users write them, of hidden states (B, T, H), a weight (V, H), a bias and tokens."""

import torch
from torch.nn import functional as F


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def cross_entropy(h, w, b, t):
    return F.cross_entropy(wide(F.linear(h, w)).flatten(0, 1), t.flatten())


def shifted(h, w, b, t):
    logits = F.linear(h, w, b)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, len(w)), t[..., 1:].contiguous().view(-1), ignore_index=3)


def with_every_option(h, w, b, t):
    logits, weights = wide(h @ w.T).transpose(1, 2), wide(b.detach()).exp()
    return F.cross_entropy(logits, t, weights, ignore_index=0, reduction="sum", label_smoothing=0.1)


def for_each_token(h, w, b, t):
    return F.cross_entropy(F.linear(h, w, b).flatten(0, 1), t.flatten(), reduction="none")


def capped_with_a_z_loss(h, w, b, t):
    logits = 3 * torch.tanh(wide(F.linear(h, w)).flatten(0, 1) / 3)
    return F.cross_entropy(logits, t.flatten()) + 0.1 * logits.logsumexp(-1).square().mean()


def dpo(h, w, b, t):
    logits = wide(F.linear(h, w)[:, :-1]) / 0.7
    chosen, rejected = logits.log_softmax(-1).gather(-1, t[:, 1:, None]).squeeze(-1).mean(-1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def grpo(h, w, b, t):
    logits = wide(F.linear(h, w))
    chances = torch.take_along_dim(logits, t[..., None], -1)[..., 0] - logits.logsumexp(-1)
    ratio, kept = (chances - chances.detach() + 0.1).exp(), t != 1
    return (torch.minimum(ratio, ratio.clamp(0.8, 1.2)) * kept).sum() / kept.sum()


def entropy_and_accuracy(h, w, b, t):
    logits = wide(F.linear(h, w, b))
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    with torch.no_grad():
        accuracy = (logits.argmax(-1) == t).float().mean()
    return entropy, accuracy


def distillation(h, w, b, t):
    student = wide(F.linear(h, w, b))
    with torch.no_grad():
        teacher = (wide(F.linear(h.sin(), w * 2)) / 2).softmax(-1)
    return F.kl_div((student / 2).log_softmax(-1), teacher, reduction="batchmean")


def between_two_trained_heads(h, w, b, t):
    first, second = (wide(F.linear(x, w)).log_softmax(-1) for x in (h, h.cos()))
    return (first.exp() * (first - second)).sum(-1).mean()


def a_learned_temperature_and_padded_classes(h, w, b, t):
    logits = wide(F.linear(h, w, b))[..., :-2] * wide(b[0]).exp()
    return F.cross_entropy(logits.flatten(0, 1), t.flatten() % (len(w) - 2))


def halves_of_the_batch(h, w, b, t):
    chosen, rejected = wide(F.linear(h, w)).chunk(2)
    return (chosen.logsumexp(-1) - rejected.amax(-1)).sin()


def the_normalizer(h, w, b, t):
    return F.linear(h, w, b).logsumexp(-1)


def as_trl_writes_it(h, w, b, t):
    logits = wide(F.linear(h, w))[:, :-1]
    labels = t[:, 1:].clone()
    kept = labels != 3
    labels[labels == 3] = 0
    chances = (logits.log_softmax(-1).gather(2, labels.unsqueeze(2)).squeeze(2) * kept).sum(-1)
    return F.logsigmoid(chances[:2] - chances[2:]).mean(), logits.detach().mean()


def squared_distance(h, w, b, t):
    return F.mse_loss(torch.mm(h.flatten(0, 1), w.T), F.linear(h.sin(), w, b).flatten(0, 1).detach())


def reshaped_for_one_term(h, w, b, t):
    logits = wide(F.linear(h, w))
    return F.cross_entropy(logits.view(-1, len(w)), t.view(-1)) + 0.1 * logits.logsumexp(-1).square().mean()


def tied(h, w, b, t):
    return cross_entropy(h + w[: h.shape[1]], w, b, t)


LOSSES = [
    cross_entropy,
    shifted,
    with_every_option,
    for_each_token,
    capped_with_a_z_loss,
    dpo,
    grpo,
    entropy_and_accuracy,
    distillation,
    between_two_trained_heads,
    a_learned_temperature_and_padded_classes,
    halves_of_the_batch,
    the_normalizer,
    as_trl_writes_it,
    squared_distance,
    reshaped_for_one_term,
    tied,
]
