"""A peephole LSTM written with `fuse` learns to recall a sequence's first value, as its eager twin does."""

from collections.abc import Callable

import torch
from torch import Tensor

import stridewise as sw

HIDDEN, LENGTH, BATCH, STEPS = 8, 4, 32, 40


def peephole(gates: tuple[Tensor, ...], peepholes: tuple[Tensor, ...], cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, forget, candidate, emit = gates
    kept = torch.sigmoid(forget + peepholes[0] * cell) * cell
    cell = kept + torch.sigmoid(admit + peepholes[1] * cell) * candidate.tanh()
    return torch.sigmoid(emit + peepholes[2] * cell) * cell.tanh(), cell.clone()  # which keeps it to one launch


def train(step: Callable[..., tuple[Tensor, Tensor]], device: str) -> list[float]:
    torch.manual_seed(0)
    project, readout = torch.nn.Linear(1 + HIDDEN, 4 * HIDDEN).to(device), torch.nn.Linear(HIDDEN, 1).to(device)
    peepholes = tuple(torch.zeros(HIDDEN, device=device, requires_grad=True) for _ in range(3))
    optimizer = torch.optim.Adam([*project.parameters(), *readout.parameters(), *peepholes], lr=0.05)
    sequences, losses = torch.randn(LENGTH, BATCH, 1).to(device), []
    for _ in range(STEPS):
        h = cell = torch.zeros(BATCH, HIDDEN, device=device)
        for x in sequences:
            h, cell = step(project(torch.cat([x, h], 1)).chunk(4, 1), peepholes, cell)
        loss = (readout(h) - sequences[0]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(device: str) -> None:
    fused, eager = train(sw.fuse(peephole), device), train(peephole, device)
    for step in range(0, STEPS, 8):
        print(f"step {step:2}: fused {fused[step]:.5f}, eager {eager[step]:.5f}")
    torch.testing.assert_close(fused, eager, rtol=1e-3, atol=1e-5)
    assert fused[-1] < fused[0] / 5


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
