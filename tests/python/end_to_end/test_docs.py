"""The manual's Python, graphs, and `fusile` and benchmark commands run. Its C++ is quoted from a tested file."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import processes
from fusile import _fusile
from fusile._autotune.file import TuningFile

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def snippets(language, pages=PAGES):
    found = [code for page in pages for code in re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)]
    assert found or pages is not PAGES
    return found


@pytest.mark.parametrize("page", [page for page in PAGES if snippets("python", [page])], ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(snippets("python", [page])))
    processes.run(f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path('page.py', run_name='__main__')")


def test_the_commands_of_fusile_succeed(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = [line.partition("#")[0].split() for code in snippets("sh") for line in code.splitlines()]
    assert {_fusile.main(words[1:], "") for words in commands if words[0] == "fusile"} == {0}


@pytest.mark.parametrize(
    "options", re.findall(r"measure\.py \w+ ([^[\n]*)", "".join(snippets("sh")).replace("\\\n", ""))
)
def test_the_benchmark_commands_succeed_on_the_smallest_workload(options, device):
    command = [sys.executable, ROOT / "benchmarks" / "measure.py", "kernels", *shlex.split(options)]
    # Of a repeated option, the last counts.
    subprocess.check_call([*command, "--only", "overhead_small_chain", "--rounds", "1", "--device", device])


def test_stored_texts_can_be_read(tmp_path):
    for graph in snippets("graph"):
        (tmp_path / "graph").write_text(graph)
        assert _fusile.main(["run", str(tmp_path / "graph")], "") == 0
    for text in snippets("json"):
        (tmp_path / "tuning").write_text(text)
        assert TuningFile(tmp_path / "tuning").decisions_for("766eb133b85a2539")


@pytest.mark.parametrize(("language", "pattern"), [("cpp", "*.cpp"), ("cmake", "CMakeLists.txt")])
def test_cpp_is_quoted_from_the_examples(language, pattern):
    examples = "".join(path.read_text() for path in (ROOT / "examples" / "cpp").glob(pattern))
    assert all(code in examples for code in snippets(language))


def test_every_link_leads_somewhere():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```|`[^`]+`", "code", page.read_text(), flags=re.M | re.S)
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall("^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page.name, anchor)


def test_every_path_that_is_named_exists():
    named = r"(?<![\w/.-])(?:src|python|tests|include|benchmarks|examples|tools)/[\w/.-]*\w"
    paths = {(page.name, path) for page in PAGES for path in re.findall(named, page.read_text())}
    assert paths
    assert {(page, path) for page, path in paths if not (ROOT / path).exists()} == set()


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]*)", PAGES[0].read_text())}
    assert set(PAGES[1:]) - linked == set()
