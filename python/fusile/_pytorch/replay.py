"""Runs a program and its trace on fake tensors of other sizes, to find out whether the trace holds for those."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from fusile._pytorch.tensors import storage_of

# By symbol.
_Values = Mapping[Any, Any]
_REFUSALS = ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError


class Replay:
    """Both graphs take the same inputs. The `example` is what was traced."""

    def __init__(self, written: fx.GraphModule, traced: fx.GraphModule, example: _Values) -> None:
        self._written, self._traced, self._example = written, traced, example

    def agrees_at(self, values: _Values) -> bool:
        with _quietly(), contextlib.suppress(*_REFUSALS):
            return self._has_traced_sizes(values) and self._writes_at(values) == self._writes_of_example
        return False

    def _inputs(self, evaluate: Callable[[object], Any]) -> Iterator[object]:
        for node in self._traced.graph.find_nodes(op="placeholder"):
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                layout = ([*map(evaluate, each)] for each in (value.shape, value.stride()))
                yield torch.empty_strided(*layout, dtype=value.dtype, device=value.device)
            else:
                yield evaluate(value)

    def _has_traced_sizes(self, values: _Values) -> bool:
        evaluate = _evaluator(values)

        def sizes_in(value: object) -> list[object]:
            leaves = (each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor | torch.SymInt | int))
            return [
                [*map(evaluate, each.shape)] if isinstance(each, torch.Tensor) else evaluate(each) for each in leaves
            ]

        results: dict[fx.Node, object] = {}
        with FakeTensorMode():
            _Watched(self._traced, results.__setitem__).run(*self._inputs(evaluate), enable_io_processing=False)
        return all(
            sizes_in(result) == sizes_in(traced)
            for node, result in results.items()
            if isinstance(traced := node.meta.get("val"), torch.Tensor | torch.SymInt | list | tuple)
        )

    def _writes_at(self, values: _Values) -> set[tuple[int, ...]]:
        """For each storage, the numbers of the tensors in it that a write follows. Whether `reshape` or `contiguous`
        copies depends on the sizes, and a trace keeps only what the writes did to the example."""
        made: list[tuple[torch.Tensor, int]] = []

        def note(_: fx.Node, result: object) -> None:
            made.extend((each, each._version) for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor))

        with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode(False), torch.no_grad():
            _Watched(self._written, note).run(*self._inputs(_evaluator(values)), enable_io_processing=False)
        sharing: dict[int, list[int]] = {}
        for number, (tensor, version) in enumerate(made):
            if tensor._version > version:
                sharing.setdefault(storage_of(tensor), []).append(number)
        return {*map(tuple, sharing.values())}

    @functools.cached_property
    def _writes_of_example(self) -> set[tuple[int, ...]]:
        return self._writes_at(self._example)


class _Watched(fx.Interpreter):
    """Shows each node with its result, those within `no_grad` or `autocast` too."""

    def __init__(self, module: fx.GraphModule, watch: Callable[[fx.Node, object], None]) -> None:
        super().__init__(module)
        self._watch, self.extra_traceback = watch, False

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, fx.GraphModule) and all("wrap_with" in str(user.target) for user in n.users):
            return _Watched(result, self._watch).run
        if n.target is torch.ops.aten.select.int:  # PyTorch 2.11 selects any index of a fake tensor
            x, dim, index = self.fetch_args_kwargs_from_env(n)[0]
            range(x.size(dim))[index]
        self._watch(n, result)
        return result


def _evaluator(values: _Values) -> Callable[[object], Any]:
    value_of = functools.cache(lambda expression: int(expression.xreplace(values)))
    return lambda value: value_of(value.node.expr) if isinstance(value, torch.SymInt) else value


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs a trace-back for each error of an operator on fake tensors."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(refuse := lambda _: False)
    try:
        yield
    finally:
        logger.removeFilter(refuse)
