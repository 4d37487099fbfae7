"""Measured fusion as users ask for it. tests/cpp/tune holds the search itself to a pretended timer."""

import io
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusile
import processes
from eager import assert_like_eager, compile_whole
from fusile._backend import Backend, Debug

VERSION_1 = Path(__file__).parents[1] / "data" / "tuning_version_1.json"


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "0")


def softmax(x):
    return x.softmax(-1)


def explain(path, seconds=0, device="cpu", **options):
    options = {"tuning_file": path, "tuning_seconds": seconds, **options}
    return fusile.explain(softmax, torch.ones(64, 256, device=device), options=options)


def test_a_dynamic_graphs_entry_serves_whatever_size_comes_first(tmp_path, caplog):
    def kernels(rows, seconds):
        options = {"tuning_file": tmp_path / "tuning.json", "tuning_seconds": seconds}
        report = fusile.explain(softmax, torch.ones(rows, rows + 9), options=options, dynamic=True)
        return [(kernel.schedule, kernel.knobs) for kernel in report.kernels]

    tuned, text = kernels(300, 1), (tmp_path / "tuning.json").read_text()
    assert sorted(json.loads(text)["graphs"][0]["dynamic"]["sizes"].values()) == [300, 309]
    assert kernels(20, 0) == kernels(1000, 1) == tuned
    assert (tmp_path / "tuning.json").read_text() == text
    assert "fusile" not in [record.name for record in caplog.records]

    (tmp_path / "tuning.json").write_text(text.replace("309", '"309"'))
    with pytest.raises(Exception, match="sizes"):
        kernels(20, 0)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def recorded(tmp_path):
    """The file of version 1, as if it had been made on this machine."""
    path = tmp_path / "tuning.json"
    explain(path, 0.001)
    document = json.loads(VERSION_1.read_text())
    document["graphs"][0]["hardware"] = json.loads(path.read_text())["graphs"][0]["hardware"]
    path.write_text(json.dumps(document, indent=2))
    return path


def test_max_autotune_matches_eager(device):
    def fn(x, y):
        return (x + y.T).relu()

    x, y = torch.randn(2, 200, 200, device=device)
    assert_like_eager(fn, x, y, compiled=compile_whole(fn, mode="max-autotune"))


@pytest.mark.parametrize("always_fuse", [True, False])
def test_tuning_spares_the_users_tensors_and_random_state(always_fuse, device, tmp_path):
    def fn(table, ids, totals):
        totals.add_(F.layer_norm(table[ids - 1000], [64]))
        return totals.sum(0) + torch.rand(64, device=device)

    options = {"tuning_seconds": 2, "tuning_log": tmp_path / "log", "eager_random": True}
    compiled = torch.compile(fn, backend=Backend(debug=Debug(always_fuse=always_fuse)), options=options)
    ids = torch.randint(1000, 1009, [30], device=device)
    assert_like_eager(fn, torch.randn(9, 64, device=device), ids, torch.zeros(30, 64, device=device), compiled=compiled)
    assert {record["failure"] for record in records(tmp_path / "log")} == {None}


def test_tuned_kernels_serve_other_sizes_and_the_backward(device):
    compiled = compile_whole(softmax, dynamic=True, options={"tuning_seconds": 1})
    for shape in [(64, 256), (3, 1001)]:
        x = torch.randn(shape, device=device, requires_grad=True)
        ours, theirs = (torch.autograd.grad(fn(x), x, x.detach()) for fn in (compiled, softmax))
        torch.testing.assert_close(ours, theirs)


def test_the_search_ends_when_its_time_does(tmp_path):
    def many_kernels(x):
        return [x[:, : 300 + 8 * k].log_softmax(1) for k in range(12)]

    def count_measurements(seconds):
        log = tmp_path / str(seconds)
        fusile.explain(many_kernels, torch.randn(200, 500), options={"tuning_seconds": seconds, "tuning_log": log})
        return len(records(log))

    assert count_measurements(1e-6) == 0 < count_measurements(3)


def test_the_log_holds_both_sides_of_each_measurement(tmp_path, device):
    explain(tmp_path / "file", 5, device, tuning_log=tmp_path / "log")
    split = next(record for record in records(tmp_path / "log") if record["challenger"]["choice"] == "split")
    fused, apart = split["incumbent"], split["challenger"]
    assert (fused["choice"], len(fused["kernels"])) == ("fuse", 1)
    assert len(apart["kernels"]) > 1
    assert all(side[time] > 0 for side in (fused, apart) for time in ("predicted_seconds", "measured_seconds"))
    assert fused["kernels"][0]["bytes"] == 2 * 64 * 256 * 4
    assert "reduce max" in fused["kernels"][0]["group"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_sees_the_progress_bar(is_terminal, monkeypatch, tmp_path):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    explain(tmp_path / "file", 2)
    assert ("\rfusile: tuning [" in screen.getvalue()) == is_terminal


def test_a_replay_measures_nothing_and_gives_the_same_kernels(tmp_path, device):
    path, log = tmp_path / "file", tmp_path / "log"
    first = explain(path, 3, device)
    written = path.read_bytes()
    assert explain(path, 3, device, tuning_log=log).kernels == first.kernels
    assert (records(log), path.read_bytes()) == ([], written)


def test_a_file_of_version_1_applies_whole(recorded, caplog):
    report = explain(recorded)
    assert len(report.kernels) == 2
    assert "ignor" not in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_reads_the_same(encoding, recorded):
    expected = explain(recorded).kernels
    text = json.dumps(json.loads(recorded.read_text()), indent="\t", sort_keys=True)
    recorded.write_bytes((text + "\n\n").replace("\n", " \r\n").encode(encoding))
    assert explain(recorded).kernels == expected


def test_an_entry_for_other_hardware_is_ignored_and_kept(tmp_path, caplog):
    document = json.loads(VERSION_1.read_text())
    (entry,) = document["graphs"]
    entry["hardware"] = "VAX"
    path = tmp_path / "file"
    path.write_text(json.dumps({**document, "owner": "the team"}))
    assert len(explain(path, 1e-6).kernels) == 1
    assert f"{path}: ignoring the entry for a VAX" in caplog.text
    after = json.loads(path.read_text())
    assert (entry in after["graphs"], len(after["graphs"]), after["owner"]) == (True, 2, "the team")


def test_a_choice_that_is_not_on_offer_is_ignored_with_a_notice(recorded, caplog):
    recorded.write_text(recorded.read_text().replace('"split"', '"lanes=3\\"); abort();"'))
    assert len(explain(recorded).kernels) == 1
    assert "is not a choice for" in caplog.text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], r"line \d+ column \d+"),
        (lambda text: "", "line 1 column 1"),
        (lambda text: "[" * 100_000, "recursion|line 1"),
        (lambda text: "[]", '"format": "fusile-tuning"'),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version, 2, is from a newer Fusile"),
        (lambda text: text.replace('"split"', "7"), r'graphs\[0\].decisions\[0\] must have "choice", a string'),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(damage, cause, tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text(damaged := damage(VERSION_1.read_text()))
    with pytest.raises(Exception, match=f"tuning file {path}: .*({cause})"):
        explain(path, 1)
    assert path.read_text() == damaged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tuning_seconds": -1}, "'tuning_seconds' must be finite and at least 0, not -1"),
        ({"tuning_seconds": float("nan")}, "at least 0, not nan"),
        ({"tuning_seconds": "5"}, "'tuning_seconds' must be a number, not str"),
        ({"tuning_file": 3}, "'tuning_file' must be a path, not int"),
        ({"tuning_file": "no/such/folder/file"}, "folder of the tuning file .* does not exist"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compile_whole(softmax, options=options)(torch.ones(4))


def test_ranks_that_start_together_get_the_same_kernels(tmp_path):
    source = """
        import sys, torch, fusile
        options = {"tuning_file": sys.argv[1], "tuning_log": sys.argv[2], "tuning_seconds": 2}
        report = fusile.explain(lambda x: x.softmax(-1), torch.ones(64, 256), options=options)
        print([kernel.source for kernel in report.kernels])
    """
    logs = [tmp_path / str(rank) for rank in range(2)]
    ranks = [processes.start(source, tmp_path / "file", log) for log in logs]
    assert len(set(map(processes.output_of, ranks))) == 1
    assert sorted(bool(records(log)) for log in logs) == [False, True]


def test_a_size_that_depends_on_data_is_not_guessed_at(device):
    def fn(x, count):
        rows = count.item()
        torch._check(rows >= 0)
        torch._check(rows <= x.size(0))
        return (x * x).narrow(0, 0, rows).sin().sum(0)

    compiled = compile_whole(fn, dynamic=True, options={"tuning_seconds": 1})
    assert_like_eager(fn, torch.randn(4, 20_000, device=device), torch.tensor(3), compiled=compiled)


def test_a_made_up_divisor_of_an_index_is_never_zero(tmp_path):
    options = {"tuning_seconds": 1, "tuning_log": tmp_path / "log"}
    fusile.explain(
        lambda x, a, b: x[a // b].sin(), torch.randn(9, 64), *torch.ones(2, 99).long().clone().unbind(), options=options
    )
    assert {record["failure"] for record in records(tmp_path / "log")} == {None}


@pytest.mark.parametrize("fn", [lambda x: x + 1, lambda x: x.T.contiguous()], ids=["pointwise", "transpose"])
def test_a_large_cpu_kernel_keeps_streaming_and_prefetching(fn, tmp_path):
    log = tmp_path / "log.jsonl"
    torch.compile(fn, backend="fusile", options={"tuning_log": log})(torch.randn(2048, 2048))
    tried = [kernel for line in log.read_text().splitlines() for kernel in json.loads(line)["challenger"]["kernels"]]
    assert tried
    assert not [kernel for kernel in tried if " stream=0" in kernel["schedule"] or " prefetch=0" in kernel["schedule"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_library_call_never_wins_without_being_timed(dtype, device, tmp_path):
    def layer(x, weight, heads):
        return F.linear(x, weight), F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    args = [torch.randn(shape, device=device).to(dtype) for shape in [(2, 1024), (1024, 1024), (1, 4, 256, 32)]]
    path, log = tmp_path / "tuning.json", tmp_path / "log"
    default = fusile.explain(layer, *args).fallbacks
    tuned = fusile.explain(layer, *args, options={"tuning_file": path, "tuning_log": log}).fallbacks
    contests = [record for record in records(log) if record["challenger"]["choice"] == "aten"]
    assert len(contests) == (1 if device == "cpu" else 0)
    assert len(tuned) == len(default) + sum(record["accepted"] for record in contests)
    for record in contests:
        assert any("group" not in kernel for kernel in record["challenger"]["kernels"])
