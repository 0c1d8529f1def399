"""Fused modules: PyTorch's, and those of transformers as they are written."""

import copy
import importlib
import io
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import stridewise as sw

from .helpers import DEVICE, ROOT, randn
from .known import KNOWN

ARGUMENTS = {"Threshold": (0.1, 2.0), "Softmax": (1,), "Softmin": (1,), "LogSoftmax": (1,), "PReLU": (4,)}
ACTIVATIONS = [name for name in nn.modules.activation.__all__ if name != "MultiheadAttention"]


def check(module, launches, *inputs):
    """One launch forward, with the original's values and gradients."""
    module, found = module.to(DEVICE), []
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    for f in (sw.fuse(module), module):
        y = f(*inputs)
        assert len(launches) == 1 or f is module
        found.append((y, torch.autograd.grad(y.sin().sum(), [*inputs, *module.parameters()])))
    assert_close(*found, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_pytorchs_activations(launches, name):
    check(getattr(nn, name)(*ARGUMENTS.get(name, ())).eval(), launches, (randn(2, 4, 3, 6) * 3).requires_grad_())


def test_the_activations_of_transformers(launches):
    table = pytest.importorskip("transformers.activations").ACT2FN
    for name in sorted(table.keys() - {"linear"}):
        launches.clear()
        # In fp64, since the sine of a large result magnifies its last bit.
        check(table[name].double(), launches, (randn(3, 8, dtype=torch.float64) * 3).requires_grad_())


@pytest.mark.parametrize(
    ("family", "name", "arguments", "shapes"),
    [
        ("llama", "LlamaRMSNorm", [8], [(2, 3, 8)]),
        ("gemma", "GemmaRMSNorm", [8], [(2, 3, 8)]),
        ("t5", "T5LayerNorm", [8], [(2, 3, 8)]),
        ("cohere", "CohereLayerNorm", [8], [(2, 3, 8)]),
        ("qwen3_next", "Qwen3NextRMSNormGated", [8], [(2, 3, 8)] * 2),
        ("detr", "DetrFrozenBatchNorm2d", [4], [(2, 4, 3, 3)]),
    ],
)
def test_the_norms_of_transformers(launches, family, name, arguments, shapes):
    pytest.importorskip("transformers")
    kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    check(kind(*arguments), launches, *(randn(*shape, grad=True) for shape in shapes))


def test_a_stack_of_layers_is_one_launch(launches):
    layers = nn.Sequential(
        nn.BatchNorm2d(4), nn.Hardswish(inplace=True), nn.Dropout(), nn.ConstantPad2d((0, 0, 3, 0), 1)
    )
    layers[0](randn(5, 4, 3, 3).cpu())
    check(layers.eval(), launches, randn(2, 4, 3, 3, grad=True))


def test_batch_norm_in_training_updates_its_statistics(backend, launches):
    ours = nn.BatchNorm2d(4, device=DEVICE)
    theirs, found = copy.deepcopy(ours), []
    for _ in range(2):
        x = randn(5, 4, 3, 3, grad=True)
        for module in (sw.fuse(ours), theirs):
            y = module(x)
            found.append((y, torch.autograd.grad(y.sin().sum(), (x, module.weight)), module.state_dict()))
        assert_close(*found[-2:])
    assert launches or backend == "eager"


def test_it_stands_for_the_original(launches):
    original = nn.Sequential(nn.LayerNorm(4), nn.Dropout()).to(DEVICE)
    model, x = nn.ModuleDict({"norm": sw.fuse(original)}), randn(3, 4)
    assert type(original) is nn.Sequential and isinstance(model.norm, nn.Sequential)
    assert list(model.state_dict()) == ["norm.0.weight", "norm.0.bias"] and model.norm[0] is original[0]
    model.double().eval()
    assert not original.training and original[0].weight.dtype == torch.float64
    wanted = original(x.double())
    assert not launches
    file = io.BytesIO()
    torch.save(model, file)
    twins = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)]
    for fused in (model.norm, sw.fuse(model.norm), *(twin.norm for twin in twins)):
        assert_close(fused(x.double()), wanted)
    assert len(launches) == 4 and all(twin.norm[0].weight is not original[0].weight for twin in twins)
    assert_close(torch.compile(model.norm, backend="eager", fullgraph=True)(x.double()), wanted)


def test_hooks_get_real_tensors_once(launches):
    original, seen = nn.Sequential(nn.Tanh(), nn.ELU()), []
    original.register_forward_hook(lambda module, inputs, y: seen.append(y))
    fused, x = sw.fuse(original), randn(3, grad=True)
    fused.register_full_backward_hook(lambda module, gradients, _: seen.append(gradients[0]))
    (y := fused(x)).sum().backward()
    assert_close(seen, [y, x.grad])
    assert len(launches) == 2
    original[0].register_forward_hook(lambda module, inputs, y: seen.append(y))
    fused(x)
    assert_close(seen[2], x.tanh())


@pytest.mark.no_kernels
def test_the_docs_list_what_is_known():
    table = (ROOT / "docs/fusion.md").read_text().split("## What the function may contain")[1].split("###")[0]
    assert set(re.findall(r"`([\w.]+)`", table)) == KNOWN
