"""Branches, loops and regions, whose bodies are compiled."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows

import fusile
from eager import compile_whole
from watched import Watched, library_calls

HAS_POINTWISE_SCANS_ON_THE_CPU = torch.__version__ >= (2, 16)


def branches(x, weight):
    def inner(x):
        return torch.cond(x.mean() > 0, lambda x: x.cos() * 2, lambda x: x.tanh(), [x])

    return torch.cond(x.sum() > 0, lambda x: (x @ weight).sin(), inner, [x * 2]) + 1


def loop(x, weight):
    def body(count, x):
        return count + 1, (x @ weight).tanh() + x

    return while_loop(lambda count, x: count < 3, body, [x.new_zeros((), dtype=torch.int64), x])[1]


def no_turns(x, weight):
    return while_loop(lambda x: x.abs().sum() < 0, lambda x: (x @ weight,), [x])[0] * weight[0]


def recurrence(x, weight):
    def step(state, item):
        state = (state @ weight + item).tanh()
        return state, state.cumsum(0)

    state, outputs = scan(step, x[0].sin(), x, reverse=True)
    return outputs + state


def along_columns(x, weight):
    return scan(lambda state, item: (state * 0.5 + item, state - item), x[:, 0] * weight[0, 0], x, dim=1)[1]


def mapped(x, weight):
    return map_rows(lambda row, weight: (weight @ row).softmax(0), x, weight)


def linear_recurrence(x, weight):
    def combine(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    mode = "pointwise" if x.is_cuda or HAS_POINTWISE_SCANS_ON_THE_CPU else "generic"
    return associative_scan(combine, (x.sigmoid(), x @ weight), 0, combine_mode=mode)[1]


PROGRAMS = [branches, loop, no_turns, recurrence, along_columns, mapped, linear_recurrence]


def arguments(device, rows=7, sign=1):
    return (torch.randn(rows, 6, device=device) + sign) / 2, torch.randn(6, 6, device=device) / 3


def is_compiled_throughout(functions):
    calls = [name for function in functions for name in library_calls(function)]
    return not any(name.startswith("higher_order") for name in calls)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", PROGRAMS)
def test_bodies_are_compiled_and_match_eager(fn, dynamic, device):
    functions = []
    compiled = torch.compile(fn, backend=Watched(functions.append), fullgraph=True, dynamic=dynamic)
    eager = torch.compile(fn, backend="eager", fullgraph=True, dynamic=dynamic)
    for rows, sign in [(7, 1), (12 if dynamic else 7, -1)]:
        given = arguments(device, rows, sign)
        torch.testing.assert_close(compiled(*given), eager(*given))
    assert is_compiled_throughout(functions)


@pytest.mark.parametrize("fn", PROGRAMS)
def test_gradients_match_eager(fn, device):
    functions, given = [], [each.requires_grad_() for each in arguments(device)]
    runs = [torch.compile(fn, backend=backend, fullgraph=True) for backend in (Watched(functions.append), "eager")]
    torch.testing.assert_close(*(torch.autograd.grad(run(*given).square().sum(), given) for run in runs))
    assert is_compiled_throughout(functions)


def test_a_loop_carries_integers_and_tensors_with_gaps(device):
    def fn(x):
        carried, other = x[:, ::2].clone(), x.cos()[:1, 1::2].expand(4, 4)
        return while_loop(lambda count, _: count < 5, lambda count, y: (count + 1, y * count + other), [0, carried])

    def sliced(x):
        other = x[:, ::2] * 1
        return scan(lambda state, item: (state + item * other[0, ::2], state * 1), x[0, :2] * 1, x.sin()[::2, ::4])

    x = torch.randn(4, 8, device=device)
    torch.testing.assert_close(compile_whole(fn)(x), fn(x))
    torch.testing.assert_close(compile_whole(sliced)(x), sliced(x))


def test_branches_may_give_different_sizes(device):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2].sin(), lambda x: x[1:].cos(), [x]) * 2

    compiled = compile_whole(fn)
    for x in (torch.ones(5, 3, device=device), -torch.ones(5, 3, device=device)):
        torch.testing.assert_close(compiled(x), fn(x))


def test_each_turn_draws_new_random_numbers(device):
    rows = compile_whole(lambda x: map_rows(lambda row: F.dropout(row), x))(torch.ones(4, 256, device=device))
    assert len(rows.unique(dim=0)) == 4


def test_explain_verify_and_tuning_see_inside(tmp_path):
    given = arguments("cpu")
    report = fusile.explain(loop, *given, measure=True)
    (kernel,) = [kernel for kernel in report.kernels if "aten.tanh.default" in kernel.ops]
    assert (kernel.within, kernel.seconds > 0, kernel.lines[0].file) == ("while_loop", True, __file__)
    assert report.fallbacks == ["aten.mm.default"] and "(in while_loop)" in str(report)

    options = {"tuning_file": tmp_path / "tuning.json", "tuning_seconds": 0.2, "verify": True}
    torch.testing.assert_close(compile_whole(loop, options=options)(*given), loop(*given))
    assert len(json.loads(options["tuning_file"].read_text())["graphs"]) == 3


@torch.compiler.nested_compile_region
def block(x, weight):
    return x + F.layer_norm(x @ weight, [6]).sin() * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device)


def tower(x, weight):
    for layer in range(3):
        x = block(x, weight * layer).relu()
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_regions_match_eager_forward_and_backward(dynamic, device):
    functions, given = [], [each.double().requires_grad_() for each in arguments(device)]
    compiled = torch.compile(tower, backend=Watched(functions.append), fullgraph=True, dynamic=dynamic)
    results = [run(*given) for run in (compiled, tower)]
    torch.testing.assert_close(*((each, torch.autograd.grad(each.square().sum(), given)) for each in results))
    assert len(functions) == 2 and is_compiled_throughout(functions)


def test_fusion_crosses_the_edges_of_regions(device):
    @torch.compiler.nested_compile_region
    def inner(x):
        return x.sin() + x

    @torch.compiler.nested_compile_region
    def outer(x):
        return inner(inner(x) * 2)

    def fn(x):
        first = outer(x + 1)
        return outer(first), first

    x = torch.randn(100, device=device)
    torch.testing.assert_close(compile_whole(fn)(x), fn(x))
    report = fusile.explain(fn, x)
    assert (len(report.kernels), report.fallbacks) == (1, [])


def test_a_region_may_write_to_a_cache(device):
    @torch.compiler.nested_compile_region
    def layer(x, cache, position):
        cache.index_copy_(0, position, x[None])
        return x + cache.sum(0)

    def fn(x, caches, position):
        for cache in caches:
            x = layer(x, cache, position)
        return x

    x, position = torch.randn(8, device=device), torch.tensor([2], device=device)
    ours, theirs = ([torch.ones(4, 8, device=device) for _ in range(3)] for _ in range(2))
    with torch.no_grad():
        torch.testing.assert_close((compile_whole(fn)(x, ours, position), ours), (fn(x, theirs, position), theirs))
        assert fusile.explain(fn, x, ours, position).fallbacks == []


def test_each_use_of_a_region_has_its_own_size_that_depends_on_data(device):
    layer = torch.compiler.nested_compile_region(lambda x: x[x > 0].sin().sum() * x)

    def fn(x):
        return layer(layer(x) - 4)

    x = torch.linspace(-1, 1, 24, device=device).requires_grad_()
    upstream = torch.randn_like(x)
    results = [run(x) for run in (compile_whole(fn), fn)]
    torch.testing.assert_close(*((each, torch.autograd.grad(each, x, upstream)) for each in results))
