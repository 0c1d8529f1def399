"""A few steps under each trainer with `sw.compile`, beside the eager twin. They need the `dev` extra's libraries."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import stridewise as sw

from .architectures import build
from .helpers import DEVICE

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo", "one_fresh_process"),
    pytest.mark.filterwarnings("error:sw.compile"),
]

STEPS = 3
WORDS = [f"w{number}" for number in range(60)]


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {word: nth for nth, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def texts(count, length):
    """Of unequal lengths."""
    return ["".join(f" {WORDS[x]}" for x in torch.randint(60, (length + nth % 3,))) + " " for nth in range(count)]


def settings(folder, **others):
    common = {"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 1}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    return {"output_dir": folder, "use_cpu": DEVICE == "cpu", "bf16": False} | common | quiet | others


def trained(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_trainer(model, folder, **others):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": x, "labels": x, "unused": "text"} for x in torch.randint(3, 64, (8, 10)).tolist()]
    arguments = transformers.TrainingArguments(**settings(folder, **others))
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    losses = trained(trainer)
    trainer.save_model()
    assert_close(type(model).from_pretrained(folder).state_dict(), model.state_dict(), check_device=False)
    return losses


def with_trainer_in_bf16(model, folder):
    return with_trainer(model, folder, bf16=True, gradient_checkpointing=True, gradient_accumulation_steps=2)


def with_sft(model, folder, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data, arguments = datasets.Dataset.from_dict({"text": texts(8, 6)}), trl.SFTConfig(**settings(folder))
    return trained(trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer(), **options))


def with_lora(model, folder):
    lora = pytest.importorskip("peft").LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear")
    return with_sft(model, folder, peft_config=lora)


def with_dpo(model, folder):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"prompt": texts(8, 3), "chosen": texts(8, 4), "rejected": texts(8, 2)})
    arguments, reference = trl.DPOConfig(**settings(folder)), copy.deepcopy(model)
    return trained(trl.DPOTrainer(model, reference, arguments, train_dataset=data, processing_class=tokenizer()))


def with_accelerate(model, folder):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=DEVICE == "cpu", mixed_precision="bf16")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    losses = []
    for tokens in torch.randint(3, 64, (STEPS, 2, 10), device=DEVICE):
        accelerator.backward(loss := model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(tokens).logits.isfinite().all()
    return losses


def with_lightning(model, folder):
    lightning, losses = pytest.importorskip("lightning"), []

    class Task(lightning.LightningModule):
        def training_step(self, tokens):
            losses.append((loss := self.model(input_ids=tokens, labels=tokens).loss).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    task = Task()
    task.model = model
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, default_root_dir=folder, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randint(3, 64, (2 * STEPS, 10)), 2))
    return losses


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize(
    "train", [with_trainer, with_trainer_in_bf16, with_sft, with_lora, with_dpo, with_accelerate, with_lightning]
)
def test_the_losses_are_the_eager_twins(launches, tmp_path, train):
    model, curves = build("llama")[0].train(), []
    for twin in (copy.deepcopy(model), sw.compile(model)):
        assert not launches
        torch.manual_seed(1)
        curves.append(train(twin, tmp_path))
    assert len(curves[0]) == STEPS
    assert_close(*curves, rtol=0, atol=0.02 if train in (with_trainer_in_bf16, with_accelerate) else 2e-3)
    # Each of the two layers has norms, a rotation and a gate, in both directions.
    assert len(launches) >= STEPS * 2 * 8
