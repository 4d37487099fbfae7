"""What outlives a process. tests/cpp/support/cache_test.cpp has crowds, kills and full disks."""

import pytest
import torch

import fusile
import processes
from eager import assert_like_eager, compile_whole


def function(x):
    return x.softmax(-1), x.T.sin().contiguous()


def entries(folder):
    """A file that is written again is a new one."""
    return {path.name: path.stat().st_ino for path in folder.glob("*")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_process_compiles_and_measures_nothing(folder, tmp_path, device):
    source = """
        import sys, torch
        x = torch.randn(64, 300, device=sys.argv[1])
        options = {"tuning_seconds": 2, "tuning_log": sys.argv[2]}
        torch.testing.assert_close(torch.compile(torch.softmax, backend="fusile", options=options)(x, 1), x.softmax(1))
    """
    processes.run(source, device, tmp_path / "first")
    before = entries(folder)
    processes.run(source, device, tmp_path / "second")
    assert entries(folder) == before != {}
    assert (tmp_path / "second").read_text() == "" != (tmp_path / "first").read_text()


@pytest.mark.parametrize(
    "damage", [lambda code: code[:-100], lambda code: code[:-700] + bytes([code[-700] ^ 4]) + code[-699:]]
)
def test_damaged_code_is_compiled_again(damage, folder):
    x = torch.randn(20, 30)
    fusile.explain(function, x)
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    for path, code in whole.items():
        path.write_bytes(damage(code))
    assert_like_eager(function, x)
    assert {path: path.read_bytes() for path in whole} == whole != {}


def test_the_default_folder_is_the_users_own(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSILE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert_like_eager(function, torch.randn(20, 30))
    assert entries(tmp_path / "fusile")
    assert (tmp_path / "fusile").stat().st_mode & 0o777 == 0o700


def test_the_cache_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "0")
    assert_like_eager(function, torch.randn(20, 30))
    assert not folder.exists()


def test_a_bad_size_is_named(monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "1GB")
    with pytest.raises(Exception, match=r"FUSILE_CACHE_MB must be a whole number of megabytes.*'1GB'"):
        compile_whole(function)(torch.randn(20, 30))
