import re
import time
import types
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import fusile


def attend(query, key):
    return (query @ key.T).softmax(-1)


def shared_helper(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.sum()


def test_reports_kernels_fallbacks_and_time(device):
    query, key = torch.randn(8, 16, device=device), torch.randn(40, 16, device=device)
    report = fusile.explain(attend, query, key, options={"matmul": "aten"})
    (kernel,) = report.kernels
    assert (kernel.schedule, kernel.ops) == ("reduction", ["aten._softmax.default"])
    assert ("__global__" if device == "cuda" else "define") in kernel.source
    assert report.fallbacks == ["aten.mm.default"]
    assert report.compile_seconds > 0


def test_prints_as_a_table():
    report = fusile.explain(lambda x: (x @ x @ x).exp().exp().neg(), torch.randn(4, 4))
    coverage, *table, totals = str(report).splitlines()
    assert re.fullmatch(r"0 graph breaks, 1 graph, [\d.]+ ms outside graphs", coverage)
    assert table == [
        "calls  schedule   shapes                 operators",
        "    1  pointwise  f32[4, 4]              exp x2, neg",
        "    2  ATen       f32[4, 4] @ f32[4, 4]  mm",
    ]
    assert totals.startswith("1 kernel, 2 fallbacks, compiled in ")


def in_a_loop(x):
    for _ in range(3):
        x = x.cos()
        time.sleep(0.02)
    return x


def partly_compiled(x):
    return in_a_loop(shared_helper(x)).exp()


def test_leads_with_the_graph_breaks_and_the_time_outside_graphs():
    report = fusile.explain(partly_compiled, torch.randn(4))
    first, second = report.graph_breaks
    assert (first.line.text, first.skips_function) == ("torch._dynamo.graph_break()", False)
    assert (second.line.text, second.skips_function) == ("time.sleep(0.02)", True)
    assert "graph_break" in first.reason and "sleep" in second.reason
    assert report.graphs == 3 and report.outside_seconds >= 0.06
    coverage, place, reason, *_ = str(report).splitlines()
    assert coverage.startswith("2 graph breaks, 3 graphs, ") and reason.strip() == first.reason
    assert place.strip() == f"test_explain.py:{first.line.number}: torch._dynamo.graph_break()"


def test_takes_keyword_inputs():
    def fn(x, scale, mode, measure=None):
        return (x * scale).sum(mode) if measure else None

    report = fusile.explain(fn, torch.ones(3, 4), scale=2, kwargs={"mode": 0, "measure": True}, mode="default")
    assert [(kernel.shapes, kernel.seconds) for kernel in report.kernels] == [("f32[4]", None)]


@pytest.mark.parametrize("matmul", ["auto", "aten"])
def test_gives_the_rate_of_each_product(matmul, device):
    x, weight = torch.randn(64, 96, device=device), torch.randn(96, 128, device=device)
    report = fusile.explain(lambda x, y: (x @ y).relu(), x, weight, measure=True, options={"matmul": matmul})
    (product,) = [step for step in report.steps if step.flops]
    assert (product.shapes, product.flops) == ("f32[64, 96] @ f32[96, 128]", 2 * 64 * 96 * 128)
    assert f"{product.rate / 1e9:,.1f}" in str(report)


def test_counts_the_arithmetic_of_heads_that_share_their_keys(device):
    def attend(queries, keys):
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, keys, enable_gqa=True)

    queries, keys = (torch.randn(1, heads, 32, 64, device=device).bfloat16() for heads in (8, 2))
    report = fusile.explain(attend, queries, keys, options={"matmul": "aten"})
    assert max(step.flops for step in report.steps) == 4 * 8 * 32 * 32 * 64


def test_covers_every_graph_every_time():
    for size in range(2, 4 + torch._dynamo.config.recompile_limit):
        report = fusile.explain(shared_helper, torch.randn(size))
        assert [kernel.schedule for kernel in report.kernels] == ["pointwise", "reduction"]


def test_takes_a_module():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()).requires_grad_(False)
    for _ in range(2):
        assert fusile.explain(model, torch.randn(2, 4)).fallbacks == ["aten.addmm.default"]


def test_passes_keywords_to_compile():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        fusile.explain(shared_helper, torch.randn(3), fullgraph=True)
    with pytest.raises(ValueError, match="no mode 'fastest'"):
        fusile.explain(shared_helper, torch.randn(3), mode="fastest")


def test_leaves_the_users_own_compilations_alone():
    counter = CompileCounter()
    compiled = torch.compile(shared_helper, backend=counter, dynamic=False)
    compiled(torch.randn(3))
    for size in range(2, 4 + torch._dynamo.config.recompile_limit):
        assert len(fusile.explain(shared_helper, torch.randn(size)).kernels) == 2

    compiled(torch.randn(3))
    assert counter.frame_count == 2, "what was compiled before is still cached"
    compiled(torch.randn(5))
    assert counter.frame_count == 4, "reports do not use up the limit on recompilations"


def test_does_not_make_later_compilations_dynamic():
    fusile.explain(attend, torch.randn(8, 16), torch.randn(8, 16))
    seen = []

    def backend(module, example_inputs):
        seen.extend(map(type, example_inputs))
        return module

    torch.compile(attend, backend=backend)(torch.randn(9, 16), torch.randn(9, 16))
    assert seen == [torch.Tensor, torch.Tensor]


def two_sums(x, y):
    hidden = (x + y).tanh()
    return hidden.sum(0).sort().values, hidden.amax(1).cumsum(0)


def test_each_step_has_its_lines_bytes_and_inputs(device):
    report = fusile.explain(two_sums, *torch.randn(2, 32, 128, device=device).clone().unbind())
    first, (sort,) = report.kernels[0], report.calls
    assert first.lines[0] == (__file__, two_sums.__code__.co_firstlineno + 1, "hidden = (x + y).tanh()")
    assert 2 * 32 * 128 * 4 < first.bytes <= 3 * 32 * 128 * 4 + 1000
    assert (first.seconds, first.bandwidth) == (None, None)
    assert sort.name == "aten.sort.default" and "not for these arguments" in sort.reason
    assert ["aten.sum.dim_IntList" in report.steps[earlier].ops for earlier in sort.follows] == [True]
    assert any("aten.cumsum.default" in refusal for refusal in report.refusals)


def test_a_line_is_the_users_and_not_pytorchs():
    norm = torch.nn.LayerNorm(8)
    (kernel,) = fusile.explain(lambda x: norm(x), torch.randn(4, 8)).kernels
    assert [line.file for line in kernel.lines] == [__file__]


def test_measuring_times_every_step_and_changes_the_arguments_once(device):
    def fn(x):
        return x.add_(1).sort().values

    x = torch.zeros(100, 100, device=device)
    report = fusile.explain(fn, x, measure=True)
    assert torch.equal(x, torch.ones_like(x))
    assert len(report.steps) == 2
    assert all(step.seconds > 0 for step in report.steps)
    (kernel,), (rate,) = report.kernels, report.copy_rates.values()
    assert kernel.bandwidth == pytest.approx(kernel.bytes / kernel.seconds / rate)
    assert "x.add_(1).sort().values" in str(report)
    assert "not for these arguments" in str(report)


def test_one_variable_dumps_every_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_DUMP", str(tmp_path / "new"))
    fusile.explain(lambda x: x.exp(), torch.ones(4))
    files = {path.name.split("-")[2]: path.read_text() for path in sorted((tmp_path / "new").iterdir())}
    listed = re.findall(r'after\("([\w.]+)"', (Path(__file__).parents[3] / "src/lower.cpp").read_text())
    assert sorted(files) == sorted([*listed, "kernel.ll"])
    telling = ["imported.graph", "lowered.graph", "layouts.txt", "roots.txt", "groups.txt", "plan.txt"]
    assert [name for name in files if name in telling and "exp" in files[name]] == telling


def test_measuring_changes_no_state_twice_and_compiles_nothing_again(device):
    state = types.SimpleNamespace(calls=0, total=torch.zeros(64, 32, device=device))

    def fn(x):
        state.calls += 1
        state.total.add_(1)
        return x.sin()

    sliced = (torch.randn(64, 64, device=device, requires_grad=True) * 2)[:, :32]
    measured = fusile.explain(fn, sliced, measure=True)
    assert (state.calls, state.total.unique().tolist()) == (1, [1])
    assert len(measured.kernels) == len(fusile.explain(fn, sliced).kernels)


def test_a_refusal_and_a_bare_copy_name_their_lines():
    line = two_sums.__code__.co_firstlineno + 2
    assert any(f"test_explain.py:{line}" in each for each in fusile.explain(two_sums, *torch.randn(2, 8, 8)).refusals)
    (copy,) = fusile.explain(lambda x: x.t().contiguous(), torch.randn(64, 64)).kernels
    assert [line.file for line in copy.lines] == [__file__]


def test_bytes_that_depend_on_data_are_called_a_guess():
    report = fusile.explain(lambda x: x[x > 0].exp(), torch.randn(1000), measure=True, fullgraph=True)
    assert [kernel.bandwidth is None for kernel in report.kernels] == [False, True]
    assert "guess" in report.kernels[1].remark


@pytest.mark.parametrize("backend", ["fusile", "eager"])
def test_it_sees_into_what_has_been_compiled_by_itself(backend):
    class Broken(torch.nn.Module):
        def forward(self, x):
            y = x.sin() + 1
            torch._dynamo.graph_break()
            return y.cos() * 2

    model = Broken()
    model.forward = torch.compile(model.forward, backend=backend)
    for outer in (model, torch.nn.Sequential(model), model):
        report = fusile.explain(outer, torch.ones(8))
        assert (len(report.graph_breaks), len(report.kernels)) == (1, 2)
        torch.testing.assert_close(model(torch.ones(8)), (torch.ones(8).sin() + 1).cos() * 2)


def test_measuring_moves_the_generator_on_as_one_call_does(device):
    def next_draw(measure):
        torch.manual_seed(0)
        fusile.explain(lambda x: x + torch.rand_like(x), torch.zeros(8, device=device), measure=measure)
        return torch.rand(4, device=device)

    assert torch.equal(next_draw(True), next_draw(False))


def test_only_fusile_can_be_named_as_the_backend():
    assert len(fusile.explain(lambda x: x.sin(), torch.ones(4), backend="fusile").kernels) == 1
    with pytest.raises(ValueError, match="not on the backend 'inductor'"):
        fusile.explain(lambda x: x.sin(), torch.ones(4), backend="inductor")
