"""`explain` of compiled code: what a step gains over the uncompiled model's, and what is in the way."""

import copy

import pytest
import torch
from torch import nn

import stridewise as sw
from stridewise.models.explanation import step_cost

from .architectures import build
from .helpers import DEVICE, compiled, randn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def test_it_shows_regions_and_the_rest_and_changes_nothing(launches):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8, bias=False)).to(DEVICE)

    def function(x):
        return (model(x).sin() * x).cumsum(0)

    explanation, line = sw.explain(compiled(function), randn(64, 8)), function.__code__.co_firstlineno + 1
    assert f"1 x sin, mul at {__file__}:{line}" in str(explanation)
    assert f"cumsum at {__file__}:{line} (cumsum, flip), because it is not among the" in str(explanation)
    assert explanation.eager_bytes - explanation.compiled_bytes == 64 * 8 * 4 * (5 + 8 - 3 - 4)
    assert not launches and not model[1].num_batches_tracked and model[0].weight.grad is None


def test_the_figures_of_a_chain():
    x = torch.empty(1000, 250, device="meta", requires_grad=True)
    explanation = sw.explain(compiled(lambda x: x.sin().sin().sin()), x)
    assert (explanation.eager_launches, explanation.compiled_launches) == (9, 2)
    assert (explanation.eager_bytes, explanation.compiled_bytes) == (21 * x.nbytes, 5 * x.nbytes)
    # The result, its gradient and the input's.
    assert explanation.compiled_peak_bytes == 3 * x.nbytes < explanation.eager_peak_bytes
    assert "21 MB" in str(explanation) and "4.20x" in str(explanation)


def test_breaks_come_first_and_the_rest_is_ranked_by_bytes():
    def function(x):
        few = x[0].cumprod(0).sin() * 2
        print(end="")
        return (x.cumsum(0) + few).sin()

    for _ in range(2):  # the second time, Dynamo traces nothing
        text = str(sw.explain(compiled(function), randn(64, 8)))
        assert f"{__file__}:{function.__code__.co_firstlineno + 2}" in text.partition("left to PyTorch")[0]
        assert text.index("graph breaks:") < text.index("cumsum at") < text.index("cumprod at")


def large_llama():
    with torch.device("meta"):
        model, _ = build("llama", hidden_size=4096, head_dim=128, intermediate_size=14336, use_cache=False)
    tokens = torch.zeros(4, 4096, dtype=torch.long, device="meta")
    return model.bfloat16().train(), {"input_ids": tokens, "labels": tokens}


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_model_without_memory_beside_its_uncompiled_self(reentrant):
    model, inputs = large_llama()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    plain = step_cost(copy.deepcopy(model), (), inputs)
    with sw.backend("auto"):
        explanation = sw.explain(sw.compile(model), **inputs)
    assert (explanation.eager_bytes, explanation.eager_peak_bytes) == (plain.bytes, plain.peak_bytes)
    assert explanation.eager_bytes > 3 * explanation.compiled_bytes
    assert explanation.eager_peak_bytes > explanation.compiled_peak_bytes
    text = str(explanation)
    assert "2 x silu, mul at " in text and "graph breaks: none" in text and len(text.splitlines()) <= 24
    assert all(p.grad is None for p in model.parameters())


def test_it_names_a_break_that_leaves_no_graph():
    def function(x):
        for _ in range(3):
            x = x.sin() * 2
            print(end="")
        return last(x)

    last = compiled(lambda x: x.cos() + 1)
    text = str(sw.explain(compiled(function), randn(64, 8)))
    assert "graph breaks: none" not in text and "outside any compiled graph" in text


def test_a_module_that_keeps_a_result_is_left_as_it_was():
    class Caching(nn.Module):
        def forward(self, x):
            self.table = getattr(self, "table", x.detach().cos())
            return self.dense(x).sin() * self.table

    model, x = Caching(), randn(4, 8)
    model.dense = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8).to(DEVICE))
    twin = copy.deepcopy(sw.compile(model))
    for function in (model, lambda x: model(x).sum()):
        assert sw.explain(function, x).compiled_bytes
    torch.testing.assert_close((model(x), model.state_dict()), (twin(x), twin.state_dict()))


def test_what_it_cannot_run_is_named():
    with pytest.raises(RuntimeError, match=rf"{__file__}:\d+ needs a tensor's values"):
        sw.explain(lambda x: x[x > 0], randn(4))
    with pytest.raises(RuntimeError, match="lazy module"):
        sw.explain(nn.LazyLinear(4), randn(4))
