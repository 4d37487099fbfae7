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
    report = fusile.explain(attend, torch.randn(8, 16, device=device), torch.randn(40, 16, device=device))
    (kernel,) = report.kernels
    assert (kernel.schedule, kernel.ops) == ("reduction", ["aten._softmax.default"])
    assert ("__global__" if device == "cuda" else "define") in kernel.source
    assert report.fallbacks == ["aten.mm.default"]
    assert report.compile_seconds > 0


def test_prints_as_a_table():
    report = fusile.explain(lambda x: (x @ x @ x).exp().exp().neg(), torch.randn(4, 4))
    *table, totals = str(report).splitlines()
    assert table == [
        "calls  schedule   operators",
        "    1  pointwise  exp x2, neg",
        "    2  ATen       mm",
    ]
    assert totals.startswith("1 kernel, 2 fallbacks, compiled in ")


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
