"""The option `freeze`."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import fusile
from eager import compile_whole
from fusile._frontend.frozen_weights import Frozen
from fusile._pytorch import watching
from test_saving import reloaded

FREEZE = {"freeze": True}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))
        self.register_buffer("offset", torch.randn(8))

    def forward(self, x):
        return x * self.weight.softmax(0).t() + self.offset.cos()


def operators(model, *args, **keywords):
    report = fusile.explain(model, *args, options=FREEZE, **keywords)
    return {op for kernel in report.kernels for op in kernel.ops}


def convolutions(dims, **options):
    convolution, norm = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "BatchNorm"))
    model = nn.Sequential(
        *(convolution(4, 8, 3, **options), norm(8), nn.ReLU()),
        *(convolution(8, 8, 1, bias=False), norm(8, affine=False)),
        *(convolution(8, 4, 3, padding=1), norm(4)),
    )
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and name[0] in "146":
            tensor.uniform_(0.5, 2)
    return model.eval()


@pytest.mark.parametrize(
    "arrange",
    [
        lambda w: w.t().contiguous(),
        lambda w: w.flip(0),
        lambda w: w.repeat(1, 2),
        lambda w: w.view(4, 2, 8, 64).transpose(1, 2).reshape(64, 64).t(),
    ],
)
def test_a_rearranged_weight_is_not_copied_by_a_call(arrange, device):
    weight, x = nn.Parameter(torch.randn(64, 64, device=device)), torch.randn(40, 64, device=device)

    def fn(x):
        return x @ arrange(weight)

    options = FREEZE | {"matmul": "aten"}
    torch.testing.assert_close(compile_whole(fn, options=options)(x), fn(x))
    assert fusile.explain(fn, x, options=options).kernels == []


def test_what_depends_on_weights_alone_is_not_computed_by_a_call(device):
    model, x = Scaled().to(device), torch.randn(8, 8, device=device)
    torch.testing.assert_close(compile_whole(model, options=FREEZE)(x), model(x))
    assert operators(model, x) == {"aten.mul.Tensor", "aten.add.Tensor"}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("dims", "options"), [(1, {}), (2, {"stride": 2, "padding": (1, 0)}), (2, {"groups": 4, "dilation": 2}), (3, {})]
)
def test_batch_norm_is_folded_into_convolutions(device, dims, options, dynamic, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = convolutions(dims, **options).to(device), torch.randn(2, 4, *[9] * dims, device=device)
    actual, expected = compile_whole(model, options=FREEZE, dynamic=dynamic)(x), model(x)
    torch.testing.assert_close(actual, expected)
    assert actual.stride() == expected.stride()
    assert not [op for op in operators(model, x, dynamic=dynamic) if "batch_norm" in op]


def test_a_convolution_that_others_read_keeps_its_batch_norm():
    model, x = convolutions(2), torch.randn(2, 4, 9, 9)

    def both(x):
        y = model[0](x)
        return y, model[1](y)

    torch.testing.assert_close(compile_whole(both, options=FREEZE)(x), both(x))


def test_instances_that_share_a_graph_keep_their_own_weights():
    first, second, x = Scaled(), Scaled(), torch.randn(8, 8)
    call = compile_whole(lambda model, x: model(x), options=FREEZE)
    call(first, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for model in (second, first, second):
            torch.testing.assert_close(call(model, x), model(x))


def test_weights_that_are_loaded_later_are_noticed():
    model, x = Scaled(), torch.randn(8, 8)
    compiled = compile_whole(model, options=FREEZE)
    compiled(x)
    model.load_state_dict(Scaled().state_dict())
    torch.testing.assert_close(compiled(x), model(x))
    for _ in range(8):
        # The second is likely to get the address that the weight had at the last call.
        for _ in range(2):
            model.weight.data = torch.randn(8, 8)
        torch.testing.assert_close(compiled(x), model(x))
    torch.utils.swap_tensors(model.offset, torch.randn(8))
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("how", ["fused", "compiled"])
def test_an_optimisers_step_is_noticed(how):
    model, x = Scaled(), torch.randn(8, 8)
    compiled, optimiser = (
        compile_whole(model, options=FREEZE),
        torch.optim.SGD(model.parameters(), fused=how == "fused"),
    )
    step = torch.compile(optimiser.step, backend="fusile") if how == "compiled" else optimiser.step
    for _ in range(3):
        torch.testing.assert_close(compiled(x), model(x))
        model.weight.grad = 100 * torch.randn(8, 8)
        step()


def test_a_convolution_with_a_strided_bias_or_a_symbolic_window():
    filters, biases = nn.Parameter(torch.randn(4, 3, 3, 3)), nn.Parameter(torch.randn(8))

    def convolve(x, step):
        return [nn.functional.conv2d(x, filters, bias, step, step) for bias in (biases[::2], biases[:1].expand(4))]

    compiled, x = compile_whole(convolve, options=FREEZE), torch.randn(2, 3, 9, 9)
    for step in (1, 2, 3):
        torch.testing.assert_close(compiled(x, step), convolve(x, step))


def test_convolutions_of_constants():
    model, image = nn.Conv2d(3, 8, 3).double(), nn.Parameter(torch.randn(1, 3, 5, 5).double())
    compiled = compile_whole(lambda x: x * model(image).flatten(1).tanh(), options=FREEZE)
    torch.testing.assert_close(compiled(torch.ones(72)), model(image).flatten(1).tanh())
    without_inputs = compile_whole(
        lambda: nn.functional.conv2d(torch.rand(1, 3, 3, 3) * 0 + 1, torch.ones(1, 3, 3, 3)), options=FREEZE
    )
    assert without_inputs().item() == 27


def test_folding_happens_once_and_its_results_go_with_the_weights(monkeypatch):
    results, prepare = [], Frozen.__init__

    def watched(self, function, run):
        def hoist(arguments):
            values = function.hoist(arguments)
            results.append(weakref.ref(values[0]))
            return values

        prepare(self, function, run)
        self._hoist = hoist

    monkeypatch.setattr(Frozen, "__init__", watched)
    call, x = compile_whole(lambda model, x: model(x), options=FREEZE), torch.randn(8, 8)
    call(Scaled(), x)
    model = Scaled()
    for _ in range(3):
        call(model, x)
    assert len(results) == 2 and results[1]() is not None
    del model
    gc.collect()
    assert results[1]() is None


def test_buffers_that_change_and_results_that_the_caller_owns_are_not_folded():
    model = Scaled()

    def step(x):
        model.offset.add_(1)
        return x + model.offset.exp(), model.weight.sin()[1:]

    compiled, x = compile_whole(step, options=FREEZE), torch.randn(8)
    for _ in range(3):
        moved, sines = compiled(x)
        torch.testing.assert_close((moved, sines), (x + model.offset.exp(), model.weight.sin()[1:]))
        sines.zero_()


def test_random_numbers_are_drawn_anew():
    model = Scaled()
    for options in (FREEZE, {**FREEZE, "eager_random": True}):
        compiled = compile_whole(lambda x: x + torch.rand_like(model.weight.exp()), options=options)
        assert not torch.equal(compiled(torch.zeros(8)), compiled(torch.zeros(8)))


def test_what_grows_much_is_not_kept():
    model = nn.Linear(1, 2048)
    assert "aten.sub.Tensor" in operators(lambda x: x * (model.weight - model.bias), torch.ones(1))


def test_training_is_left_as_it_is(caplog):
    model, x = Scaled(), torch.randn(8, 8)
    with torch.enable_grad():
        actual, expected = (
            torch.autograd.grad(each(x).square().sum(), model.weight)
            for each in (compile_whole(model, options=FREEZE), model)
        )
    torch.testing.assert_close(actual, expected)
    assert caplog.text.count("freeze has no effect") == 1


def test_it_works_under_autocast_inference_mode_and_verify():
    with torch.inference_mode():
        model, x = convolutions(2), torch.randn(2, 4, 9, 9)
        torch.testing.assert_close(compile_whole(model, options={**FREEZE, "verify": True})(x), model(x))
        exact = model(x)
        with torch.autocast("cpu"):
            ours, eagers = compile_whole(model, options=FREEZE)(x), model(x)
    assert ours.dtype == eagers.dtype
    assert (ours - exact).norm() <= 2 * (eagers - exact).norm()


def test_a_saved_function_is_frozen_when_it_is_loaded(tmp_path):
    weight, x = nn.Parameter(torch.randn(8), requires_grad=False), torch.randn(8)
    loaded = reloaded(lambda x, weight: x * weight.exp(), tmp_path / "saved", x, weight, options=FREEZE)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(loaded(x, weight), x * weight.exp())
    assert "fusile::mul" in [event.name for event in profile.events()]


def through_data(model, x):
    model[0].weight.data.mul_(0.5)


def through_numpy(model, x):
    model[0].weight.cpu().detach().numpy()[:] *= 0.5


def by_batch_norm(model, x):
    model.train()(x)
    model.eval()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [through_data, through_numpy, by_batch_norm])
def test_a_write_that_counts_no_version_is_noticed_by_every_graph(write, mode, device):
    with mode():
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).to(device).double().eval()
        compiled = torch.compile(model, backend="fusile", dynamic=False, options={"freeze": True})
        images = [torch.randn(2, 3, size, size, device=device).double() for size in (8, 9)]
        for _ in range(3):
            actual = [compiled(x) for x in images]
            torch.testing.assert_close(actual, [copy.deepcopy(model)(x) for x in images])
            write(model, images[0])


def frozen_convolution():
    """A model, its compiled form, which has not yet been called, and an image."""
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).double().eval()
    return model, torch.compile(model, backend="fusile", options={"freeze": True}), torch.randn(1, 3, 8, 8).double()


def test_a_write_through_an_older_numpy_array_is_noticed():
    model, compiled, x = frozen_convolution()
    array = model[0].weight.detach().numpy()
    with torch.no_grad():
        compiled(x)
        array *= 0.5
        torch.testing.assert_close(compiled(x), model(x))


def test_a_weight_is_compared_only_while_numpy_holds_it(monkeypatch):
    model, compiled, x = frozen_convolution()
    array = model[0].weight.detach().numpy()
    with torch.no_grad():
        compiled(x)
        array *= 0.5
        del array
        for _ in range(2):
            torch.testing.assert_close(compiled(x), copy.deepcopy(model)(x))
        with monkeypatch.context() as patch:
            patch.setattr(watching, "_bits_of", None)
            compiled(x)
        through_numpy(model, x)
        torch.testing.assert_close(compiled(x), model(x))


def test_a_write_to_the_array_that_a_weight_was_made_from_is_noticed():
    model, compiled, x = frozen_convolution()
    array = model[0].weight.detach().numpy().copy()
    model[0].weight = torch.nn.Parameter(torch.from_numpy(array))
    with torch.no_grad():
        for _ in range(4):
            compiled(x)
            torch.testing.assert_close(compiled(x), model(x))
            array *= 0.5
