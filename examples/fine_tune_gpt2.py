"""Fine-tune distilbert/distilgpt2 with its dropout on, compiled and not, from one seed. It needs `transformers`.

An argument names another model, or a folder. Without a GPU, run it on the simulated one, or PyTorch does all the work.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import stridewise as sw

STEPS, BATCH, LENGTH = 5, 2, 16


def losses(model: Any, batches: torch.Tensor) -> torch.Tensor:
    torch.manual_seed(0)
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def main(device: str, name: str = "distilbert/distilgpt2") -> None:
    text = (Path(__file__).parent.parent / "LICENSE").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    batches = tokens[: STEPS * BATCH * LENGTH].view(STEPS, BATCH, LENGTH).to(device)
    # Without the kernels that transformers would fetch for a GPU, so that the twin is eager PyTorch.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False).to(device).train()
    wanted = losses(copy.deepcopy(model), batches)
    with sw.backend("triton" if device == "cuda" else "auto"):  # kernels, however small the batch
        got = losses(torch.compile(model, backend="stridewise"), batches)
    for step, pair in enumerate(zip(wanted.tolist(), got.tolist(), strict=True)):
        print("step {}: eager {:.6f}, stridewise {:.6f}".format(step, *pair))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *sys.argv[1:])
