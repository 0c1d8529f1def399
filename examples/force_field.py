"""Fit a Morse potential to the forces on atoms. A force is a derivative, so each training step needs a second one.

The model is ordinary PyTorch, and one line compiles it, gathers and scatters included.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import stridewise as sw


class Morse(nn.Module):
    """The energy of each atom, from its distances to its neighbours."""

    def __init__(self, depth: float, stiffness: float, rest: float) -> None:
        super().__init__()
        self.depth, self.stiffness, self.rest = (nn.Parameter(torch.tensor(x)) for x in (depth, stiffness, rest))

    def forward(self, positions: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        distance = (positions[senders] - positions[receivers]).norm(dim=-1)
        energy = self.depth * torch.expm1(self.stiffness * (self.rest - distance)) ** 2
        return positions.new_zeros(len(positions)).index_add(0, receivers, energy)


def forces(energy: Callable[..., Tensor], positions: Tensor, pairs: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(energy(positions, *pairs).sum(), positions, create_graph=True)
    return -slope


def main(device: str) -> None:
    lattice = torch.cartesian_prod(*[torch.arange(2.0, device=device) * 1.3] * 3)
    positions = (lattice + 0.1 * torch.randn_like(lattice)).requires_grad_()
    pairs = (torch.cdist(lattice, lattice) < 2).fill_diagonal_(False).nonzero().T
    truth, model = Morse(1.5, 1.2, 1.3).to(device), sw.compile(Morse(1.0, 1.0, 1.0).to(device))
    observed, parameters = forces(truth, positions, pairs).detach(), list(model.parameters())
    optimizer = torch.optim.LBFGS(parameters, max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        error = (forces(model, positions, pairs) - observed).square().mean()
        error.backward(inputs=parameters)
        return error.detach()

    optimizer.step(loss)
    print({name: round(x.item(), 3) for name, x in model.named_parameters()})
    torch.testing.assert_close(model.state_dict(), truth.state_dict(), rtol=1e-2, atol=0)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
