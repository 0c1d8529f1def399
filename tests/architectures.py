"""Small configurations of models in transformers, with their inputs."""

import torch
import transformers

from .helpers import DEVICE

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
BOTH = {"d_model": 32, "vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BOTH |= {"decoder_start_token_id": 1}
SIDES = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
BART = BOTH | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIDES.items()}
PATCHES = TEXT | {"image_size": 32, "patch_size": 8}
WAVES = TEXT | {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}

CAUSAL, MASKED, SEQUENCES = "CausalLM", "MaskedLM", "Seq2SeqLM"
IMAGES, SOUNDS, SPEECH = "ImageClassification", "AudioClassification", "SpeechSeq2Seq"
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"), (CAUSAL, DECODER)),
    **dict.fromkeys(("olmo2", "phi3", "cohere", "granite", "starcoder2"), (CAUSAL, DECODER)),
    **dict.fromkeys(("gpt2", "gpt_neox", "phi", "bloom"), (CAUSAL, TEXT)),
    "falcon": (CAUSAL, TEXT),
    "opt": (CAUSAL, TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "gptj": (CAUSAL, TEXT | {"rotary_dim": 4}),
    "mamba": (CAUSAL, TEXT | {"state_size": 4}),
    "mixtral": (CAUSAL, EXPERTS | {"num_local_experts": 4}),
    "qwen2_moe": (
        CAUSAL,
        EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
    "olmoe": (CAUSAL, EXPERTS | {"num_experts": 4}),
    **dict.fromkeys(("bert", "roberta", "albert", "electra", "deberta-v2"), (MASKED, TEXT)),
    "modernbert": (MASKED, TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "t5": (SEQUENCES, BOTH | {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}),
    "bart": (SEQUENCES, BART),
    **dict.fromkeys(("vit", "dinov2", "beit"), (IMAGES, PATCHES)),
    "swin": (IMAGES, {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}),
    "convnext": (IMAGES, {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "convnextv2": (IMAGES, {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "resnet": (IMAGES, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "mobilenet_v2": (IMAGES, {"image_size": 32, "depth_multiplier": 0.25}),
    **dict.fromkeys(("wav2vec2", "hubert"), (SOUNDS, WAVES)),
    "whisper": (SPEECH, BART | {"num_mel_bins": 8, "max_source_positions": 16, "suppress_tokens": None}),
}


def build(name, **settings):
    """The model, in eval mode, and a function from a length to its inputs."""
    task, sizes = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **sizes | settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    model = model if model.device.type == "meta" else model.to(DEVICE)

    def inputs(length=12):
        tokens, classes = torch.randint(3, 64, (2, length), device=DEVICE), torch.arange(2, device=DEVICE)
        if task == IMAGES:
            return {"pixel_values": torch.randn(2, 3, 32, 32, device=DEVICE), "labels": classes}
        if task == SOUNDS:
            return {"input_values": torch.randn(2, 16 * length, device=DEVICE), "labels": classes}
        if task == SPEECH:
            return {"input_features": torch.randn(2, 8, 32, device=DEVICE), "labels": tokens}
        mask = torch.ones_like(tokens)
        mask[1, -3:] = 0
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}

    return model, inputs
