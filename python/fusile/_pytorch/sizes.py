"""The traced values of an ATen graph, and their symbolic sizes."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import sympy  # type: ignore[import-untyped]
import torch
import torch._dynamo
from torch import fx
from torch.fx.experimental import symbolic_shapes
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fusile._fusile import TracedFloat, TracedInteger, TracedTensor
from fusile._pytorch.rounded_sizes import without_floats

# Whether a condition on traced sizes holds for all of them. It adds no guard.
is_known = symbolic_shapes.statically_known_true
has_data_dependent_size = symbolic_shapes.has_free_unbacked_symbols


def is_static(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor is an ordinary one, with no symbol in its layout."""
    return _is_plain(tensor) and not symbolic_shapes.has_free_symbols(tensor)


def is_known_contiguous(tensor: torch.Tensor) -> bool:
    step = 1
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride(), strict=True))):
        if not (is_known(size == 1) or is_known(stride == step)):
            return False
        step *= size
    return True


def example_of(value: object) -> Any:
    """A symbolic number as it was in the traced call, or 2 if it depends on data. It adds no guard."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return 2 if value.node.hint is None else value.node.hint


def example_with_more(size: int | torch.SymInt, grown: int | torch.SymInt) -> int:
    """As in the traced call, but with each symbol of `grown` very large."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    large = dict.fromkeys(
        grown.node.expr.free_symbols if isinstance(grown, torch.SymInt) else (), sympy.Integer(1 << 20)
    )
    example = node.expr.xreplace(large).xreplace(node.shape_env.backed_var_to_val)
    return int(example) if example.is_number else 2


def upper_bound_of(size: int | torch.SymInt) -> int:
    """The most that it can be, within 63 bits."""
    if isinstance(size, int):
        return size
    return _range_of(size.node.expr, size.node.shape_env)[1]


def _range_of(expression: Any, shape_env: Any) -> tuple[int, int]:
    bounds = shape_env.bound_sympy(expression)
    return int(max(bounds.lower, -sys.maxsize - 1)), int(min(bounds.upper, sys.maxsize))


def example_sizes(graph: fx.Graph) -> dict[str, int]:
    """The symbols of the graph's inputs, as they were in the traced call."""
    values = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    tensors = [value for value in values if isinstance(value, torch.Tensor) and _is_plain(value)]
    numbers = [*values, *(size for each in tensors for size in (*each.shape, *each.stride()))]
    symbols = (each.node for each in numbers if isinstance(each, torch.SymInt))
    return {node.expr.name: int(node.hint) for node in symbols if node.expr.is_Symbol and node.hint is not None}


class Bound(NamedTuple):
    """Of a symbol, in a compilation that serves only its small values."""

    most: int
    example: int


class SymbolicSizes:
    """Describes the traced values of one graph, whose symbolic integers become sympy expressions."""

    _DATA_DEPENDENT_HINT = 1024

    def __init__(self, bounds: Mapping[object, Bound], examples: Mapping[str, int]) -> None:
        """`examples` take the place of the traced call's sizes, by the names of their symbols."""
        self._upper_bounds = {symbol: bound.most for symbol, bound in bounds.items()}
        self._examples = {str(symbol): bound.example for symbol, bound in bounds.items()} | dict(examples)
        self._shape_env: Any = None  # that of the symbolic integers seen so far

    def traced(self, value: object) -> object:
        if isinstance(value, torch.Tensor) and _is_plain(value):
            return TracedTensor(
                value.dtype,
                getattr(value, "fake_device", None) or value.device,
                tuple(map(self._integer, value.shape)),
                tuple(map(self._integer, value.stride())),
                self._integer(value.storage_offset()),
                torch._C._storage_address(value),
            )
        if (isinstance(value, torch.SymInt) and not symbolic_shapes.is_nested_int(value)) or type(value) is int:
            return TracedInteger(self._integer(value))
        if isinstance(value, torch.SymFloat):
            return TracedFloat()
        return None if value is None else ...

    def _integer(self, value: int | torch.SymInt) -> object:
        if isinstance(value, int):
            return value
        self._shape_env = value.node.shape_env
        return without_floats(value.node.expr)

    def bound_by(self, node: fx.Node) -> list[tuple[object, Callable[[object], object]]]:
        """Each data-dependent size that `node` reveals, and how to read it from the node's result.

        Tracing may have found that one must equal a constant or another size, and used that from then on.
        """
        paths = [path for size, path in (node.meta.get("unbacked_bindings") or {}).items() if size.is_integer]
        reads = [functools.partial(pytree.key_get, kp=path) for path in paths]
        return [(self._integer(read(node.meta["val"])), read) for read in reads]

    def describe(self, size: Any) -> tuple[int, int, int]:
        """The least value of an expression, the greatest, and a typical one."""
        least, most = _range_of(size, self._shape_env)
        most = self._upper_bounds.get(size, most)
        given = {
            each: sympy.Integer(self._examples[each.name]) for each in size.free_symbols if each.name in self._examples
        }
        example = size.xreplace(given).xreplace(self._shape_env.backed_var_to_val)
        hint = int(example) if example.is_number else self._DATA_DEPENDENT_HINT
        return least, most, min(max(hint, least), most)


def _is_plain(tensor: torch.Tensor) -> bool:
    hidden_state = tensor.is_neg() or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    return tensor.layout == torch.strided and not hidden_state


def evaluator(expression: Any) -> tuple[Callable[..., object], list[object]]:
    """A function that computes a sympy expression, and the symbols that are its parameters."""
    symbols = sorted(expression.free_symbols, key=str)

    @functools.lru_cache(maxsize=256)
    def evaluate(*values: int) -> object:
        return sympy_interp(PythonReferenceAnalysis, dict(zip(symbols, values, strict=True)), expression)

    return evaluate, symbols
