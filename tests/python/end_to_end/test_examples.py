"""The scripts in examples/, run as a user runs them."""

import subprocess
import sys
from pathlib import Path

import torch

from hub import download

EXAMPLES = Path(__file__).parents[3] / "examples"


def printed_lines(script, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / script, *arguments], text=True).splitlines()


def last_number(line):
    return float(line.split()[-1])


def test_demo_reports_a_small_error_for_each_workload():
    _machine, _blank, _header, *rows = printed_lines("demo.py")

    assert len(rows) == 5
    assert "transformer" in rows[-1]
    # On a GPU the demo runs in bfloat16, where neighbouring values from 16 to 32 are 1/8 apart.
    bound = 0.125 if torch.cuda.is_available() else 1e-4
    assert [row for row in rows if not last_number(row) <= bound] == []


def test_training_learns_alone_and_under_torchrun():
    download("distilbert/distilgpt2")
    arguments = "--steps", "4", "--layers", "1"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]

    alone = printed_lines("train.py", *arguments)
    together = subprocess.check_output(
        [*torchrun, EXAMPLES / "train.py", *arguments, "--device", "cpu"], text=True
    ).splitlines()

    for first, *_, last in (alone, together):
        assert last_number(last) < last_number(first)


def test_training_follows_eagers_loss_curve():
    download("distilbert/distilgpt2")
    arguments = "--steps", "50", "--layers", "1", "--length", "16"
    curves = (printed_lines("train.py", *arguments, *more) for more in (["--eager-random"], ["--backend", "eager"]))
    ours, eagers = ([last_number(line) for line in curve] for curve in curves)

    assert len(ours) == 50
    torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-3)


def test_semantic_search_ranks_the_related_sentence_first():
    download("sentence-transformers/all-MiniLM-L6-v2")

    best, *_, difference = printed_lines("semantic_search.py", "How do I bake bread?")

    assert "Knead the dough" in best
    assert last_number(difference) < 1e-5
