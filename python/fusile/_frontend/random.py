"""Traces dropout and the `rand` family as a seed from PyTorch's generator, and a pure function of that seed.

The function fuses like any other, and a checkpoint can compute it again. src/frontend/aten/ops/random.cpp lowers it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _draw_seeds(count: int, device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, [count], device=device)


def _empty(seed: torch.Tensor, size: list[int], stride: list[int], dtype: torch.dtype, *_: object) -> torch.Tensor:
    return seed.new_empty_strided(size, stride, dtype=dtype)


def _in_eager(fill: Any, seed: torch.Tensor, *arguments: Any) -> Any:
    """For a graph that is run uncompiled."""
    return fill(_empty(seed, *arguments), *arguments[3:], generator=torch.Generator(seed.device).manual_seed(int(seed)))


_library = torch.library.Library("fusile", "DEF")
_library.define("seeds(int count, Device device) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("seeds", _draw_seeds, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fusile::seeds", lambda count, device: torch.empty(count, dtype=torch.int64, device=device), lib=_library
)
for _name, _number, _fill in [
    ("uniform", "float", torch.Tensor.uniform_),
    ("normal", "float", torch.Tensor.normal_),
    ("integer", "SymInt", torch.Tensor.random_),
]:
    _library.define(
        f"{_name}(Tensor seed, SymInt[] size, SymInt[] stride, ScalarType dtype, {_number} a, {_number} b) -> Tensor"
    )
    _library.impl(_name, functools.partial(_in_eager, _fill), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusile::{_name}", _empty, lib=_library)

ops = torch.ops.fusile


def _draw(op: Any, like: torch.Tensor, a: float, b: float, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Random numbers with the sizes, strides and device of `like`, which has no gaps."""
    numbers: torch.Tensor = op(ops.seeds.default(1, like.device), like.shape, like.stride(), dtype or like.dtype, a, b)
    return numbers


def _suits(like: torch.Tensor, dtypes: Sequence[torch.dtype] = _FLOATS) -> bool:
    return like.dtype in dtypes and like.layout == torch.strided and like.device.type in ("cpu", "cuda")


def _are_numbers(*values: object) -> bool:
    return all(isinstance(value, int | float) for value in values)


# What these decline, such as a generator of the user's or an argument that eager refuses, stays with ATen.


def _like(op: Any, x: torch.Tensor, a: Any, b: Any, generator: object = None, **options: Any) -> object:
    if generator is not None or options.get("pin_memory"):
        return NotImplemented
    like = torch.empty_like(x, **options)
    if not _are_numbers(a, b) or not _suits(like, _INTEGERS if op is ops.integer else _FLOATS):
        return NotImplemented
    if op is ops.integer:
        is_valid = torch.iinfo(like.dtype).min <= a < b <= torch.iinfo(like.dtype).max + 1 and b - a <= 2**40
    else:
        is_valid = b >= 0 if op is ops.normal else 0 <= b - a <= torch.finfo(like.dtype).max
    return _draw(op, like, a, b) if is_valid else NotImplemented


def _sized(op: Any, size: Sequence[int], a: Any, b: Any, pin_memory: bool | None = None, **options: Any) -> object:
    return NotImplemented if pin_memory else _like(op, torch.empty(size, **options), a, b)


def _randint(low: int, high: int, size: Sequence[int], dtype: torch.dtype = torch.int64, **options: Any) -> object:
    return _sized(ops.integer, size, low, high, dtype=dtype, **options)


def _chance(like: torch.Tensor, memory_format: torch.memory_format = torch.preserve_format) -> torch.Tensor:
    dtype = torch.promote_types(like.dtype, torch.float32)
    return _draw(ops.uniform, torch.empty_like(like, memory_format=memory_format), 0, 1, dtype)


def _bernoulli(x: torch.Tensor, p: Any, generator: object = None) -> object:
    is_chance = _are_numbers(p) and 0 <= p <= 1
    if generator is not None or not is_chance or not _suits(x, (*_FLOATS, *_INTEGERS, torch.bool)):
        return NotImplemented
    return (_chance(x, torch.contiguous_format) < p).to(x.dtype)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> object:
    if train is False or not _suits(x) or not (_are_numbers(p) and 0 <= p < 1):
        return NotImplemented
    kept = _chance(x) >= p
    return x * kept * (1 / (1 - p)), kept


def _waiting_times(like: torch.Tensor) -> torch.Tensor:
    """Exponential, and neither zero nor infinite, since samplers divide by them."""
    chance = _chance(like)
    return -chance.clamp_min(torch.finfo(chance.dtype).eps / 4).log()


def _exponential(x: torch.Tensor, lambd: float = 1, generator: object = None) -> object:
    if generator is not None or not _suits(x) or not (_are_numbers(lambd) and lambd > 0):
        return NotImplemented
    return (_waiting_times(x) / lambd).to(x.dtype)


def _multinomial(weights: torch.Tensor, count: int, replacement: bool = False, generator: object = None) -> object:
    """Each category waits for a random time over its weight, and the first to finish is drawn."""
    is_one_draw = isinstance(count, int) and count == 1
    if generator is not None or not is_one_draw or not _suits(weights) or weights.dim() not in (1, 2):
        return NotImplemented
    if any(isinstance(size, int) and size == 0 for size in weights.shape):
        return NotImplemented
    largest = weights.amax(-1, keepdim=True)
    is_valid = (weights.amin(-1, keepdim=True) >= 0) & (largest > 0) & (largest < torch.inf)
    message = "probability tensor contains either `inf`, `nan` or element < 0, or a row that sums to 0"
    aten._assert_async.msg(is_valid.all(), message)
    times = _waiting_times(weights)
    return (weights.to(times.dtype) / largest / times).argmax(-1, keepdim=True)


DECOMPOSITIONS: dict[Any, Callable[..., object]] = {
    aten.native_dropout.default: _dropout,
    aten.bernoulli.p: _bernoulli,
    aten.exponential.default: _exponential,
    aten.multinomial.default: _multinomial,
    aten.rand.default: lambda size, **options: _sized(ops.uniform, size, 0, 1, **options),
    aten.randn.default: lambda size, **options: _sized(ops.normal, size, 0, 1, **options),
    aten.randint.default: functools.partial(_randint, 0),
    aten.randint.low: _randint,
    aten.rand_like.default: lambda x, **options: _like(ops.uniform, x, 0, 1, **options),
    aten.randn_like.default: lambda x, **options: _like(ops.normal, x, 0, 1, **options),
    aten.randint_like.default: lambda x, high, **options: _like(ops.integer, x, 0, high, **options),
    aten.randint_like.low_dtype: lambda x, low, high, **options: _like(ops.integer, x, low, high, **options),
    aten.uniform.default: lambda x, low=0, high=1, **options: _like(ops.uniform, x, low, high, **options),
    aten.normal_functional.default: lambda x, mean=0, std=1, **options: _like(ops.normal, x, mean, std, **options),
}
