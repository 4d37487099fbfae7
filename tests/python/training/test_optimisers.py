"""`torch._foreach_*` operators, and the optimisers that are made of them."""

import functools

import pytest
import torch

import fusile
from against_eager import assert_close, assert_identical, check, random

SHAPES = [(300, 70), (70,), (1,), (), (33, 3, 5), (1000, 129), (70,), (4, 4)]
NUMBERS = [0.3, -2, 1.5, 7, 0.25, 3, -0.1, 2]

EXACT = {
    "add": lambda a, b, c: torch._foreach_add(a, b),
    "add with alpha": lambda a, b, c: torch._foreach_add(a, b, alpha=0.5),
    "add a number": lambda a, b, c: torch._foreach_add(a, 0.3),
    "add a tensor": lambda a, b, c: torch._foreach_add(a, b[3], alpha=2),
    "sub numbers": lambda a, b, c: torch._foreach_sub(a, NUMBERS),
    "mul numbers": lambda a, b, c: torch._foreach_mul(a, NUMBERS),
    "mul a tensor": lambda a, b, c: torch._foreach_mul(a, b[3]),
    "div": lambda a, b, c: torch._foreach_div(a, b),
    "div a number": lambda a, b, c: torch._foreach_div(a, 0.3),
    "div numbers": lambda a, b, c: torch._foreach_div(a, NUMBERS),
    "maximum": lambda a, b, c: torch._foreach_maximum(a, b),
    "clamp_max": lambda a, b, c: torch._foreach_clamp_max(a, NUMBERS),
    "neg and abs": lambda a, b, c: torch._foreach_neg(torch._foreach_abs(a)),
}
# Eager's vectors and its scalar tails round some of these differently.
CLOSE = {
    "addcmul": lambda a, b, c: torch._foreach_addcmul(a, b, c, 0.3),
    "addcdiv": lambda a, b, c: torch._foreach_addcdiv(a, b, torch._foreach_exp(c), NUMBERS),
    "lerp": lambda a, b, c: torch._foreach_lerp(a, b, 0.1),
    "lerp by lists": lambda a, b, c: torch._foreach_lerp(a, b, c),
    "pow": lambda a, b, c: torch._foreach_pow(a, 2) + torch._foreach_pow(0.9, b),
    "sigmoid": lambda a, b, c: torch._foreach_sigmoid(a),
    "norm": lambda a, b, c: torch._foreach_norm(a, float("inf")) + torch._foreach_norm(b, 2, torch.float64),
}


def lists(count, device, dtype=torch.float32):
    return [[(random(*shape, device=device) * (k + 1) + k).to(dtype) for shape in SHAPES] for k in range(count)]


@pytest.mark.parametrize(("cases", "assertion"), [(EXACT, assert_identical), (CLOSE, assert_close)])
def test_foreach_operators_match_eager(cases, assertion, device):
    check(cases, *lists(3, device), assertion=assertion)


def test_a_chain_writes_in_place_in_one_launch(device):
    def update(params, grads, means):
        torch._foreach_mul_(means, 0.5)
        torch._foreach_add_(means, grads)
        torch._foreach_sub_(params, torch._foreach_mul(means, 0.25))
        torch._foreach_zero_(grads)

    ours, theirs = lists(3, device), lists(3, device)
    report = fusile.explain(update, *ours)
    update(*theirs)
    assert ([kernel.schedule for kernel in report.kernels], report.fallbacks) == (["horizontal"], [])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


OPTIMISERS = {
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01),
    "Adam": functools.partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True),
    "SGD": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1),
}


def give_gradients(params, step):
    generator = torch.Generator().manual_seed(step)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param.device)


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_twenty_steps_match_eager_in_three_kernels_each(name, foreach, device):
    ours, theirs = ([torch.nn.Parameter(tensor) for tensor in lists(1, device)[0]] for _ in range(2))
    optimiser, reference = (OPTIMISERS[name](params, foreach=foreach) for params in (ours, theirs))
    compiled = torch.compile(optimiser.step, backend="fusile")
    for step in range(20):
        give_gradients(ours, step)
        give_gradients(theirs, step)
        compiled()
        reference.step()
    torch.testing.assert_close(ours, theirs)

    report = fusile.explain(optimiser.step)
    assert 1 <= len(report.kernels) <= 3, report
    assert not report.fallbacks
