"""Keeps some operators whole while they are traced, since PyTorch's decompositions of them are not exact."""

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
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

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


def _resized_image(
    usual: Callable[..., torch.Tensor], image: torch.Tensor, size: list[int], *rest: object, **named: object
) -> object:
    """PyTorch asks whether the image is empty, which it cannot tell if a size depends on data."""
    if not has_free_unbacked_symbols((image, size)):
        return usual(image, size, *rest, **named)
    sizes = [*image.shape[:2], *size]
    return torch.empty(sizes, dtype=image.dtype, device=image.device, memory_format=suggest_memory_format(image))


def _gradient_of_image(op: OpOverload, gradient: torch.Tensor, _: object, sizes: list[int], *__: object) -> object:
    """PyTorch traces most of these operators only with static sizes."""
    layout = suggest_memory_format(gradient) if "linear" in op.name() else torch.contiguous_format
    return torch.empty(sizes, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


@contextlib.contextmanager
def keeping_operators_whole() -> Iterator[None]:
    """Upsampling would index at positions that are rounded otherwise, and a shrink would lose a NaN's gradient."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    meta = torch._C.DispatchKey.Meta
    with contextlib.ExitStack() as stack:

        def restore_afterwards(*ops: OpOverload) -> None:
            for op in ops:
                stack.enter_context(mock.patch.dict(op.py_kernels))
                stack.enter_context(mock.patch.dict(op._dispatch_cache, clear=True))

        for name in ("hardshrink", "softshrink"):
            forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
            restore_afterwards(forward, backward)
            forward.py_kernels.pop(torch._C.DispatchKey.Autograd, None)
            backward.py_kernels.setdefault(meta, lambda gradient, x, _: gradient * x)
        stack.enter_context(mock.patch.dict(decomposition_table))
        for packet in UPSAMPLING:
            if decomposition := decomposition_table.get(packet.default):
                decomposition_table[packet.default] = functools.partial(_in_layout_of_image, decomposition)
            backward = getattr(aten, f"{packet.__name__}_backward").default
            restore_afterwards(packet.default, packet.vec, backward)
            for key in keys:
                packet.default.py_kernels.pop(key, None)
                packet.vec.py_kernels[key] = functools.partial(_upsample_to_size, packet.default)
            if usual := packet.default.py_kernels.get(meta):
                packet.default.py_kernels[meta] = functools.partial(_resized_image, usual)
            backward.py_kernels.setdefault(meta, functools.partial(_gradient_of_image, backward))
        yield
