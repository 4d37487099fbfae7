"""Two gloo processes on loopback, which run ranks.py."""

import pytest

import processes


@pytest.mark.parametrize("style", ["ddp", "fsdp", "tensor_parallel", "ordering"])
def test_two_ranks(style, tmp_path):
    source = "import runpy; runpy.run_module('ranks', run_name='__main__', alter_sys=True)"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": processes.path_with(processes)}
    ranks = [processes.start(source, style, rank, tmp_path / "store", **environment) for rank in range(2)]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors)
    finally:
        for rank in ranks:
            rank.kill()
