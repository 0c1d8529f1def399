"""One of two gloo ranks: `python -m tests.distributed_worker RANK FILE`."""

import copy
import functools
import sys

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw
from bench.cases import lstm, modulate, rotary
from stridewise.kernels import compiler

from .architectures import build


def check_data_parallel(mesh):
    model = torch.nn.Sequential(sw.nn.Linear(4, 6, activation="tanh"), sw.nn.GRUCell(6, 4))
    model.insert(1, sw.fuse(torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.PReLU(6))))
    ddp, fsdp = replicated(copy.deepcopy(model)), sharded(copy.deepcopy(model), lambda model: model[1:2], mesh)
    batch = torch.randn(2, 3, 4)
    with sw.backend("eager"):
        model(batch.flatten(0, 1)).square().mean().backward()
    for wrapped in (ddp, fsdp):
        wrapped(batch[distributed.get_rank()]).square().mean().backward()
    wanted = [p.grad for p in model.parameters()]
    assert_close([p.grad for p in ddp.parameters()], wanted)
    assert_close([p.grad.full_tensor() for p in fsdp.parameters()], wanted)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = torch.nn.Linear(600, 600), torch.nn.LayerNorm(600)

    def forward(self, x):
        return self.norm(x + functional.gelu(self.dense(x)))


def check_compiled(mesh, launches):
    nn = torch.nn
    model = nn.Sequential(*(Block() for _ in range(3)))
    batch, seed = torch.randn(2, 2, 3, 600)
    wanted = torch.autograd.grad((model(batch) * seed).sum() / 2, list(model.parameters()))
    rank = distributed.get_rank()
    for wrapped in (
        torch.compile(replicated(copy.deepcopy(model)), backend="stridewise"),
        torch.compile(sharded(copy.deepcopy(model), model_layers=list, mesh=mesh), backend="stridewise"),
    ):
        launches.clear()
        (wrapped(batch[rank]) * seed[rank]).sum().backward()
        assert launches
        assert_close([whole(p.grad) for p in wrapped.parameters()], wanted)


def replicated(model):
    """Small buckets make Dynamo cut the graph between them."""
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)


def sharded(model, model_layers, mesh):
    for part in (*model_layers(model), model):
        fully_shard(part, mesh=mesh)
    return model


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check_training(mesh, launches):
    """A checkpointed Llama under `sw.compile`, before or after it is spread over the ranks."""
    model, inputs = build("llama", use_cache=False)
    model.train().gradient_checkpointing_enable()
    batches = [[inputs(8) for _ in range(2)][distributed.get_rank()] for _ in range(3)]
    shard = functools.partial(sharded, model_layers=lambda model: model.model.layers, mesh=mesh)

    def losses(*wraps):
        twin, found = copy.deepcopy(model), []
        for wrap in wraps:
            twin = wrap(twin)
        optimizer = torch.optim.SGD(twin.parameters(), 0.3)
        for batch in batches:
            found.append(twin(**batch).loss)
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return found

    wanted, counts = losses(replicated), set()
    for wraps in ((sw.compile, replicated), (sw.compile, shard), (shard, sw.compile)):
        launches.clear()
        assert_close(losses(*wraps), wanted)
        counts.add(len(launches))
    assert len(counts) == 1 and counts != {0}, counts


def check_dtensors(mesh, bound):
    def check(ours, theirs, placed, local):
        plain = [torch.rand(shape).add(0.5).requires_grad_() for shape, _ in placed]
        spread = [
            distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, (_, p) in zip(plain, placed, strict=True)
        ]
        before = len(bound)
        result, wanted = ours(*spread), theirs(*plain)
        assert (len(bound) > before) == local
        assert_close(result.full_tensor(), wanted)
        gradients = torch.autograd.grad(result.sin().sum(), spread)
        assert_close([g.full_tensor() for g in gradients], list(torch.autograd.grad(wanted.sin().sum(), plain)))
        return gradients

    rows, whole = ((5, 8), Shard(0)), ((8,), Replicate())
    assert check(sw.div, torch.div, [rows, whole], True)[1].placements == (Partial(),)
    check(sw.mul, torch.mul, [((5, 8), Shard(1)), ((8,), Shard(0))], True)
    check(sw.mul, torch.mul, [((5, 8), Shard(1)), whole], True)
    check(sw.mul, torch.mul, [rows, ((5, 8), Shard(1))], False)
    check(lambda x: sw.div(2, x), lambda x: 2 / x, [rows], True)
    check(lambda x, w: sw.sub_(x.clone(), w), torch.sub, [rows, whole], True)
    check(sw.fuse(modulate), modulate, [rows, whole, whole], True)
    check(lambda x, c: sw.lstm_gates(x, c)[0], lambda x, c: lstm(x, c)[0], [rows, ((5, 2), Shard(0))], True)
    swapped = lambda x, w: torch.cat([x[:, 4:] * w[:4], x[:, :4]], 1).T[1:]  # noqa: E731
    check(sw.fuse(swapped), swapped, [rows, whole], True)
    check(sw.fuse(swapped), swapped, [((4, 8), Shard(1)), whole], False)
    cut = lambda x, y: torch.cat([x, y], 1)[:, 8:] * 2  # noqa: E731
    check(sw.fuse(cut), cut, [rows, rows], False)
    grouped_heads = [((1, count, 3, 4), Shard(1)) for count in (4, 2)] + [((1, 3, 4), Replicate())] * 2
    scores = lambda turn: lambda *xs: sum(y.sum(1) for y in turn(*xs))  # noqa: E731
    check(scores(sw.fuse(rotary)), scores(rotary), grouped_heads, True)
    check(sw.softmax, lambda x: x.softmax(-1), [rows], True)
    check(sw.softmax, lambda x: x.softmax(-1), [((4, 8), Shard(1))], False)
    norm = lambda x, w: functional.rms_norm(x, (8,), w)  # noqa: E731
    assert check(lambda x, w: sw.rms_norm(x, (8,), w), norm, [rows, whole], True)[1].placements == (Partial(),)
    centred = lambda x: (x - x.mean(0)).logsumexp(0)  # noqa: E731
    check(sw.fuse(centred), centred, [((600, 6), Shard(1))], True)
    check(sw.fuse(centred), centred, [rows], False)
    for placement, local in ((Shard(0), True), (Shard(1), False)):
        halves = lambda x: torch.cat([x[:, :4].tanh(), x[:, 4:]], 1)  # noqa: E731
        check(lambda x: sw.activate_slices(x, {0: "tanh"}, chunks=2), halves, [((4, 8), placement)], local)


def main(rank, path):
    distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh, started, starter = init_device_mesh("cpu", (2,)), [], compiler.starter

    def count(start, *arguments):
        started.append(start(*arguments))

    def counting_starter(launch, device):
        return functools.partial(count, starter(launch, device))

    compiler.starter = counting_starter
    with sw.backend("triton"):
        check_data_parallel(mesh)
        assert started
        check_dtensors(mesh, started)
        check_compiled(mesh, started)
        check_training(mesh, started)
    distributed.barrier()
    distributed.destroy_process_group()
    print("rank passed")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
