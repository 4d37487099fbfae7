"""Tensors as the C ABI and eager's allocator see them."""

import contextlib
from collections.abc import Iterator

import torch
import torch._dynamo
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.utils._python_dispatch import _disable_current_modes

is_profiling = torch._C._autograd._profiler_enabled
# Tensors as handles of the C ABI.
capsules_of = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
tensors_of = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory from the tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1])


def is_batched(tensor: torch.Tensor) -> bool:
    """By either kind of `vmap`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def materialise(tensor: torch.Tensor) -> torch.Tensor:
    """An equal tensor whose memory holds its values."""
    if not (tensor._is_zerotensor() or tensor.is_neg()):
        return tensor
    memory = span_of(tensor)
    values = (
        memory.resolve_neg() if tensor.is_neg() else torch.zeros(len(memory), dtype=tensor.dtype, device=tensor.device)
    )
    return values.as_strided(tensor.shape, tensor.stride())


def view_as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj().resolve_neg())


def view_as_complex(pairs: torch.Tensor) -> torch.Tensor:
    """A tensor of its own to autograd, and no view."""
    return torch.view_as_complex(pairs).detach()


def is_given_up(tensor: torch.Tensor) -> bool:
    """Whether nothing else can see its memory, which it fills. The caller has its only Python object, and a handle."""
    if tensor._use_count() > 2 or torch._C._storage_Use_Count(storage_of(tensor)) > 1:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes and not (tensor.is_cpu and storage.is_shared())


@contextlib.contextmanager
def with_real_tensors() -> Iterator[None]:
    """A backend is called while tracing's modes still intercept every operator."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, real or traced."""
    return int(torch._C._storage_address(tensor))


def placement_of(tensor: torch.Tensor) -> object:
    """Where a view and its base lie in their storage."""
    base = tensor._base
    of_base = tensor.untyped_storage().nbytes() if base is None else (base.shape, base.stride(), base.storage_offset())
    return tensor.storage_offset(), of_base


def elementwise_order(*operands: torch.Tensor) -> list[int]:
    """The dimensions of the result that eager would allocate for these operands, outermost first."""
    return compute_elementwise_output_logical_to_physical_perm(*operands)[0]
