"""transformers' `Trainer`, which compiles for itself."""

import os

import peft
import torch
import transformers as hf
from torch._dynamo.utils import counters

import fusile


def losses(folder, device, compiles):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=100, initializer_range=0.1))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    rows = [torch.randint(100, (12 + length % 5,)) for length in range(8)]

    def collate(batch):
        tokens = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long(), "labels": tokens}

    arguments = hf.TrainingArguments(
        str(folder),
        max_steps=12,
        learning_rate=5e-3,
        per_device_train_batch_size=2,
        bf16=True,
        use_cpu=device == "cpu",
        torch_compile=compiles,
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
    )
    trainer = hf.Trainer(model, arguments, data_collator=collate, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_lora_under_autocast_follows_eagers_losses(device, tmp_path, monkeypatch):
    # Trainer would leave its choices in the environment.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    expected = losses(tmp_path, device, compiles=False)
    counters.clear()
    with fusile.replace_inductor(), torch.profiler.profile() as profile:
        actual = losses(tmp_path, device, compiles=True)

    assert any(event.name.startswith("fusile::") for event in profile.events()) and not counters["inductor"]
    assert len(actual) == 12 and sum(actual[-4:]) < 0.9 * sum(actual[:4])
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)
