"""A seeded sample of PyTorch's OpInfo database, and the page that reports on all of it."""

import pathlib
import re
import subprocess
import sys

from fusile._frontend.decompositions import LONG_TAIL
from fusile._fusile import lowered_operators

SUPPORT = pathlib.Path(__file__).parents[1] / "support"


def test_a_sample_of_the_database_matches_eager(tmp_path):
    results = tmp_path / "results.jsonl"
    command = [sys.executable, SUPPORT / "opinfo.py", results, "--sample", "100"]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
    assert results.read_text().count('"verdict": "right"') > 80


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
    command = [sys.executable, SUPPORT / "sweep.py", "--jobs", "2", "--only", *some]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
    assert int(re.search(r"(\d+) calls of", run.stdout)[1]) > 1000
