"""The symbolic sizes of an ExportedProgram, and all that a call must check of them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

from fusile._pytorch.replay import Replay
from fusile._pytorch.rounded_sizes import without_floats

_MOST = 2**63 - 1
_MOST_TRIED = 1 << 15


class OpenSizes:
    """New symbols in place of the program's own, so that tracing it again leaves it as it was."""

    def __init__(self, program: ExportedProgram) -> None:
        self._env: Any = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self._ranges = program.range_constraints
        self._renamed: dict[Any, torch.SymInt] = {}
        # What a call gives, by its position in the manifest.
        self.given: dict[Any, torch.SymInt] = {}
        self._names: dict[Any, Any] = {}
        self._conditions: list[Any] = []
        self._never_one: set[Any] = set()

    def like(self, value: Any) -> Any:
        """A traced value of the program's, in the new symbols. A tensor keeps its order of dimensions, but no gap."""
        if not isinstance(value, torch.Tensor):
            return self._renaming(value, self._new_number)
        sizes, order = [self._renaming(size, self._new_size) for size in value.shape], value.dim_order()
        with self.mode:
            return torch.empty_permuted(sizes, order, dtype=value.dtype, device=value.device)

    def _renaming(self, value: Any, new_symbol: Callable[[int], torch.SymInt]) -> Any:
        if not isinstance(value, torch.SymInt):
            return value
        expression = value.node.expr
        own: Any = value.node.shape_env
        for symbol in sorted(expression.free_symbols - self._renamed.keys(), key=str):
            bounds = self._ranges.get(symbol) or own.var_to_range[symbol]
            example = int(own.backed_var_to_val.get(symbol, max(2, bounds.lower)))
            size = self._renamed[symbol] = new_symbol(example)
            torch._check(size >= int(max(bounds.lower, 0)))
            if bounds.upper < _MOST:
                torch._check(size <= int(bounds.upper))
        # `Dim.AUTO` has a range from 2 just because of tracing, but that of a named Dim is the user's. A program that
        # was loaded from a file no longer tells which it is.
        for symbol in expression.free_symbols if expression in self._ranges else ():
            sources = own.var_to_sources.get(symbol)
            is_named = not sources or any(each.name in own.source_name_to_debug_name for each in sources)
            if is_named and self._ranges[expression].lower > expression.xreplace(
                dict.fromkeys(expression.free_symbols, 1)
            ):
                self._never_one.add(self._renamed[symbol].node.expr)
        return sympy_interp(PythonReferenceAnalysis, self._renamed, expression)

    def _new_size(self, example: int) -> torch.SymInt:
        return self._new_symbol(self._env.create_symbol, example, do_not_specialize_zero_one=example < 2)

    def _new_number(self, example: int) -> torch.SymInt:
        """Such as a position. Tracing assumes nothing of it without a guard, so it may be 0."""
        number = self._new_symbol(self._env.create_unspecified_symbol, example)
        self._never_one.add(number.node.expr)
        return number

    def _new_symbol(self, create: Callable[..., Any], example: int, **options: bool) -> torch.SymInt:
        symbol = create(example, ConstantSource(f"size_{len(self._env.var_to_range)}"), DimDynamic.DYNAMIC, **options)
        number: torch.SymInt = self._env.create_symintnode(symbol, hint=example)
        return number

    def extent_of(self, size: int | torch.SymInt, name: str) -> int | dict[str, int]:
        """As the manifest has it. The size of an input that is not affine in one symbol becomes a symbol of its own."""
        expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        if expression.is_number:
            return int(expression)
        plus, term = expression.as_coeff_Add()
        times, symbol = term.as_coeff_Mul()
        if not (symbol.is_Symbol and times.is_Integer and times > 0):
            plus, times, symbol = 0, 1, self._new_size(self._example_of(expression)).node.expr
            self._env.var_to_range[symbol] = ValueRanges(0, _MOST)
            self._conditions.append(sympy.Eq(symbol, expression, evaluate=False))
        self.given.setdefault(symbol, self._env.create_symintnode(symbol, hint=self._example_of(symbol)))
        self._names.setdefault(symbol, (sympy.Symbol(name) - plus) / times)
        return {"size": list(self.given).index(symbol), "times": int(times), "plus": int(plus)}

    def _example_of(self, expression: Any) -> int:
        return int(expression.xreplace(self._env.backed_var_to_val))

    def ranges(self) -> list[dict[str, int]]:
        bounds = {symbol: self._env.var_to_range[symbol] for symbol in self.given}
        return [
            {"least": int(max(each.lower, 0)), "most": int(min(each.upper, _MOST)), "example": self._example_of(symbol)}
            for symbol, each in bounds.items()
        ]

    def require(self, condition: object) -> bool:
        """False if it depends on data."""
        expression = condition.node.expr if isinstance(condition, torch.SymBool) else sympy.sympify(condition)
        if is_of_inputs := expression.free_symbols <= self._env.backed_var_to_val.keys():
            self._conditions.append(expression)
        return bool(is_of_inputs)

    def _all_conditions(self) -> list[Any]:
        conditions = [*self._conditions, *(guard.expr for guard in self._env.guards)]
        simplified = dict.fromkeys(without_floats(self._env.replace(each)) for each in conditions)
        return [each for each in simplified if each is not sympy.true]

    def requirements(self) -> Iterator[tuple[Any, str]]:
        """Expressions that are positive for sizes that the graph is wrong for, each with its complaint."""
        for condition in self._all_conditions():
            if not self._holds_throughout(condition):
                yield _violation(condition), f"the sizes must satisfy {condition.xreplace(self._names)}"

    def _holds_throughout(self, condition: Any) -> bool:
        """The runtime computes only with integers, so a condition with a float in it is tried at each size."""
        if all(part.is_integer for part in sympy.preorder_traversal(condition) if isinstance(part, sympy.Expr)):
            return False
        symbols = list(condition.free_symbols)
        ranges = [
            range(int(each.lower), int(min(each.upper, _MOST)) + 1) for each in map(self._env.var_to_range.get, symbols)
        ]
        if math.prod(each.stop - each.start for each in ranges) > _MOST_TRIED:
            return False
        points = (dict(zip(symbols, point, strict=True)) for point in itertools.product(*ranges))
        with contextlib.suppress(ArithmeticError):
            return all(sympy_interp(PythonReferenceAnalysis, point, condition) for point in points)
        return False

    def allow_ones(self, written: fx.GraphModule, traced: fx.GraphModule) -> None:
        """Tracing takes every size for 2 or more. One may be 1 if the trace is right for that too."""
        env, replay = self._env, Replay(written, traced, self._env.backed_var_to_val)

        def may_be_one(*symbols: Any) -> bool:
            values = env.backed_var_to_val | dict.fromkeys(symbols, sympy.S.One)
            return all(env.replace(guard.expr).xreplace(values) for guard in env.guards) and replay.agrees_at(values)

        candidates = [symbol for symbol in self.given if env.var_to_range[symbol].lower == 2]
        allowed = [each for each in candidates if each not in map(env.replace, self._never_one) and may_be_one(each)]
        while len(allowed) > 1 and not may_be_one(*allowed):
            allowed.pop()
        for symbol in allowed:
            env.var_to_range[symbol] = ValueRanges(1, env.var_to_range[symbol].upper)


def _violation(condition: Any) -> Any:
    if isinstance(condition, sympy.And | sympy.Or):
        return (Max if isinstance(condition, sympy.And) else Min)(*map(_violation, condition.args))
    if isinstance(condition, sympy.Not):
        return 1 - _violation(condition.args[0])
    if not condition.is_Relational:
        return condition
    excess = condition.lhs - condition.rhs
    distance = sympy.Abs(excess, evaluate=False)
    by_relation = {"==": distance, "!=": 1 - distance, "<=": excess, "<": excess + 1, ">=": -excess, ">": 1 - excess}
    return by_relation[condition.rel_op]
