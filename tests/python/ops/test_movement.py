"""Views, factories, cat, pads and indexed reads move or make exactly eager's values."""

import pytest
import torch
import torch.nn.functional as F

from against_eager import assert_close, check, check_dynamic, random, tensors_in

# Each of these takes a tensor of sizes (a, 4, b, c), with b and c at least 4.
VIEWS = {
    "reshape": lambda x: (x.view(-1, x.shape[3]), x.transpose(1, 3).reshape(x.shape[0], -1, 2), x.flatten()),
    "permute": lambda x: (x.permute(2, 0, -1, 1), x[0, 0].t(), x[0, 0, 0].t(), x.detach().mT),
    "expand": lambda x: x[:, :1, None].expand(2, -1, 3, 5, -1, -1),
    "squeeze": lambda x: (x[:1, :, :1].squeeze(), x[:1, :, :1].squeeze(2), x[:1, :1].squeeze((1, 3)), x.unsqueeze(-2)),
    "slice": lambda x: (x[:, 1:], x[..., -3:-1], x[..., 1::2], x[:, -9:9], x[:, 3:1], x[..., -(x.shape[3] - 2) :]),
    "select": lambda x: (x[:, -1], x[..., 2], x.select(3, x.shape[3] - 2), x.narrow_copy(2, -3, 2)),
    "split": lambda x: (*x.split(3, 1), *x.split([1, x.shape[3] - 1], -1), *x.chunk(2, 1), *x.unbind(1)),
    "diagonal": lambda x: (x[..., :4].diagonal(1, 1, 3), x[..., :3].diagonal(-2, -1, 1)),
    "unfold": lambda x: (x.unfold(3, 2, 1), x.unfold(1, 2, 2)),
    "flip": lambda x: (x.flip(0, -1), x.roll((1, -7), (1, 3)), x.roll(5), x.repeat(2, 1, 1, 1, 3)),
    "shuffle": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :4, :4], 2), F.channel_shuffle(x, 2)),
    "as_strided": lambda x: (x.clone().as_strided((3, 4), (5, 2), 3), x.clone()[1].as_strided((3, 4), (1, 2))),
}
ASSEMBLY = {
    "cat": lambda x: (torch.cat([x, x[:, :0], x.flip(2)], 1), torch.cat([x.new_zeros(0), x, x.double()], -1)),
    "stack": lambda x: (torch.stack([x, x.flip(1)], -1), torch.stack([x[0], x[1], x[0]], 1)),
    "constant pad": lambda x: (F.pad(x, (1, 2, 0, 3), value=1), F.pad(x, (-1, 2, 1, -2))),
    "circular pad": lambda x: F.pad(x, (1, 2, 2, 0), mode="circular"),
    "slice_scatter": lambda x: (
        x.slice_scatter(x[..., :2], 3, -3, -1),
        x.slice_scatter(x[:, :2], 1, 1, None, 2),
        x.slice_scatter(x[:, :0], 1, 9),
    ),
    "select_scatter": lambda x: (x.select_scatter(x[:, 0], 1, 2), x.select_scatter(x[..., 0], 3, -1)),
    "diagonal_scatter": lambda x: x[..., :4].diagonal_scatter(x[:, 0, :, :3], -1, 3, 1),
    "copy and fill": lambda x: (x.clone().copy_(x[0, 0].int()), x.clone().fill_(1), x.clone().fill_(x[0, 0, 0, 0])),
    "triangles": lambda x: (x.tril(), x.triu(1), x.tril(-2), x.triu(-100)),
}
FACTORIES = {
    "like": lambda x: (torch.zeros_like(x), torch.ones_like(x, dtype=torch.int8), torch.full_like(x, 0.3)),
    "new": lambda x: (x.new_zeros(x.shape[2]), x.new_ones(2, 3), x.new_full((), 1), x.new_empty(0, 3)),
    "full": lambda x: (torch.full((2, 3), x.shape[3], device=x.device), torch.full((3,), 2**62 + 1, device=x.device)),
    "arange": lambda x: (
        torch.arange(x.shape[3], device=x.device),
        torch.arange(x.shape[2], -9, -2, device=x.device, dtype=torch.int32),
        torch.arange(0.5, 9, 0.25, device=x.device),
    ),
    "eye": lambda x: (torch.eye(3, device=x.device), torch.eye(2, 5, device=x.device, dtype=x.dtype)),
}
INDEXING = {
    "embedding": lambda x, at: F.embedding(at, x[0, 0]),
    "index": lambda x, at: (x[:, at], x[:, at - 4], x[:, at.int(), at[0]], x[:, at[:, :1], :, at[0]]),
    "index_select": lambda x, at: (x.index_select(-1, at[0]), x.index_select(1, at[0, 0])),
    "gather": lambda x, at: (x[0, 0].gather(1, at), x[0, 0].gather(0, at), x.take(at * -9)),
}
SOME_DTYPES = [torch.bool, torch.bfloat16, torch.float32, torch.int64]
SHAPES = [(3, 4, 6, 7), (2, 4, 9, 5), (5, 4, 8, 33)]


def positions(device):
    return torch.tensor([[3, 0, 1], [2, 2, 0]], device=device)


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
def test_elements_are_moved_exactly(device, dtype):
    check(VIEWS | ASSEMBLY | FACTORIES, random(*SHAPES[0], dtype=dtype, device=device))


def test_numbers_held_in_cpu_tensors(device):
    def assign(x):
        y = x.clone()
        y[:, 1], y[0, 2, ::2], y[1, 0, 0, 0] = 0.3, -2, True
        return y

    cases = {"assigned": assign, "as operands": lambda x: (x * torch.tensor(0.3), x + torch.tensor(257))}
    check(cases, random(*SHAPES[0], dtype=torch.bfloat16, device=device))


def test_views_of_a_computed_value(device):
    cases = {name: lambda x, view=view: [y + 1 for y in tensors_in(view(x * 2))] for name, view in VIEWS.items()}
    check(cases, random(*SHAPES[0], device=device))


def test_elements_are_moved_with_symbolic_sizes(device):
    check_dynamic(VIEWS | ASSEMBLY | FACTORIES, [(random(*shape, device=device),) for shape in SHAPES])


def test_pads_that_repeat_elements(device):
    cases = {
        mode: lambda x, mode=mode: (F.pad(x[0], (3, 1), mode), F.pad(x, (2, -1, 0, 3), mode), F.pad(x, (1,) * 6, mode))
        for mode in ["reflect", "replicate"]
    }
    check_dynamic(cases, [(random(*shape, device=device),) for shape in SHAPES])


def test_bits_are_reinterpreted(device):
    dtypes = [torch.int32, torch.int16, torch.uint8, torch.int64]
    cases = {str(dtype): lambda x, dtype=dtype: (x * 2)[1:, 2:].view(dtype) + 1 for dtype in dtypes}
    check(cases, random(5, 6, device=device))


def test_fractional_ranges_are_close(device):
    cases = {
        "arange": lambda x: torch.arange(-1.3, 7, 0.1, device=x.device),
        "linspace": lambda x: [torch.linspace(-1.3, 7, steps, device=x.device) for steps in (1, 2, 37)],
    }
    check(cases, random(1, device=device), assertion=assert_close)


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
def test_indexed_reads(device, dtype):
    check(INDEXING, random(*SHAPES[0], dtype=dtype, device=device), positions(device))


def test_indexed_reads_with_symbolic_sizes(device):
    cases = {"table": lambda x, at: (x[:, at - 4], x[:, at[:, :1], :, at[0]], F.embedding(at, x[0, 0]))}
    check_dynamic(cases, [(random(*shape, device=device), positions(device)) for shape in [(5, 4, 6, 7), (6, 9, 4, 5)]])


@pytest.mark.parametrize("read", [lambda x, at: x[at + 1], lambda x, at: x[at - 5], lambda x, at: F.embedding(-at, x)])
def test_an_index_out_of_range_raises_on_the_cpu(read):
    with pytest.raises(IndexError):
        torch.compile(read, backend="fusile")(random(4, 5, device="cpu"), positions("cpu"))


@pytest.mark.parametrize("index", [5, -6])
def test_selecting_past_a_size_that_has_shrunk_raises(index, device):
    compiled = torch.compile(lambda x: x.select(0, index) * 2, backend="fusile", dynamic=True)
    for rows in (9, 6):
        x = random(rows, 4, device=device)
        assert torch.equal(compiled(x), x[index] * 2)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)|invalid storage offset"):
        compiled(random(5, 4, device=device))


def test_as_strided_scatter(device):
    cases = {
        "with gaps": lambda x: torch.as_strided_scatter(x * 2, x[:3, :2], (3, 2), (2, 11), 4),
        "transposed": lambda x: torch.as_strided_scatter(x.t() * 2, x[:2, :4], (2, 4), (9, 2)),
    }
    check(cases, random(5, 7, device=device))
