"""Arguments that eager refuses and PyTorch's tracing lets pass. None may be read out of bounds."""

import pytest
import torch
import torch.nn.functional as F

from eager import compile_whole

# `x` is [4, 3], and `i` holds three valid indices.
MISTAKES = {
    "too few values": lambda x, i: x.index_put((i,), x[:2]),
    "values of another dtype": lambda x, i: x.index_put((i,), x[0].double()),
    "a mask of another shape": lambda x, i: x.index_put((i[:2] > 0,), x[0, 0]),
    "a narrow source": lambda x, i: x.index_add(0, i, x[:3, :2]),
    "a short source": lambda x, i: x.index_reduce(0, i, x[:2], "amax"),
    "a short slice": lambda x, i: x.slice_scatter(x[:2], 0, 0, 3),
    "a short row": lambda x, i: x.select_scatter(x[0, :2], 0, 1),
    "a short diagonal": lambda x, i: x.diagonal_scatter(x[0, :2]),
    "targets of another shape": lambda x, i: F.nll_loss(x.view(1, 3, 2, 2), i[:1].view(1, 1, 1)),
    "int32 targets": lambda x, i: F.cross_entropy(x[:3], i.int()),
    "a view past the end": lambda x, i: (x + 1).as_strided((1_000_000,), (100,)) * 2,
    "a view past the end of an input": lambda x, i: x.as_strided((1_000_000,), (100,)) * 2,
    "a write past the end": lambda x, i: x.as_strided_scatter(x[0], (3,), (9,)),
    "a view that runs backwards": lambda x, i: x.as_strided((4,), (-9,)) * 2,
    "a write that runs backwards": lambda x, i: x.as_strided_scatter(x[0], (3,), (-1,)),
    "a write with too few strides": lambda x, i: x.as_strided_scatter(x[:2], (2, 3), (3,)),
    "one weight for all channels": lambda x, i: torch.native_group_norm(x, x[0, :1], None, 4, 3, 1, 3, 1e-5),
    "float indices": lambda x, i: x.index_select(0, i.float()),
    "a matrix of indices": lambda x, i: x.index_select(0, i[None]),
    "the maximum of nothing": lambda x, i: x[:0].max(),
    "the maximum of no matches": lambda x, i: x[x > 100].max(),
    "the variance of integers": lambda x, i: i.var(),
    "the argmax of bools": lambda x, i: (x > 0).argmax(),
    "the softmax of integers": lambda x, i: i.softmax(0),
    "a dimension squeezed twice": lambda x, i: x[None].squeeze((0, 0)),
    "the bits of floats": lambda x, i: x & x,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises(name, dynamic):
    args = torch.randn(4, 3), torch.tensor([0, 1, 2])
    with pytest.raises((RuntimeError, IndexError)):
        MISTAKES[name](*args)
    with pytest.raises((RuntimeError, IndexError)) as raised:
        compile_whole(MISTAKES[name], dynamic=dynamic)(*args)
    assert "internal error" not in str(raised.value)


def test_symbolic_sizes_are_checked_on_every_call(device):
    def write(x, i, values):
        x[i] = values

    compiled = compile_whole(write, dynamic=True)
    x = torch.zeros(9, 4, device=device)
    i, values = torch.arange(3, device=device), torch.ones(3, 4, device=device)
    torch._dynamo.mark_dynamic(i, 0)
    torch._dynamo.mark_dynamic(values, 0)
    compiled(x, i, values)
    assert x.sum() == 12
    with pytest.raises(RuntimeError, match=r"shape|size"):
        compiled(x, torch.arange(3_000_000, device=device) % 9, values * 2)
    assert x.sum() == 12
