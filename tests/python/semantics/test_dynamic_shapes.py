"""One compiled graph serves every size."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusile
from eager import assert_like_eager, compile_whole

FUNCTIONS = {
    "softmax": lambda x: (x.softmax(0), x.softmax(1)),
    "reshape": lambda x: x.T.reshape(-1)[1::2] * 2,
    "sizes as values": lambda x: (x * x.shape[0] + torch.arange(x.shape[1], device=x.device), x.numel() // 3),
    "float of a size": lambda x: x * x.shape[1] ** -0.5,
    "size that only Python can compute": lambda x: x.new_ones(int(math.sqrt(x.numel())), 2) + x.sum(),
    "interpolation": lambda x: F.interpolate(x[None, None], scale_factor=1.5) + 1,
    "library call": lambda x: ((x + 1) @ x.T.sign()).topk(x.shape[0] - 1).values + 1,
    "cat": lambda x: torch.cat([x, x[:, 1:].exp()], 1),
    "sliced indices": lambda x: x[(x > 0).long()[:, :-1]],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiles_once(name, device):
    fn = FUNCTIONS[name]
    compiled = compile_whole(fn, dynamic=True)
    for count, shape in enumerate([(7, 12), (5, 64), (32, 9), (6, 1031)]):
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_like_eager(fn, torch.randint(-3, 4, shape, device=device).float(), compiled=compiled)


ROUNDINGS = {
    "one and a half": lambda n: int(n * 1.5),
    "a third, up": lambda n: math.ceil(n / 3),
    "a quarter, down from below zero": lambda n: math.floor((9 - n) * 0.25) + 100,
    "a quarter, towards zero": lambda n: int((9 - n) * 0.25) + 100,
    "a negative divisor": lambda n: math.ceil((n + 0.5) / -1.5) + 200,
    "a float that is inexact": lambda n: int(n * 0.29) + 2,  # 28.999999999999996 at 100
    "an inner quotient": lambda n: int(n / 49 * 49),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_size_from_floats_is_rounded_as_python_rounds_it(name):
    compiled = compile_whole(lambda x: torch.arange(ROUNDINGS[name](x.size(0))) + x[0], dynamic=True)
    for size in range(5, 120):
        assert torch.equal(compiled(torch.zeros(size)), torch.arange(float(ROUNDINGS[name](size)))), size


def test_more_classes_of_size_than_variants(device):
    def fn(x):
        return x.log_softmax(1)

    compiled = compile_whole(fn, dynamic=True)
    for width in [3, 4, 6, 8, 9, 12, 16, 17, 48, 100, 256, 1000, 5000]:
        assert_like_eager(fn, torch.randn(7, width, device=device), compiled=compiled)


def test_symbolic_strides_and_offset(device):
    def fn(x):
        return x + 1, x[1:]

    compiled = compile_whole(fn, dynamic=True)
    for start, step in [(2, 2), (3, 5), (7, 3)]:
        assert_like_eager(fn, torch.randn(9, 50, device=device)[2:, start::step], compiled=compiled)


def test_integer_argument(device):
    def fn(x, shift):
        return x + shift, shift % 5

    compiled = compile_whole(fn, dynamic=True)
    for shift in [7, -3, 0, 2**40]:
        assert_like_eager(fn, torch.arange(6, device=device), shift, compiled=compiled)


def count_up(x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return torch.arange(count, device=x.device) * 2, count + 1


DATA_DEPENDENT = {
    "nonzero": lambda x: (x > 0).nonzero() * 2,
    "mask": lambda x: (x[x > 0].exp().sum(), x[x > 0] + 1),
    "integer item": count_up,
    "float item": lambda x: x * x.max().item(),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_sizes_that_depend_on_data(name, device):
    fn = DATA_DEPENDENT[name]
    compiled = compile_whole(fn)
    for positives in [5, 0, 1, 40]:
        assert_like_eager(fn, (positives - torch.arange(40.0, device=device)) / 40, compiled=compiled)


def test_broken_promise_about_a_size_raises(device):
    def fn(x, count):
        length = count.item()
        torch._check(length >= 0)
        torch._check(length <= x.shape[0])
        return x[:length] + 1

    compiled = compile_whole(fn)
    x = torch.zeros(4, device=device)
    assert compiled(x, torch.tensor(2, device=device)).tolist() == [1, 1]
    with pytest.raises(RuntimeError):
        compiled(x, torch.tensor(5000, device=device))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_adds_no_guard_to_those_of_tracing(name, device):
    def guards(backend):
        environments = []

        def spy(module, inputs):
            environments.append(torch._guards.TracingContext.get().fake_mode.shape_env)
            return torch._dynamo.lookup_backend(backend)(module, inputs)

        torch.compiler.reset()
        torch.compile(FUNCTIONS[name], backend=spy, dynamic=True)(torch.randn(7, 12, device=device))
        return {str(guard.expr) for guard in environments[-1].guards}

    assert guards("fusile") <= guards("aot_eager")


RETURNED_VIEWS = {
    "conjugated": (torch.complex64, lambda x: x.conj()[: len(x) // 2]),
    "negated": (torch.complex64, lambda x: x.conj().imag[: len(x) // 2]),
    "real": (torch.complex64, lambda x: x.imag[: len(x) // 2]),
    "complex": (torch.float32, lambda x: torch.view_as_complex(x.view(len(x), -1, 2))),
    "as wide": (torch.float32, lambda x: x.view(torch.int32)[len(x) // 2 :]),
    "narrower": (torch.float32, lambda x: x.view(torch.uint8)[: len(x) // 2]),
    "wider": (torch.float32, lambda x: x.view(torch.int64)[len(x) // 2 :]),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("of_input", [True, False])
@pytest.mark.parametrize("name", RETURNED_VIEWS)
def test_a_returned_view_may_conjugate_or_reinterpret_its_base(name, of_input, mode, device):
    dtype, view = RETURNED_VIEWS[name]

    def fn(x):
        doubled = x * 2
        return doubled, view(x if of_input else doubled)

    compiled = torch.compile(fn, backend="fusile", fullgraph=True)
    for shape in (4, 6), (6, 8), (10, 4):
        with mode():
            x = torch.randn(shape, dtype=dtype, device=device, requires_grad=torch.is_grad_enabled())
            torch.testing.assert_close(compiled(x), fn(x), check_stride=True)


def test_a_plain_view_beside_an_unrelated_complex_one_is_compiled(device):
    def fn(x):
        return x[: len(x) // 2], torch.view_as_complex(x.sin().view(len(x), -1, 2))

    assert fusile.explain(fn, torch.randn(6, 8, device=device), dynamic=True).kernels
