"""The tensors that a model's file holds, each once, as safetensors."""

import ctypes
import hashlib
import json
from typing import IO, NamedTuple

import torch

ALIGNMENT = 64


class DTypeNames(NamedTuple):
    manifest: str
    safetensors: str


DTYPES = {
    torch.bool: DTypeNames("bool", "BOOL"),
    torch.uint8: DTypeNames("u8", "U8"),
    torch.int8: DTypeNames("i8", "I8"),
    torch.int16: DTypeNames("i16", "I16"),
    torch.int32: DTypeNames("i32", "I32"),
    torch.int64: DTypeNames("i64", "I64"),
    torch.float16: DTypeNames("f16", "F16"),
    torch.bfloat16: DTypeNames("bf16", "BF16"),
    torch.float32: DTypeNames("f32", "F32"),
    torch.float64: DTypeNames("f64", "F64"),
    torch.float8_e4m3fn: DTypeNames("e4m3", "F8_E4M3"),
    torch.float8_e5m2: DTypeNames("e5m2", "F8_E5M2"),
}


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Row-major, with its dimensions in the order that they have in memory."""
    return tensor.permute(tensor.dim_order()).contiguous()


def _bytes_of(stored: torch.Tensor) -> memoryview:
    """Valid as long as the tensor is."""
    return memoryview((ctypes.c_char * stored.nbytes).from_address(stored.data_ptr()))


class Weights:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._numbers: dict[object, int] = {}

    def add(self, name: str, tensor: torch.Tensor) -> int:
        """Gives its position, which is that of an earlier one with the same bytes."""
        if tensor.dtype not in DTYPES:
            raise ValueError(f"An exported model cannot hold {name!r}, which has the dtype {tensor.dtype}.")
        stored = as_stored(tensor).cpu()
        key = stored.dtype, stored.shape, hashlib.sha256(_bytes_of(stored)).digest()
        if key not in self._numbers:
            while name in self.tensors or name == "__metadata__":
                name += "'"
            self._numbers[key], self.tensors[name] = len(self.tensors), stored
        return self._numbers[key]

    def write(self, file: IO[bytes]) -> None:
        """The format allows no gap, so a tensor of zeros brings the next one to its alignment."""
        padded: dict[str, torch.Tensor] = {}
        for name, tensor in self.tensors.items():
            padded[name] = tensor
            if gap := -tensor.nbytes % ALIGNMENT:
                padded[f"padding after {name}"] = torch.zeros(gap, dtype=torch.uint8, device="cpu")
        header, start = {}, 0
        for name, tensor in padded.items():
            offsets = [start, start := start + tensor.nbytes]
            header[name] = {"dtype": DTYPES[tensor.dtype].safetensors, "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in padded.values():
            file.write(_bytes_of(tensor))
