"""Models that pass messages along edges. Their indices are in no order, so every step includes the sort."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def edges(nodes: int, degree: int) -> tuple[Tensor, Tensor]:
    """Senders, and receivers of very unequal degrees."""
    receivers = (torch.rand(nodes * degree, dtype=torch.float32) ** 2 * (nodes - 1)).long()
    return (receivers + torch.randint(1, min(64, nodes), receivers.shape)) % nodes, receivers


class ForceField(nn.Module):
    """Gaussians of each distance make a filter for the neighbour's features, with a cosine cutoff."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(0, 2, 16))
        self.species, self.readout = nn.Embedding(10, width), nn.Linear(width, 1)
        self.filters = nn.ModuleList(nn.Linear(16, width) for _ in range(depth))
        self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, species: Tensor, positions: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        distance = (positions[senders] - positions[receivers]).norm(dim=-1, keepdim=True)
        basis, cutoff = torch.exp(-4 * (distance - self.centres) ** 2), 0.5 * (torch.cos(distance * 1.5) + 1)
        features = self.species(species)
        for filter, update in zip(self.filters, self.updates, strict=True):
            messages = features[senders] * functional.silu(filter(basis)) * cutoff
            features = features + functional.silu(update(torch.zeros_like(features).index_add(0, receivers, messages)))
        return self.readout(features).sum()


class GraphAttention(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(heads * width, heads * width)
        self.sides = nn.Parameter(torch.randn(2, heads, width) / width)

    def forward(self, x: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        h = self.project(x).unflatten(1, self.sides.shape[1:])
        score = functional.leaky_relu(
            (h * self.sides[0]).sum(-1)[senders] + (h * self.sides[1]).sum(-1)[receivers], 0.2
        )
        spread, zeros = receivers[:, None].expand_as(score), score.new_zeros(h.shape[:2])
        weight = (score - zeros.scatter_reduce(0, spread, score.detach(), "amax", include_self=False)[receivers]).exp()
        weight = weight / zeros.scatter_add(0, spread, weight)[receivers]
        return torch.zeros_like(h).index_add(0, receivers, weight[..., None] * h[senders]).square().mean()


def deterministic(wrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The mode stays on, for the backward too. A timed step has a process of its own."""

    def wrapped(model: nn.Module) -> Any:
        torch.use_deterministic_algorithms(True, warn_only=True)
        return wrap(model)

    return wrapped
