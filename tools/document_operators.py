"""Prints docs/reference/operators.md, given the results of a full run of tests/python/support/opinfo.py."""

import json
import pathlib
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

import torch

from fusile._frontend.decompositions import LONG_TAIL
from fusile._fusile import lowered_operators

PAGE = """\
# Operators

`make test-opinfo` writes this page.

Fusile generates code for the operators under [Compiled](#compiled) and [Decomposed](#decomposed). It calls PyTorch's
own kernel for all others, which is correct but does not fuse. `fusile.explain` lists those calls for your function.
Composite operators such as `linear`, `cross_entropy` and `interpolate` are traced as the operators that they call.

## Results on OpInfo

PyTorch {version}'s database of operators runs through `torch.compile(fullgraph=True)` on the CPU, with up to five
samples of each entry. Values, strides and the arguments after the call are compared with eager's. Values outside
`assert_close`'s tolerance are right only if each is nearer to the result in float64 than eager's is, or if the largest
error is at most twice eager's.

| Inputs | Entries | Right | Wrong | `aot_eager` fails too | No sample | Right with no call to ATen |
|---|---|---|---|---|---|---|
{table}

"permuted" is float32 with the dimensions of each input reordered in memory. An entry has no sample if eager accepts
none, or if none has dimensions to reorder. "gradients" is float32 with a backward pass, whose gradients are compared
too. "errors" are the calls that eager refuses, which must raise. Random operators run with `eager_random`.

These count as wrong: {wrong}.

## Compiled

Even these go to ATen for sparse or quantized tensors, on other devices than the CPU and CUDA, and for a few kinds of
argument, such as a mask for an index or a scatter on a GPU in deterministic mode. So do
[some matrix products and convolutions](../guide/usage.md#matrix-products),
[long sorts](../guide/usage.md#sorting-and-sampling), and
[some operators on complex tensors](../guide/usage.md#complex-numbers).

{compiled}

## Decomposed

These are traced as compiled operators, by PyTorch's own decompositions.

{decomposed}

## Left to ATen

The OpInfo run called ATen for these, and an operator that is nowhere on this page goes there too. That run sets
`eager_random`. Without it, these [random operators](../guide/training.md#random-numbers) of the list are compiled and
fuse: `native_dropout`, `bernoulli.p`, `uniform`, `normal_functional`, `exponential`, `multinomial` for one sample, and
`rand`, `randn`, `randint` and their `_like` forms.

{left}
"""


def short_names(operators: Iterable[str]) -> set[str]:
    return {name.removeprefix("aten.").removesuffix(".default") for name in operators}


def listing(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), width=120)


def row(mode: str, records: list[dict[str, Any]]) -> str:
    verdicts = [record["verdict"] for record in records]
    counts = " | ".join(str(verdicts.count(verdict)) for verdict in ("right", "wrong", "excused", "no sample"))
    generated = sum(record["verdict"] == "right" and not record["fallbacks"] for record in records)
    return f"| {mode} | {len(records)} | {counts} | {generated} ({generated / len(records):.0%}) |"


def main() -> None:
    records = [json.loads(line) for line in pathlib.Path(sys.argv[1]).read_text().splitlines()]
    modes = dict.fromkeys(record["mode"] for record in records)
    compiled, decomposed = short_names(lowered_operators()), short_names(map(str, LONG_TAIL))
    called = short_names(name for record in records for name in record["fallbacks"] if name.startswith("aten."))
    page = PAGE.format(
        version=torch.__version__.partition("+")[0],
        table="\n".join(row(mode, [record for record in records if record["mode"] == mode]) for mode in modes),
        wrong=listing({record["name"] for record in records if record["verdict"] == "wrong"}) or "none",
        compiled=listing(compiled),
        decomposed=listing(decomposed),
        left=listing(called - compiled),
    )
    print(page, end="")


if __name__ == "__main__":
    main()
