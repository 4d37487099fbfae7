"""A model's file: how it is written, what may happen to it, and what opens it."""

import json
import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import fusile
import processes
from exported import assert_like_eager, export_and_load, tensors
from fusile import _fusile
from fusile._export.weights import Weights


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("file")
    module = nn.Sequential(nn.Linear(24, 70), nn.GELU(), nn.Linear(70, 3))
    export_and_load(folder, module, [torch.ones(40, 24)], [{0: Dim("rows")}])
    return module, folder / "model.fusile"


@pytest.fixture
def module(original):
    return original[0]


@pytest.fixture
def path(original, tmp_path):
    return Path(shutil.copy(original[1], tmp_path))


def rewrite(path, edit=lambda members: None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["manifest.json"] = json.loads(members["manifest.json"])
    edit(members)
    members["manifest.json"] = json.dumps(members["manifest.json"], indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name in sorted(members):
            archive.writestr(name, members[name])


def test_it_is_an_ordinary_archive_with_safetensors(module, path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert torch.equal(safetensors.torch.load(archive.read("weights.safetensors"))["2.bias"], module[2].bias)


def test_it_runs_where_torch_cannot_be_imported(module, path):
    source = """
        import sys
        sys.modules["torch"] = None
        import fusile, numpy
        print(numpy.from_dlpack(fusile.load(sys.argv[1])(numpy.ones((1, 24), "float32"))).tolist())
    """
    torch.testing.assert_close(torch.tensor(json.loads(processes.run(source, path))), module(torch.ones(1, 24)))


def test_weights_are_mapped_and_outlive_a_new_export(module, path):
    model = fusile.load(path, threads=1)
    assert str(path) in Path("/proc/self/maps").read_text()
    export_and_load(path.parent, nn.ReLU(), [torch.ones(1)])
    assert_like_eager(model, module, torch.randn(7, 24))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_it_opens_after_another_program_has_zipped_it_again(compression, module, path):
    rewrite(path, compression=compression)
    assert_like_eager(fusile.load(path), module, torch.randn(7, 24))


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("limit", [0, 5000])
def test_it_opens_with_the_64_bit_fields_of_a_large_archive(limit, compression, module, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit)
    model = export_and_load(tmp_path, module, [torch.ones(40, 24)])
    if compression is not None:
        rewrite(shutil.copy(tmp_path / "model.fusile", tmp_path / "copy"), compression=compression)
        model = fusile.load(tmp_path / "copy")
    assert_like_eager(model, module, torch.randn(40, 24))


def test_an_unknown_compression_is_named(path):
    rewrite(path, compression=zipfile.ZIP_BZIP2)
    with pytest.raises(RuntimeError, match="compressed by another method than deflate"):
        fusile.load(path)


def test_kernels_that_it_lacks_are_compiled_from_its_graph(module, tmp_path):
    model = export_and_load(tmp_path, module, [torch.ones(40, 24)], [{0: Dim("rows")}], targets=["neon"])
    assert model.target == "native"
    assert_like_eager(model, module, torch.randn(7, 24))
    with pytest.raises(RuntimeError, match="this processor cannot run the target neon"):
        fusile.load(tmp_path / "model.fusile", target="neon")


def test_a_damaged_or_truncated_file_is_an_error_or_is_whole(module, path):
    whole, dice, x = path.read_bytes(), random.Random(0), torch.randn(7, 24)
    expected, errors = tensors(fusile.load(path)(x)), 0
    for at in [*dice.sample(range(len(whole)), 200), *range(len(whole) - 400, len(whole))]:
        path.write_bytes(whole[:at])
        with pytest.raises(RuntimeError, match=r"cannot load .*model\.fusile: it"):
            fusile.load(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << dice.randrange(8)]) + whole[at + 1 :])
        try:
            # It has hit what this processor does not read.
            assert torch.equal(tensors(fusile.load(path)(x)), expected)
        except RuntimeError as error:
            errors += "cannot load" in str(error) or pytest.fail(str(error))
    assert errors > 100


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda members: members["manifest.json"].update(version=3), "version 3 of the format.*Upgrade Fusile"),
        (lambda members: members["manifest.json"].update(device="tpu"), "it is for the unknown device 'tpu'"),
        (lambda members: members["manifest.json"].update(format="x"), "not a model that Fusile exported"),
        (lambda members: members["manifest.json"].update(weights=[]), "its weight is not an integer from 0"),
        (lambda members: members["manifest.json"].pop("state"), "manifest is damaged.*'state' not found"),
        (lambda members: members.pop("weights.safetensors"), "it has no weights.safetensors"),
    ],
)
def test_a_wrong_file_says_what_is_wrong(edit, message, path):
    rewrite(path, edit)
    with pytest.raises(RuntimeError, match=message):
        fusile.load(path)


def test_a_path_that_is_no_model_says_so(tmp_path):
    for path, message in [(tmp_path / "x", "No such file"), (tmp_path, "not a regular file"), (__file__, "not a zip")]:
        with pytest.raises(RuntimeError, match=message):
            fusile.load(path)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_an_export_that_fails_leaves_the_old_file(failure, path, monkeypatch):
    def fail(self, file):
        file.write(b"half")
        raise failure

    before = path.read_bytes()
    monkeypatch.setattr(Weights, "write", fail)
    with pytest.raises(type(failure)):
        export_and_load(path.parent, nn.ReLU(), [torch.ones(1)])
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_command_reads_and_writes_npy(order, module, path, tmp_path):
    x = torch.randn(5, 24)
    np.save(tmp_path / "x.npy", np.asarray(x, order=order))
    command = [Path(sys.executable).with_name("fusile"), "run", path, "x.npy" if order == "C" else "input=x.npy"]
    assert subprocess.check_output([*command, "--output", "out"], cwd=tmp_path, text=True).startswith(
        "output: f32[5, 3]"
    )
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "out" / "output.npy")), module(x))


def test_float32_stands_for_bfloat16_in_npy(tmp_path):
    x = torch.randn(9)
    export_and_load(tmp_path, lambda x: {"a/b": x * 3, "a_b": (x > 0).any()}, [x.bfloat16()])
    np.save(tmp_path / "x.npy", x)
    assert (
        _fusile.main(
            ["run", *(str(tmp_path / each) for each in ("model.fusile", "x.npy")), "--output", str(tmp_path)], ""
        )
        == 0
    )
    assert np.load(tmp_path / "a_b.npy").tolist() == (x.bfloat16() * 3).tolist()
    assert np.load(tmp_path / "a_b_.npy").tolist() is True


@pytest.mark.parametrize(
    ("words", "status", "printed"),
    [
        ("time", 0, "us, the median of"),
        ("run --target avx2 --threads 1", 0, "output: f32[40, 3]"),
        ("print", 0, "size s0 from 1, like 40\n  input input: f32[s0, 24]\n  output output: f32[?, 3]"),
        ("run wide.npy", 1, "size 1 of 'input' is 25, but must be 24"),
        ("run short.npy", 1, "cannot read short.npy: it is cut short"),
        ("run text.npy", 1, "no model takes its dtype, <U1"),
        ("run model.fusile", 1, "not a .npy file"),
        ("run wide.npy wide.npy", 1, "takes 1 inputs, but was given 2"),
        ("run --program other", 1, "no program 'other'. It has forward"),
        ("run --target sse", 1, "no target 'sse'. The targets are"),
        ("run --size s0=3", 2, "for a graph"),
    ],
)
def test_the_command_reports(words, status, printed, path, monkeypatch, capfd):
    monkeypatch.chdir(path.parent)
    np.save("wide.npy", np.ones((2, 25), "float32"))
    np.save("text.npy", np.array(["a"]))
    Path("short.npy").write_bytes(Path("wide.npy").read_bytes()[:-1])
    command, *rest = words.split()
    assert _fusile.main([command, path.name, *rest], "") == status
    assert printed in "".join(capfd.readouterr())
