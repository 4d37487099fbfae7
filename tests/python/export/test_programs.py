"""What an exported program computes, at sizes other than its example's."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fusile
from exported import as_module, assert_like_eager, export_and_load, tensors
from fusile._fusile import export_targets

TARGETS = [name for name, runs_here in export_targets(torch.device("cpu")) if runs_here]
ROWS = Dim("rows", max=500)


def encoder():
    return nn.Sequential(nn.Embedding(50, 96), nn.TransformerEncoderLayer(96, 3, 160, batch_first=True)).eval()


def convolutions():
    norm = nn.BatchNorm2d(40)
    norm.running_mean.normal_()
    layers = (
        nn.Conv2d(3, 40, 3, 2, 1),
        norm,
        nn.ReLU(),
        nn.Conv2d(40, 40, 3, padding=1, groups=40),
        nn.Conv2d(40, 24, 3),
    )
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.06)])
def test_an_encoder_takes_any_batch_and_length_on_every_target(dtype, tolerance, tmp_path):
    module = encoder().to(dtype)
    export_and_load(tmp_path, module, [torch.randint(50, (2, 48))], [{0: Dim("batch"), 1: ROWS}])
    # The file lacks some of them, which are compiled on loading.
    for target in TARGETS:
        model = fusile.load(tmp_path / "model.fusile", target=target)
        assert model.target == target
        for sizes in [(2, 48), (1, 1), (3, 1), (1, 2), (1, 77), (5, 16), (1, 500)]:
            assert_like_eager(model, module, torch.randint(50, sizes), tolerance=tolerance)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_take_any_image(layout, tmp_path):
    module = convolutions().to(memory_format=layout)
    image = torch.randn(2, 3, 32, 40).to(memory_format=layout)
    export_and_load(tmp_path, module, [image], [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}])
    for target in {TARGETS[0], "avx2"}:
        model = fusile.load(tmp_path / "model.fusile", target=target)
        for sizes in [(2, 3, 32, 40), (1, 3, 21, 67), (3, 3, 9, 10), (17, 3, 90, 100)]:
            assert_like_eager(model, module, torch.randn(sizes), tolerance=2e-5)


def test_the_default_targets_are_the_best_and_avx2(tmp_path, capfd):
    assert export_and_load(tmp_path, nn.Linear(3, 2), [torch.ones(3)]).target == TARGETS[0]
    fusile._fusile.main(["print", str(tmp_path / "model.fusile")], "")
    assert f"for {', '.join(sorted({TARGETS[0], 'avx2'}))}\n" in capfd.readouterr().out


@pytest.mark.parametrize("then", [lambda loss: loss, lambda loss: (loss * 2).float()], ids=["alone", "converted"])
def test_a_binary_loss_has_the_dtype_of_its_target(then, tmp_path):
    module = as_module(lambda x, target: then(nn.functional.binary_cross_entropy_with_logits(x, target)))
    operands = [torch.randn(5, 9).double(), torch.rand(5, 9)]
    assert_like_eager(export_and_load(tmp_path, module, operands), module, *operands)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.turns = torch.polar(torch.ones(500, 4), torch.randn(500, 4))

    def forward(self, x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(1, (4, 2))) * self.turns[: x.shape[0]]).flatten(1)


MODULES = {
    "its input, twice": lambda: lambda x: (x, x, x.T),
    "a constant": lambda: lambda x: (x * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8]), torch.ones(2)),
    "a size": lambda: lambda x: x / x.shape[0] + torch.arange(x.shape[0] * 2)[::2, None],
    "sizes by way of floats": lambda: (
        lambda x: (torch.arange(0.0, x.shape[0], 0.25), x[: math.ceil(x.shape[0] / 3)] * 2)
    ),
    "halving": lambda: lambda x: F.interpolate(x[None, None], scale_factor=0.5, mode="bilinear"),
    "a write": lambda: lambda x: x[:, 2:].mul_(2).sum(0),
    "a product of vectors": lambda: lambda x: x[:, 0] @ x[:, 1] + x @ x[0] + x[0].vdot(x[1]),
    "a bilinear form": lambda: lambda x: F.bilinear(x[:, :3], x[:, 3:], torch.arange(30.0).view(2, 3, 5).cos()),
    "a number from data": lambda: lambda x: x * x.max().item(),
    "batch statistics": lambda: nn.BatchNorm1d(8),
    "float64": lambda: lambda x: (x.double() @ x.double().T).softmax(-1),
    "routing": lambda: lambda x: (x.softmax(-1).topk(2)[1], x.bfloat16().topk(3)[0]),
    "membership": lambda: lambda x: torch.isin(x.int(), torch.tensor([0, 2])),
    "autocast": lambda: torch.autocast("cpu")(lambda x: x.round() @ x.round().T),
    "complex weights": Rotary,
    "transposed convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (4, 1, 2)), nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, dilation=(2, 1))
    ),
    "recurrence": lambda: nn.Sequential(nn.Unflatten(1, (4, 2)), nn.LSTM(2, 5, batch_first=True)),
}


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_a_program_matches_eager(name, decomposed, tmp_path):
    module = as_module(MODULES[name]())
    program = torch.export.export(module, (torch.randn(6, 8),), dynamic_shapes=[{0: Dim.DYNAMIC(max=500)}])
    if decomposed:
        # That is another program: PyTorch 2.11 gives an LSTM's states a further dimension.
        program = program.run_decompositions()
        module = program.module()
    fusile.export(program, tmp_path / "model", targets=["avx2"])
    model = fusile.load(tmp_path / "model")
    for rows in (6, 19):
        assert_like_eager(model, module, torch.randn(rows, 8))


@pytest.mark.parametrize("has_last_offset", [False, True])
@pytest.mark.parametrize(("mode", "is_weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_of_embeddings_may_be_empty_or_padded(mode, is_weighted, has_last_offset, tmp_path):
    module = nn.EmbeddingBag(6, 20, mode=mode, padding_idx=2, include_last_offset=has_last_offset)
    module.weight.data.normal_()

    def bags(*offsets):
        count = offsets[-1]
        return [torch.arange(count) % 6, torch.tensor(offsets), *[torch.randn(count)] * is_weighted]

    example = bags(0, 3, 5, 9)
    model = export_and_load(tmp_path, module, example, [{0: Dim.DYNAMIC}] * len(example), targets=["avx2"])
    assert_like_eager(model, module, *bags(0, 0, 2, 3, 3, 11, 30))


def test_a_program_that_was_saved_and_loaded_exports_too(tmp_path):
    module = encoder()
    program = torch.export.export(module, (torch.randint(50, (2, 9)),), dynamic_shapes=[{1: ROWS}])
    torch.export.save(program, tmp_path / "program.pt2")
    fusile.export(torch.export.load(tmp_path / "program.pt2"), tmp_path / "model", targets=["avx2"])
    assert_like_eager(fusile.load(tmp_path / "model"), module, torch.randint(50, (2, 21)), tolerance=2e-5)


def test_quantised_tensor_subclasses_are_stored_narrow(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    module = nn.Sequential(nn.Linear(512, 512, bias=False))
    quantization.quantize_(module, quantization.Int8WeightOnlyConfig())
    assert_like_eager(export_and_load(tmp_path, module, [torch.randn(1, 512)]), module, torch.randn(1, 512))
    assert (tmp_path / "model.fusile").stat().st_size < 1.2 * 512 * 512


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: list


torch.export.register_dataclass(Pair, serialized_type_name="test.Pair")


def test_arguments_and_results_nest_as_they_did(tmp_path):
    def function(pair, count, scale, *, extra, mode):
        return {"sum": pair.first[:count] * scale + extra["b"], "rest": [pair.second[1] - extra["a"], None, count * 2]}

    pair, extra = Pair(torch.randn(9), [torch.randn(2), torch.randn(3)]), {"a": torch.randn(3), "b": torch.randn(1)}
    dynamic = [[None, [None, None]], Dim.DYNAMIC, None, {"a": None, "b": None}, None]
    program = torch.export.export(
        as_module(function), (pair, 4, 2.5), {"extra": extra, "mode": "x"}, dynamic_shapes=dynamic
    )
    fusile.export(program, tmp_path / "model")
    model = fusile.load(tmp_path / "model")
    expected = function(pair, 7, 2.5, extra=extra, mode="x")
    expected["rest"][2] = torch.tensor(14)
    torch.testing.assert_close(tensors(model(pair, 7, 2.5, mode="x", extra=dict(reversed(extra.items())))), expected)
    torch.testing.assert_close(tensors(model(count=7, extra=extra, pair=dataclasses.asdict(pair))), expected)
    with pytest.raises(ValueError, match=r"'scale' was exported as the constant 2\.5, but is 3"):
        model(pair, 7, 3, extra=extra)
    with pytest.raises(TypeError, match=r"'pair\.second' must be a list of 2"):
        model(Pair(pair.first, []), 7, extra=extra)
    with pytest.raises(TypeError, match=r"'extra' must be \['a', 'b'\], not \['a', 'b', 'c'\]"):
        model(pair, 7, extra=extra | {"c": 1})
    with pytest.raises(TypeError, match=r"takes \['pair', 'count', 'scale'\] by position, but was given 4"):
        model(pair, 7, 2.5, extra)
    with pytest.raises(TypeError, match="arguments must be"):
        model(pair)


def test_random_numbers_are_new_on_each_call_and_follow_the_seed(tmp_path):
    model = export_and_load(tmp_path, lambda x: (F.dropout(x, 0.25), torch.multinomial(x, 1)), [torch.ones(4000, 3)])
    weights = torch.tensor([1.0, 0.0, 3.0]).repeat(4000, 1)

    def draw(seed=None):
        if seed is not None:
            model.seed(seed)
        return tensors(model(weights))

    kept, drawn = draw(1)
    assert (kept[:, 0] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert (drawn.flatten().bincount() / 4000).tolist() == pytest.approx([0.25, 0, 0.75], abs=0.03)
    assert not torch.equal(draw()[1], drawn) and torch.equal(draw(1)[1], drawn)
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        model(-weights)


def test_each_operator_that_needs_pytorch_is_listed_with_its_line(tmp_path):
    def forward(x):
        y = torch.fft.rfft(x).abs()
        return y.median(0).values + x.lgamma().sum()

    with pytest.raises(NotImplementedError) as raised:
        export_and_load(tmp_path, forward, [torch.randn(4, 8)])
    first = forward.__code__.co_firstlineno
    for name, line in [("_fft_r2c", first + 1), ("median", first + 2), ("lgamma", first + 2)]:
        entry = str(raised.value).split(f"aten.{name}.")[1].splitlines()
        assert f"test_programs.py:{line}: " in entry[1]
    assert list(tmp_path.iterdir()) == []


def test_a_size_that_depends_on_data_is_listed_too(tmp_path):
    with pytest.raises(NotImplementedError, match="nonzero"):
        export_and_load(tmp_path, lambda x: x.nonzero(), [torch.ones(4)])


def test_an_operator_on_weights_alone_is_computed_while_exporting(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.lgamma())

    module = Scaled(8, 4)
    assert_like_eager(export_and_load(tmp_path, module, [torch.randn(3, 8)]), module, torch.randn(3, 8))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (lambda program: nn.ReLU(), {}, TypeError, "what torch.export.export returns, not a ReLU"),
        (lambda program: {}, {}, ValueError, "one program or more"),
        (lambda program: {"": program}, {}, ValueError, "a string for its name"),
        (lambda program: program, {"targets": ["sse"]}, ValueError, "some of .*'avx2'"),
        (lambda program: program, {"cores": 0}, ValueError, "cores must be"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        fusile.export(arguments(torch.export.export(nn.ReLU(), (torch.ones(2),))), tmp_path / "model", **options)
