"""Language models that generate a token at a time, with plain and quantised weights."""

import functools

import pytest
import torch
from torch import nn
from torchao import quantization
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusile
import hub
from eager import compile_whole


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "config",
    [
        quantization.Int8WeightOnlyConfig(),
        quantization.Int8WeightOnlyConfig(granularity=quantization.PerGroup(64)),
        quantization.Float8WeightOnlyConfig(),
    ],
    ids=["int8", "int8 by group", "float8"],
)
def test_torchaos_weights_are_read_as_they_lie(config):
    model = nn.Sequential(nn.Linear(1024, 2048), nn.SiLU(), nn.Linear(2048, 1024)).bfloat16()
    quantization.quantize_(model, config)
    x = torch.randn(2, 1024).bfloat16()
    torch.testing.assert_close(compile_whole(model)(x), model(x), atol=4e-3, rtol=0.02)
    report = fusile.explain(model, x)
    assert [step.bytes < 1.2 * 1024 * 2048 for step in report.steps] == [True, True]


def test_torchaos_activations_are_quantised_as_in_eager():
    model, x = nn.Linear(1024, 2048).bfloat16(), torch.randn(1, 1024).bfloat16()
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    torch.testing.assert_close(compile_whole(model)(x), model(x))


def test_a_pretrained_model_generates_eagers_tokens(device):
    folder = hub.download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    prompt = AutoTokenizer.from_pretrained(folder)("The three primary colours are", return_tensors="pt").to(device)
    settings = {"max_new_tokens": 24, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    expected = model.generate(**prompt, **settings)
    whole, step = model.forward, torch.compile(model.forward, backend="fusile", dynamic=False)
    model.forward = functools.wraps(whole)(
        lambda **given: (step if given["input_ids"].size(1) == 1 else whole)(**given)
    )
    assert torch.equal(model.generate(**prompt, **settings), expected)
