"""Varies the dtypes, numbers and sizes in calls of each generated operator, and compares with eager on the CPU.

The calls are those that PyTorch's OpInfo samples make, forward and backward. Each is traced alone, without Dynamo, so
tens of thousands take a minute. As with opinfo.py, no test imports this.
"""

import argparse
import collections
import ctypes
import fnmatch
import itertools
import logging
import math
import multiprocessing
import multiprocessing.connection
import operator
import sys
import warnings

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from against_eager import DTYPES
from fusile._frontend.import_fx import compile_graph
from fusile._fusile import lowered_operators
from fusile._options import Debug, Options
from fusile._pytorch.tracing import Role

SAMPLES_PER_ENTRY = 12
CALLS_PER_OPERATOR = 4
ALL_DTYPES = [*DTYPES, torch.float8_e4m3fn, torch.float8_e5m2]
VARIED_DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.float32]
NUMBERS = [True, -1, 0, 200, -300, 70000, 0.5, 65510.0, 1e39, math.inf, math.nan]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set(lowered_operators())
        self.calls = collections.defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        tensors = tensors_in(call)
        if op.__name__ in self.names and all(
            x.layout == torch.strided and 1 < x.numel() + (not x.dim()) < 2000 for x in tensors
        ):
            # Calls differ if they give other arguments.
            kinds = str(pytree.tree_map(lambda x: min(x.dim(), 1) if isinstance(x, torch.Tensor) else type(x), call))
            self.calls[op].setdefault(kinds, pytree.tree_map_only(torch.Tensor, torch.clone, call))
        return op(*args, **(kwargs or {}))


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def record_calls():
    recorder = Recorder()
    for entry in [*database.op_db, *database.foreach_binary_op_db, *database.foreach_pointwise_op_db]:
        dtype = torch.float32 if entry.supports_dtype(torch.float32, "cpu") else torch.int64
        torch.manual_seed(0)
        try:
            samples = entry.sample_inputs(
                "cpu", dtype, requires_grad=entry.supports_autograd and dtype.is_floating_point
            )
            for sample in itertools.islice(samples, SAMPLES_PER_ENTRY):
                with recorder:
                    for result in tensors_in(entry.op(sample.input, *sample.args, **sample.kwargs))[:1]:
                        if result.requires_grad:
                            result.backward(torch.ones_like(result), retain_graph=True)
        except Exception:  # some samples need a library that PyTorch was built without
            continue
    return {
        op: sorted(calls.values(), key=lambda call: -len(pytree.tree_leaves(call)))[:CALLS_PER_OPERATOR]
        for op, calls in recorder.calls.items()
    }


def by_name(op, args, kwargs):
    named = {
        argument.name: argument.default_value
        for argument in op._schema.arguments
        if is_number(argument) and argument.has_default_value()
    }
    return named | dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def is_number(argument):
    return str(argument.real_type) in ("number", "Optional[number]", "float", "Optional[float]")


def variants(op, call):
    """Yields a kind of change, its description, and the arguments by name."""
    named = by_name(op, *call)
    # A backward operator trusts autograd to give it tensors that agree, and may crash if they do not.
    is_backward = "backward" in op.__name__
    main = next((x.dtype for x in tensors_in(named) if x.is_floating_point()), torch.int64)
    for dtype in ALL_DTYPES:
        base = pytree.tree_map_only(torch.Tensor, lambda x, dtype=dtype: x.to(dtype) if x.dtype == main else x, named)
        if "dtype" in named and not tensors_in(named):
            base["dtype"] = dtype
        yield "dtypes", str(dtype), base
        for argument in op._schema.arguments if dtype in VARIED_DTYPES else ():
            name, value = argument.name, base.get(argument.name)
            if is_number(argument) or (str(argument.real_type) == "Tensor" and isinstance(value, int | float)):
                if "scale" not in name and (op.overloadpacket is not torch.ops.aten.arange or name == "step"):
                    yield from (("numbers", f"{dtype} {name}={number}", base | {name: number}) for number in NUMBERS)
            elif is_backward:
                continue
            elif "ScalarType" in str(argument.real_type):
                yield from (("dtypes", f"{dtype} {name}={other}", base | {name: other}) for other in DTYPES)
            elif isinstance(value, torch.Tensor) and len(tensors_in(base)) > 1:
                for other in (
                    torch.bool,
                    torch.uint8,
                    torch.int32,
                    torch.int64,
                    torch.bfloat16,
                    torch.float32,
                    torch.float64,
                ):
                    yield "dtypes", f"{dtype} {name}:{other}", base | {name: value.to(other)}
                if value.dim() == 0:
                    for number in (300, -1, 1e39, math.nan):
                        yield (
                            "numbers",
                            f"{dtype} {name}=tensor({number})",
                            base
                            | {name: torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)},
                        )
    for name, value in named.items() if not is_backward else ():
        for change, other in resized(value):
            yield "sizes", f"{name} {change}", named | {name: other}


def resized(value):
    if isinstance(value, torch.Tensor):
        yield "[None]", value[None]
        for dim in range(value.dim()):
            yield f"selected along {dim}", value.select(dim, 0)
            yield from (
                (f"of {length} along {dim}", value.narrow(dim, 0, length)) for length in {0, 1, value.size(dim) - 1}
            )
    elif type(value) is int:
        yield from ((f"={number}", number) for number in (-9, -1, 0, 3, 9))
    elif isinstance(value, list | tuple) and value and type(value[0]) is int:
        yield from (
            (f"={other}", other)
            for other in ([], [*value, value[0]], value[1:], *([n, *value[1:]] for n in (-9, -1, 0, 9)))
        )
    elif isinstance(value, str):
        yield "='other'", "other"


class NotLoweredError(Exception):
    pass


def compiled(op, named):
    """The operator as a kernel, or None if tracing refuses it or it is left to ATen."""
    graph, mode = fx.Graph(), FakeTensorMode()

    def placeholder(tensor):
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = mode.from_tensor(tensor)
        return node

    node = graph.call_function(op, *as_call(op, pytree.tree_map_only(torch.Tensor, placeholder, named)))
    try:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        with mode, enable_python_dispatcher():
            node.meta["val"] = value = op(*args, **kwargs)
    except Exception:
        return None
    results = [node]
    if isinstance(value, list | tuple):
        results = [graph.call_function(operator.getitem, (node, k)) for k in range(len(value))]
        for result, item in zip(results, value, strict=True):
            result.meta["val"] = item
    graph.output(results)

    def stop_if_called(importer, _):
        if ' call "aten' in importer.graph_text():
            raise NotLoweredError

    try:
        return compile_graph(
            fx.GraphModule({}, graph), Role(weights=()), Options(matmul="generated"), Debug(), watch=stop_if_called
        )
    except NotLoweredError:
        return None


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error


def fault_in(op, named, expected, compares_values):
    if not isinstance(expected, Exception) and not compares_values:
        return None
    function = attempt(compiled, op, named)
    if function is None:
        return None
    actual = function if isinstance(function, Exception) else attempt(function, tensors_in(named))
    if isinstance(actual, Exception):
        is_fine = isinstance(expected, Exception) and isinstance(actual, RuntimeError) and "internal" not in str(actual)
        return None if is_fine else f"raises {str(actual)[:100]!r}"
    if isinstance(expected, Exception):
        return f"succeeds, but eager says {str(expected)[:90]!r}"
    if "empty" in op.__name__:
        return None
    pairs = zip(tensors_in(actual), tensors_in(expected), strict=True)
    return "gives other values" if any(attempt(assert_near, *pair) for pair in pairs) else None


def as_call(op, named):
    """The args and kwargs."""
    is_positional = lambda argument: not argument.kwarg_only and argument.name in named  # noqa: E731
    names = [argument.name for argument in itertools.takewhile(is_positional, op._schema.arguments)]
    return tuple(named[name] for name in names), {name: value for name, value in named.items() if name not in names}


def assert_near(actual, expected):
    """It looks for junk. The tests of each family of operators hold them to their last places."""
    tolerance = 0.05 if expected.is_floating_point() else 0
    if expected.numel():
        assert actual.dtype == expected.dtype
        torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def check(op, calls, options, done):
    """Prints the faults of one operator. `done` counts the calls that have been begun, so a crash skips only one."""
    distinct = {}
    for number, call in enumerate(calls):
        for kind, description, named in variants(op, call):
            distinct.setdefault(
                (description, number) if kind == "sizes" else (description, *named), (kind, description, named)
            )
    for kind, description, named in list(distinct.values())[done.calls :]:
        done.calls += 1
        done.is_in_eager = True
        named = pytree.tree_map_only(torch.Tensor, torch.clone, named)
        args, kwargs = as_call(op, pytree.tree_map_only(torch.Tensor, torch.clone, named))
        expected = attempt(op, *args, **kwargs)
        done.is_in_eager = False
        if fault := fault_in(op, named, expected, kind in options.values):
            done.faults += 1
            print(f"WRONG {op.__name__} for {description}: {fault}\n", end="", flush=True)


class Progress(ctypes.Structure):
    _fields_ = [("calls", ctypes.c_int), ("faults", ctypes.c_int), ("is_in_eager", ctypes.c_bool)]


def check_all(calls, options):
    """Each operator has a process of its own, since eager may crash. Returns the progress of each."""
    context = multiprocessing.get_context("fork")
    progress = {op: context.RawValue(Progress) for op in calls}
    waiting, running = list(calls), {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            op = waiting.pop()
            process = context.Process(target=check, args=(op, calls[op], options, progress[op]))
            process.start()
            running[process.sentinel] = op, process
        op, process = running.pop(multiprocessing.connection.wait(running)[0])
        process.join()
        if process.exitcode > 0 or (process.exitcode and not progress[op].is_in_eager):
            progress[op].faults += 1
            print(f"WRONG {op.__name__}: call {progress[op].calls} crashed")
        if process.exitcode < 0:
            waiting.append(op)
    return progress.values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="GLOB", help="operators by name, such as add.Tensor"
    )
    parser.add_argument(
        "--values",
        nargs="*",
        default=[],
        choices=["dtypes", "numbers", "sizes"],
        help="the kinds of change for which results are compared too, and not only errors",
    )
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads
    calls = {
        op: each
        for op, each in record_calls().items()
        if any(fnmatch.fnmatchcase(op.__name__, glob) for glob in options.only)
    }
    progress = check_all(calls, options)
    faults = sum(each.faults for each in progress)
    print(f"{sum(each.calls for each in progress)} calls of {len(calls)} operators, {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
