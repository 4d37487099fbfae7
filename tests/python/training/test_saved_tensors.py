"""Nothing guards what a backward is given, and a hook or an assignment to `.data` may have changed it."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from eager import compile_whole


def packing(pack):
    return saved_tensors_hooks(lambda tensor: pack(tensor.detach()), lambda tensor: tensor)


def gradients(run, leaves, hooks):
    with hooks:
        result = run(leaves[0])
    torch.manual_seed(0)
    return torch.autograd.grad(result, leaves, torch.randn_like(result))


def in_reverse_order(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


HOOKS = {
    "offloaded": lambda: save_on_cpu(pin_memory=True),
    "cloned": lambda: packing(torch.clone),
    "lazily negated": lambda: packing(lambda tensor: torch._neg_view(-tensor)),
    "reversed": lambda: packing(in_reverse_order),
}
LAYOUTS = {
    "transposed": lambda x: x.T,
    "with gaps": lambda x: x[:, 1:7],
    "expanded": lambda x: x[:1].expand(5, -1),
    "windows": lambda x: x.unfold(1, 4, 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("hooks", HOOKS)
def test_a_hook_may_unpack_another_layout(hooks, layout, dynamic, device):
    def fn(x):
        return x.cumsum(1).sin() * x.cos()

    x = LAYOUTS[layout](torch.randn(6, 12, device=device)).requires_grad_()
    actual, expected = (gradients(run, [x], HOOKS[hooks]()) for run in (compile_whole(fn, dynamic=dynamic), fn))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_channels_last_model_trains_with_and_without_offloading(mode, device):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.GELU(), nn.Conv2d(16, 16, 3))
    model.to(device, torch.float64, memory_format=torch.channels_last)
    leaves = [torch.randn(2, 8, 9, 9, dtype=torch.float64, device=device, requires_grad=True), *model.parameters()]
    compiled, expected = compile_whole(model, mode=mode), gradients(model, leaves, torch.enable_grad())
    for hooks in [torch.enable_grad, HOOKS["offloaded"]] * 3:
        torch.testing.assert_close(gradients(compiled, leaves, hooks()), expected)


def test_a_hook_may_unpack_a_narrower_dtype(device):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    actual = gradients(compile_whole(lambda x: x.sin()), [x], packing(torch.Tensor.bfloat16))
    expected = gradients(torch.sin, [x], packing(lambda tensor: tensor.bfloat16().float()))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("change", [in_reverse_order, torch.Tensor.double])
def test_a_parameter_may_get_other_data_before_the_backward(change, device):
    x, weight = torch.randn(4, 6, device=device, requires_grad=True), nn.Parameter(torch.randn(4, 6, device=device))
    expected, total = weight.detach().clone(), compile_whole(lambda x: (x * weight).sum())(x)
    weight.data = change(weight.data)
    torch.testing.assert_close(torch.autograd.grad(total, x), (expected,))


@pytest.mark.parametrize("pack", [lambda tensor: tensor[:2], lambda tensor: tensor.to("meta")])
def test_another_size_or_device_is_an_error(pack, device):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"the forward saved f32\[4, 6\].*saved-tensor hook"):
        gradients(compile_whole(lambda x: x.sin()), [x], packing(pack))
