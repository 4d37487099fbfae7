"""The backward stores over a saved tensor, but only in a call that alone owns it."""

import pytest
import torch

from eager import compile_whole


@pytest.fixture
def x(device):
    return (torch.randn(8, 1 << 16, device=device) / 4).requires_grad_()


def running(x):
    return (x + x.cumsum(1).sin().detach()).square().sum()


def saved_of(result, x):
    return [each for each in result.grad_fn.saved_tensors if each.numel() == x.numel() and each is not x]


def test_the_gradient_takes_the_memory_of_a_saved_tensor(x):
    result = compile_whole(running)(x)
    addresses = [each.data_ptr() for each in saved_of(result, x)]
    (gradient,) = torch.autograd.grad(result, x)
    assert gradient.data_ptr() in addresses
    torch.testing.assert_close(gradient, torch.autograd.grad(running(x), x)[0], atol=1e-3, rtol=1e-3)


def test_retain_graph_works_after_a_call_without_it(x):
    compiled = compile_whole(running)
    (expected,) = torch.autograd.grad(compiled(x), x)
    result = compiled(x)
    for retains in (True, True, False):
        assert torch.equal(torch.autograd.grad(result, x, retain_graph=retains)[0], expected)


@pytest.mark.parametrize("keep", [lambda x: x, torch.Tensor.detach, lambda x: x[1:], torch.Tensor.untyped_storage])
def test_a_saved_tensor_that_the_user_holds_is_left_alone(keep, x):
    result = compile_whole(running)(x)
    kept = [keep(each) for each in saved_of(result, x)]
    before = [each.clone() for each in kept]
    result.backward()
    assert kept and [each.tolist() for each in kept] == [each.tolist() for each in before]


def test_memory_that_a_hook_has_lent_is_left_alone():
    x, arrays = torch.randn(8, 1 << 16, requires_grad=True), []

    def pack(tensor):
        arrays.append(tensor.detach().numpy().copy())
        return arrays[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, torch.from_numpy):
        result = compile_whole(running)(x)
    before = [each.copy() for each in arrays]
    result.backward()
    assert arrays and all((now == then).all() for now, then in zip(arrays, before, strict=True))
