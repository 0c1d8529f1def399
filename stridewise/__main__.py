"""`python -m stridewise`: check the three ways in against eager PyTorch, then time them, or count their bytes."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import stridewise as sw

from .backends import requested_backend, resolve
from .models.explanation import step_cost

SMALL, LARGE = (16, 32), (16384, 4096)
TOLERANCE = 1e-4


class Way(NamedTuple):
    title: str
    ours: Callable[..., Tensor]
    eager: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]
    parameters: tuple[Tensor, ...] = ()

    def step(self, function: Callable[..., Tensor], seed: Tensor) -> tuple[Tensor, ...]:
        """The result and all gradients."""
        result = function(*self.arguments)
        return result.detach(), *torch.autograd.grad(result, self.arguments + self.parameters, seed)


def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    wide = (x + residual).float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def three_ways(shape: tuple[int, int], dtype: torch.dtype, device: str) -> list[Way]:
    width = shape[1]
    with torch.device(device):
        x, residual = (torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(2))
        row = torch.empty(width, dtype=dtype).uniform_(1, 2).requires_grad_()
        model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width)).to(dtype)
    compiled = torch.compile(model, backend="stridewise", dynamic=False)
    return [
        Way(
            'A model: torch.compile(model, backend="stridewise"), of Linear, GELU and LayerNorm',
            compiled,
            model,
            (x,),
            tuple(model.parameters()),
        ),
        Way("A piece: sw.fuse, of a residual add and RMSNorm", sw.fuse(add_and_norm), add_and_norm, (x, residual, row)),
        Way("An operation: sw.div, of a matrix by a row", sw.div, torch.div, (x, row)),
    ]


def largest_gap(way: Way) -> float:
    """From eager, as a share of each tensor's largest element. NaN spreads."""
    seed = torch.randn_like(way.arguments[0])
    pairs = zip(way.step(way.ours, seed), way.step(way.eager, seed), strict=True)
    return torch.stack([(ours - eager).abs().max() / eager.abs().max() for ours, eager in pairs]).max().item()


def milliseconds(step: Callable[[], object], repeats: int = 10) -> float:
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000 / repeats)
    return statistics.median(times)  # which leaves out the round that compiles


def timed(way: Way) -> str:
    seed = torch.randn_like(way.arguments[0])
    eager, ours = (milliseconds(partial(way.step, function, seed)) for function in (way.eager, way.ours))
    return f"timed: eager {eager:.2f} ms, stridewise {ours:.2f} ms, speed-up {eager / ours:.2f}x"


def counted(way: Way) -> str:
    with sw.backend("auto"):
        eager, ours = (step_cost(function, way.arguments, {}).bytes for function in (way.eager, way.ours))
    return (
        f"counted: eager moves {eager >> 20:,} MB, stridewise {ours >> 20:,} MB, "
        f"which saves {(eager >> 20) - (ours >> 20):,} MB (eager's over ours: {eager / ours:.1f})"
    )


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m stridewise", description="Check stridewise against eager PyTorch.")
    parser.add_argument("--tiny", action="store_true", help="measure at the size of the checks, for a simulated GPU")
    measured = SMALL if parser.parse_args(arguments).tiny else LARGE
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    backend, reason = resolve(requested_backend(), torch.device(device))
    print(f"stridewise {sw.__version__}, torch {torch.__version__}")
    print(f"device: {torch.cuda.get_device_name() if on_gpu else 'CPU'}")
    print(f"backend: {backend}, because {reason}")
    print(f"Checks are in fp32 on {SMALL}. Figures are for a forward and backward in bf16 on {measured}.")
    if not on_gpu:
        print("There is no GPU, so nothing is timed. Bytes are counted from shapes, and leave out matrix products.")
    torch.manual_seed(0)
    large_ways = three_ways(measured, torch.bfloat16, "cuda" if on_gpu else "meta")
    all_agree = True
    for small, large in zip(three_ways(SMALL, torch.float32, device), large_ways, strict=True):
        print(f"\n{small.title}")
        gap = largest_gap(small)
        agrees = gap < TOLERANCE
        all_agree &= agrees
        print(
            f"  {'matches' if agrees else 'DIFFERS FROM'} eager PyTorch: largest gap in values and gradients {gap:.1e}"
        )
        print(f"  {timed(large) if on_gpu else counted(large)}")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
