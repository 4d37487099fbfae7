"""The strides of elementwise results beside dimensions of size 1, which eager consults to order the others."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from eager import assert_like_eager, compile_whole
from fusile._frontend.elementwise_strides import ELEMENTWISE
from fusile._frontend.strides import EXACT_STRIDES


def any_layout(draw, shape, dtype, device):
    """Permuted, and now and then with gaps or repeats."""
    stored = [1 if draw.random() < 0.1 else size + (draw.random() < 0.1) for size in shape]
    order = draw.sample(range(len(shape)), len(shape))
    tensor = torch.empty_permuted(stored, order, dtype=dtype, device=device).fill_(1)
    return tensor[tuple(map(slice, shape))].expand(shape)


def any_arguments(draw, op, device):
    shape = [draw.choice([1, 2, 3, 4]) for _ in range(draw.randint(1, 3))]
    shape.insert(draw.randint(0, len(shape)), 1)
    # A gradient has the type of its result.
    dtypes = [torch.float32] if "backward" in str(op) else [torch.float32, torch.float32, torch.bfloat16, torch.int64]
    arguments = []
    for parameter in op._schema.arguments:
        kind = str(parameter.type)
        if parameter.kwarg_only or (parameter.has_default_value() and parameter.name != "min"):
            break
        if "Tensor" not in kind or (parameter.name == "other" and draw.random() < 0.2):
            arguments.append([0] if kind == "List[int]" else 1)
            continue
        dtype = torch.bool if parameter.name in ("condition", "mask") else draw.choice(dtypes)
        arguments.append(any_layout(draw, shape, dtype, device))
        shape = [1 if draw.random() < 0.2 else size for size in shape][draw.random() < 0.15 :]
    return arguments


def traced_strides(op, arguments):
    def call(*tensors):
        remaining = iter(tensors)
        return op(*(next(remaining) if torch.is_tensor(argument) else argument for argument in arguments))

    graph = make_fx(call, EXACT_STRIDES, "fake")(*filter(torch.is_tensor, arguments)).graph
    return graph.output_node().args[0].meta["val"].stride()


def test_every_operator_is_traced_with_eagers_strides(device):
    draw, wrong, compared = random.Random(0), [], 0
    for op in sorted(ELEMENTWISE, key=str) * 6:
        arguments = any_arguments(draw, op, device)
        try:
            expected = op(*arguments).stride()
        except RuntimeError:  # eager refuses these types
            continue
        compared += 1
        if (actual := traced_strides(op, arguments)) != expected:
            described = [(x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x for x in arguments]
            wrong.append(f"{op} of {described}: {actual}, not {expected}")
    assert not wrong, "\n".join(wrong)
    assert compared > 3 * len(ELEMENTWISE)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_column_decides_the_order_of_a_later_result(device, requires_grad):
    def function(x):
        shifted = x + 0.3
        repeated = shifted.unsqueeze(1).expand(-1, 8, -1)
        return shifted, x.exp(), repeated + repeated

    x = torch.randn(1, 9, device=device).t().requires_grad_(requires_grad)
    actual, expected = compile_whole(function)(x), function(x)
    torch.testing.assert_close(actual, expected)
    assert [result.stride() for result in actual] == [result.stride() for result in expected]


def test_branches_and_loops_whose_strides_differ_in_eager(device):
    def function(x):
        heads = x.view(2, 1, 4, 8).transpose(1, 2)
        chosen = torch.cond(x.sum() > 0, lambda q: q.tanh(), lambda q: q * 0.5, (heads,))
        start = (torch.tensor(0), x.view(2, 1, 1, 32).permute(0, 3, 1, 2))
        return chosen, torch.while_loop(lambda i, _: i < 3, lambda i, q: (i + 1, q.sin()), start)[1]

    assert_like_eager(function, torch.randn(2, 1, 32, device=device))
