"""What Fusile does not generate still runs, and shows in the report."""

import pytest
import torch
import torch.nn.functional as F
from functorch.experimental import control_flow

import fusile
from eager import assert_like_eager, compile_whole

kept = []


@torch.library.custom_op("fusile_tests::strides", mutates_args=())
def strides(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride(), device=x.device)


@torch.library.custom_op(
    "fusile_tests::strides_when_contiguous", mutates_args=(), tags=[torch.Tag.needs_contiguous_strides]
)
def strides_when_contiguous(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride(), device=x.device)


@torch.library.custom_op("fusile_tests::by_columns", mutates_args=())
def by_columns(x: torch.Tensor, rows: int) -> torch.Tensor:
    if rows < 0:
        raise KeyError("negative rows")
    kept.append(x)
    return x[:rows].T.contiguous().T.clone()


@torch.library.custom_op("fusile_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


for op in (strides, strides_when_contiguous):
    op.register_fake(lambda x: x.new_empty(x.dim(), dtype=torch.int64))
by_columns.register_fake(lambda x, rows: x.new_empty(x.shape))


def mutate_by_custom_op(x):
    y = x + 1
    double_(y[1:])
    double_(x)
    return y + x


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() * 2


FUNCTIONS = {
    "several results": lambda x: [value * 2 for value in (x + 1).median(0)],
    "keywords": lambda x: torch.searchsorted(x.sort().values, x * 0.5, right=True, out_int32=True) + 1,
    "list of tensors": lambda x: torch._foreach_norm([x + 1, x.T]),
    "constant": lambda x: x + torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], device=x.device),
    "complex": lambda x: (
        torch.fft.fft(x + 1).conj() * 1j,
        torch.fft.rfft(x).real + 1,
        torch.fft.fft(x).conj().imag + 1,
    ),
    "complex view": lambda x: torch.view_as_real(torch.view_as_complex((x + 1).view(4, 3, 2)) * 2j) + 1,
    "float8": lambda x: (x * 2).to(torch.float8_e4m3fn).float() + 1,
    "another device": lambda x: (x + 1).to("meta").sum().dim() + x,
    "random draws stay apart": lambda x: torch.randperm(5) - torch.randperm(5),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x * 2,)) + 1,
    "while loop": lambda x: torch.while_loop(lambda y: y.sum() < 999, lambda y: (y * 2,), (x.abs(),))[0] + 1,
    "map": lambda x: control_flow.map(lambda row, y: row.sin() + y, x * 2, x[0] + 1) + 1,
    "nested region": lambda x: region(region(x.T + 1) * 2),
    "effects": lambda x: torch.linalg.inv(x @ x.T + torch.eye(4, device=x.device)) + 1,
    "exact strides": lambda x: (strides((x + 1).T), strides((x + 1)[:, ::2]), strides(x[:1].exp().expand(3, 6))),
    "result in another layout": lambda x: by_columns(x + 1, 4).flatten() + 1,
    "mutating custom operator": mutate_by_custom_op,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_matches_eager(name, device):
    assert_like_eager(FUNCTIONS[name], torch.randn(4, 6, device=device))


LIBRARY_CALLS = {
    "mm": lambda x: x[0, 0] @ x[1, 1].T,
    "addmm": lambda x: torch.addmm(x[0, 0, 0], x[0, 1], x[1, 0], beta=0.5, alpha=2),
    "bmm": lambda x: x[0] @ x[1],
    "baddbmm": lambda x: torch.baddbmm(x[0, 0], x[0], x[1], beta=0, alpha=-1.5),
    "convolution": lambda x: F.conv2d(x, x[:, :2, :3, :2], x[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), groups=2),
    "transposed convolution": lambda x: F.conv_transpose2d(x[:, :2], x[:, :, :3, :3], None, 2, output_padding=1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x * 2, x, is_causal=True, scale=0.3),
    "masked attention": lambda x: F.scaled_dot_product_attention(x, x[:, :, :5], x[:, :, 3:], x[0, 0, :, :5] + 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_matmul_convolution_and_attention(name, dtype, device):
    def twice(x):
        return LIBRARY_CALLS[name](x), LIBRARY_CALLS[name](-x) * 2

    x = torch.randn(2, 4, 8, 8, device=device, dtype=dtype)
    assert_like_eager(twice, x, compiled=compile_whole(twice, options={"matmul": "aten"}))


def test_report_names_the_operators():
    report = fusile.explain(lambda x: strides(torch.linalg.matrix_exp(x)), torch.randn(3, 3))
    assert report.fallbacks == ["aten.linalg_matrix_exp.default", "fusile_tests.strides.default"]


def test_custom_operator_gets_the_layout_that_its_tag_asks_for(device):
    compiled = compile_whole(lambda x: strides_when_contiguous((x + 1).T))
    assert compiled(torch.randn(4, 6, device=device)).tolist() == [4, 1]


def test_custom_operator_may_keep_its_operand(device):
    compiled = compile_whole(lambda x: by_columns(x + 1, 4) * 2)
    kept.clear()
    for value in (0.0, 10.0):
        compiled(torch.full((4, 6), value, device=device))
    assert [operand.mean().item() for operand in kept] == [1, 11]


def test_exceptions_keep_their_type(device):
    with pytest.raises(KeyError, match="negative rows"):
        compile_whole(lambda x: by_columns(x + 1, -1))(torch.ones(4, 6, device=device))


def test_result_of_another_size_than_traced_is_an_error(device):
    with pytest.raises(RuntimeError, match=r"by_columns.default returned f32\[2, 6\], but was traced as .*\[4, 6\]"):
        compile_whole(lambda x: by_columns(x, 2) + 1)(torch.ones(4, 6, device=device))


def test_inputs_with_hidden_state(device):
    x = torch.randn(5, device=device)
    assert_like_eager(lambda a, b: (a + 1, b * 2), torch._neg_view(x), torch.complex(x, x).conj())
    compiled = compile_whole(lambda zeros: zeros.cos())
    assert compiled(torch._efficientzerotensor(5, device=device)).tolist() == [1] * 5


def test_sparse_intermediate(device):
    def fn(x):
        return x.relu().to_sparse().to_dense() + 1

    assert_like_eager(fn, torch.randn(4, 6, device=device), compiled=torch.compile(fn, backend="fusile"))


def test_a_nan_as_the_only_bound_of_a_clamp_means_what_it_does_in_this_release(device):
    assert_like_eager(lambda x: (x.clamp(min=torch.nan), x.clamp(max=torch.nan)), torch.randn(40, device=device))


@torch.library.custom_op("fusile_tests::lazily_negated", mutates_args=())
def lazily_negated(x: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(x.clone())


lazily_negated.register_fake(torch.empty_like)


def test_a_custom_operator_may_give_a_lazily_negated_result(device):
    x = torch.randn(8, device=device)
    assert torch.equal(torch.compile(lambda x: lazily_negated(x) + 1, backend="fusile")(x), 1 - x)
