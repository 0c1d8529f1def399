"""Fit a Morse potential to forces. A force is a derivative, so each training step needs a second one.

The model is ordinary PyTorch, and one line compiles it. Inductor would refuse the second derivative.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import stridewise  # noqa: F401  (only a checkout that is not installed needs this)


class Morse(nn.Module):
    """The energy of some pairs of atoms, from the vectors between them."""

    def __init__(self, depth: float, stiffness: float, rest: float) -> None:
        super().__init__()
        self.depth, self.stiffness, self.rest = (nn.Parameter(torch.tensor(x)) for x in (depth, stiffness, rest))

    def forward(self, offsets: Tensor) -> Tensor:
        distance = offsets.square().sum(-1).sqrt()
        return (self.depth * torch.expm1(self.stiffness * (self.rest - distance)) ** 2).sum()


def forces(energy: Callable[[Tensor], Tensor], offsets: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(energy(offsets), offsets, create_graph=True)
    return -slope


def main(device: str) -> None:
    directions = nn.functional.normalize(torch.randn(200, 3, device=device))
    offsets = (directions * torch.linspace(0.9, 3, 200, device=device)[:, None]).requires_grad_()
    truth, model = Morse(1.5, 1.2, 1.3).to(device), Morse(1.0, 1.0, 1.0).to(device)
    observed, parameters = forces(truth, offsets).detach(), list(model.parameters())
    energy = torch.compile(model, backend="stridewise")
    optimizer = torch.optim.LBFGS(parameters, max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        error = (forces(energy, offsets) - observed).square().mean()
        error.backward(inputs=parameters)
        return error.detach()

    optimizer.step(loss)
    print({name: round(x.item(), 3) for name, x in model.named_parameters()})
    torch.testing.assert_close(model.state_dict(), truth.state_dict(), rtol=1e-2, atol=0)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
