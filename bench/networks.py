"""The benchmark's models, unedited and shallow, each with the loss of one batch."""

import importlib.util
from collections.abc import Callable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import graphs, heads
from .architectures import ARCHITECTURES, Built
from .inductor import compiled_afresh

LIGER = "Liger"


class Network(NamedTuple):
    build: Callable[[bool, Any], Built]  # from whether it is tiny, and `torch.nn` or `stridewise.nn`
    dtype: torch.dtype = torch.bfloat16
    has_drop_ins: bool = False
    is_second_order: bool = False
    needs: str = "torch"
    is_countable: bool = True  # unless it has an operator that is one kernel only on a real GPU
    by_layers: bool = False  # compiled by `sw.compile`, as under a trainer
    gpu_bytes: int = 4 << 30  # that its hungriest way needs
    # Other ways to run it, by name: what each needs installed, and a function from the model to what is then called.
    peers: Mapping[str, tuple[str, Callable[[Any], Any]]] = MappingProxyType({})


def _language_model(name: str, task: str, vocabulary: int = 4096, **settings: Any) -> Network:
    def build(tiny: bool, _: Any) -> Built:
        import transformers

        width, layers, batch, length = (32, 1, 2, 8) if tiny else (1024, 4, 16, 1024)
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        sizes |= {"num_attention_heads": 8, "vocab_size": 128 if tiny else vocabulary}
        sizes |= {"max_position_embeddings": length}
        config = transformers.AutoConfig.for_model(name, **sizes, **settings, use_cache=False)
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=torch.get_default_dtype())
        tokens = torch.randint(config.vocab_size, (batch, length))
        return model, lambda run: run(input_ids=tokens, labels=tokens).loss

    return Network(build, needs="transformers", gpu_bytes=(4 << 30) + 16384 * vocabulary * 15)


def _patched_by_liger(model: Any) -> Any:
    from liger_kernel import transformers as patches

    getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
    return model


def _loss_alone(network: Network) -> Network:
    """The compiled code returns no logits, as under Liger's patch."""

    class LossAlone(nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, **inputs: Tensor) -> Any:
            return SimpleNamespace(loss=self.model(**inputs).loss)

    def build(tiny: bool, layers: Any) -> Built:
        model, loss = network.build(tiny, layers)
        return LossAlone(model), loss

    return network._replace(build=build, peers={LIGER: ("liger_kernel", lambda x: _patched_by_liger(x.model) and x)})


def _architecture(name: str, build: Callable[[], Built], needs: str) -> Network:
    peers = _WITH_LIGER if name in ("mistral", "qwen2", "qwen3", "gemma2", "olmo2", "phi3") else {}
    return Network(lambda tiny, layers: build(), needs=needs, by_layers=True, gpu_bytes=40 << 30, peers=peers)


def _head(kind: type[heads.Head], tokens: int, **peers: Any) -> Network:
    def build(tiny: bool, _: Any) -> Built:
        return kind(*((16, 8, 32) if tiny else (tokens, 2048, 128256))), lambda run: run()

    return Network(build, gpu_bytes=tokens * 128256 * 15, peers={"unchunked": ("torch", heads.unchunked), **peers})


def _fine_tuned(network: Network) -> Network:
    """As trainers run it: fp32 weights, bf16 autocast and checkpointing."""

    def build(tiny: bool, layers: Any) -> Built:
        model, loss = network.build(tiny, layers)
        model.gradient_checkpointing_enable()  # type: ignore[operator]
        device = torch.get_default_device().type
        return model, torch.autocast("cpu" if device == "meta" else device, torch.bfloat16)(loss)

    return network._replace(build=build, dtype=torch.float32, by_layers=True)


class _Update(nn.Module):
    """AdamW with its defaults, and an average of the weights."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(width, width), nn.LayerNorm(width))))
        self.weights = list(self.layers.parameters())
        self.optimizer, self.averages = torch.optim.AdamW(self.weights), [torch.zeros_like(x) for x in self.weights]
        for x in self.weights:
            x.grad = torch.randn_like(x)

    @torch.no_grad()
    def forward(self) -> Tensor:
        self.optimizer.step()
        torch._foreach_lerp_(self.averages, self.weights, 0.1)  # type: ignore[arg-type]
        return self.averages[-2].mean()


def _optimizer(tiny: bool, _: Any) -> Built:
    return _Update(*((8, 1) if tiny else (2048, 12))), lambda run: run()


def _convnext(tiny: bool, _: Any) -> Built:
    import transformers

    width, batch, side = (8, 2, 16) if tiny else (96, 128, 224)
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[width, 2 * width], depths=[2, 2])
    images, labels = torch.randn(batch, 3, side, side), torch.arange(batch) % 2
    return transformers.ConvNextForImageClassification(config), lambda run: run(images, labels=labels).loss


def _burgers(tiny: bool, _: Any) -> Built:
    """The residual of Burgers' equation holds a second derivative, so a step takes a third."""
    width, count = (8, 16) if tiny else (256, 1 << 17)
    hidden = (layer for _ in range(3) for layer in (nn.Linear(width, width), nn.Tanh()))
    points = torch.rand(count, 2, requires_grad=True)

    def loss(run: Callable[..., Any]) -> Tensor:
        u = run(points)[:, 0]
        (first,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        return (first[:, 1] + u * first[:, 0] - 0.01 * second[:, 0]).square().mean()

    return nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1)), loss


def _force_field(tiny: bool, _: Any) -> Built:
    width, atoms, neighbours = (8, 4, 4) if tiny else (128, 8192, 32)
    species, positions = torch.randint(10, (atoms,)), torch.rand(atoms, 3, requires_grad=True)
    edges, observed = graphs.edges(atoms, neighbours), torch.randn(atoms, 3)

    def loss(run: Callable[..., Any]) -> Tensor:
        (slopes,) = torch.autograd.grad(run(species, positions, *edges), positions, create_graph=True)
        return (slopes - observed).square().mean()

    return graphs.ForceField(width, 1 if tiny else 3), loss


def _graph_attention(tiny: bool, _: Any) -> Built:
    width, nodes, degree = (2, 4, 4) if tiny else (32, 100_000, 20)
    x, edges = torch.randn(nodes, 4 * width), graphs.edges(nodes, degree)
    return graphs.GraphAttention(4, width), lambda run: run(x, *edges)


def _lstm_cell(tiny: bool, layers: Any) -> Built:
    x = torch.randn((2, 8) if tiny else (16384, 1024))
    return layers.LSTMCell(x.shape[1], x.shape[1]), lambda cell: _size_of(cell(x, cell(x, cell(x, cell(x))))[0])


def _mlp(tiny: bool, layers: Any) -> Built:
    x = torch.randn((2, 8) if tiny else (16384, 1024))
    sizes = x.shape[1], 4 * x.shape[1]
    first = [nn.Linear(*sizes), nn.GELU()] if layers is nn else [layers.Linear(*sizes, activation="gelu")]
    return nn.Sequential(*first, nn.Linear(sizes[1], sizes[0])), lambda run: _size_of(run(x))


def _size_of(result: Tensor) -> Tensor:
    return result[..., :8].float().square().mean()


_WITH_LIGER = {LIGER: ("liger_kernel", _patched_by_liger)}
_LLAMA = _language_model("llama", "CausalLM", 32000, num_key_value_heads=2)._replace(peers=_WITH_LIGER)
_DETERMINISTIC = {
    "eager, deterministic": ("torch", graphs.deterministic(lambda model: model)),
    "torch.compile, deterministic": (
        "torch",
        graphs.deterministic(lambda model: compiled_afresh(model, fullgraph=False)),
    ),
}
_ALL = {
    "Llama": _LLAMA,
    "Llama, loss alone": _loss_alone(_LLAMA),
    "Llama, fine-tuning": _fine_tuned(_LLAMA),
    "head, cross-entropy of 8,192 tokens": _head(heads.CrossEntropy, 8192, **heads.CROSS_ENTROPY_PEERS),
    "head, cross-entropy of 32,768 tokens": _head(heads.CrossEntropy, 32768, **heads.CROSS_ENTROPY_PEERS),
    "head, DPO of 32,768 tokens": _head(heads.Preferences, 32768),
    "optimizer": Network(_optimizer, torch.float32),
    "physics-informed network": Network(_burgers, torch.float32, is_second_order=True),
    "force field": Network(_force_field, torch.float32, is_second_order=True, gpu_bytes=8 << 30, peers=_DETERMINISTIC),
    "graph attention": Network(_graph_attention, torch.float32, gpu_bytes=8 << 30, peers=_DETERMINISTIC),
    "GPT-2": _language_model(
        "gpt2", "CausalLM", 50257, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0
    ),
    "BERT": _language_model("bert", "MaskedLM", 30522, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
    "ConvNeXt": Network(_convnext, needs="transformers"),
    "LSTMCell": Network(_lstm_cell, has_drop_ins=True, is_countable=False),
    "MLP": Network(_mlp, has_drop_ins=True),
}
SURVEY = {name: _architecture(name, x, needs) for needs, own in ARCHITECTURES.items() for name, x in own.items()}
NETWORKS = {name: network for name, network in (_ALL | SURVEY).items() if importlib.util.find_spec(network.needs)}


def build(name: str, device: str, layers: Any = nn, tiny: bool = False) -> Built:
    before = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(NETWORKS[name].dtype)
    try:
        with torch.device(device):
            return NETWORKS[name].build(tiny, layers)
    finally:
        torch.set_default_dtype(before)
