"""Fusile's patches of PyTorch act on the tracing thread alone, and leave nothing behind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import partitioners
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fusile
from eager import compile_whole
from fusile._pytorch.patches import tracing_exactly
from fusile._pytorch.whole_operators import kernels_that_keep_operators_whole


def patched(x):
    y = F.hardshrink(F.interpolate(x, scale_factor=2)).transpose(2, 3)
    return y.tril_().sum()


def state_of_pytorch():
    functions = FunctionalTensorMode.__torch_dispatch__, partitioners.get_default_op_list
    operators = [op for op, _ in kernels_that_keep_operators_whole()]
    kernels = [(id(op.py_kernels), dict(op.py_kernels), id(op._dispatch_cache)) for op in operators]
    settings = torch._functorch.config.cse, torch._inductor.config.fallback_random, torch._dynamo.config.recompile_limit
    return functions, torch._dynamo.pgo.get_code_state, kernels, dict(decomposition_table), settings


def traces():
    """What PyTorch's tracers make of a function that each patch bears on."""
    x, graphs = torch.ones(1, 2, 3, 3), []
    with enable_python_dispatcher():
        graphs.append(make_fx(patched, tracing_mode="fake")(x).code)
    aot_function(patched, lambda graph, _: graphs.append(graph.code) or graph)(x)
    return graphs


@pytest.mark.parametrize("fails", [False, True])
def test_pytorch_is_as_it_was_afterwards(fails):
    def graph_pass(module):
        if fails:
            raise ValueError("planted")

    x = torch.randn(1, 2, 3, 3, requires_grad=True)
    compile_whole(patched)(x).backward()  # imports register kernels of their own
    before = state_of_pytorch()
    try:
        fusile.explain(lambda x: patched(x) + 1, x, options={"graph_pass": graph_pass})
    except Exception as error:
        assert fails and "planted" in str(error)
    assert state_of_pytorch() == before


def test_another_thread_traces_as_usual_meanwhile():
    usual = traces()
    with tracing_exactly(), ThreadPoolExecutor(1) as pool:
        # Each goes first once, so that neither gets what the other has cached.
        ours, theirs, ours_again = traces(), pool.submit(traces).result(), traces()
    assert theirs == usual == traces()
    assert ours == ours_again and all(mine != other for mine, other in zip(ours, usual, strict=True))


def test_a_users_pass_traces_as_usual():
    usual, seen = traces()[0], []

    def graph_pass(module):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(traces).result()[0])

    compile_whole(patched, options={"graph_pass": graph_pass})(torch.ones(1, 2, 3, 3))
    assert seen == [usual]


def test_what_another_thread_registers_meanwhile_stays(monkeypatch):
    op, key = torch.ops.aten.upsample_nearest2d.default, torch._C.DispatchKey.XLA
    with tracing_exactly(), ThreadPoolExecutor(1) as pool:
        pool.submit(op.py_impl(key), print).result()
        pool.submit(monkeypatch.setitem, decomposition_table, "planted", print).result()
    assert op.py_kernels.pop(key) is decomposition_table["planted"] is print
