"""A seeded sample of PyTorch's OpInfo database, and the page that reports on all of it."""

import pathlib
import re
import subprocess
import sys

import processes
from fusile._frontend.decompositions import LONG_TAIL
from fusile._fusile import lowered_operators

SUPPORT = pathlib.Path(__file__).parents[1] / "support"


def test_a_sample_of_the_database_matches_eager(tmp_path):
    results = tmp_path / "results.jsonl"
    command = [sys.executable, SUPPORT / "opinfo.py", results, "--sample", "100"]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
    assert results.read_text().count('"verdict": "right"') > 80


def test_every_convolution_of_the_database_is_generated_and_matches_eager():
    # Importing the database changes PyTorch's settings for good.
    processes.run(f"""
import sys
sys.path.insert(0, {str(SUPPORT)!r})
import opinfo, torch, watched

for rank in (1, 2, 3):
    entry, graphs = opinfo.ENTRIES[f"nn.functional.conv{{rank}}d"], []
    samples = [((each.input, *each.args), each.kwargs) for each in entry.sample_inputs("cpu", torch.float32)]
    backend = watched.Watched(graphs.append)
    actual = opinfo.run_compiled(entry, samples, backend=backend, options={{"matmul": "generated"}})
    for results in zip(samples, actual, opinfo.run_eagerly(entry, samples), strict=True):
        opinfo.compare(entry, *results)
    assert [watched.library_calls(graph) for graph in graphs] == [[]]
""")


def listed_under(heading):
    page = (SUPPORT.parents[2] / "docs" / "reference" / "operators.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    names = re.findall("`(.*?)`", section)
    return {name if "." in re.sub(r"^(prims|fusile)\.", "", name) else f"{name}.default" for name in names}


def test_the_page_of_operators_is_current():
    hint = "`make test-opinfo` rewrites docs/reference/operators.md"
    assert listed_under("Compiled") == set(lowered_operators()), hint
    assert listed_under("Decomposed") == {str(op).removeprefix("aten.") for op in LONG_TAIL}, hint


def test_a_sample_of_operators_refuses_what_eager_refuses():
    some = ["add.*", "clamp*", "pow.*", "*softmax*", "nll_loss*", "full*", "*pool2d*", "scatter*", "*_norm.*"]
    some += ["addmm.*", "as_strided*", "*shrink_backward.*", "_adaptive_avg_pool3d.*"]
    command = [sys.executable, SUPPORT / "sweep.py", "--jobs", "2", "--only", *some]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
    assert int(re.search(r"(\d+) calls of", run.stdout)[1]) > 1000
