"""oneDNN's convolution with filters that were packed beforehand. It takes and gives images in channels-last."""

# mypy: allow-untyped-calls

from typing import Any

import torch

from fusile._pytorch.sizes import is_static


def can_pack_for(image: torch.Tensor) -> bool:
    """The best packing depends on the image's sizes."""
    is_usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_usable and image.is_cpu and image.dtype == torch.float32 and is_static(image) and image.numel())


def pack(filters: torch.Tensor, *arguments: object) -> Any:
    return torch.ops.mkldnn._reorder_convolution_weight(filters.contiguous(), *arguments)


def convolution() -> Any:
    return torch.ops.mkldnn._convolution_pointwise.default
