"""Language models that generate a token at a time, with plain and quantised weights."""

import functools

import pytest
import torch
from torch import nn
from torchao import quantization
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusile
import hub
import processes
import random_step
from eager import compile_whole

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
    assert fusile.explain(model, x).fallbacks == []


def test_a_pretrained_model_generates_eagers_tokens(device):
    folder = hub.download(MODEL)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    prompt = AutoTokenizer.from_pretrained(folder)("The three primary colours are", return_tensors="pt").to(device)
    settings = {"max_new_tokens": 24, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    expected = model.generate(**prompt, **settings)
    whole, step = model.forward, torch.compile(model.forward, backend="fusile", dynamic=False)
    model.forward = functools.wraps(whole)(
        lambda **given: (step if given["input_ids"].size(1) == 1 else whole)(**given)
    )
    assert torch.equal(model.generate(**prompt, **settings), expected)


PEAKS = """
    import sys

    import torch
    from torchao import quantization
    from transformers import AutoModelForCausalLM, StaticCache

    from random_step import peak_of

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    cache, token = StaticCache(model.config, max_cache_len=16), torch.tensor([[504]])
    model(token, past_key_values=cache)
    for step in (torch.compile(model, backend="fusile", dynamic=False), model):
        step(token, past_key_values=cache)
        print(peak_of(lambda: step(token, past_key_values=cache), "cpu"))
"""


def test_a_pretrained_model_with_int8_weights_never_expands_one():
    # Large blocks then come from the system and go back to it, so the peak shows each of them.
    environment = {"PYTHONPATH": processes.path_with(random_step), "MALLOC_MMAP_THRESHOLD_": 1 << 16}
    compiled, eager = map(int, processes.run(PEAKS, hub.download(MODEL), **environment).split())
    smallest_weight, largest_weight = 4 * 192 * 576, 4 * 49152 * 576
    assert compiled < smallest_weight
    assert eager > largest_weight / 2
