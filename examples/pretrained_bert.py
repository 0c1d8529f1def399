"""Run google-bert/bert-base-uncased, unedited: compiled, and under `accelerate`. It needs `transformers`.

Without a GPU, set STRIDEWISE_BACKEND=triton and TRITON_INTERPRET=1, or PyTorch does all the work.
"""

from typing import Any

import torch
import transformers

import stridewise as sw

NAME = "google-bert/bert-base-uncased"


def compared(model: Any, inputs: Any) -> torch.Tensor:
    """The compiled model's logits, once both ways have matched PyTorch's."""
    wanted, logits = model(**inputs).logits, torch.compile(model, backend="stridewise")(**inputs).logits
    with sw.accelerate() as report:
        accelerated = model(**inputs).logits
    print("accelerate", report)
    torch.testing.assert_close((logits, accelerated), (wanted, wanted), rtol=1e-3, atol=1e-3)
    print(f"compiled: the logits are within {(logits - wanted).abs().max():.1e} of PyTorch's")
    return logits


def main(device: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForMaskedLM.from_pretrained(NAME, attn_implementation="eager", use_kernels=False).to(
        device
    )
    inputs = tokenizer("The capital of France is [MASK].", return_tensors="pt").to(device)
    guess = compared(model, inputs)[inputs.input_ids == tokenizer.mask_token_id].argmax(-1)
    print("The capital of France is", tokenizer.decode(guess))


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
