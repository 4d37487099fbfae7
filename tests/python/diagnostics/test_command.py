"""The `fusile` command that the wheel installs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import fusile
from fusile import _fusile

SOFTMAX = Path(__file__).parents[3] / "examples" / "softmax.graph"


@pytest.fixture
def command(capfd):
    """In this process, which spares importing PyTorch each time."""

    def run(*words):
        capfd.readouterr()  # what other libraries have logged
        status = _fusile.main(list(map(str, words)), "")
        return status, "".join(capfd.readouterr())

    return run


def test_the_installed_command_finds_what_is_here(tmp_path):
    printed = subprocess.check_output([Path(sys.executable).with_name("fusile"), "doctor"], text=True, cwd=tmp_path)
    found = dict(line.split(maxsplit=1) for line in printed.splitlines())
    assert list(found) == ["Fusile", "CPU", "PyTorch", "NVRTC", "Driver", "GPUs", "Cache"]
    assert found["PyTorch"].startswith(torch.__version__)
    assert found["GPUs"].startswith("cuda:0") == torch.cuda.is_available()


def test_a_graph_is_printed_compiled_run_and_timed(command, device):
    assert command("print", SOFTMAX) == (0, re.sub("#.*\n", "", SOFTMAX.read_text()))
    assert re.match(
        "reduction .*: softmax\n.*(define|__global__)",
        command("compile", SOFTMAX, "--code", "--device", device)[1],
        re.DOTALL,
    )
    assert re.fullmatch(
        r"output 0: f32\[5, 128\] = \[.*, \.\.\.\], sum 5\n",
        command("run", SOFTMAX, "--size", "s0=5", "--device", device)[1],
    )
    assert re.fullmatch(
        r"[\d.]+ us, the median of \d+ runs; .* GB/s.*\n",
        command("time", SOFTMAX, "--threads", 1, "--device", device)[1],
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_models_graphs_read_back_and_compile(dynamic, command, tmp_path, monkeypatch):
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(99, (2, 16))
    with monkeypatch.context() as patch:
        patch.setenv("FUSILE_DUMP", str(tmp_path))
        torch.compile(model, backend="fusile", dynamic=dynamic)(tokens, labels=tokens, use_cache=False).loss.backward()
    graphs = list(tmp_path.glob("*.graph"))
    assert len(graphs) >= 2
    for graph in graphs:
        assert command("print", graph) == (0, graph.read_text())
        assert command("compile", graph)[0] == 0
    # Until a pass has chosen, attention is a call of the library.
    assert "only PyTorch can run" in command("run", max(tmp_path.glob("*-imported.graph")))[1]


def test_the_cache_is_measured_and_cleared(command, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes").write_text("mine")
    fusile.explain(torch.exp, torch.ones(3))
    size = sum(path.stat().st_size for path in tmp_path.glob("*.fusile-cache"))
    assert command("cache", "size") == (0, f"{tmp_path}: {size} bytes of at most 512 MB\n")
    assert size > 0
    assert command("cache", "clear") == (0, f"{tmp_path}: 0 bytes of at most 512 MB\n")
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "which command?"),
        (["fly"], 2, "no command 'fly'"),
        (["run"], 2, "which file?"),
        (["run", SOFTMAX, "--size"], 2, "--size needs a value"),
        (["run", SOFTMAX, "--size", "rows"], 2, "--size takes sN=VALUE, not 'rows'"),
        (["run", SOFTMAX, "--device", "tpu"], 2, "--device takes cpu or cuda:N"),
        (["run", SOFTMAX, "--size", "s0=0"], 1, "s0 is 0, which is outside its range"),
        (["run", SOFTMAX, "--size", "s7=1"], 1, "no size s7"),
        (["run", "absent.graph"], 1, "cannot read absent.graph: No such file"),
        (["run", SOFTMAX.parent], 1, "Is a directory"),
        (["run", __file__], 1, f"{__file__}:1:1: expected 'fusile-graph'"),
        (["print", "/dev/zero"], 1, "larger than 16 MiB"),
    ],
)
def test_a_mistake_is_named(words, status, message, command):
    actual, printed = command(*words)
    assert (actual, message in printed) == (status, True), printed
