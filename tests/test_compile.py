"""`sw.compile`: the model stays what it was, and each of its layers is fused."""

import contextlib
import copy
import functools
import inspect
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.models import compilation
from stridewise.models.structure import Part, parts_of

from .architectures import build
from .helpers import DEVICE, compiled, randn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, x, scale=1.0):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + F.dropout(self.down(F.silu(gate) * up), 0.1, self.training) * scale


class Stack(nn.Module):
    def __init__(self, depth=3, block=Block):
        super().__init__()
        self.blocks, self.reentrant = nn.ModuleList(block() for _ in range(depth)), None

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class Net(nn.Module):
    def __init__(self, *args):
        super().__init__()
        self.first, self.stack, self.head = nn.Linear(8, 8), Stack(*args), nn.Linear(8, 5)
        self.to(DEVICE)

    def forward(self, x, *, cap=3.0):
        """Returns a loss."""
        return (cap * (self.head(self.stack(self.first(x))) / cap).tanh()).logsumexp(-1).mean()


@pytest.fixture
def graphs(monkeypatch):
    """Those that reach the backend."""
    made, backend = [], compilation.compile_graph
    monkeypatch.setattr(
        compilation, "compile_graph", lambda graph, inputs: made.append(graph) or backend(graph, inputs)
    )
    return made


def step(model, *args, **kwargs):
    torch.manual_seed(1)
    result = model(*args, **kwargs)
    loss = getattr(result, "loss", result)
    model.zero_grad()
    loss.backward()
    return loss, [p.grad for p in model.parameters()]


def assert_same_step(ours, theirs, *args, **kwargs):
    assert_close(step(ours, *args, **kwargs), step(theirs, *args, **kwargs), rtol=1e-4, atol=1e-5)


def twins(model):
    return sw.compile(copy.deepcopy(model)), model


def test_the_model_stays_what_it_was(launches):
    plain, calls = Net(), []
    plain.stack.blocks[1].register_forward_hook(lambda module, args, y: calls.append(module) or y * 2)
    model = copy.deepcopy(plain)
    assert sw.compile(model) is model is sw.compile(model)
    assert [type(x) for x in model.modules()] == [type(x) for x in plain.modules()]
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert model.forward.__doc__ == "Returns a loss." and list(model.state_dict()) == list(plain.state_dict())
    assert_same_step(model, plain, randn(4, 8), cap=2.0)
    assert launches and calls == [model.stack.blocks[1], plain.stack.blocks[1]]


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_inside_one_of_equal_layers_runs_whenever_it_is_added(is_global):
    (model, plain), x = twins(Net()), randn(4, 8)
    step(model, x)
    hooked = [net.stack.blocks[1].up for net in (model, plain)]
    registers = (
        [nn.modules.module.register_module_forward_hook] if is_global else [y.register_forward_hook for y in hooked]
    )
    with contextlib.ExitStack() as stack:
        for register in registers:
            stack.enter_context(register(lambda module, args, y: y * 2 if any(module is x for x in hooked) else y))
        assert_same_step(model, plain, x)
    assert_same_step(model, plain, x)


@pytest.mark.parametrize("reentrant", [None, False])
def test_lazy_layers_draw_eagers_weights(launches, reentrant):
    def lazy():
        net = Net(3, lambda: nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LayerNorm(8)))
        net.stack.reentrant = reentrant
        return net

    (model, plain), x = twins(lazy()), randn(4, 8)
    for _ in range(2):
        assert_same_step(model, plain, x)
    assert launches


def test_threads_may_make_their_first_calls_together():
    compiled(torch.sin)(randn(1))  # without a GPU, torch 2.11 crashes after the thread that traced first has ended
    (model, plain), inputs = twins(Net().eval()), [randn(rows, 8, grad=True) for rows in range(2, 6)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), list(map(plain, inputs)))


def test_a_deep_copy_is_compiled_and_has_its_own_weights(launches, graphs):
    (model, plain), x = twins(Net()), randn(4, 8)
    step(model, x)
    twin, count = copy.deepcopy(model), len(graphs)
    nn.init.zeros_(model.stack.blocks[0].up.weight)
    launches.clear()
    assert_same_step(twin, plain, x)
    assert launches and len(graphs) == count


def test_a_shallow_copy_and_a_replica_call_themselves():
    (block, plain), x = twins(Block().to(DEVICE).eval()), randn(4, 8)
    with pytest.warns(UserWarning, match="DataParallel"):
        copies = [copy.copy(block), block._replicate_for_data_parallel()]
    plain.norm = nn.Identity()
    for twin in copies:
        twin._modules = {**twin._modules, "norm": plain.norm}
        assert_close(twin(x), plain(x))


def test_a_saved_model_opens_without_us_and_can_be_compiled_again(launches):
    (model, plain), x = twins(Net()), randn(4, 8)
    step(model, x)
    torch.save(model, file := io.BytesIO())
    assert b"stridewise" not in pickle.dumps(model)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    launches.clear()
    assert_same_step(loaded, plain, x)
    assert not launches
    assert_same_step(sw.compile(loaded), plain, x)
    assert launches


def test_equal_layers_are_compiled_once_and_so_is_the_loss(graphs):
    model = sw.compile(Net(12))
    step(model, randn(4, 8))
    assert sum("silu" in graph.code for graph in graphs) == sum("logsumexp" in graph.code for graph in graphs) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_second_derivatives(launches, reentrant):
    (model, plain), x = twins(Net()), randn(4, 8, grad=True)
    step(model, x)
    without = len(launches)
    model.stack.reentrant = plain.stack.reentrant = reentrant
    launches.clear()
    assert_same_step(model, plain, x)
    assert len(launches) > without
    if not reentrant:
        slopes = [torch.autograd.grad(net.eval()(x), x, create_graph=True)[0] for net in (model, plain)]
        assert_close(*(torch.autograd.grad(slope.square().sum(), x) for slope in slopes))


@pytest.mark.thorough(sample=2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_checkpoint_inside_a_layers_forward_gets_the_whole_layer(graphs, reentrant, is_first):
    plain, inputs = build("llama", use_cache=False)
    model = copy.deepcopy(plain.train())
    for action in (sw.compile, lambda x: x.gradient_checkpointing_enable({"use_reentrant": reentrant}))[
        :: 2 * is_first - 1
    ]:
        action(model)
    assert_same_step(model, plain, **inputs())
    layers = [graph.code for graph in graphs if "silu" in graph.code]
    assert len(layers) == 1 + reentrant and all("scaled_dot_product" in code for code in layers)


class Noting(torch.utils._python_dispatch.TorchDispatchMode):
    """The arguments that attention's kernels get."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in str(func):
            self.seen.append([str(func), *(getattr(x, "shape", x) for x in (*args, *(kwargs or {}).values()))])
        return func(*args, **kwargs or {})


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize(("name", "part"), [("llama", ""), ("gpt2", ""), ("bert", ""), ("bert", "bert")])
def test_attention_gets_eagers_arguments(name, part):
    whole, inputs = build(name)
    tokens, seen = inputs()["input_ids"], []
    for model in twins(whole.eval().get_submodule(part)):
        model(tokens, attention_mask=torch.ones_like(tokens))
        with Noting() as noting:
            model(tokens, attention_mask=torch.ones_like(tokens))
        seen.append(noting.seen)
    assert seen[0] == seen[1] != []


def test_every_layer_of_a_deep_model_is_fused_with_a_cache(graphs):
    plain, inputs = build("llama", num_hidden_layers=torch.compiler.config.recompile_limit + 2, use_cache=True)
    with sw.backend("eager"):
        assert_same_step(*twins(plain), **inputs())
    assert sum("silu" in graph.code for graph in graphs) == plain.config.num_hidden_layers


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(launches, cache):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    prompt = torch.randint(3, 64, (2, 5), device=DEVICE)
    got, wanted = (model.generate(prompt, **options) for model in twins(build("llama", num_hidden_layers=1)[0]))
    assert_close((got.sequences, got.logits), (wanted.sequences, wanted.logits))
    assert launches


class Printing(Block):
    def forward(self, x):
        for layer in (self.norm, self.up):
            y = layer(x)
            print(end="")
        return y[:, :8].sin()


def test_a_model_that_stays_uncompiled_says_why_once():
    (model, plain), x = twins(Net(3, Printing)), randn(4, 8)
    with pytest.warns(UserWarning, match=rf"most of this model runs uncompiled.*{__file__}:\d+") as caught:
        assert_close(model(x), plain(x))
        model(x)
    assert len(caught) == 1


def test_weights_that_a_layer_does_not_use_are_no_cause_for_a_warning():
    model = Net()
    for block in model.stack.blocks:
        block.spare = nn.Linear(64, 64)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sw.compile")
        assert sw.compile(model)(randn(4, 8)).isfinite()


def test_other_compilers_and_transforms_trace_through_it():
    (model, plain), x = twins(Net().eval()), randn(4, 8)
    assert_close(compiled(model, fullgraph=True)(x), plain(x))
    assert_close(torch.export.export(model, (x,)).module()(x), plain(x))
    assert_close(torch.func.grad(model)(x), torch.func.grad(plain)(x))


def test_a_forward_that_was_replaced_on_the_module_is_kept(launches):
    plain, x = Net().eval(), randn(4, 8)
    first, second, _ = plain.stack.blocks
    first.forward = functools.partial(Block.forward, first, scale=2.0)
    second.forward = (lambda self, x: Block.forward(self, x, 3.0)).__get__(second)
    model = sw.compile(copy.deepcopy(plain))
    for twin in (model, copy.deepcopy(model)):
        assert_same_step(twin, plain, x)
    launches.clear()
    assert_close(pickle.loads(pickle.dumps(model.stack.blocks[0]))(x), first(x))
    assert not launches and model.stack.blocks[0](x).isfinite().all() and launches


def test_fx_traces_it_and_its_graphs_compile_and_pickle():
    (model, plain), x = (
        twins(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in "ab")).to(DEVICE)),
        randn(4, 8),
    )
    traced = sw.compile(torch.fx.symbolic_trace(model))
    assert_close([twin(x) for twin in (traced, pickle.loads(pickle.dumps(traced)))], [plain(x)] * 2)


def test_a_residual_block_is_not_divided_into_its_convolutions():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(depths=[2, 2], hidden_sizes=[16, 32], embedding_size=8)
    layers = [type(x).__name__ for x, part in parts_of(transformers.ResNetModel(config)).items() if part is Part.LAYER]
    assert layers == ["ResNetBottleNeckLayer"] * 4


def test_the_parts_of_a_model():
    def parts(model):
        found = parts_of(model)
        return {name: found[module] for name, module in model.named_modules() if module in found}

    assert parts(Net(1)) == {"": Part.OUTER, "stack": Part.HOLDER, "stack.blocks.0": Part.LAYER}
    assert parts(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))) == {"": Part.OTHER}
    assert parts(nn.Sequential(Block(), Block(), nn.LayerNorm(8))) == dict(
        zip(("", "0", "1", "2"), (Part.HOLDER, Part.LAYER, Part.LAYER, Part.OTHER), strict=True)
    )
    stages = parts(nn.Sequential(Stack(2), Stack(2)))
    assert stages["0"] is Part.HOLDER and stages["1.blocks.1"] is Part.LAYER
    with_small_parts = Block()
    with_small_parts.norms = nn.ModuleList(nn.Sequential(nn.LayerNorm(8)) for _ in range(2))
    assert parts(Stack(1, lambda: with_small_parts)) == {"": Part.HOLDER, "blocks.0": Part.LAYER}


@pytest.mark.parametrize("given", [torch.sin, None])
def test_only_a_module_is_taken(given):
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        sw.compile(given)
