"""What users of release cec530a wrote and stored keeps working. tests/cpp/text holds a graph of that release."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusile
import processes
from fusile import _fusile
from fusile._autotune.file import TuningFile, decisions_on

ROOT = Path(__file__).parents[3]
RELEASED = Path(__file__).parents[1] / "data" / "released"
MANUAL = (RELEASED / "manual.txt").read_text()
PAGES = dict(re.findall(r"^@ (\S+)\n(.*?)(?=^@ |\Z)", MANUAL, re.M | re.S))


def snippets(language, text=MANUAL):
    return re.findall(f"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if snippets("python", text)])
def test_the_manuals_python_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(snippets("python", PAGES[page])))
    processes.run(f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path('page.py', run_name='__main__')")


def test_the_manuals_commands_and_texts_work(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = [line.partition("#")[0].split()[1:] for code in snippets("sh") for line in code.splitlines()]
    for number, graph in enumerate(snippets("graph")):
        (tmp_path / str(number)).write_text(graph)
        commands.append(["run", str(tmp_path / str(number))])
    assert {_fusile.main(words, "") for words in commands} == {0}
    (tmp_path / "tuning").write_text(*snippets("json"))
    assert TuningFile(tmp_path / "tuning").decisions_for("766eb133b85a2539")


def test_the_manuals_cpp_is_in_the_example_that_is_built():
    example = (ROOT / "examples" / "cpp" / "softmax.cpp").read_text()
    assert {code in example for code in snippets("cpp")} == {True}


@pytest.mark.skipif(
    sys.version_info[:3] != (3, 11, 7) or not torch.__version__.startswith("2.16"),
    reason="PyTorch loads a saved function only with the Python and the PyTorch that saved it",
)
def test_a_saved_function_loads():
    x, weight = torch.randn(64, 48), torch.randn(64, 80)
    with open(RELEASED / "serve.bin", "rb") as file:
        actual = torch.compiler.load_compiled_function(file)(x, weight)
    expected = (x.T @ weight).relu().softmax(-1), torch.cat([x, x * 2]).sum(0)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def this_cpu(tmp_path):
    options = {"tuning_file": tmp_path / "probe", "tuning_seconds": 1e-6}
    fusile.explain(torch.sin, torch.ones(4), options=options)
    return json.loads((tmp_path / "probe").read_text())["graphs"][0]["hardware"]


@pytest.mark.parametrize("graph", [None, "an id that has changed"])
def test_a_tuning_file_keeps_its_decisions(graph, tmp_path, caplog):
    def tuned(x):
        return F.avg_pool2d(F.gelu(x).erf(), 3, 1), x.flatten(1).T.softmax(-1)

    path = Path(shutil.copy(RELEASED / "tuning.json", tmp_path))
    document, hardware = json.loads(path.read_text()), this_cpu(tmp_path)
    (entry,) = document["graphs"]
    entry.update(hardware=hardware, graph=graph or entry["graph"])
    # It was made with 16 lanes, and halves them for one kernel.
    lanes = int(hardware.split()[-2]) // 2
    path.write_text(json.dumps(document).replace("lanes=8", f"lanes={lanes}"))
    report = fusile.explain(tuned, torch.randn(8, 32, 56, 56), options={"tuning_file": path, "tuning_seconds": 0})
    assert {kernel.knobs["lanes"] for kernel in report.kernels if "aten.avg_pool2d.default" in kernel.ops} == {lanes}
    assert "ignor" not in caplog.text and "untuned" not in caplog.text


def test_an_older_entry_is_not_adopted_by_a_graph_that_it_does_not_fit(tmp_path, caplog):
    path = tmp_path / "tuning.json"
    path.write_text((RELEASED / "tuning.json").read_text().replace("znver3 CPU with 16 lanes", this_cpu(tmp_path)))
    fusile.explain(torch.cos, torch.ones(99), options={"tuning_file": path, "tuning_seconds": 0})
    assert "left untuned" in caplog.text


def test_older_names_of_cpus_and_knobs_are_understood():
    stored = {"znver3 CPU with 16 lanes": [{"id": "1", "subject": "splits=2", "choice": "along_kept=1 splits=4"}]}
    expected = [{"id": "1", "subject": "splits=2", "choice": "across=1 split=4"}]
    assert decisions_on("znver4 CPU with 16 lanes", stored) == expected
    assert decisions_on("znver3 CPU with 8 lanes", stored) is None
