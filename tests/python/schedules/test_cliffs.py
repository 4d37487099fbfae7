"""Programs that must cost about what they do in eager. Bytes and kernels are counted, and nothing is timed."""

import json

import pytest
import torch

import fusile
import processes
import random_step
from eager import assert_like_eager

ROWS = 64


def by_rows(out, x):
    for i in range(ROWS):
        out[i] = x * i


def by_columns(out, x):
    for i in range(ROWS):
        out.view(-1, ROWS)[:, i] = x + i


def by_tiles(out, x):
    for i in range(ROWS):
        out.view(8, 8, -1)[i // 8, i % 8] = x * i


def from_the_row_before(out, x):
    for i in range(1, ROWS):
        out[i] = out[i - 1] * 0.5 + x


def accumulating(out, x):
    for i in range(ROWS):
        out[i % 3] += x * i


def through_repeats(out, x):
    for i in range(ROWS):
        out.expand(2, -1, -1)[1, i] = x * i


def by_swaps(out, x):
    for i in range(ROWS - 1):
        old = out[i].clone()
        out[i] = out[i + 1] + x
        out[i + 1] = old


def by_steps(out, x):
    for i in range(ROWS):
        out.view(-1)[i::ROWS] = x * i


def by_diagonals(out, x):
    for i in range(ROWS):
        out.diagonal(i).add_(x[:ROWS])


def by_indices(out, x):
    for i in range(ROWS):
        out[torch.arange(1, device=x.device) + i] += x


def by_steps_and_rows(out, x):
    for i in range(ROWS):
        out.view(-1)[i::5000] += 1
        out[i] = x


def by_rows_and_the_diagonal(out, x):
    for i in range(ROWS):
        out[i] = x
        out.fill_diagonal_(i)


def by_windows(out, x):
    for i in range(ROWS // 2):
        out.unfold(0, 2, 2)[i].add_(x[:, None])


def by_strided_corners(out, x):
    for i in range(ROWS - 9):
        out.as_strided((9, 9), (len(x), 1), i * (len(x) + 1)).add_(x[:9])


def as_bits(out, x):
    for i in range(ROWS):
        out.view(torch.int32)[i] += x.int().abs()


def with_library_calls(out, x):
    for i in range(1, ROWS):
        out[i] = out[i - 1].logcumsumexp(-1) + x


FILLS = [
    by_rows,
    by_columns,
    by_tiles,
    from_the_row_before,
    accumulating,
    through_repeats,
    by_swaps,
    by_steps,
    by_diagonals,
    by_indices,
    by_steps_and_rows,
    by_rows_and_the_diagonal,
    by_windows,
    by_strided_corners,
    as_bits,
    with_library_calls,
]


@pytest.mark.parametrize("fill", FILLS, ids=lambda fill: fill.__name__)
def test_partial_writes_to_a_local_tensor_are_made_in_place(fill, device):
    def fn(x):
        out = x.new_ones(ROWS, len(x))
        fill(out, x)
        return out

    x = torch.randn(1024, device=device)
    assert_like_eager(fn, x)
    steps = [step for step in fusile.explain(fn, x).steps if step.bytes >= ROWS * x.nbytes // 2]
    assert len(steps) <= 4


def spread(at):
    return at[:, None].expand(-1, 64)


def writing_a_row(table, at, x):
    table[3] = x[0].float()


SMALL_WRITES = {
    "index_add": (torch.bfloat16, lambda table, at, x: table.index_add_(0, at, x)),
    "index_add along columns": (torch.float16, lambda table, at, x: table.T.index_add_(1, at, x.T, alpha=2)),
    "index_put": (torch.bfloat16, lambda table, at, x: table.index_put_((at - len(table),), x, accumulate=True)),
    "scatter_add": (torch.bfloat16, lambda table, at, x: table.scatter_add_(0, spread(at), x)),
    "scatter_add to a corner": (torch.bfloat16, lambda table, at, x: table.scatter_add_(0, spread(at)[:, :9], x)),
    "amax": (torch.float16, lambda table, at, x: table.scatter_reduce_(0, spread(at), x, "amax", include_self=False)),
    "mean": (torch.float32, lambda table, at, x: table.scatter_reduce_(0, spread(at), x, "mean")),
    "a transpose": (torch.float32, lambda table, at, x: table.T.index_copy_(1, at[:3], x[:3].T)),
    "a returned view": (torch.float32, lambda table, at, x: table[8:].index_copy_(0, at[:3] % 99, x[:3])[5:]),
    "put": (torch.float32, lambda table, at, x: table.put_(-1 - at, x[:, 0], accumulate=True)),
    "max_norm": (torch.float32, lambda table, at, x: torch.nn.functional.embedding(at, table, max_norm=19.0)),
    "float8": (torch.float8_e4m3fn, writing_a_row),
    "float8 in bytes": (torch.int8, lambda table, at, x: writing_a_row(table.view(torch.float8_e5m2), at, x)),
    "bits": (torch.float32, lambda table, at, x: table.view(torch.int32).index_copy_(0, at[:3], x[:3].int())[:0].sum()),
}


@pytest.mark.parametrize("name", SMALL_WRITES)
def test_a_small_write_to_an_input_makes_no_pass_over_it(name, device):
    dtype, fn = SMALL_WRITES[name]
    table, x = (torch.randint(-4, 5, (rows, 64), device=device).to(dtype) for rows in (4096, 6))
    at = torch.tensor([4095, 0, 17, 0, 4095, 0], device=device)
    for dynamic in (False, True):
        torch.compiler.reset()
        assert_like_eager(fn, table, at, x, compiled=torch.compile(fn, backend="fusile", dynamic=dynamic))
    report = fusile.explain(fn, table, at, x)
    assert not report.fallbacks
    # One that gathers or scatters is charged for no more than it can touch.
    assert max(kernel.bytes for kernel in report.kernels) < table.nbytes / 4, report


def test_rows_that_are_written_apart_share_launches(device):
    def fn(x):
        out = x.new_zeros(ROWS, len(x))
        by_rows(out, x)
        return out

    assert len(fusile.explain(fn, torch.randn(4096, device=device), dynamic=True).kernels) <= 4


def test_a_state_that_is_needed_later_is_not_overwritten(device):
    def fn(x):
        out, states = x @ x, []
        for i in range(12):
            out = out.clone()
            out[i] = x[i] * i
            states.append(out)
        return states[3], states[7].sum(0), out

    assert_like_eager(fn, torch.randint(3, (16, 16), device=device).float())


PEAKS = """
    import ctypes, json, sys, torch
    from random_step import peak_of

    ctypes.CDLL(None).mallopt(-3, 1 << 17)
    torch.set_default_device(sys.argv[1])
    x, weights = torch.randn(8192, 16), torch.randn(32, 16, 512)
    h, recurrent = torch.randn(2, 2048), torch.randn(2048, 2048, requires_grad=True)

    def running_sum(x, weights):
        return sum(x @ w for w in weights)

    def siblings(x, weights):
        y = x @ weights[0]
        return sum((y * k).sin() @ w.t() for k, w in enumerate(weights))

    def pieces(x, weights):
        return torch.cat([(x @ w)[:, :16].relu() for w in weights], 1)

    def growing(x, weights):
        y = x
        for w in weights:
            y = torch.cat([y, y.sum(1, keepdim=True) @ w[:1, :64]], 1).cumsum(1)
        return y.sum()

    def last_rows(x, weights):
        return torch.stack([(x @ w)[-1].clone() for w in weights])

    def lookups(h, w):
        return sum(torch.nn.functional.embedding(torch.arange(k, k + 4, device=w.device), w).sum() for k in range(24))

    def recurrence(h, w):
        for _ in range(30):
            h = (h @ w).tanh()
        return h.sum()

    def call(run, inputs):
        result = run(*inputs)
        return result.requires_grad and torch.autograd.grad(result, inputs[1])

    peaks = {}
    for fn in (running_sum, siblings, pieces, growing, last_rows, lookups, recurrence):
        inputs = (h, recurrent) if fn in (lookups, recurrence) else (x, weights)
        runs = torch.compile(fn, backend="fusile"), fn
        call(runs[0], inputs)
        peaks[fn.__name__] = [peak_of(lambda: call(run, inputs), sys.argv[1]) >> 20 for run in runs]
    print(json.dumps(peaks))
"""


def test_fusion_keeps_little_more_memory_alive_than_eager(device):
    peaks = json.loads(processes.run(PEAKS, device, PYTHONPATH=processes.path_with(random_step)))
    assert len(peaks) == 7
    assert not {name: pair for name, pair in peaks.items() if pair[0] > 1.25 * pair[1] + 48}
