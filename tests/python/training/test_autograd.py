"""Forward and backward graphs go through the same compiler."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from eager import compile_whole


def overwrite_an_input(x, y):
    x.mul_(y)
    return x.cos()


FUNCTIONS = {
    "layer": lambda x, y: F.layer_norm(F.gelu(x @ y.T), [6]).softmax(0),
    "view of a result": lambda x, y: (x * y).tanh().T[1:],
    "dropout": lambda x, y: F.dropout(x) * y + torch.randn_like(x) - torch.randn_like(x),
    "convolution": lambda x, y: F.conv1d(x[None], y[None, :, :3]).relu(),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None, None], y[None, None], y[None, None]),
    "overwritten input": overwrite_an_input,
    "unused input": lambda x, y: x.sin() + y.detach(),
}


def result_and_gradients(fn, device, upstream=torch.clone):
    torch.manual_seed(0)
    leaves = [torch.randn(6, 8, device=device, requires_grad=True) for _ in range(2)]
    result = fn(*(leaf * 1 for leaf in leaves))
    return result, torch.autograd.grad(result, leaves, upstream(result.detach().cos()), materialize_grads=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_match_eager(name, dynamic, device):
    fn = FUNCTIONS[name]
    actual = result_and_gradients(compile_whole(fn, dynamic=dynamic, options={"eager_random": True}), device)
    torch.testing.assert_close(actual, result_and_gradients(fn, device))


def test_lazily_negated_gradient(device):
    def fn(x, y):
        return x * y

    actual = result_and_gradients(compile_whole(fn), device, torch._neg_view)
    torch.testing.assert_close(actual, result_and_gradients(fn, device, torch._neg_view))


def test_graph_can_be_retained_after_one_that_was_not(device):
    compiled = compile_whole(lambda x: (x @ x).exp().sum())
    x = torch.eye(3, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(compiled(x), x)
    loss = compiled(x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)


def test_overwriting_a_saved_input_is_noticed(device):
    x = torch.randn(4, device=device, requires_grad=True) * 1
    loss = compile_whole(lambda x: x.sin().sum())(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_batch_norm_updates_its_statistics(device):
    eager, compiled = (torch.nn.BatchNorm1d(5, device=device) for _ in range(2))
    x = torch.randn(16, 5, device=device)
    for model in (eager, compile_whole(compiled)):
        model(x).square().sum().backward()
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    torch.testing.assert_close(compiled.weight.grad, eager.weight.grad)


def test_a_result_and_its_detached_twin_stay_apart(device):
    def fn(x):
        y = x.exp()
        return y.detach(), y

    twin, result = compile_whole(fn)(torch.randn(4, device=device, requires_grad=True))
    assert (twin.requires_grad, result.requires_grad) == (False, True)
    assert twin.data_ptr() == result.data_ptr()
    twin.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_batch_of_gradients_gives_the_jacobian(device):
    def fn(x):
        return (x.sin() * 2).softmax(0)

    x, rows = torch.randn(8, device=device, requires_grad=True), torch.eye(8, device=device)
    actual, expected = (torch.autograd.grad(run(x), x, rows, is_grads_batched=True) for run in (compile_whole(fn), fn))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_hold_a_batch_norm(reentrant, device):
    ours = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh()).to(device)
    theirs, x = copy.deepcopy(ours), torch.randn(8, 4, device=device, requires_grad=True)
    compiled, upstream = compile_whole(lambda x: checkpoint(ours, x, use_reentrant=reentrant)), torch.randn_like(x)
    actual, expected = (
        (torch.autograd.grad(run(x), [x, *model.parameters()], upstream), list(model.buffers()))
        for run, model in ((compiled, ours), (theirs, theirs))
    )
    torch.testing.assert_close(actual, expected)


def test_a_function_that_has_run_without_duals_carries_their_tangents(device):
    compiled, x = torch.compile(lambda x: x.sin(), backend="fusile"), torch.randn(4, device=device)
    compiled(x)
    with forward_ad.dual_level():
        result = compiled(forward_ad.make_dual(x, torch.full_like(x, 2)))
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, 2 * x.cos())


def test_a_backward_carries_the_tangent_of_its_gradient(device):
    x = torch.randn(4, device=device, requires_grad=True)
    result = compile_whole(lambda x: x.sin())(x)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(result, x, forward_ad.make_dual(torch.ones_like(x), torch.full_like(x, 2)))
        torch.testing.assert_close(forward_ad.unpack_dual(gradient).tangent, 2 * x.cos())
