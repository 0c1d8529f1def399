"""Models of transformers and diffusers at their libraries' default widths, cut to a few layers."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, Callable[[Callable[..., Any]], Tensor]]
_BIASED = {"attn_implementation": "eager"}  # the simulated GPU has no fused attention that trains a bias
_TWO = {"num_hidden_layers": 2}


def _model(name: str, task: str, settings: dict[str, Any]) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(name, **settings, use_cache=False)
    # With dropout, attention would be one operator on a real GPU, but many on the simulated one.
    config.update({key: 0.0 for key in config.to_dict() if re.search("att.*drop|dropout_rate|layerdrop", key)})
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=torch.get_default_dtype())


def _text(name: str, task: str, batch: int, length: int, **settings: Any) -> Built:
    model = _model(name, task, settings or _TWO)
    tokens = torch.randint(3, model.config.vocab_size, (batch, length))
    return model, lambda run: run(input_ids=tokens, labels=tokens).loss


def _images(name: str, **settings: Any) -> Built:
    images, labels = torch.randn(96, 3, 224, 224), torch.arange(96) % 2
    return _model(name, "ImageClassification", settings or _TWO), lambda run: run(images, labels=labels).loss


def _whisper() -> Built:
    sounds, tokens = torch.randn(24, 80, 3000), torch.randint(1000, (24, 200))
    model = _model("whisper", "SpeechSeq2Seq", {"encoder_layers": 2, "decoder_layers": 2})
    return model, lambda run: run(input_features=sounds, labels=tokens).loss


def _denoiser(name: str, shape: tuple[int, ...], conditions: Callable[[int], dict[str, Any]], **settings: Any) -> Built:
    import diffusers

    x, given = torch.randn(shape), conditions(shape[0])
    return getattr(diffusers, name)(**settings), lambda run: run(x, **given).sample.float().square().mean()


def _times(batch: int) -> dict[str, Any]:
    return {"timestep": torch.arange(batch)}


def _classes(batch: int) -> dict[str, Any]:
    return _times(batch) | {"class_labels": torch.arange(batch)}


def _prompts(pooled: int, batch: int) -> dict[str, Any]:
    texts = {"encoder_hidden_states": torch.randn(batch, 333, 4096), "pooled_projections": torch.randn(batch, pooled)}
    return _times(batch) | texts


def _prompts_and_positions(batch: int) -> dict[str, Any]:
    return _prompts(768, batch) | {"img_ids": torch.zeros(4096, 3), "txt_ids": torch.zeros(333, 3)}


_DECODERS = ("mistral", "qwen2", "qwen3", "gemma2", "olmo2", "phi3", "cohere", "gpt_neox", "phi", "starcoder2", "opt")
_UNET = {"block_out_channels": (128, 256), "layers_per_block": 1}
_UNET |= {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
# By the library that each needs. A decoder's name is its `model_type`.
ARCHITECTURES: dict[str, dict[str, Callable[[], Built]]] = {
    "transformers": {
        **{name: partial(_text, name, "CausalLM", 3, 2000) for name in _DECODERS},
        **{name: partial(_text, name, "MaskedLM", 24, 500) for name in ("albert", "deberta-v2", "modernbert")},
        "t5": partial(_text, "t5", "Seq2SeqLM", 24, 500, num_layers=2, decoder_start_token_id=0, **_BIASED),
        "whisper": _whisper,
        **{name: partial(_images, name) for name in ("vit", "dinov2")},
        "swin": partial(_images, "swin", depths=[2, 2], num_heads=[3, 6], **_BIASED),
        "resnet": partial(_images, "resnet", depths=[2, 2], hidden_sizes=[256, 512]),
    },
    "diffusers": {
        "DiT": partial(_denoiser, "DiTTransformer2DModel", (48, 4, 32, 32), _classes, num_layers=2),
        "SD3": partial(_denoiser, "SD3Transformer2DModel", (4, 16, 128, 128), partial(_prompts, 2048), num_layers=2),
        "Flux": partial(
            _denoiser,
            "FluxTransformer2DModel",
            (2, 4096, 64),
            _prompts_and_positions,
            num_layers=1,
            num_single_layers=1,
        ),
        "UNet": partial(_denoiser, "UNet2DModel", (24, 3, 64, 64), _times, **_UNET),
    },
}
