"""Writes random PyTorch programs as source, from the statements of random_statements.py.

Each statement is run as it is written, once for every call that the program will get, and is dropped if eager refuses
it. So a statement need only be likely to be valid.
"""

import linecache
import math
import random
import re
from dataclasses import dataclass

import torch

from against_eager import DTYPES, assert_identical, awkward_values
from random_statements import STATEMENTS, Inexact, Write

SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33, 64, 67, 130]
MOST_ELEMENTS = 30_000


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    shapes: list  # one for each call
    order: list  # of the dimensions in memory, innermost first
    gaps: list  # how many elements are skipped before each dimension of `order` begins to repeat
    offset: int
    has_edges: bool
    seed: int

    def make(self, call, device):
        shape, strides, span = self.shapes[call], [0] * len(self.order), 1
        for dim, gap in zip(self.order, self.gaps, strict=True):
            strides[dim] = span + gap
            span = strides[dim] * max(shape[dim], 1)
        count = self.offset + span
        generator = torch.Generator().manual_seed(self.seed + call)
        memory = 3 * torch.randn(count, dtype=torch.float64, generator=generator)
        if not self.dtype.is_floating_point:
            memory = memory > 0 if self.dtype == torch.bool else (3 * memory).long()
        memory = memory.to(self.dtype)
        if self.has_edges:
            edges = awkward_values(self.dtype)[torch.randint(32, (count,), generator=generator)]
            memory = torch.where(torch.rand(count, generator=generator) < 0.1, edges, memory)
        return memory.to(device).as_strided(shape, strides, self.offset).detach()


@dataclass(frozen=True)
class Program:
    inputs: dict
    source: str
    exact: list  # for each output, whether it must match bit for bit
    calls: int  # with more than one, the sizes differ between them

    def function(self):
        # PyTorch 2.11 counts all functions that have no source file as recompilations of one.
        path, scope = "random_program_source.py", {"torch": torch}
        linecache.cache[path] = (len(self.source), None, self.source.splitlines(keepends=True), path)
        exec(compile(self.source, path, "exec"), scope)
        return scope["program"]

    def arguments(self, call, device):
        return [value.make(call, device) for value in self.inputs.values()]

    def __str__(self):
        return "".join(f"{name} = {value}\n" for name, value in self.inputs.items()) + self.source


@dataclass(eq=False)
class Value:
    name: str
    examples: list  # one for each call
    is_exact: bool = True
    is_writable: bool = True
    is_used: bool = False

    def __str__(self):
        return self.name

    @property
    def dtype(self):
        return self.examples[0].dtype

    @property
    def rank(self):
        return self.examples[0].dim()

    @property
    def shapes(self):
        return [tuple(example.shape) for example in self.examples]

    def least_size(self, dim):
        return min(shape[dim] for shape in self.shapes)

    def aliases(self, other):
        return any(map(torch._C._is_alias_of, self.examples, other.examples))


class Writer(random.Random):
    """A program in the making, and the dice that decide it."""

    def __init__(self, seed, device):
        super().__init__(seed)
        self.device = device
        self.calls = 2 if self.one_in(6) else 1
        self.inputs, self.values, self.lines = {}, {}, []

    def one_in(self, count):
        return self.randrange(count) == 0

    def permutation(self, count):
        return self.sample(range(count), count)

    def dtype(self):
        return self.choice([*DTYPES, *[torch.float32] * 6, torch.bfloat16, torch.int64])

    def new_shapes(self, rank):
        """Sizes that are equal in the first call stay equal, and 0 and 1 stay, or PyTorch would trace again."""
        shape = [0 if self.one_in(80) else self.choice(SIZES) for _ in range(rank)]
        if math.prod(shape) > MOST_ELEMENTS // 6:
            return self.new_shapes(rank)
        return [tuple(size + 3 * call * (size > 1) for size in shape) for call in range(self.calls)]

    def new_input(self, shapes, dtype=None):
        rank = len(shapes[0])
        order = self.permutation(rank) if self.one_in(2) else list(reversed(range(rank)))
        gaps = [self.choice([0, 1, 2]) for _ in order] if self.one_in(4) else [0] * rank
        offset = self.choice([0, 0, 0, 1, 3])
        spec = Input(dtype or self.dtype(), shapes, order, gaps, offset, self.one_in(3), self.getrandbits(16))
        name = f"x{len(self.inputs)}"
        self.inputs[name] = spec
        self.values[name] = Value(name, [spec.make(call, self.device) for call in range(self.calls)])
        return self.values[name]

    def pick(self, accept):
        """A value that `accept` takes, most likely a late one, or None."""
        values = list(filter(accept, self.values.values()))
        return self.choices(values, [(1 + age) ** 2 for age in range(len(values))])[0] if values else None

    def operand(self, shapes, dtype=None):
        """An exact value that broadcasts to `shapes`."""

        def fits(value):
            return value.is_exact and dtype in (None, value.dtype) and all(map(_broadcasts, value.shapes, shapes))

        if not self.one_in(4) and (value := self.pick(fits)):
            return value
        kept = [not self.one_in(4) for _ in shapes[0]]
        first = self.randint(0, len(kept)) if self.one_in(4) else 0
        shapes = [tuple(size if keep else 1 for size, keep in zip(shape, kept, strict=True)) for shape in shapes]
        return self.new_input([shape[first:] for shape in shapes], dtype)

    def add_statement(self):
        statement = self.choices(list(STATEMENTS), [rule.weight for rule in STATEMENTS.values()])[0]
        subject = self.pick(STATEMENTS[statement].accepts)
        if subject is None:
            return
        before = dict(self.inputs), dict(self.values)
        text = statement(self, subject)
        operands = [self.values[name] for name in re.findall(r"\b[xv]\d+\b", text)]
        try:
            self._add_write(text, operands) if isinstance(text, Write) else self._add_value(text, operands)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            self.inputs, self.values = before
            return
        for operand in operands:
            operand.is_used = True

    def _scope(self, operands, call, prepare=lambda tensor: tensor):
        return {"torch": torch, **{value.name: prepare(value.examples[call]) for value in operands}}

    def _add_write(self, text, operands):
        for call in range(self.calls):
            exec(text, self._scope(operands, call))
        self.lines.append(text)

    def _add_value(self, text, operands):
        value = Value(f"v{len(self.lines)}", [eval(text, self._scope(operands, call)) for call in range(self.calls)])
        assert all(example.numel() <= MOST_ELEMENTS and example.dim() <= 5 for example in value.examples)
        value.is_exact = not isinstance(text, Inexact) and all(operand.is_exact for operand in operands)
        bases = [operand for operand in operands if operand.aliases(value)]
        repeats = bases and re.search("expand|unfold", text)
        value.is_writable = value.is_exact and not repeats and all(base.is_writable for base in bases)
        if value.is_exact:  # eager must agree with itself in another layout
            for call, example in enumerate(value.examples):
                assert_identical(eval(text, self._scope(operands, call, _with_gaps)), example)
        self.values[value.name] = value
        self.lines.append(f"{value} = {text}")

    def finish(self):
        values = list(self.values.values())
        outputs = [value for value in values if not value.is_used] + self.choices(values, k=self.randint(1, 2))
        body = [*self.lines, f"return [{', '.join(map(str, outputs))}]"]
        source = f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {line}\n" for line in body)
        return Program(self.inputs, source, [value.is_exact for value in outputs], self.calls)


def _broadcasts(shape, onto):
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in zip(shape[::-1], onto[::-1], strict=False))


def _with_gaps(tensor):
    """An equal tensor that eager's vector loops cannot take."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def random_program(seed, device):
    writer = Writer(seed, device)
    writer.new_input(writer.new_shapes(writer.choice([1, 2, 2, 2, 3, 3, 4])))
    length = writer.randint(3, 10 if writer.calls == 1 else 6)
    while len(writer.lines) < length:
        writer.add_statement()
    return writer.finish()
