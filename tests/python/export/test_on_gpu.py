"""Models that are exported for a GPU: what they compute, and from which inputs."""

import copy
import json
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fusile
import processes
from exported import assert_like_eager, export_and_load, tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda"
ROWS = [{0: Dim("rows")}]


def integers(*sizes, dtype=torch.float32):
    """So small that any order of summing is exact."""
    return torch.randint(-2, 3, sizes, device=GPU).to(dtype)


def calls_cublas(path):
    with zipfile.ZipFile(path) as archive:
        return any(b"cublas" in archive.read(name) for name in archive.namelist() if name.endswith(".program"))


class Perceptron(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.up, self.down = nn.Linear(64, 96), nn.Linear(96, 24, bias=False)
        for parameter in self.parameters():
            parameter.data = integers(*parameter.shape, dtype=dtype)

    def forward(self, x):
        return self.down(self.up(x).clamp(0, 1))


@pytest.fixture(scope="module")
def perceptron(tmp_path_factory):
    module, path = Perceptron(), tmp_path_factory.mktemp("perceptron") / "model.fusile"
    fusile.export(torch.export.export(module, (integers(128, 64),), dynamic_shapes=ROWS), path)
    return module, path


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_linear_layers_go_to_cublas_at_any_size(dtype, tmp_path):
    module = Perceptron(dtype)
    model = export_and_load(tmp_path, module, [integers(128, 64, dtype=dtype)], ROWS)
    assert calls_cublas(tmp_path / "model.fusile")
    for rows in (128, 1, 37, 1000):
        assert_like_eager(model, module, integers(rows, 64, dtype=dtype), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_products_of_any_layout_and_addend(dtype, tmp_path):
    def products(x, w, row, column, batch):
        return (
            torch.addmm(row, x, w),
            torch.addmm(row, x, w, alpha=2),
            torch.addmm(row, x, w, beta=-1),
            torch.addmm(row * torch.nan, x, w, beta=0),
            torch.addmm(column, x, w),
            x.t() @ x,
            x[1:].t() @ x[1:, 1:],
            x[:, ::2] @ w[::2],
            x @ w[:, :1],
            torch.cat([x @ w[:, :32], x @ w[:, 32:64]], 1),
            batch @ batch.mT,
            torch.baddbmm(row, batch, w.expand(3, -1, -1)),
        )

    def arguments(rows):
        shapes = (rows, 41), (41, 67), (67,), (rows, 1), (3, rows, 41)
        return [integers(*shape, dtype=dtype) for shape in shapes]

    rows = Dim.DYNAMIC
    model = export_and_load(tmp_path, products, arguments(50), [{0: rows}, None, None, {0: rows}, {1: rows}])
    assert calls_cublas(tmp_path / "model.fusile")
    for count in (50, 3, 64):
        assert_like_eager(model, products, *arguments(count), tolerance=0)


def test_a_product_may_have_no_depth(tmp_path):
    def product(x):
        return x[1:].t() @ x[1:]

    model = export_and_load(tmp_path, product, [integers(90, 80)], [{0: Dim.DYNAMIC}])
    assert_like_eager(model, product, integers(6, 80), tolerance=0)
    assert_like_eager(model, product, integers(1, 80), tolerance=0)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_is_used_only_if_it_was_allowed_while_exporting(precision, tmp_path):
    x, identity = torch.full((512, 512), 1 + 2**-15, device=GPU), torch.eye(512, device=GPU)
    torch.set_float32_matmul_precision(precision)
    try:
        model = export_and_load(tmp_path, lambda x, w: x @ w, [x, identity])
    finally:
        torch.set_float32_matmul_precision("highest")
    is_rounded = precision == "high" and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.equal(tensors(model(x, identity)), x.round() if is_rounded else x)


def test_few_rows_need_no_cublas(tmp_path):
    module = Perceptron()
    assert_like_eager(export_and_load(tmp_path, module, [integers(2, 64)]), module, integers(2, 64), tolerance=0)
    assert not calls_cublas(tmp_path / "model.fusile")


@pytest.mark.parametrize("form", ["causal", "masked", "three dimensions"])
def test_attention_is_generated_for_all_lengths(form, tmp_path):
    @torch.no_grad()
    def attend(q, k, v, seen):
        if form == "three dimensions":
            return F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0])
        mask = seen[:, None, None] if form == "masked" else None
        heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=form == "causal", enable_gqa=True)
        return heads.transpose(1, 2).contiguous().view(q.size(0), q.size(2), -1)

    def arguments(length):
        seen = (torch.arange(length, device=GPU) % 5 < 4).repeat(2, 1)
        return [*(torch.randn(2, heads, length, 64, device=GPU).half() for heads in (4, 2, 2)), seen]

    length = Dim.DYNAMIC
    model = export_and_load(tmp_path, attend, arguments(64), [{2: length}] * 3 + [{1: length}])
    assert not calls_cublas(tmp_path / "model.fusile")
    for count in (64, 37, 200):
        *factors, seen = given = arguments(count)
        exact = attend(*(each.double() for each in factors), seen)
        ours, eager = ((each - exact).abs().max() for each in (tensors(model(*given)), attend(*given)))
        assert ours <= 2 * max(eager, torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("rank", [3, 4])
def test_attention_under_autocast_casts_its_operands(rank, tmp_path):
    def attend(q, k, v, bias):
        with torch.autocast("cuda", torch.bfloat16):
            return F.scaled_dot_product_attention(q, k, v.bfloat16(), bias)

    given = [*(torch.randn(*[2] * (rank - 2), 48, 64, device=GPU) for _ in range(3)), torch.randn(48, 48, device=GPU)]
    actual = tensors(export_and_load(tmp_path, attend, given)(*given))
    torch.testing.assert_close(actual, attend(*given), rtol=2e-2, atol=2e-2)


def test_long_reductions_at_any_size(tmp_path):
    def totals(x):
        return x.sum(), x.sum(0), x - x.amax(1, keepdim=True), x.cumsum(1)

    model = export_and_load(tmp_path, totals, [integers(300, 256)], [{0: Dim("rows"), 1: Dim("columns")}])
    for sizes in ((300, 256), (1, 1), (3, 20_001), (2000, 7)):
        assert_like_eager(model, totals, integers(*sizes), tolerance=0)


def test_a_convolution_with_its_norm(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()).to(GPU, torch.float64).eval()
    module[1].running_var.uniform_(1, 2)
    image = torch.randn(2, 3, 9, 9, device=GPU, dtype=torch.float64)
    assert_like_eager(export_and_load(tmp_path, module, [image]), module, image)


def test_work_on_weights_is_done_while_exporting(tmp_path):
    class Merged(Perceptron):
        def forward(self, x):
            return x + (self.up.weight @ self.up.weight.t()).abs().add(1).lgamma()

    module, x = Merged(), integers(96, 96)
    assert_like_eager(export_and_load(tmp_path, module, [x]), module, x)
    assert not calls_cublas(tmp_path / "model.fusile")


def test_what_the_program_does_on_the_cpu_moves_to_the_gpu(tmp_path):
    scale = torch.tensor(1.001)

    def mixed(x, steps):
        return x * scale + (torch.arange(x.size(0)) * steps).to(x)[:, None], x.size(0)

    def arguments(rows):
        return torch.randn(rows, 50, device=GPU).bfloat16(), torch.arange(rows) % 3

    model = export_and_load(tmp_path, mixed, arguments(8), ROWS * 2)
    given = arguments(11)
    result, rows = tensors(model(*given))
    assert torch.equal(result, mixed(*given)[0])
    assert rows.item() == 11


def test_each_result_has_memory_of_its_own(tmp_path):
    def results(x, count):
        y = x * count
        return x, y, y, y.t(), x[:0]

    model = export_and_load(tmp_path, results, [integers(4, 6), 3], [None, Dim.DYNAMIC])
    x = integers(4, 6)
    assert_like_eager(model, results, x, 7)
    assert len({each.data_ptr() for each in (x, *tensors(model(x, 7))[:4])}) == 5


def test_an_input_may_lie_anywhere(perceptron):
    module, path = perceptron
    model, x = fusile.load(path), integers(50, 130)
    assert (model.device, model.target) == ("cuda:0", "sm_{}{}".format(*torch.cuda.get_device_capability()))
    shifted = x.flatten()[1 : 1 + 50 * 64].view(50, 64)
    for given in (shifted, x[:, 1:65], x[:, :128:2], x[:, :64].t().contiguous().t(), x[:1, :64].expand(9, 64)):
        assert torch.equal(tensors(model(given)), module(given))
    assert torch.equal(tensors(model(x[:, :64].cpu().numpy()[::-1])), module(x[:, :64].flip(0)))


def test_an_input_is_written_where_it_lies(tmp_path):
    model = export_and_load(tmp_path, lambda x: x.mul_(2).sum(), [integers(4, 6)])
    x = integers(8, 6)
    expected = copy.deepcopy(x)
    for part in (slice(4), slice(None, None, 2)):
        assert tensors(model(x[part])) == expected[part].mul_(2).sum()
    assert torch.equal(x, expected)
    with pytest.raises(RuntimeError, match="'x' is written to, so it must be on cuda:0"):
        model(np.ones((4, 6), np.float32))


def test_wrong_inputs_and_targets_are_named(perceptron, tmp_path):
    module, path = perceptron
    with pytest.raises(RuntimeError, match="size 1 of 'x' is 63, but must be 64"):
        fusile.load(path)(integers(5, 63))
    with pytest.raises(RuntimeError, match="'x' has the dtype f16, but must have f32"):
        fusile.load(path)(integers(5, 64).half())
    with pytest.raises(RuntimeError, match=r"it is for a GPU, and cuda:0 runs only the target sm_\d+, not avx2"):
        fusile.load(path, target="avx2")
    with pytest.raises(RuntimeError, match="opening cuda:99"):
        fusile.load(path, gpu=99)
    with pytest.raises(ValueError, match=r"targets must be a list of some of \['sm_.* on cuda:0"):
        export_and_load(tmp_path, module, [integers(5, 64)], targets=["avx2"])
    with pytest.raises(RuntimeError, match="'x' is on cuda:0, and not on the CPU"):
        export_and_load(tmp_path, lambda x: x + 1, [torch.ones(3)])(integers(3))


def test_an_operator_that_needs_pytorch_is_listed(tmp_path):
    class Inverse(nn.Module):
        def forward(self, x):
            return torch.linalg.inv_ex(x @ x)[0]

    with pytest.raises(NotImplementedError, match=r"aten.linalg_inv_ex.default: .*\n.*test_on_gpu.py"):
        export_and_load(tmp_path, Inverse(), [integers(99, 99)])


def test_random_numbers_follow_the_seed_and_checks_are_made(tmp_path):
    model = export_and_load(tmp_path, lambda weights: torch.multinomial(weights, 1), [integers(99, 9).abs() + 1])
    weights, draws = torch.ones(99, 9, device=GPU), []
    for seed in (1, 2, 1):
        model.seed(seed)
        draws.append(tensors(model(weights)).tolist())
    assert draws[0] == draws[2] != draws[1]
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        model(-weights)


@pytest.mark.parametrize("holds_own", [False, True], ids=["compiled on loading", "second target"])
def test_a_file_that_was_made_for_another_gpu_runs(holds_own, tmp_path):
    own = "sm_{}{}".format(*torch.cuda.get_device_capability())
    targets = ["sm_75" if own == "sm_80" else "sm_80"] + [own] * holds_own
    module = Perceptron(torch.float16)
    model = export_and_load(tmp_path, module, [integers(128, 64).half()], ROWS, targets=targets)
    with zipfile.ZipFile(tmp_path / "model.fusile") as archive:
        assert list(json.loads(archive.read("manifest.json"))["programs"][0]["kernels"]) == targets
    assert model.target == own
    assert_like_eager(model, module, integers(77, 64).half(), tolerance=0)


def test_it_runs_without_pytorch(perceptron, tmp_path):
    module, path = perceptron
    x = integers(5, 64)
    np.save(tmp_path / "x.npy", np.asfortranarray(x.cpu().numpy()))
    source = """
        import sys
        sys.modules["torch"] = None
        import fusile, numpy
        print(numpy.from_dlpack(fusile.load(sys.argv[1])(numpy.load(sys.argv[2])), device="cpu").tolist())
    """
    assert json.loads(processes.run(source, path, tmp_path / "x.npy")) == module(x).tolist()
    assert fusile._fusile.main(["run", str(path), str(tmp_path / "x.npy"), "--output", str(tmp_path)], "") == 0
    assert np.load(tmp_path / "output.npy").tolist() == module(x).tolist()
    assert fusile._fusile.main(["time", str(path), "--cuda-graphs"], "") == 0
