"""Whole models give eager's results, and leave only library operators to ATen."""

import re

import pytest
import torch
import transformers as hf

import fusile
from hub import download
from workloads import models

# Matmul, convolution and attention.
LIBRARY_OPERATOR = re.compile(r"\b(mm|bmm|addmm|baddbmm|convolution)\b|_attention")

# How far a result may lie from eager's, as a share of its size. Sums are ordered differently in each norm and softmax.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def plain_inference(monkeypatch):
    # TensorFloat-32 convolutions would magnify a difference in the last bit of their inputs.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


def assert_agrees(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error <= TOLERANCE[expected.dtype]


def check_model(function, *args):
    """Holds `function`, compiled as one graph, to eager, and returns its result."""
    actual = torch.compile(function, backend="fusile", fullgraph=True, dynamic=False)(*args)
    assert_agrees(actual, function(*args))

    report = fusile.explain(function, *args, fullgraph=True, dynamic=False)
    assert report.kernels
    assert {name for name in report.fallbacks if not LIBRARY_OPERATOR.search(name)} == set()
    return actual


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "resnet50", "swin", "convnext"])
def test_benchmark_model(name, device):
    function, args = getattr(models, name)(device)
    check_model(function, *args)


def test_minilm_embeds_sentences(device):
    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    model = hf.AutoModel.from_pretrained(folder).to(device)
    sentences = ["A cat is asleep on the sofa.", "Share prices fell again.", "On the couch, a kitten takes a long nap."]
    batch = hf.AutoTokenizer.from_pretrained(folder)(sentences, padding=True, return_tensors="pt").to(device)

    def embed(ids, mask):
        return (model(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    cat, shares, kitten = check_model(embed, batch.input_ids, batch.attention_mask)

    assert torch.cosine_similarity(cat, kitten, 0) > 0.5 > torch.cosine_similarity(cat, shares, 0)


def test_resnet50_classifies_images(device):
    model = hf.ResNetForImageClassification.from_pretrained(download("microsoft/resnet-50")).to(device)
    blotches = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14, device=device), 224, mode="bicubic")

    logits = check_model(lambda images: model(images).logits, blotches)

    assert torch.equal(logits.topk(5).indices, model(blotches).logits.topk(5).indices)


def test_distilgpt2_generates_greedily(device):
    folder = download("distilbert/distilgpt2")
    model = hf.AutoModelForCausalLM.from_pretrained(folder).to(device)
    prompt = hf.AutoTokenizer.from_pretrained(folder)("The harbour master opened the", return_tensors="pt")
    steps = 16
    compiled_steps = []

    def generate():
        lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
        return model.generate(
            **prompt.to(device), **lengths, do_sample=False, output_logits=True, return_dict_in_generate=True
        )

    def counting_backend(graph, inputs):
        program = torch._dynamo.lookup_backend("fusile")(graph, inputs)

        def run(*args):
            compiled_steps.append(graph)
            return program(*args)

        return run

    expected = generate()
    best, second = torch.stack(expected.logits).topk(2).values.unbind(-1)
    assert (best - second).min() > 0.01, "rounding would decide a tie, so the prompt must lead to none"
    model.forward = torch.compile(model.forward, backend=counting_backend, fullgraph=True)
    actual = generate()

    assert len(compiled_steps) == steps
    assert len(set(compiled_steps)) <= 3, "the growing cache should be one symbolic size, not a compile for each length"
    assert torch.equal(actual.sequences, expected.sequences)
    assert_agrees(torch.stack(actual.logits), torch.stack(expected.logits))
