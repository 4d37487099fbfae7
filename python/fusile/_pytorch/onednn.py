"""oneDNN's convolution with filters that were packed beforehand. It takes and gives images in channels-last."""

from typing import Any

import torch


def is_usable() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def pack(filters: torch.Tensor, *lists: list[int]) -> Any:
    *window, (groups,), image_sizes = lists
    return torch.ops.mkldnn._reorder_convolution_weight(filters.contiguous(), *window, groups, image_sizes)


def convolve(image: torch.Tensor, packed: object, *lists: list[int]) -> Any:
    *window, (groups,), _ = lists
    return torch.ops.mkldnn._convolution_pointwise.default(image, packed, None, *window, groups, "none", [], None)
