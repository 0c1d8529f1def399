"""`python -m stridewise`: train a small gated model, check it against eager PyTorch, and time it on a GPU."""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import stridewise as sw

from .backends import requested_backend, resolve

Block = Callable[[Tensor, Tensor, Tensor], Tensor]


def eager_block(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    gate, value = (x * scale + bias).chunk(2, -1)
    return gate.sigmoid() * value.tanh()


def stridewise_block(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    gate, value = sw.activate_slices(sw.add(sw.mul(x, scale), bias), ["sigmoid", "tanh"], chunks=2).chunk(2, -1)
    return sw.mul(gate, value)


def train(block: Block, device: torch.device) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    x, true_scale, true_bias = (
        torch.randn(shape, generator=generator).to(device) for shape in ((64, 32), (32,), (32,))
    )
    target = eager_block(x, true_scale, true_bias)
    parameters = [torch.full((32,), value, device=device, requires_grad=True) for value in (0.5, 0.0)]
    losses = []
    for _ in range(40):
        loss = (block(x, *parameters) - target).square().mean()
        with torch.no_grad():
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter -= 20 * gradient
        losses.append(loss.item())
    return losses


def step_milliseconds(block: Block, device: torch.device) -> float:
    """The median of forward plus backward on a (8192, 4096) bf16 input."""
    draw = partial(torch.randn, dtype=torch.bfloat16, device=device, requires_grad=True)
    inputs, seed, times = [draw(8192, 4096), draw(4096), draw(4096)], draw(8192, 2048).detach(), []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            torch.autograd.grad(block(*inputs), inputs, seed)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 100)
    return sorted(times)[4]


def main() -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backend, reason = resolve(requested_backend(), device)
    print(f"stridewise {sw.__version__}, torch {torch.__version__}")
    print(f"device: {torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}")
    print(f"backend: {backend}, because {reason}")
    ours, theirs = train(stridewise_block, device), train(eager_block, device)
    gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
    agrees = gap < 1e-4
    print(f"gated model: loss {ours[0]:.4f} -> {ours[-1]:.4f} in {len(ours)} steps")
    print(f"{'matches' if agrees else 'DIFFERS FROM'} eager PyTorch: largest relative gap in the loss {gap:.1e}")
    if device.type == "cuda":
        eager, fast = step_milliseconds(eager_block, device), step_milliseconds(stridewise_block, device)
        print(f"forward plus backward: eager {eager:.2f} ms, stridewise {fast:.2f} ms, speed-up {eager / fast:.2f}x")
    else:
        print("no GPU, so nothing was timed")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
