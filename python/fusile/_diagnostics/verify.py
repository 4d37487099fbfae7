"""The option `verify`: compares each kernel's results with ATen's, on the tensors that it is really given.

The program shows every value of the ATen graph that it leaves in memory. ATen computes each again from the values that
were shown before it, so an error is laid at the kernel that made it, and rounding does not add up from one to the next.
"""

import logging
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusile._diagnostics.reproduction import write_reproduction
from fusile._diagnostics.source_lines import lines_of, nodes_at
from fusile._fusile import Function, Importer, Value

aten = torch.ops.aten
log = logging.getLogger("fusile")

# What a kernel may be off by, as a share of the expected value and of a typical one: a few dozen roundings.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_MOST_FLIPPED = 1e-3

_Known = dict[fx.Node, Any]


class Verifier:
    """Runs a compiled graph in the place of its Function."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._boxed_call = True
        self._module = module
        self._nodes = list(module.graph.nodes)
        self._probed: dict[int, fx.Node] = {}
        self._graph_text: Callable[[], str] = str
        self._skipped: set[fx.Node] = set()
        self.function: Function

    def watch(self, importer: Importer, values: _Known) -> None:
        """Must be called before the graph is compiled."""
        for node, value in values.items():
            # The update of an input only stores a value that is checked under its own name.
            computes = node.op == "call_function" and node.target is not aten.copy_.default
            if computes and isinstance(value, Value) and (probe := importer.probe(value)) is not None:
                self._probed[probe] = node
        self._graph_text = importer.graph_text

    def __call__(self, arguments: list[Any]) -> object:
        placeholders = self._module.graph.find_nodes(op="placeholder")
        known: _Known = {node: _kept(argument) for node, argument in zip(placeholders, arguments, strict=False)}
        steps = self.function.steps

        def inspect(step: int, probe: int, actual: torch.Tensor) -> None:
            node = self._probed[probe]
            if "source" in steps[step] and node not in known:
                self._check(step, steps[step], node, actual, known)
            known.setdefault(node, actual.clone())

        with torch.no_grad():
            return self.function.call_observed(arguments, inspect)[0]

    def _check(self, step: int, kernel: dict[str, Any], node: fx.Node, actual: torch.Tensor, known: _Known) -> None:
        ancestors = _ancestors_of(node, known)
        if obstacle := next((each for each in ancestors if not _can_be_repeated(each)), None):
            return self._skip(node, f"ATen cannot repeat {obstacle.target}")
        values = self._evaluate(ancestors, known, lambda value: value)
        expected = values[node]
        if actual.dtype in _TOLERANCES:
            is_wrong = _wrong_floats(actual, expected, lambda: self._evaluate(ancestors, known, _widened)[node])
        else:
            is_wrong = _errors(actual, expected) > 0 if actual.is_floating_point() else actual != expected
            # Rounding a float to an integer, or comparing two, magnifies a last bit.
            has_floats = any(getattr(each.meta.get("val"), "dtype", None) in _TOLERANCES for each in ancestors)
            is_wrong &= is_wrong.sum() > (_MOST_FLIPPED * actual.numel() if has_floats else 0)
        if not is_wrong.any():
            return None
        if race := next((each for each in ancestors if _overwrites_twice(each, values)), None):
            return self._skip(node, f"{race.target} writes a position twice, and either value may win")
        worst = tuple(
            map(int, torch.unravel_index(_errors(actual, expected).where(is_wrong, -1).argmax(), actual.shape))
        )
        script = write_reproduction(self._module, ancestors, known, self._graph_text())
        lines = lines_of(nodes_at(self._nodes, kernel["origins"]))
        maker: Any = node.args[0] if node.target is operator.getitem else node
        message = (
            f"Step {step}, the {kernel['schedule']} kernel for {', '.join(kernel['ops'])}, diverges from ATen: "
            f"{maker.target} gives {actual[worst].item()} at {list(worst)}, "
            f"where ATen gives {expected[worst].item()}.\n"
            + "".join(f"  {line}\n" for line in lines)
            + f"To reproduce it, run {script}. {script.with_suffix('.graph')} holds the graph for the fusile command."
        )
        raise RuntimeError(message)

    def _skip(self, node: fx.Node, reason: str) -> None:
        if node not in self._skipped:
            log.warning("verify cannot check %s, since %s", node, reason)
        self._skipped.add(node)

    def _evaluate(self, ancestors: list[fx.Node], known: _Known, convert: Callable[[Any], Any]) -> _Known:
        values = {each: known[each] for node in ancestors for each in node.all_input_nodes if each in known}
        for node in ancestors:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(self._module)
                continue
            arguments, keywords = fx.node.map_aggregate(
                fx.map_arg((node.args, node.kwargs), values.__getitem__), convert
            )
            # What was shown may have other strides than it was traced with.
            function: Any = (
                aten.reshape if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
            )
            values[node] = function(*arguments, **keywords)
        return values


def _ancestors_of(result: fx.Node, known: _Known) -> list[fx.Node]:
    """The result and the nodes that lead to it from those that are known, in order."""
    ancestors, pending = {result}, [result]
    while pending:
        fresh = {each for each in pending.pop().all_input_nodes if each not in known and each not in ancestors}
        ancestors |= fresh
        pending += fresh
    return sorted(ancestors)


def _kept(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _TOLERANCES:
        return torch.float64
    return value.double() if isinstance(value, torch.Tensor) and value.dtype in _TOLERANCES else value


def _can_be_repeated(node: fx.Node) -> bool:
    namespace = getattr(node.target, "namespace", "aten")
    # A copy keeps a tensor's elements, but not what lies around them.
    depends_on_storage = "as_strided" in str(node.target) or "empty" in str(node.target)
    # The CPU's attention counts as random, but refuses dropout.
    is_pure = "flash_attention_for_cpu" in str(node.target) or not node.is_impure()
    return namespace in ("aten", "prims") and not depends_on_storage and is_pure


def _overwrites_twice(node: fx.Node, values: _Known) -> bool:
    """Whether it is a scatter that replaces elements, with a position that repeats."""
    arguments: Any = fx.map_arg(node.args, values.__getitem__)
    if node.target is aten.index_copy.default:
        return bool(arguments[2].unique().numel() < arguments[2].numel())
    if node.target is aten.scatter.src:
        return bool((arguments[2].sort(arguments[1]).values.diff(dim=arguments[1]) == 0).any())
    if node.target is aten.index_put.default and not any(arguments[3:]):
        counts = torch.zeros_like(arguments[0], dtype=torch.int64)
        return bool((aten.index_put(counts, arguments[1], counts.new_ones(()), True) > 1).any())
    return False


def _errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Equal NaNs and infinities are no error, and unequal ones an endless one."""
    ours, theirs = actual.double(), expected.double()
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return torch.where(is_same, 0, (ours - theirs).abs().nan_to_num(torch.inf, torch.inf))


def _wrong_floats(actual: torch.Tensor, expected: torch.Tensor, in_float64: Callable[[], torch.Tensor]) -> torch.Tensor:
    sizes = expected.double().nan_to_num(0, 0, 0).abs()
    # Masks stand far above the values that matter, and may be most of the tensor.
    distinct = torch.unique(sizes[sizes > 0])
    typical = distinct.median() if distinct.numel() else 0
    allowed = _TOLERANCES[actual.dtype] * (sizes + typical)
    is_off = _errors(actual, expected) > allowed
    if not is_off.any():
        return is_off
    # Where terms cancel, ATen's own result is far off too.
    try:
        exact = in_float64()
    except RuntimeError:  # an operator that has no float64
        return is_off
    atens = _errors(expected, exact).nan_to_num(0, 0, 0)
    noise = atens.where(sizes <= 100 * typical, 0).max()
    return is_off & (_errors(actual, exact) > allowed + 4 * (atens + noise))
