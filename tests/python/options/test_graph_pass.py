"""A user's pass may change anything but what callers and custom operators see."""

import pytest
import torch
from torch import fx

import fusile
from eager import assert_like_eager, compile_whole

aten = torch.ops.aten


@torch.library.custom_op("fusile_tests::plus_row_stride", mutates_args=())
def plus_row_stride(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous() + x.stride(0)


plus_row_stride.register_fake(lambda x: x.new_empty(x.shape))
plus_row_stride.register_autograd(lambda _, gradient: plus_row_stride(gradient * 2))


def restride(module):
    """Hands each matrix that is returned or given to the custom operator over in the opposite order."""
    graph = module.graph
    calls = graph.find_nodes(op="call_function", target=torch.ops.fusile_tests.plus_row_stride.default)
    for user in [*calls, graph.output_node()]:
        for old in user.all_input_nodes:
            value = old.meta["val"]
            if not isinstance(value, torch.Tensor) or value.dim() != 2:
                continue
            order = [1, 0] if value.is_contiguous() else [0, 1]
            with graph.inserting_before(user):
                new = graph.call_function(aten.permute.default, (old, order))
                new = graph.call_function(aten.clone.default, (new,), {"memory_format": torch.contiguous_format})
                new.meta["val"] = value  # stale
                new = graph.create_node("call_function", aten.permute.default, (new, order), name="renamed")
            user.replace_input_with(old, new)


def restride_and_rebuild(module):
    restride(module)
    rebuilt = fx.Transformer(module).transform()
    for node in rebuilt.graph.nodes:
        node.meta.clear()
    return rebuilt


PASSES = pytest.mark.parametrize("graph_pass", [restride, restride_and_rebuild])


def layouts(x):
    y = x.cos()
    return y, y, y[1:, ::2], x.T.exp(), x[1:], x.sum(0).expand(3, -1), plus_row_stride(x.T * 2)


@PASSES
@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_and_aliases_survive(graph_pass, dynamic, device):
    compiled = compile_whole(layouts, dynamic=dynamic, options={"graph_pass": graph_pass})
    assert_like_eager(layouts, torch.randn(5, 8, device=device), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
        assert_like_eager(layouts, torch.randn(12, 7, device=device), compiled=compiled)


@PASSES
def test_costs_no_kernel(graph_pass, device):
    x = torch.randn(5, 8, device=device)
    plain, passed = (fusile.explain(layouts, x, options=options) for options in ({}, {"graph_pass": graph_pass}))
    assert [kernel.ops for kernel in passed.kernels] == [kernel.ops for kernel in plain.kernels]
    assert passed.fallbacks == plain.fallbacks


@PASSES
@pytest.mark.parametrize("dynamic", [False, True])
def test_backward(graph_pass, dynamic, device):
    def fn(x):
        return plus_row_stride(x.T.exp()).T.sin().contiguous()  # as its gradient will be

    def differentiate(function):
        return lambda x: (y := function(x.requires_grad_()), torch.autograd.grad(y, x, y.new_ones(y.shape)))

    seen = []
    options = {"graph_pass": lambda module: seen.append(module) or graph_pass(module)}
    compiled = compile_whole(fn, dynamic=dynamic, options=options)
    assert_like_eager(differentiate(fn), torch.randn(5, 8, device=device), compiled=differentiate(compiled))
    assert len(seen) == 2


def test_the_edited_graph_is_what_runs(device):
    def sin_to_cos(module):
        for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.cos.default

    def program(wave):
        offsets = [1.0, 2.0, 3.0]
        return lambda x: (wave(x.add_(x.new_tensor(offsets))), wave(x[x > 2]), torch.cond(x.sum() > 0, abs, abs, (x,)))

    compiled = compile_whole(program(torch.sin), options={"graph_pass": sin_to_cos})
    assert_like_eager(program(torch.cos), torch.randn(4, 3, device=device), compiled=compiled)


def test_a_view_outlives_its_operands_layout(device):
    def by_columns(module):
        (old,) = module.graph.find_nodes(op="call_function", target=aten.exp.default)
        users = list(old.users)
        with module.graph.inserting_before(users[0]):
            new = old
            for op in (aten.t.default, aten.contiguous.default, aten.t.default):
                new = module.graph.call_function(op, (new,))
        for user in users:
            user.replace_input_with(old, new)

    def fn(x):
        y = x.exp()
        return y, y.view(-1)[3:], y.view(2, -1) + 1

    compiled = compile_whole(fn, options={"graph_pass": by_columns})
    assert_like_eager(fn, torch.randn(4, 3, device=device), compiled=compiled)


def returning(change):
    def graph_pass(module):
        output = module.graph.output_node()
        with module.graph.inserting_before(output):
            output.args = (change(module.graph, output.args[0][0]),)

    return graph_pass


@pytest.mark.parametrize(
    ("graph_pass", "message"),
    [
        ("fuse", "'graph_pass' must be callable, not str"),
        (lambda module: module.graph, "must return a GraphModule or None, not Graph"),
        (returning(lambda graph, y: (y, y)), "must keep the graph's 1 inputs and its tuple of 1 outputs"),
        (returning(lambda graph, y: (graph.call_method("sum", (y,)),)), "replaced the output"),
    ],
)
def test_bad_pass(graph_pass, message):
    with pytest.raises(RuntimeError, match=message):
        compile_whole(lambda x: x + 1, options={"graph_pass": graph_pass})(torch.ones(3))


def test_a_pass_may_remake_a_node_whose_size_depends_on_data():
    options = {"graph_pass": lambda module: torch.fx.Transformer(module).transform()}
    x = torch.randn(20)
    compiled = torch.compile(lambda x: x[x > 0] * 2, backend="fusile", fullgraph=True, options=options)
    assert torch.equal(compiled(x), x[x > 0] * 2)


def test_a_pass_may_remove_the_copy_before_a_view_as_another_dtype():
    def remove_clones(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
            node.replace_all_uses_with(node.args[0])

    def function(x):
        return x.t().contiguous().view(torch.int16) + 1

    x = torch.randn(4, 6)
    assert torch.equal(torch.compile(function, backend="fusile", options={"graph_pass": remove_clones})(x), function(x))
