"""The C++ extension. src/torch/importer.h and traced.h document it."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

class InternalError(RuntimeError): ...

class TracedTensor:
    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        sizes: tuple[object, ...],
        strides: tuple[object, ...],
        offset: object,
        storage: int,
        /,
    ) -> None: ...

class TracedInteger:
    def __init__(self, value: object, /) -> None: ...

class TracedFloat: ...
class IndexOutOfRange(IndexError, RuntimeError): ...

class Layout(enum.Enum):
    ANY = 0
    EXACT = 1
    CONTIGUOUS = 2

class Callee:
    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        *,
        is_aten: bool = False,
        has_effects: bool = True,
        operand_layout: Layout = ...,
        parameters: Sequence[tuple[str, object]] = (),
        may_alias: bool = True,
        keeps_operands: bool = True,
        overwritten_count: int = 0,
    ) -> None: ...

class Value:
    @property
    def traced_offset(self) -> Value | None: ...

class Importer:
    def __init__(
        self, describe_size: Callable[[Any], tuple[int, int, int]], inputs: list[object], matmul: str, is_tuned: bool, /
    ) -> None: ...
    @property
    def inputs(self) -> list[Value]: ...
    def constant(self, tensor: torch.Tensor, traced: object, /) -> Value: ...
    def call(
        self,
        callee: Callee,
        arguments: tuple[object, ...],
        keywords: dict[str, object],
        results: list[object],
        returns_sequence: bool,
        bindings: list[tuple[object, Callable[[object], object]]],
        /,
    ) -> list[Value | None]: ...
    def move_to(self, origin: int, /) -> None: ...
    def probe(self, value: Value, /) -> int | None: ...
    def graph_text(self) -> str: ...
    def laid_out_as(self, value: Value, traced: object, /) -> Value | None: ...
    def compile(
        self, outputs: list[object], schedule_seed: int | None, schedule_kind: str, tuner: object, /
    ) -> Function: ...

def main(words: list[str], pytorch: str, /) -> int: ...
def lowered_operators() -> list[str]: ...

class Function:
    def __call__(self, arguments: list[object], /) -> tuple[object, ...]: ...
    def call_observed(
        self, arguments: list[object], inspect: Callable[[int, int, torch.Tensor], None] | None, /
    ) -> tuple[tuple[object, ...], list[float]]: ...
    @property
    def steps(self) -> list[dict[str, Any]]: ...
    @property
    def refusals(self) -> list[tuple[str, list[int]]]: ...
    @property
    def library_calls(self) -> list[str]: ...
