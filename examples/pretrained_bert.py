"""Run google-bert/bert-base-uncased, unedited, under `accelerate`. It downloads the model and needs `transformers`.

The `auto` backend leaves a sentence this short to PyTorch. Set STRIDEWISE_BACKEND=triton to take every call.
"""

from typing import Any

import torch
import transformers

import stridewise as sw

NAME = "google-bert/bert-base-uncased"


def compared(model: Any, inputs: Any) -> torch.Tensor:
    """The accelerated model's logits, once they have matched PyTorch's."""
    with sw.accelerate() as report:
        logits = model(**inputs).logits
    print(report)
    torch.testing.assert_close(logits, model(**inputs).logits, rtol=1e-3, atol=1e-3)
    return logits


def main(device: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForMaskedLM.from_pretrained(NAME, attn_implementation="eager").to(device)
    inputs = tokenizer("The capital of France is [MASK].", return_tensors="pt").to(device)
    guess = compared(model, inputs)[inputs.input_ids == tokenizer.mask_token_id].argmax(-1)
    print("The capital of France is", tokenizer.decode(guess))


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
