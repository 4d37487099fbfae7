"""A second process skips AOTAutograd, unless anything that bears on the trace has changed."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch._dynamo.utils import counters
from torch._higher_order_ops.scan import scan
from torch.nn.attention import SDPBackend, sdpa_kernel

import processes
from eager import assert_like_eager, compile_whole
from fusile._pytorch import trace_key


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    return tmp_path / "cache"


def layer(x, weight):
    y = F.scaled_dot_product_attention(x, x, x) @ weight
    return y.relu().rot90(1, (2, 3)) + torch.tensor([1.0], device=x.device)


def is_hit(fn, *arguments, **compile_kwargs):
    """Compiles as a new process would, and checks the result."""
    torch.compiler.reset()
    counters.clear()
    torch.testing.assert_close(compile_whole(fn, **compile_kwargs)(*arguments), fn(*arguments), rtol=0.03, atol=0.03)
    return counters["aot_autograd"]["autograd_cache_hit"] == 1


def arguments(device="cpu"):
    return torch.randn(1, 2, 8, 8, device=device), torch.randn(8, 8, device=device)


PROGRAM = """
    import pathlib, sys, torch
    from torch._dynamo.utils import counters
    device, way, path = sys.argv[1:]
    if way == "load":
        torch.compiler.load_cache_artifacts(pathlib.Path(path).read_bytes())
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU()).to(device)
    def fn(x):
        return model(x).sum(0)
    compiled = torch.compile(fn, backend="fusile", options={"eager_random": True} if way == "changed" else None)
    x = torch.randn(4, 8, device=device, requires_grad=True)
    torch.testing.assert_close(*((y := run(x), torch.autograd.grad(y.square().sum(), x)) for run in (compiled, fn)))
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), fn(x))
    assert model[1].num_batches_tracked == 4
    if way == "save":
        pathlib.Path(path).write_bytes(torch.compiler.save_cache_artifacts()[0])
    print(counters["stats"]["unique_graphs"], counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_a_second_process_traces_neither_training_nor_inference(device, tmp_path):
    def run(way, **environment):
        return processes.run(PROGRAM, device, way, tmp_path / "artifacts", **environment).split()

    assert run("save") == ["2", "0"]
    assert run("plain") == ["2", "2"]
    assert run("load", FUSILE_CACHE_DIR=tmp_path / "other", TORCHINDUCTOR_CACHE_DIR=tmp_path / "another") == ["2", "2"]


def test_caching_precompile_skips_dynamo_too_unless_an_option_changes(device, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(textwrap.dedent(PROGRAM))
    environment = os.environ | {"TORCH_CACHING_PRECOMPILE": "1"}
    commands = ([sys.executable, script, device, way, tmp_path / "artifacts"] for way in ("save", "plain", "changed"))
    runs = [subprocess.check_output(command, env=environment, text=True).split() for command in commands]
    assert runs == [["2", "0"], ["0", "0"], ["2", "0"]]


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() * 2


BODIES = {
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x * 2, torch.sin, (x,)),
    "region": lambda x: region(region(x)),
    "scan": lambda x: scan(lambda total, row: (total * row, total + row), x[0].clone(), x)[1],
}


@pytest.mark.parametrize("name", BODIES)
def test_a_training_graph_with_a_body_is_a_hit(name, device):
    x, fn = torch.randn(4, 4, device=device, requires_grad=True), BODIES[name]
    expected = torch.autograd.grad(fn(x).sum(), x)
    for hits in (0, 1):
        torch.compiler.reset()
        counters.clear()
        torch.testing.assert_close(torch.autograd.grad(compile_whole(fn)(x).sum(), x), expected)
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits


def test_the_sign_of_a_nan_is_in_the_key():
    for number in (float("nan"), -float("nan")):
        assert not is_hit(lambda x, number=number: x.copysign(number), torch.ones(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_options_that_do_not_bear_on_tracing_act_on_a_hit(dynamic, device, tmp_path):
    given = arguments(device)
    assert not is_hit(layer, *given, dynamic=dynamic)
    assert is_hit(layer, *given, dynamic=dynamic, options={"tuning_file": tmp_path / "tuning", "tuning_seconds": 0.1})
    assert (tmp_path / "tuning").exists()


@contextlib.contextmanager
def other_version():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace_key._fusile, "__version__", "0.0.0")
        trace_key._versions.cache_clear()
        yield
    trace_key._versions.cache_clear()


@contextlib.contextmanager
def setting(change):
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        yield


@contextlib.contextmanager
def switched(switch, on, off):
    switch(on)
    yield
    switch(off)


ROT90 = torch.ops.aten.rot90.default
CHANGES = {
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "onednn": lambda: torch.backends.mkldnn.flags(enabled=False),
    "deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "threads": lambda: switched(torch.set_num_threads, torch.get_num_threads() + 1, torch.get_num_threads()),
    "budget": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
    "tag": lambda: torch.compiler.config.patch(cache_key_tag="other"),
    "disabled": lambda: torch.compiler.config.patch(force_disable_caches=True),
    "variable": lambda: setting(lambda patch: patch.setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")),
    "pytorch": lambda: setting(lambda patch: patch.setattr(torch.version, "git_version", "other")),
    "fusile": other_version,
    "decomposition": lambda: setting(
        lambda patch: patch.setitem(decomposition_table, ROT90, lambda x, *_: x.flip(3).transpose(2, 3).clone())
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_setting_is_a_miss(change):
    given = arguments()
    assert not is_hit(layer, *given)
    with CHANGES[change]():
        assert not is_hit(layer, *given)
    assert is_hit(layer, *given)


@pytest.mark.parametrize(
    "options", [{"eager_random": True}, {"matmul": "aten"}, {"verify": True}, {"graph_pass": lambda module: None}]
)
def test_a_changed_option_is_a_miss(options):
    given = arguments()
    assert [is_hit(layer, *given, options=each) for each in (None, options, None)] == [False, False, True]


def test_other_inputs_and_constants_are_a_miss():
    def fn(x, y):
        return x * factor + y

    x, y, factor = torch.ones(3, 3), torch.ones(3, 3), 2
    variants = [(x, y), (x.T, y), (x, x), (x, x[:]), (x.double(), y), (x[:2], y[:2]), (x, y.clone().requires_grad_())]
    assert not any(is_hit(fn, *each) for each in variants)
    assert all(is_hit(fn, *each) for each in variants)
    for factor in (3, 2.0, True):  # noqa: B007
        assert not is_hit(fn, x, y)


def test_code_of_the_users_is_traced_every_time():
    @torch.library.custom_op("cached::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.compiler.allow_in_graph
    def opaque(x):
        return x * slope

    scale.register_fake(torch.empty_like)
    scale.register_autograd(lambda _, gradient: gradient * slope)
    for slope in (2.0, 3.0):
        for fn in (scale, opaque):
            torch.compiler.reset()
            x = torch.ones(3, requires_grad=True)
            compile_whole(lambda x, fn=fn: fn(x).sum())(x).backward()
            assert x.grad.tolist() == [slope] * 3


@pytest.mark.parametrize("wrap", [lambda function: function, functools.partial])
def test_a_function_that_pytorch_calls_may_have_been_replaced(wrap, monkeypatch):
    attention, x, original = torch.nn.MultiheadAttention(8, 2), torch.randn(4, 1, 8), F.scaled_dot_product_attention

    def fn(x):
        return attention(x, x, x, need_weights=False)[0]

    with torch.no_grad():
        assert [is_hit(fn, x), is_hit(fn, x)] == [False, True]
        for scale in (5.0, 9.0):
            replacement = wrap(lambda *arguments, scale=scale: original(*arguments, scale=scale))
            monkeypatch.setattr(F, "scaled_dot_product_attention", replacement)
            assert not is_hit(fn, x)


def test_a_kernel_of_the_users_for_autograd_is_traced_every_time():
    program = """
        import sys, torch
        library = torch.library.Library("aten", "IMPL")
        library.impl("mish", lambda x: x * int(sys.argv[1]), "AutogradCPU")
        compiled = torch.compile(lambda x: torch.nn.functional.mish(x) + 1, backend="fusile")
        print(compiled(torch.ones((), requires_grad=True)).item())
    """
    assert [float(processes.run(program, slope)) for slope in ("2", "3")] == [3, 4]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x > 0].view(4),
        lambda x: x[x > 0].view(4).median(),
        lambda x: x[x > 0].view(len(x)),
        lambda x: torch.ones((x > 0).sum().item()).view(4) + 1,
    ],
)
def test_a_hit_still_checks_a_size_from_data_that_tracing_has_pinned(fn, dynamic):
    for _ in range(2):
        torch.compiler.reset()
        compiled = compile_whole(fn, dynamic=dynamic)
        assert_like_eager(fn, torch.ones(4), compiled=compiled)
        with pytest.raises(RuntimeError, match="gave a size of 3"):
            compiled(torch.arange(4.0))


def test_a_hit_keeps_the_guards_of_tracing():
    def fn(x):
        x[:-4].add_(x[4:] * 1)
        return x[:6].sum(), x.view(-1, 2)[:, :1].reshape(-1)

    for _ in range(2):
        torch.compiler.reset()
        compiled = compile_whole(fn, dynamic=True)
        for length in (20, 6, 4, 8):
            assert_like_eager(fn, torch.randn(length), compiled=compiled)


def test_a_hit_still_notices_inputs_that_overlap():
    def fn(x, y):
        x.add_(1)
        return y * 2

    for _ in range(2):
        torch.compiler.reset()
        compiled, both = compile_whole(fn), torch.zeros(5)
        compiled(torch.zeros(4), torch.zeros(4))
        assert compiled(both[:4], both[1:]).tolist() == [2, 2, 2, 0]


def loaded_as_an_artifact(folder):
    artifacts = torch.compiler.save_cache_artifacts()[0]
    for path in folder.iterdir():
        path.unlink()
    torch.compiler.load_cache_artifacts(artifacts)
    return [path for path in folder.with_name("inductor").rglob("*") if path.is_file()]


@pytest.mark.parametrize("files", [lambda folder: list(folder.iterdir()), loaded_as_an_artifact])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"relu", b"tanh")),
        lambda path: path.chmod(0o664),
        lambda path: path.chmod(0o646),
    ],
)
def test_an_entry_that_is_damaged_or_open_to_others_is_never_unpickled(spoil, files, folder, monkeypatch):
    given, mask = arguments(), os.umask(0o022)
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        is_hit(layer, *given)
        paths = files(folder)
    os.umask(mask)
    assert is_hit(layer, *given)
    for path in paths:
        spoil(path)
    loads, unpickled = pickle.loads, []
    monkeypatch.setattr(pickle, "loads", lambda content: unpickled.append(b"SavedGraph" in content) or loads(content))
    assert not is_hit(layer, *given) and not any(unpickled)


def test_a_cached_region_may_write_to_a_part_of_a_cache(device):
    @torch.compiler.nested_compile_region
    def layer(x, cache):
        return x * cache.copy_(x + 1)

    def fn(x, caches):
        return layer(layer(x, caches[0]), caches[1])

    with torch.no_grad():
        hits = [is_hit(fn, torch.randn(6, device=device), torch.zeros(2, 6, device=device)) for _ in range(2)]
    assert hits == [False, True]
