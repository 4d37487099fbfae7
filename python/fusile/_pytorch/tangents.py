"""The layout in which a backward graph gets the gradient of each output. AOTAutograd copies it there if need be."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta

from fusile._pytorch.overlaps import repeats
from fusile._pytorch.tensors import suggest_memory_format


def layout_of_tangent(usual: Callable[..., Any], output: torch.Tensor, *arguments: Any, **named: Any) -> Any:
    """The output's own, unless its elements share memory, as the windows of `unfold` do. Their gradients cannot."""
    if output.layout == torch.strided and not output.is_nested and repeats(output):
        return MemoryFormatMeta(memory_format=suggest_memory_format(output))
    # PyTorch 2.11 would make it contiguous, and with it the gradients that follow.
    with autograd_config.patch(guess_tangent_strides_as_outputs=True):
        return usual(output, *arguments, **named)
