"""Two gloo processes on loopback, which run ranks.py."""

from pathlib import Path

import pytest

import processes


@pytest.mark.parametrize("style", ["ddp", "fsdp", "tensor_parallel", "ordering"])
def test_two_ranks(style, tmp_path):
    script = Path(__file__).parents[1] / "support" / "ranks.py"
    source = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    ranks = [processes.start(source, style, rank, tmp_path / "store", GLOO_SOCKET_IFNAME="lo") for rank in range(2)]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors)
    finally:
        for rank in ranks:
            rank.kill()
