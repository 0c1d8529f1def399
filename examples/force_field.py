"""Fit a Morse potential to forces. A force is a derivative, so each training step needs a second one."""

import torch
from torch import Tensor

import stridewise as sw


@sw.fuse
def morse(distance: Tensor, depth: Tensor, stiffness: Tensor, rest: Tensor) -> Tensor:
    return depth * torch.expm1(stiffness * (rest - distance)) ** 2


def forces(distance: Tensor, parameters: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(morse(distance, *parameters).sum(), distance, create_graph=True)
    return -slope


def main(device: str) -> None:
    distance = torch.linspace(0.9, 3, 200, device=device, requires_grad=True)
    truth = torch.tensor([1.5, 1.2, 1.3], device=device)
    observed = forces(distance, truth).detach()
    parameters = torch.ones(3, device=device, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        error = (forces(distance, parameters) - observed).square().mean()
        error.backward(inputs=[parameters])
        return error

    optimizer.step(loss)
    print("depth, stiffness and rest length:", [round(value, 3) for value in parameters.tolist()])
    torch.testing.assert_close(parameters.detach(), truth, rtol=1e-2, atol=0)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
