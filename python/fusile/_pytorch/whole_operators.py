"""Keeps some operators whole while they are traced, since PyTorch's decompositions of them are not exact."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fusile._pytorch.tensors import suggest_memory_format

aten = torch.ops.aten

_NEAREST = [f"{name}{dims}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)]
_SMOOTH = [f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")]
UPSAMPLING = [getattr(aten, name) for name in _NEAREST + _SMOOTH]


def _upsample_to_size(op: OpOverload, image: torch.Tensor, size: object, *options: Any) -> object:
    """The overload that takes either a size or factors, in terms of `op`, which takes both."""
    *flags, factors = options
    return op(image, upsample_compute_output_size(image.shape, size, factors), *flags, *(factors or ()))


def in_layout_of_image(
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


def _one_hot(classes: torch.Tensor, num_classes: int = -1) -> object:
    """As on a GPU. The write checks each class, where PyTorch would trace two assertions that cannot fuse."""
    if classes.dtype != torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    count: Any = classes.max().item() + 1 if num_classes == -1 else num_classes
    return classes.new_zeros([*classes.shape, count]).scatter(-1, classes.unsqueeze(-1), 1)


def kernels_that_keep_operators_whole() -> Iterator[tuple[OpOverload, dict[Any, Any]]]:
    """Upsampling would index at positions that are rounded otherwise, and a shrink would lose a NaN's gradient."""
    decomposing, meta = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd), DispatchKey.Meta
    one_hot = aten.one_hot.default
    yield one_hot, one_hot.py_kernels | {DispatchKey.CompositeImplicitAutograd: _one_hot}
    for packet in (*UPSAMPLING, aten.hardshrink, aten.softshrink):
        op, backward = packet.default, getattr(aten, f"{packet.__name__}_backward").default
        whole = {key: kernel for key, kernel in op.py_kernels.items() if key not in decomposing}
        gradient: Any = lambda gradient, x, _: gradient * x  # noqa: E731
        if packet in UPSAMPLING:
            gradient = functools.partial(_gradient_of_image, backward)
            to_size = functools.partial(_upsample_to_size, op)
            yield packet.vec, packet.vec.py_kernels | dict.fromkeys(decomposing, to_size)
            whole |= {meta: functools.partial(_resized_image, whole[meta])} if meta in whole else {}
        yield op, whole
        yield backward, {meta: gradient} | backward.py_kernels
