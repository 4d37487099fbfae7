"""Keeps the operators of upsampling whole while they are traced."""

# mypy: allow-untyped-calls

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload

from fusile._pytorch.tensors import suggest_memory_format

aten = torch.ops.aten

UPSAMPLING = [
    *(
        getattr(aten, f"{name}{dims}d")
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for dims in (1, 2, 3)
    ),
    *(getattr(aten, f"upsample_{name}") for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]


def _upsample_to_size(op: OpOverload, image: torch.Tensor, size: object, *options: Any) -> object:
    """The overload that takes either a size or factors, in terms of `op`, which takes both."""
    *flags, factors = options
    return op(image, upsample_compute_output_size(image.shape, size, factors), *flags, *(factors or ()))


def _in_layout_of_image(
    decomposition: Callable[..., torch.Tensor], image: torch.Tensor, *options: object, **named: object
) -> object:
    """Symbolic sizes are found by a decomposition, which makes a GPU's images contiguous if they have few channels."""
    return decomposition(image, *options, **named).contiguous(memory_format=suggest_memory_format(image))


def _gradient_of_image(op: OpOverload, gradient: torch.Tensor, _: object, sizes: list[int], *__: object) -> object:
    """PyTorch traces most of these operators only with static sizes."""
    layout = suggest_memory_format(gradient) if "linear" in op.name() else torch.contiguous_format
    return torch.empty(sizes, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


@contextlib.contextmanager
def keeping_upsampling_whole() -> Iterator[None]:
    """Tracing would replace it by indexing, with positions that are rounded otherwise than eager's."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(decomposition_table))
        for packet in UPSAMPLING:
            if decomposition := decomposition_table.get(packet.default):
                decomposition_table[packet.default] = functools.partial(_in_layout_of_image, decomposition)
            backward = getattr(aten, f"{packet.__name__}_backward").default
            for op in (packet.default, packet.vec, backward):
                stack.enter_context(mock.patch.dict(op.py_kernels))
                stack.enter_context(mock.patch.dict(op._dispatch_cache, clear=True))
            for key in keys:
                packet.default.py_kernels.pop(key, None)
                packet.vec.py_kernels[key] = functools.partial(_upsample_to_size, packet.default)
            backward.py_kernels.setdefault(torch._C.DispatchKey.Meta, functools.partial(_gradient_of_image, backward))
        yield
