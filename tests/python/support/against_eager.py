"""Compares many small functions with eager, compiled as one graph because Dynamo's cost is mostly per graph."""

import math

import torch

import fusile

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]


def awkward_values(dtype):
    """32 values: the edges of `dtype`, then ordinary ones."""
    generator = torch.Generator().manual_seed(0)
    if dtype == torch.bool:
        return torch.rand(32, generator=generator) < 0.5
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        edges = [math.nan, math.inf, -math.inf, limits.max, limits.min, limits.tiny / 4, 0.0, -0.0]
        edges += [1, -1, 0.5, -0.5, 2.5, 0.3, 3, -6, 0.05, 18]
        ordinary = 4 * torch.randn(32 - len(edges), dtype=torch.float64, generator=generator)
        return torch.cat([torch.tensor(edges, dtype=torch.float64), ordinary]).to(dtype)
    limits = torch.iinfo(dtype)
    edges = [limits.min, limits.max, limits.min + 1, 0, 1, -1, 2, -2, 3, limits.bits - 1, limits.bits]
    return torch.cat([torch.tensor(edges), torch.randint(-100, 100, (32 - len(edges),), generator=generator)]).to(dtype)


def awkward_pairs(dtype, device):
    """Every pair of awkward values. The length is whole vectors, as eager's scalar tails may round differently."""
    values = awkward_values(dtype).to(device)
    return values.repeat_interleave(32), values.repeat(32)


def random(*shape, dtype=torch.float32, device):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    if dtype.is_floating_point:
        return values.to(device, dtype)
    return (values > 0 if dtype == torch.bool else (3 * values).long()).to(device, dtype)


def assert_identical(actual, expected):
    """The same bits, except that any NaN stands for any other."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if expected.is_floating_point():
        assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0)), "a zero's sign"


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True)


def tensors_in(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def compare(cases, actual, expected, assertion):
    failures = []
    for name, ours, theirs in zip(cases, actual, expected, strict=True):
        try:
            for pair in zip(tensors_in(ours), tensors_in(theirs), strict=True):
                assertion(*(tensor.cpu() for tensor in pair))
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n\n".join(failures)


def evaluate(cases, *args):
    return [case(*args) for case in cases.values()]


def run_compiled(cases, *args):
    """The results of the cases, all of whose operators must be generated."""
    results = []
    torch.compiler.reset()
    report = fusile.explain(lambda *args: results.extend(evaluate(cases, *args)), *args, fullgraph=True, dynamic=False)
    assert not report.fallbacks, report.fallbacks
    return results


def check(cases, *args, assertion=assert_identical):
    """`cases` maps names to functions of `args` that return a tensor or several."""
    compare(cases, run_compiled(cases, *args), evaluate(cases, *args), assertion)


def check_against_float64(cases, *args):
    """For operators whose algorithm is free: the result must be close to eager's in float64, rounded once."""
    exact = evaluate(cases, *(arg.double() if arg.is_floating_point() else arg for arg in args))
    expected = [
        [wide.to(narrow.dtype) for wide, narrow in zip(tensors_in(precise), tensors_in(eager), strict=True)]
        for precise, eager in zip(exact, evaluate(cases, *args), strict=True)
    ]
    compare(cases, run_compiled(cases, *args), expected, assert_close)


def check_dynamic(cases, calls, assertion=assert_identical):
    """One graph with symbolic sizes must serve every tuple of arguments in `calls`."""

    def function(*args):
        return evaluate(cases, *args)

    torch.compiler.reset()
    report = fusile.explain(function, *calls[0], fullgraph=True, dynamic=True)
    assert not report.fallbacks, report.fallbacks
    torch.compiler.reset()
    compiled = torch.compile(function, backend="fusile", fullgraph=True, dynamic=True)
    compiled(*calls[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for args in calls:
            compare(cases, compiled(*args), function(*args), assertion)
