"""Programs that were written for Inductor."""

import importlib.metadata
import logging

import pytest
import torch

import fusile
from eager import assert_like_eager, compile_whole
from fusile import _options
from fusile._options import Options, parse_options


def fn(x):
    return x.sin() + 1


def runs_in_fusile(compiled):
    compiled(torch.ones(4))
    with torch.profiler.profile() as profile:
        compiled(torch.ones(4))
    return any(event.name.startswith("fusile::") for event in profile.events())


def test_inductor_is_replaced_until_that_is_undone():
    # With PyTorch 2.11, `compile` leaves its own modules as they are.
    class Own(torch.nn.Module):
        def forward(self, x):
            return fn(x)

    usual, module = torch._TorchCompileInductorWrapper, Own()
    with fusile.replace_inductor():
        assert runs_in_fusile(torch.compile(fn))
        assert runs_in_fusile(torch.compile(backend="inductor", mode="reduce-overhead", dynamic=True)(fn))
        assert runs_in_fusile(torch.compile(fn, options={"triton.cudagraphs": True}))
        assert not runs_in_fusile(torch.compile(fn, backend="aot_eager"))
        module.compile()
        assert runs_in_fusile(lambda x: module(x))
    assert torch._TorchCompileInductorWrapper is usual
    assert usual.__module__ == "torch"


@pytest.mark.skipif(not hasattr(torch.compiler, "set_default_backend"), reason="PyTorch 2.11 lacks it")
def test_fusile_can_be_the_default_backend():
    torch.compiler.set_default_backend("fusile")
    try:
        assert runs_in_fusile(torch.compile(fn))
    finally:
        torch.compiler.set_default_backend("inductor")


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_each_of_inductors_modes_is_accepted(mode, device):
    assert_like_eager(fn, torch.randn(4, device=device), compiled=compile_whole(fn, mode=mode))
    uses_cuda_graphs = torch._inductor.list_mode_options(mode).get("triton.cudagraphs", False)
    assert parse_options(mode, None).cuda_graphs == uses_cuda_graphs


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"triton.cudagraphs": True, "freezing": True}, Options(cuda_graphs=True, freeze=True)),
        ({"max-autotune": True, "fallback_random": True}, Options(tuning_seconds=20, eager_random=True)),
        ({"mode": "max-autotune", "triton.cudagraphs": False, "tuning_seconds": 3}, Options(tuning_seconds=3)),
        ({"mode": "max-autotune", "max_autotune": False}, Options(cuda_graphs=True)),
        ({"mode": "reduce-overhead", "freeze": True, "freezing": False}, Options(cuda_graphs=True, freeze=True)),
        ({"max_autotune": True, "deterministic": True}, Options(tuning_seconds=0)),
        ({"deterministic": True}, Options()),
    ],
)
def test_inductors_options_are_honoured_and_combine_with_a_mode(given, meant):
    assert parse_options(None, given) == meant


def test_other_options_of_inductors_get_one_notice(caplog, monkeypatch):
    monkeypatch.setattr(_options, "_noticed", set())

    def in_two_graphs(x):
        y = fn(x)
        torch._dynamo.graph_break()
        return y * 2

    with caplog.at_level(logging.WARNING, "fusile"):
        options = {"epilogue_fusion": False, "triton.unique-kernel-names": True, "force_disable_caches": False}
        torch.compile(in_two_graphs, backend="fusile", options=options)(torch.ones(3))
    (notice,) = [record.message for record in caplog.records if record.name == "fusile"]
    assert "'epilogue_fusion', 'force_disable_caches', 'triton.unique_kernel_names'" in notice


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue_fusions": True}, "no option 'epilogue_fusions', nor has Inductor"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
        ({"mode": ["default"]}, "no mode"),
        ({"cuda-graphs": "yes"}, "'cuda_graphs' must be True or False"),
        ({"freezing": "yes"}, "'freezing' must be True or False"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        compile_whole(fn, options=options)(torch.ones(3))


def test_the_version_is_the_packages():
    assert fusile.__version__ == importlib.metadata.version("fusile")
