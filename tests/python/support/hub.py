"""Pretrained models for tests."""

import pytest
from huggingface_hub import snapshot_download


def download(name):
    """The folder that holds the model `name`. Skips the test if the model cannot be had."""
    try:
        return snapshot_download(name, allow_patterns=["config.json", "*token*.json", "vocab.*", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
