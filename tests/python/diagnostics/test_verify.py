"""The option `verify`. A fault is planted by giving one of ATen's operators another result than Fusile's."""

import contextlib
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import processes
from eager import assert_like_eager, compile_whole

VERIFY = {"verify": True}


@contextlib.contextmanager
def planted(name, device="cpu", fault=lambda x, *_: x * 0.5):
    with warnings.catch_warnings(action="ignore"), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, fault, device.upper())
        yield


def three_kernels(x, weight):
    first = x.softmax(-1).logcumsumexp(-1)
    second = (first * weight).atan() + 1
    return second.logcumsumexp(-1).atan()


@pytest.mark.parametrize("rows", [4, 4000])
def test_the_first_kernel_that_diverges_is_named_and_can_be_reproduced(rows, device, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with planted("atan", device), pytest.raises(RuntimeError, match="diverges from ATen") as raised:
        compile_whole(three_kernels, options=VERIFY)(torch.randn(rows, 8, device=device), torch.randn(8, device=device))
    message = str(raised.value)
    assert message.startswith("Step 2, the pointwise kernel for aten.mul.Tensor, aten.atan.default, aten.add.Tensor")
    line = three_kernels.__code__.co_firstlineno + 2
    assert f" test_verify.py:{line}: second = (first * weight).atan() + 1" in message

    script = Path(re.search(r"run (\S+\.py)", message)[1])
    assert script.stat().st_size < 10_000
    assert "softmax" not in script.read_text()
    processes.run(script.read_text())
    plant = "import torch; fault = torch.library.Library('aten', 'IMPL')\n"
    plant += f"fault.impl('atan', lambda x: x / 2, {device.upper()!r})\n"
    assert "diverges from ATen" in processes.start(plant + script.read_text()).communicate()[1]
    command = [Path(sys.executable).with_name("fusile"), "compile", script.with_suffix(".graph")]
    assert "aten.atan.default" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.atan().sum(0),
        lambda x: x.atan().masked_fill(x < 5, -1e9),
        lambda x: x.copy_(x.atan()).size(0),
        lambda x: torch.cat([x + k for k in range(5)] + [x.atan()]),
        lambda x: x.new_zeros(9, 8).index_add(0, torch.arange(4), x.atan()),
        lambda x: (x.atan() > 0.3 * x).T.contiguous(),
    ],
)
def test_a_fault_is_seen_wherever_its_result_goes(fn, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with planted("atan"), pytest.raises(RuntimeError, match=r"aten\.atan\.default.*diverges"):
        compile_whole(fn, options=VERIFY)(10 * torch.randn(4, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training_a_sound_model_raises_no_alarm(dtype, device):
    config = transformers.BertConfig(
        vocab_size=99, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=128
    )
    model = transformers.BertForMaskedLM(config).to(device, dtype)
    tokens = torch.randint(99, (2, 16), device=device)
    torch.compile(model, backend="fusile", options=VERIFY)(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_cancellation_data_dependent_sizes_and_writes_raise_no_alarm(device):
    def fn(x, total):
        total[1:].add_(F.normalize(x[:3], dim=0))
        return (x - x.mean()).sum() * 0, x[x > 0].exp(), x.view(-1)[::2].log()

    x = torch.randn(500, 64, device=device)
    assert_like_eager(fn, x, torch.ones(4, 64, device=device), compiled=compile_whole(fn, dynamic=True, options=VERIFY))
    compile_whole(lambda x: (x - x.mean()).sum(), options=VERIFY)(x)


def test_quantising_and_centring_raise_no_alarm(device):
    def fn(x, narrow):
        centred = narrow.float() - narrow.float().mean(-1, keepdim=True)
        return (F.layer_norm(x, [300]) * 30).round().to(torch.int8), centred.sum(-1)

    x = torch.randn(4096, 300, device=device)
    quantised, sums = compile_whole(fn, options=VERIFY)(x, x[:64].bfloat16())
    assert quantised.float().std().item() == pytest.approx(30, rel=0.01)
    assert sums.abs().max() < 1e-3


def test_what_cannot_be_checked_is_said(caplog):
    compile_whole(lambda x: F.dropout(x.exp()), options=VERIFY)(torch.ones(9))
    assert "ATen cannot repeat fusile.uniform" in caplog.text


def test_updating_an_input_is_checked_without_a_warning(caplog):
    compile_whole(lambda x: x.add_(1), options=VERIFY)(torch.ones(9))
    assert "cannot check" not in caplog.text


def test_either_of_two_writes_to_a_position_may_win(device):
    def fn(x, at, rows):
        return x.index_put((at,), rows), x.index_copy(0, at, rows), x.scatter(0, at[:, None].expand_as(rows), rows)

    at, rows = torch.randint(40, (2000,), device=device), torch.randn(2000, 8, device=device)
    for result in compile_whole(fn, options=VERIFY)(torch.zeros(40, 8, device=device), at, rows):
        assert torch.isin(result, rows).all()


def test_large_integers_are_compared_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with planted("bitwise_not", fault=torch.neg), pytest.raises(RuntimeError, match="diverges"):
        compile_whole(lambda x: x.bitwise_not() + 2**60, options=VERIFY)(torch.arange(9))


def test_a_stand_in_keeps_the_nan_that_shows_the_fault(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    x = torch.randn(300, 300)
    x[3, 0] = torch.nan
    with planted("atan", fault=lambda x: x.nan_to_num().atan2(torch.ones(()))):
        with pytest.raises(RuntimeError, match="diverges") as raised:
            compile_whole(lambda x: x.atan(), options=VERIFY)(x)
        with pytest.raises(RuntimeError, match=r"gives nan at \[3, 0\]"):
            runpy.run_path(re.search(r"run (\S+\.py)", str(raised.value))[1])
