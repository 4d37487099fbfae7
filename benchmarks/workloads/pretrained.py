"""Pretrained models, which are downloaded from huggingface.co on first use. The format is that of kernels.py."""

import copy

import torch
import transformers as hf

from workloads.models import _images, _ready, _tokens


def _load(kind, name):
    """A copy, since `freeze` would have to compare a mapped file's weights on each call."""
    return copy.deepcopy(kind.from_pretrained(name))


def minilm(device):
    model = _load(hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    tokens = _tokens(device)
    return _ready(model, device, tokens | {"attention_mask": (tokens["input_ids"] % 9 > 0).long()})


def resnet50_pretrained(device):
    return _ready(_load(hf.ResNetForImageClassification, "microsoft/resnet-50"), device, _images(device))


def whisper(device):
    model = _load(hf.WhisperForConditionalGeneration, "openai/whisper-tiny")
    model.config.use_cache = False
    tokens = _tokens(device, 48)["input_ids"]
    return _ready(model, device, {"input_features": torch.randn(len(tokens), 80, 3000), "decoder_input_ids": tokens})
