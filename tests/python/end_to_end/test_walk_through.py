"""Each listing of the walk-through is in the dump that its fence names."""

import re
from pathlib import Path

import pytest

import processes

PAGE = (Path(__file__).parents[3] / "docs" / "internals" / "walk-through.md").read_text()
LISTINGS = re.findall(r"^```text (\S+)\n(.*?)^```", PAGE, re.M | re.S)


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    (model,) = re.findall("^```python\n(.*?)^```", PAGE, re.M | re.S)
    processes.run(model, FUSILE_DUMP=folder)
    return folder


def pattern_of(listing):
    """`...` stands for any lines where it is a line by itself, and otherwise for any text within its line."""
    lines = [
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in listing.splitlines()
    ]
    return re.compile("^" + "".join(lines), re.M)


def portable(name, text):
    """A kernel's knobs, vector widths and register numbers depend on the CPU."""
    return re.sub(r"\d+", "0", text) if name == "kernel.ll" else text


def test_no_listing_goes_unchecked():
    assert len(LISTINGS) == PAGE.count("```") // 2 - 1


@pytest.mark.parametrize(("name", "listing"), LISTINGS, ids=[name for name, _ in LISTINGS])
def test_a_listing_is_in_its_dump(dumps, name, listing):
    texts = [portable(name, path.read_text()) for path in dumps.glob(f"*-{name}")]
    pattern = pattern_of(portable(name, listing))
    assert any(map(pattern.search, texts)), f"no {name} in {dumps} holds:\n{listing}"
