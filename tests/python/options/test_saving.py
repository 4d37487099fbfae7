"""`aot_compile` saves a compiled function, and another process loads it without tracing."""

import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F

import processes
from eager import assert_like_eager, compile_whole
from releases import fails_in_2_11


def reloaded(fn, path, *args, **compile_kwargs):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compile_whole(fn, **compile_kwargs).aot_compile((args, {})).save_compiled_function(path)
    with open(path, "rb") as file:
        return torch.compiler.load_compiled_function(file, f_globals=globals())


def layer(x, weight):
    return F.layer_norm(x @ weight, [8]).relu()


def views_and_a_write(x, weight):
    y = (x + torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8], device=x.device)).T
    weight[1:].mul_(2)
    return y[::2], y, x[1], torch.cat([x, weight])


def data_dependent(x, weight):
    return x[x > 0].sum() + torch.cond(x.sum() > 0, torch.sin, torch.cos, [weight])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn", [layer, views_and_a_write, fails_in_2_11(data_dependent, "Dynamo cannot load its guards")]
)
def test_a_loaded_function_matches_eager(fn, dynamic, device, tmp_path):
    weight = torch.randn(8, 8, device=device)
    loaded = reloaded(fn, tmp_path / "saved", torch.randn(5, 8, device=device), weight, dynamic=dynamic)
    assert_like_eager(fn, torch.randn(11 if dynamic else 5, 8, device=device), weight, compiled=loaded)


def test_a_loaded_function_has_a_backward(device, tmp_path):
    leaves = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
    loaded = reloaded(layer, tmp_path / "saved", *leaves)
    torch.testing.assert_close(*(torch.autograd.grad(fn(*leaves).sum(), leaves) for fn in (loaded, layer)))


def test_functions_that_differ_only_in_their_options_stay_apart(tmp_path):
    def negate_for_relu(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.neg.default

    args = torch.randn(2, 8, 8).unbind()
    plain = reloaded(layer, tmp_path / "plain", *args)
    edited = reloaded(layer, tmp_path / "edited", *args, options={"graph_pass": negate_for_relu})
    torch.testing.assert_close(plain(*args), (-edited(*args)).relu())


def test_another_process_runs_a_saved_transformers_model_at_other_lengths(device, tmp_path):
    source = """
        import sys, torch, transformers as hf
        path, device, action = sys.argv[1:]
        torch.set_grad_enabled(False)
        config = hf.BertConfig(num_hidden_layers=1, hidden_size=48, intermediate_size=64, vocab_size=100)
        model, tokens = hf.BertModel(config).eval().to(device), torch.randint(100, (2, 9), device=device)

        def serve(model, tokens):
            return model(tokens).last_hidden_state

        if action == "save":
            torch._dynamo.mark_dynamic(tokens, 1)
            options = {"guard_filter_fn": torch.compiler.keep_portable_guards_unsafe}
            with torch._dynamo.config.patch(enable_aot_compile=True):
                compiled = torch.compile(serve, backend="fusile", fullgraph=True, options=options)
                compiled.aot_compile(((model, tokens), {})).save_compiled_function(path)
        else:
            with open(path, "rb") as file:
                loaded = torch.compiler.load_compiled_function(file)
            for each in (tokens, tokens.repeat(1, 3)):
                torch.testing.assert_close(loaded(model, each), serve(model, each))
            assert not torch._dynamo.utils.counters["frames"]
    """
    script = tmp_path / "serve.py"
    script.write_text(textwrap.dedent(source))
    for action in ("save", "load"):
        subprocess.check_call([sys.executable, script, tmp_path / "saved", device, action])


def test_a_server_neither_traces_nor_measures(tmp_path):
    log = tmp_path / "log"
    reloaded(
        lambda x: x.softmax(1), tmp_path / "saved", torch.ones(64, 99), options={"tuning_seconds": 1, "tuning_log": log}
    )
    log.unlink()
    source = """
        import sys, torch
        with open(sys.argv[1], "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        x = torch.randn(64, 99)
        with torch.profiler.profile() as profile:
            y = loaded(x)
        torch.testing.assert_close(y, x.softmax(1))
        assert not torch._dynamo.utils.counters["aot_autograd"] and not torch._dynamo.utils.counters["frames"]
        print([event.name for event in profile.events()])
    """
    assert "fusile::_softmax" in processes.run(source, tmp_path / "saved", FUSILE_CACHE_MB=0)
    assert not log.exists()


def test_a_loaded_function_refuses_dual_tensors(device, tmp_path):
    x, weight = (torch.randn(8, 8, device=device) for _ in range(2))
    loaded = reloaded(layer, tmp_path / "saved", x, weight)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="cannot carry the tangents"):
        loaded(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)), weight)
