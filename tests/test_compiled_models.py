"""Unedited models of transformers under `torch.compile(backend="stridewise")`, beside eager PyTorch.

A sample runs by default. `--all-architectures` runs the rest, and the longer training.
"""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import stridewise as sw

from .architectures import ARCHITECTURES, build
from .helpers import DEVICE, SIMULATED_GPU, compiled, saved_bytes

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def sampled(names, cases, sample):
    rest = pytest.mark.sweep("--all-architectures")
    return pytest.mark.parametrize(names, [x if x in sample else pytest.param(x, marks=rest) for x in cases])


def step(run, model, inputs):
    result = run(**inputs)
    gradients = torch.autograd.grad(
        result.loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True
    )
    return result.loss, result.logits, torch.cat([g.flatten() for g in gradients])


def assert_same_step(ours, theirs):
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got - wanted).norm() <= 1e-4 * wanted.norm()


@pytest.fixture
def everything(request):
    return request.config.getoption("--all-architectures")


@pytest.mark.thorough(sample=3)
@pytest.mark.filterwarnings("error:sw.compile")
@pytest.mark.parametrize("wrap", [compiled, sw.compile])
@sampled("name", ARCHITECTURES, ["llama", "gpt2", "resnet"])
def test_forward_and_backward(launches, name, wrap):
    model, inputs = build(name)
    given = inputs()
    wanted = step(model, model, given)
    assert_same_step(step(wrap(model), model, given), wanted)
    assert launches


@pytest.mark.skipif(SIMULATED_GPU, reason="its eager layer_norm saves statistics in bf16, where CUDA's saves fp32")
@sampled("name", ["llama", "gpt2", "bert", "convnext"], ["bert"])
def test_no_more_is_saved_than_by_eager(name):
    model, inputs = build(name)
    given = {key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs().items()}
    ours, theirs = (saved_bytes(lambda run=run: run(**given)) for run in (compiled(model.bfloat16().train()), model))
    assert ours <= theirs


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_training_follows_its_eager_twin(everything, name):
    """GPT-2 has dropout, so the twins must also draw alike."""
    model, inputs = build(name, num_hidden_layers=2 if everything else 1)
    batches, curves, next_draws = [inputs() for _ in range(4)], [], []
    for twin, wrap in ((copy.deepcopy(model), compiled), (model, lambda x: x)):
        run, optimizer, losses = wrap(twin.train()), torch.optim.AdamW(twin.parameters(), 3e-3), []
        torch.manual_seed(1)
        for number in range(50 if everything else 5):
            losses.append(run(**batches[number % 4]).loss)
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
        next_draws.append(torch.rand(4, device=DEVICE))
    assert_close(*curves, rtol=1e-4, atol=0)
    assert torch.equal(*next_draws)
    assert curves[0][-1] < curves[0][0]
    print("losses:", curves[0][[0, -1]].tolist(), "largest gap:", (curves[0] - curves[1]).abs().max().item())


@pytest.mark.gpu
@sampled("dtype", [torch.bfloat16, torch.float16], [torch.bfloat16])
@sampled("name", ["llama", "gpt2"], ["llama"])
def test_under_cudas_autocast_a_step_is_as_near_to_fp32s_as_eagers(launches, name, dtype):
    model, inputs = build(name, num_hidden_layers=1)
    given, narrowed = inputs(), torch.autocast("cuda", dtype)
    with sw.backend("auto"):
        ours, theirs, exact = (step(run, model, given) for run in (narrowed(compiled(model)), narrowed(model), model))
    assert launches and [x.dtype for x in ours] == [x.dtype for x in theirs]
    assert_close(ours[0], exact[0], rtol=torch.finfo(dtype).eps, atol=0)
    for got, eager, wanted in zip(ours[1:], theirs[1:], exact[1:], strict=True):
        assert (got - wanted).norm() <= 1.5 * (eager - wanted).norm()


@sampled("cache", ["dynamic", "static"], ["dynamic"])
def test_generate_with_a_cache(launches, cache):
    model, _ = build("llama", num_hidden_layers=1)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    prompt = torch.randint(3, 64, (2, 5), device=DEVICE)
    wanted = model.generate(prompt, **options)
    model.forward = compiled(model.forward)
    got = model.generate(prompt, **options)
    assert_close((got.sequences, got.logits), (wanted.sequences, wanted.logits))
    assert launches


@pytest.mark.gpu
def test_generate_compiles_with_the_backend_that_it_is_given(launches):
    model, _ = build("llama", num_hidden_layers=1)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": "static"}
    prompt = torch.randint(3, 64, (2, 5), device=DEVICE)
    wanted = model.generate(prompt, disable_compile=True, **options)
    got = model.generate(prompt, compile_config=transformers.CompileConfig(backend="stridewise"), **options)
    assert torch.equal(got, wanted) and launches
