"""Random programs under the backend, beside the uncompiled function: values, writes, aliases and two derivatives."""

import traceback

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.dynamo import policy

from .helpers import DEVICE, compiled
from .random_models import ARGUMENTS, doubled, random_model

pytestmark = pytest.mark.filterwarnings("ignore:::torch")


def pytest_generate_tests(metafunc):
    first, count = (0, 6) if metafunc.function is test_in_kernels else (100_000, 40)
    metafunc.parametrize("seed", range(first, first + count * metafunc.config.getoption("--programs")))


def leaves_for(model, call, dtype):
    shapes = {"x": (call.rows, 8), "y": (call.rows, 8), "weight": (8, 8), "bias": (8,), "scale": (8,), "buffer": (8,)}
    values = {name: torch.randn(shape) / (3 if name == "weight" else 1) for name, shape in shapes.items()}
    return {name: x.to(model.dtype).to(DEVICE, dtype).requires_grad_(name != "buffer") for name, x in values.items()}


def arguments_for(model, call, leaves):
    """None is a leaf, so that all may be written."""
    given = {name: (x.detach() if name in model.frozen else x).clone() for name, x in leaves.items()}
    if call.is_transposed:
        given["x"] = given["x"].T.contiguous().T
    if call.alias:
        given["y"] = eval(call.alias, dict(given))
    given |= {"mask": (torch.rand(call.rows, 8) < 0.4).to(DEVICE), "classes": torch.randint(8, (call.rows,)).to(DEVICE)}
    return [given[name] for name in ARGUMENTS.split(", ")]


def gradients(values, leaves, **options):
    weights = (torch.arange(y.numel(), device=DEVICE).view(y.shape).cos() for y in values)
    total = sum((y.double().tanh() * weight).sum() for y, weight in zip(values, weights, strict=True))
    if not total.requires_grad:
        return [torch.zeros_like(x) for x in leaves]
    return torch.autograd.grad(total, leaves, materialize_grads=True, **options)


def stages(function, model, call, dtype):
    """Yields what can be seen after the call, and after each backward."""
    torch.manual_seed(call.rows)
    leaves = leaves_for(model, call, dtype)
    arguments, leaves = arguments_for(model, call, leaves), [x for x in leaves.values() if x.requires_grad]
    with torch.autocast(DEVICE, torch.bfloat16, enabled=model.autocasts and dtype != torch.float64):
        results = (
            checkpoint(function, *arguments, use_reentrant=False) if call.is_checkpointed else function(*arguments)
        )
    tensors = [*results, *arguments[:6]]
    layouts = [(x.dtype, x.shape, x.stride(), x.requires_grad) for x in tensors]
    shared = [[a.untyped_storage() is b.untyped_storage() for a in tensors] for b in tensors]
    yield "call", (layouts, shared, torch.rand(2, device=DEVICE).tolist()), [x.detach().clone() for x in tensors]

    # Not views: PyTorch can crash on a hook for one whose base has been written.
    visible = [y for y in results if y.requires_grad and not y._is_view()]
    if visible and call.hooked is not None:
        visible[call.hooked % len(visible)].register_hook(doubled)
    for place in call.overwritten:
        (tensors[place] if call.is_tracked else tensors[place].detach()).mul_(1.5)
    if call.has_a_backward_each:
        for y in results:
            yield "backward from one result", None, gradients([y], leaves)
        return
    first = gradients([*results, *arguments[:2]], [*leaves, *visible], create_graph=True)
    yield "first derivative", None, first
    if "register_hook" not in model.source:
        yield "second derivative", None, gradients(first, leaves)


def until_an_error(found):
    """A program may be one that PyTorch refuses, such as one that overwrites a saved tensor."""
    try:
        yield from found
    except RuntimeError:
        return


def with_allowed_writes(function, model, call):
    def reached(places):
        return len(list(until_an_error(stages(function, model, call._replace(overwritten=places), model.dtype))))

    furthest = reached(())
    return call._replace(overwritten=tuple(place for place in call.overwritten if reached((place,)) == furthest))


def assert_near(model, got, wanted, exact):
    """Halves may be as far from the exact values as PyTorch's are. Any program may cast to fp32."""
    epsilon = 2**-20 if model.dtype == torch.float64 else 2**-10 if model.dtype == torch.float16 else 2**-7
    scale = max(1, *(x.abs().max().item() for x in exact))
    theirs = max((y.double() - z).abs().max().item() for y, z in zip(wanted, exact, strict=True))
    for place, (x, z) in enumerate(zip(got, exact, strict=True)):
        error = (x.double() - z).abs().max().item()
        assert error <= 4 * theirs + 8 * epsilon * scale, f"tensor {place} is off by {error}, PyTorch's by {theirs}"


def is_dynamos_own(error):
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return files[-1].endswith("meta_utils.py") and not any(x.startswith(sw.__path__[0]) for x in files)


def check(seed):
    model = random_model(seed)
    torch.compiler.reset()
    plain, ours, call, stage = model.function(), compiled(model.function(), dynamic=model.dynamic), None, "start"
    try:
        for call in [with_allowed_writes(plain, model, call) for call in model.calls]:
            wanted = exact = list(until_an_error(stages(plain, model, call, model.dtype)))
            if model.dtype != torch.float64:
                exact = list(until_an_error(stages(plain, model, call, torch.float64)))
            got = stages(ours, model, call, model.dtype)
            for (stage, facts, tensors), (*_, exactly) in zip(wanted, exact, strict=False):  # noqa: B007
                _, our_facts, our_tensors = next(got)
                assert our_facts == facts
                assert_near(model, our_tensors, tensors, exactly)
    except Exception as error:
        if is_dynamos_own(error):
            pytest.skip(f"Dynamo fails before it calls the backend: {error}")
        error.add_note(f"{stage} of {call}\n{model._replace(source=None, calls=None)}\n{model.source}")
        raise


def test_in_kernels(seed):
    check(seed)


@pytest.mark.thorough(sample=10)
@pytest.mark.no_kernels
def test_in_torch_operations(seed, monkeypatch):
    monkeypatch.setattr(policy, "requested_backend", lambda: "triton")  # the regions stay, with their formulas
    with sw.backend("eager"):
        check(seed)
