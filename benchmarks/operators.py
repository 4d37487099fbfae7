#!/usr/bin/env python3
"""Time each elementwise, reduction and pooling operator alone, in each float dtype, over eager's time.

Each call reads four million elements on the CPU, and 32 million on a GPU. The compiled side also pays for Dynamo's
guards and wrappers, which a plain pass over so few elements does not hide. So a case that takes over 1.2 times eager's
time is timed again on four times as many. The exit status is 1 if it still does.
"""

import argparse
import fnmatch
import statistics
import sys

import torch
import torch.nn.functional as F

from measure import compiled, level_the_cpu_field, medians

DTYPES = ["float32", "float64", "bfloat16", "float16"]
LIMIT = 1.2

# By the interval that their operands come from.
UNARY = {
    (-4, 4): "abs asinh atan ceil cos cosh deg2rad erf erfc exp exp2 expm1 floor frac isinf isnan nan_to_num neg "
    "reciprocal round sigmoid sign signbit sin sinc sinh square tan tanh trunc "
    "celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu selu silu "
    "softplus softshrink softsign",
    (-0.99, 0.99): "acos asin atanh",
    (0.01, 0.99): "logit",
    (1, 9): "acosh log log10 log1p log2 rsqrt sqrt",
}
BINARY = {
    (-4, 4): "add atan2 copysign div eq floor_divide fmax fmin fmod heaviside hypot logaddexp logaddexp2 lt "
    "maximum minimum mul remainder sub",
    (0.1, 4): "pow xlogy",
}
OTHERS = {
    "addcdiv": lambda x, y: torch.addcdiv(x, y, x),
    "addcmul": lambda x, y: torch.addcmul(x, y, x),
    "clamp": lambda x, y: x.clamp(-1, 1),
    "div_trunc": lambda x, y: x.div(y, rounding_mode="trunc"),
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3),
    "pow_number": lambda x, y: x.abs() ** 1.7,
    "remainder_number": lambda x, y: x % 0.7,
    "round_decimals": lambda x, y: x.round(decimals=2),
    "where": lambda x, y: torch.where(x > 0, x, y),
}
REDUCTIONS = "all amax amin aminmax any argmax argmin count_nonzero max mean min nansum prod std sum var"
ALONG_A_DIMENSION = "cummax cumprod cumsum log_softmax logsumexp softmax"
POOLS = {
    "max_pool2d_2": lambda x: F.max_pool2d(x, 2),
    "max_pool2d_3": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_pool2d_5": lambda x: F.max_pool2d(x, 5, 1, 2),
    "max_pool2d_8": lambda x: F.max_pool2d(x, 8),
    "max_pool2d_13": lambda x: F.max_pool2d(x, 13, 1, 6),
    "max_pool2d_13_apart": lambda x: F.max_pool2d(x, 13),
    "max_pool2d_indices": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "avg_pool2d_2": lambda x: F.avg_pool2d(x, 2),
    "avg_pool2d_3": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "avg_pool2d_7": lambda x: F.avg_pool2d(x, 7, 2, 3),
    "adaptive_avg_pool2d_1": lambda x: F.adaptive_avg_pool2d(x, 1),
    "adaptive_avg_pool2d_7": lambda x: F.adaptive_avg_pool2d(x, 7),
    "adaptive_max_pool2d_7": lambda x: F.adaptive_max_pool2d(x, 7),
    "max_pool3d": lambda x: F.max_pool3d(x.unflatten(2, (8, 8)), 3, 2, 1),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x.unflatten(2, (8, 8)), 3),
}


def cases(scale):
    """Yields a name, a function, and what makes its arguments given a dtype and a device."""

    def uniform(count, low=-4, high=4, sizes=(1024 * scale, 1024), **layout):
        return lambda **options: [torch.empty(sizes, **layout, **options).uniform_(low, high) for _ in range(count)]

    for table, count in ((UNARY, 1), (BINARY, 2)):
        for interval, names in table.items():
            for name in names.split():
                function = getattr(F, name, None) or getattr(torch, name)
                yield f"elementwise_{name}", lambda *x, function=function: function(*x), uniform(count, *interval)
    for name, function in OTHERS.items():
        yield f"elementwise_{name}", function, uniform(2)
    functions = {name: getattr(torch, name) for name in f"{REDUCTIONS} {ALONG_A_DIMENSION}".split()}
    for name, function in (functions | {"norm": torch.linalg.vector_norm}).items():
        # Products of these neither overflow nor become subnormal.
        operands = uniform(1, 0.99, 1.01) if "prod" in name else uniform(1)
        for way, dim in {"rows": {"dim": 1}, "columns": {"dim": 0}, "all": {}}.items():
            if dim or name not in ALONG_A_DIMENSION.split():
                yield f"reduction_{name}_{way}", lambda x, function=function, dim=dim: function(x, **dim), operands
    for name, function in POOLS.items():
        for way, layout in {"": torch.contiguous_format, "_channels_last": torch.channels_last}.items():
            yield f"pooling_{name}{way}", function, uniform(1, sizes=(4 * scale, 64, 64, 64), memory_format=layout)


def time_over_eager(function, arguments, backend, device, rounds):
    torch.compiler.reset()
    calls = {name: lambda run=compiled(function, name): run(*arguments) for name in (backend, "eager")}  # noqa: B008
    seconds = medians(calls, device, rounds)
    return seconds[backend] / seconds["eager"]


def time_all(wanted, scale, rounds, options):
    """Prints a table of the wanted pairs of a case and a dtype, and returns those that are over the limit."""
    print(f"{f'{scale} million elements':44}" + "".join(f"{dtype:>10}" for dtype in options.dtypes))
    ratios = {}
    for name, function, make in cases(scale):
        for dtype in (dtype for dtype in options.dtypes if (name, dtype) in wanted):
            arguments = make(dtype=getattr(torch, dtype), device=options.device)
            ratios[name, dtype] = time_over_eager(function, arguments, options.backend, options.device, rounds)
        cells = [f"{ratios[name, dtype]:10.2f}" if (name, dtype) in ratios else " " * 10 for dtype in options.dtypes]
        if "".join(cells).strip():
            print(f"{name:44}" + "".join(cells), flush=True)
    slow = {case for case, ratio in ratios.items() if ratio > LIMIT}
    mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.get)
    print(f"geometric mean {mean:.2f}; {len(slow)} of {len(ratios)} over {LIMIT}")
    print(f"worst {ratios[worst]:.2f}: {' in '.join(worst)}\n")
    return slow


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="fusile")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="cases by name, such as 'pooling_*'")
    options = parser.parse_args()
    if options.device == "cpu":
        level_the_cpu_field([options.backend])

    scale = 32 if options.device == "cuda" else 4
    names = [name for name, *_ in cases(scale) if any(fnmatch.fnmatchcase(name, glob) for glob in options.only)]
    if not names:
        parser.error("no case has such a name")
    slow = time_all({(name, dtype) for name in names for dtype in options.dtypes}, scale, 3, options)
    return 1 if slow and time_all(slow, 4 * scale, 15, options) else 0


if __name__ == "__main__":
    sys.exit(main())
