"""Where tracing would give other gradients than eager does."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

from eager import compile_whole
from watched import Watched, library_calls


def observe(run, make, used=slice(None)):
    """The outputs, the inputs afterwards, and the gradients of the sum of the `used` outputs."""
    torch.manual_seed(0)
    inputs = make()
    outputs = run(*inputs)
    loss = sum(output.sum() for output in outputs[used])
    return outputs, inputs, torch.autograd.grad(loss, [x for x in inputs if x.requires_grad], allow_unused=True)


def assert_same(fn, make, used=slice(None), run=None):
    torch.testing.assert_close(observe(run or compile_whole(fn), make, used), observe(fn, make, used), equal_nan=True)


READS = {
    "arithmetic": lambda state: state + 1,
    "through views": lambda state: state.t().split(3)[1].t().repeat(1, 2),
    "a lookup": lambda state: F.embedding(torch.arange(8, device=state.device) % 3, state),
    "a clone of a view": lambda state: state[:1].clone(),
    "a cast": lambda state: state.double(),
}


@pytest.mark.parametrize("budget", [1.0, 0.0])
@pytest.mark.parametrize("name", READS)
def test_the_backward_sees_state_as_the_forward_read_it(name, budget, device):
    def fn(x, state):
        y = x * READS[name](state)
        state.mul_(2).add_(10)
        return [y.sin()]

    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_same(fn, lambda: (torch.randn(8, 6, device=device).requires_grad_(), torch.randn(8, 6, device=device)))


SAVED_VIEWS = {
    "a slice": lambda x, w: x[:, :4] @ w[:4],
    "a transpose": lambda x, w: F.linear(w, x),
    "another dtype": lambda x, w: x.view(torch.float64) @ w[:4].double(),
    "complex numbers": lambda x, w: (torch.view_as_complex(x[:, :2]) @ w.cfloat()).real,
}


@pytest.mark.parametrize("name", SAVED_VIEWS)
def test_overwriting_an_input_whose_view_is_saved_is_an_error(name, device):
    x, w = torch.randn(8, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True)
    y = compile_whole(SAVED_VIEWS[name])(x, w)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_overwriting_an_output_whose_view_is_saved_is_an_error(device):
    def fn(x, w):
        y = x @ x
        return y, y.t() @ w

    y, z = compile_whole(fn)(torch.randn(8, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True))
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        z.sum().backward()


RETURNED = {
    "as it is": lambda y: y,
    "a view": lambda y: y.view(2, 4, 8),
    "transposed": lambda y: y.T,
    "a piece": lambda y: y.split(4)[1],
}


@pytest.mark.parametrize("name", RETURNED)
def test_an_output_that_eager_does_not_save_may_be_overwritten(name, device):
    def fn(x, w):
        y = x @ w
        return RETURNED[name](y), ((y * 2).exp() + (y.expand(3, 8, 8) * 3).sigmoid()).sum()

    def gradient(run):
        y, z = run(x, w)
        with torch.no_grad():
            y.mul_(2)
        return torch.autograd.grad(z, x)

    x, w = torch.randn(8, 8, device=device, requires_grad=True), torch.randn(8, 8, device=device) / 8
    torch.testing.assert_close(gradient(compile_whole(fn)), gradient(fn))


WITH_SHARED_ELEMENTS = {
    "windows": lambda y: y.unfold(-1, 3, 1),
    "patches": lambda y: y.unfold(0, 3, 2).unfold(1, 3, 2),
    "as_strided": lambda y: y.as_strided((4, 4), (1, 2)),
    "expanded": lambda y: y.expand(2, 8, 8),
    "expanded windows": lambda y: y.unfold(0, 2, 1).expand(2, -1, -1, -1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WITH_SHARED_ELEMENTS)
def test_elements_of_an_output_that_share_memory_each_have_their_own_gradient(name, dynamic, device):
    def fn(x):
        return WITH_SHARED_ELEMENTS[name](x.sin())

    x = torch.randn(8, 8, device=device, requires_grad=True)
    upstream = torch.randn_like(fn(x))
    actual, expected = (torch.autograd.grad(run(x), x, upstream) for run in (compile_whole(fn, dynamic=dynamic), fn))
    torch.testing.assert_close(actual, expected)


def test_windows_of_a_subclass_each_have_their_own_gradient(device):
    def fn(x):
        return x.sin().unfold(0, 3, 1)

    x = TwoTensor(torch.randn(9, device=device), torch.randn(9, device=device)).requires_grad_()
    upstream = TwoTensor(torch.randn(7, 3, device=device), torch.randn(7, 3, device=device))
    (actual,), (expected,) = (torch.autograd.grad(run(x), x, upstream) for run in (compile_whole(fn), fn))
    torch.testing.assert_close((actual.a, actual.b), (expected.a, expected.b))


def test_a_gradient_that_lies_as_its_output_does_gives_eagers_strides(device):
    x = torch.randn(5, 6, 7, device=device).permute(2, 0, 1).requires_grad_()
    upstream = torch.randn_like(x)
    actual, expected = (torch.autograd.grad(run(x), x, upstream) for run in (compile_whole(F.softshrink), F.softshrink))
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_overwriting_a_view_of_a_saved_result_leaves_the_gradient_right(device):
    x = torch.randn(8, 8, device=device, requires_grad=True)
    y = compile_whole(lambda x: (x @ x).softmax(-1).view(-1))(x).mul_(2)
    expected = torch.autograd.grad((2 * (x @ x).softmax(-1)).square().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x), expected)


def test_outputs_that_share_memory_count_each_others_writes(device):
    def fn(x):
        y = x + 1
        return y[1:], y.t(), y.view(torch.int32), y[1:]

    outputs = compile_whole(fn)(torch.ones(3, 3, device=device))
    before = [output._version for output in outputs]
    outputs[1].add_(1)
    assert [output._version for output in outputs] == [version + 1 for version in before]


def test_a_product_outside_autocast_has_a_float32_backward(device):
    def fn(x, w):
        inside = x @ w
        with torch.autocast(device, enabled=False):
            return inside, x @ w

    x, w, gradients = torch.randn(8, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True), []
    for run in (compile_whole(fn), fn):
        with torch.autocast(device, torch.float16):
            inside, outside = run(x, w)
        gradients += torch.autograd.grad(inside.sum() + outside.sum() * 1e5, w)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1)


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + second.exp()


def with_infinite_slopes(x, other):
    top, bottom = (x * 2).chunk(2)
    return top.sin(), (bottom * 0).sqrt(), (x * 0).log(), other * 3, *Pair.apply(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_output_that_the_loss_does_not_use_adds_nothing(dynamic, device):
    run = compile_whole(with_infinite_slopes, dynamic=dynamic)
    # There are more of these than are compiled.
    for used in [slice(None), *(slice(first, first + count) for count in (1, 2) for first in range(6))]:
        assert_same(
            with_infinite_slopes, lambda: [torch.randn(n, 3, device=device).requires_grad_() for n in (4, 5)], used, run
        )


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(context, pair):
        return pair.a + pair.b

    @staticmethod
    def backward(context, gradient):
        return TwoTensor(gradient, gradient.clone())


@pytest.mark.parametrize("learns", [False, True])
def test_an_unused_output_adds_nothing_beside_a_tensor_subclass(learns, device):
    def fn(x, pair):
        return x.sin(), (x * 0).sqrt() * Plain.apply(pair * 2)

    def gradients(run):
        x = torch.arange(3.0, device=device, requires_grad=True)
        pair = TwoTensor(x.detach() + 1, x.detach() + 2).requires_grad_(learns)
        run(x, pair)[0].sum().backward()
        return x.grad, pair.grad is None or not pair.grad.a.any()

    torch.testing.assert_close(gradients(compile_whole(fn)), gradients(fn))


def test_only_the_backward_that_is_needed_is_compiled(device):
    graphs = []
    run = torch.compile(lambda x: (x.sin(), x @ x), backend=Watched(graphs.append), options={"matmul": "aten"})
    for _ in range(2):
        run(torch.randn(4, 4, device=device, requires_grad=True))[0].sum().backward()
    assert [library_calls(graph) for graph in graphs] == [["aten.mm.default"], []]


ACTIVATIONS = [F.elu, F.selu, F.celu, F.hardswish, F.hardsigmoid, F.hardtanh, F.relu6, F.relu, F.leaky_relu, F.softplus]
ACTIVATIONS += [F.hardshrink, F.softshrink, F.silu, F.mish, F.gelu, F.logsigmoid, lambda x: F.elu_(x * 1)]


def test_the_gradients_of_activations_at_nan(device):
    def fn(*inputs):
        return [activation(x) for activation, x in zip(ACTIVATIONS, inputs, strict=True)]

    assert_same(fn, lambda: [torch.full((64,), math.nan, device=device, requires_grad=True) for _ in ACTIVATIONS])


def test_compiled_autograd_compiles_the_backward_of_a_compiled_forward(device):
    def gradient(run, backward):
        x = torch.arange(3.0, device=device, requires_grad=True)
        backward(run(x)[0].sum())
        return x.grad

    def fn(x):
        return x.sin(), x.cos()

    with torch._dynamo.config.patch(compiled_autograd=True):
        actual = gradient(compile_whole(fn), torch.compile(lambda loss: loss.backward(), backend="fusile"))
    torch.testing.assert_close(actual, gradient(fn, torch.Tensor.backward))


@pytest.mark.parametrize("norm", [lambda x, w: F.layer_norm(x, [64], w, w), lambda x, w: F.group_norm(x, 2, w, w)])
def test_a_16_bit_norm_with_float32_parameters_keeps_float32_statistics(norm):
    x = (torch.randn(8, 64) + 40).bfloat16()
    weight = torch.ones(64, requires_grad=True)
    gradient = torch.randn_like(x)
    actual = torch.autograd.grad(torch.compile(norm, backend="fusile")(x, weight), weight, gradient)
    exact = torch.autograd.grad(norm(x.float(), weight), weight, gradient.float())
    torch.testing.assert_close(actual, exact, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", READS)
def test_a_buffer_may_get_new_data_in_the_forward(name, device):
    def fn(x, state):
        y = x.sum() * READS[name](state)
        state.data = state + 10
        return (y,)

    assert_same(fn, lambda: [torch.randn(4, device=device, requires_grad=True), torch.randn(6, 6, device=device)])


@pytest.mark.parametrize("write", [lambda x: x.add_(10), lambda x: x.data.add_(10)])
@pytest.mark.parametrize("make", [torch.ones, lambda *a, **k: torch.nn.Parameter(torch.ones(*a, **k))])
def test_state_that_eager_does_not_save_may_change_before_the_backward(write, make, device):
    x, state = torch.randn(64, 8, device=device, requires_grad=True), make(8, device=device)
    y = compile_whole(lambda x, state: (x + state).sin() * (state + 1))(x, state)
    with torch.no_grad():
        write(state)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * (x + 1).cos())
