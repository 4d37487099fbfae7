"""Pretrained models as files, at other sizes than their examples', in a process without PyTorch."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import fusile
from exported import tensors
from exported_models import run_by_command, with_open_sizes
from hub import download
from workloads import AsModule, pretrained

EXAMPLE = Path(__file__).parents[3] / "examples" / "export_chat.py"


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "workload"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", pretrained.minilm),
        ("microsoft/resnet-50", pretrained.resnet50_pretrained),
        ("openai/whisper-tiny", pretrained.whisper),
    ],
)
def test_a_pretrained_model_matches_eager(name, workload, tmp_path):
    download(name)
    fn, arguments = workload("cpu")
    examples, dynamic = with_open_sizes(arguments)
    fusile.export(torch.export.export(AsModule(fn), tuple(examples), dynamic_shapes=dynamic), tmp_path / "model.fusile")
    actual, expected = run_by_command(tmp_path / "model.fusile", arguments), fn(*arguments)
    assert actual.shape == expected.shape and (actual - expected).norm() < 1e-4 * expected.norm()


@torch.no_grad()
def test_the_chat_example_chooses_tokens_that_eager_finds_likeliest(tmp_path):
    example = runpy.run_path(EXAMPLE)
    folder = download(example["MODEL"])
    subprocess.check_call([sys.executable, EXAMPLE, tmp_path / "chat.fusile", "--int8", "--context", "128"])
    assert (tmp_path / "chat.fusile").stat().st_size < 140e6
    model, tokenizer = fusile.load(tmp_path / "chat.fusile"), hf.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The three primary colours are", return_tensors="pt").input_ids[0]
    chosen = [tensors(model["prefill"](prompt))]
    for _ in range(12):
        chosen.append(tensors(model["decode"](chosen[-1])))

    eager = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    example["quantise"](eager)
    logits = eager(torch.cat([prompt, *chosen[:-1]])[None]).logits[0, len(prompt) - 1 :].float()
    # Logits of this size are 1/8 apart in bfloat16, so the best two may change places.
    assert (logits.amax(1) - logits.gather(1, torch.stack(chosen))[:, 0]).max() <= 0.25
    letters, ends = tensors(model["vocabulary"]())
    assert "".join(bytes(letters[ends[token - 1] : ends[token]]).decode() for token in prompt) == tokenizer.decode(
        prompt
    )
