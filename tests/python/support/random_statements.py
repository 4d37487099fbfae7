"""The statements of random programs. Each takes the writer and a value to work on, and returns source.

A result must match eager bit for bit unless it is marked `Inexact`. An inexact value is only moved or scaled
afterwards, so its error never grows. To have reductions feed other work all the same, most add up small whole numbers,
for which any order gives the same bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Inexact(str):
    """An expression whose algorithm is free."""


class Write(str):
    """A statement that mutates, and has no result."""


class Rule(NamedTuple):
    weight: int
    accepts: Callable


STATEMENTS = {}


def statement(weight, *conditions):
    def register(function):
        STATEMENTS[function] = Rule(weight, lambda value: all(condition(value) for condition in conditions))
        return function

    return register


def exact(x):
    return x.is_exact


def writable(x):
    return x.is_writable


def has_dims(x):
    return x.rank > 0


def has_elements(x):
    return all(example.numel() for example in x.examples)


# Parts of statements.


def bounded(x):
    """Finite, and within the range of every dtype but uint8."""
    return f"{x}.nan_to_num().clamp(-8, 8)" if x.dtype.is_floating_point else f"({x} % 8)"


def summable(x):
    """Integers wrap in any order. Floats are widened, since eager may round the partial sums of narrow ones."""
    return f"{bounded(x)}.round().float()" if x.dtype.is_floating_point else str(x)


def cast(x, dtype):
    """A float that an integer type cannot hold has no defined result."""
    is_undefined = x.dtype.is_floating_point and not dtype.is_floating_point and dtype != torch.bool
    return f"{bounded(x)}.abs().to({dtype})" if is_undefined else f"{x}.to({dtype})"


def tie_free(text, *operands):
    """Which of two zeros is the greater depends on the order in which they meet. Adding zero drops the sign."""
    return f"{text} + 0" if any(x.dtype.is_floating_point for x in operands) else text


def scalar(w, x):
    if x.dtype == torch.bool:
        return w.choice([True, False])
    return w.choice([0.3, -1.5, 2, 0.0, 1, 7] if x.dtype.is_floating_point else [0, 1, 2, 3, 7])


def subscript(w, x):
    def part(dim):
        if w.one_in(4) and (size := x.least_size(dim)):
            return str(w.randrange(-size, size))
        return w.choice([":", ":", "1:", ":-1", "::2", "1::3", ":2", "-2:", "1:-1", f":{x}.shape[{dim}] // 2"])

    return f"[{', '.join(map(part, range(w.randint(1, x.rank))))}]"


def some_dims(w, x):
    return f"{w.sample(range(x.rank), w.randint(1, x.rank))}, keepdim={w.one_in(2)}"


def resized(shapes, dim, sizes):
    return [(*shape[:dim], size[0], *shape[dim + 1 :]) for shape, size in zip(shapes, sizes, strict=True)]


def positions(w, x, dim, shapes):
    """Indices into a dimension of `x`, which repeat."""
    return f"({w.new_input(shapes, torch.int64)} % {x}.shape[{dim}])"


def apart_from(x, source):
    """What a write gives is undefined if its source overlaps its target."""
    return f"{source}.clone()" if source.aliases(x) else str(source)


# Movement.


@statement(8, has_dims)
def view(w, x):
    dim, other = w.randrange(x.rank), w.randrange(x.rank)
    return w.choice(
        [
            f"{x}{subscript(w, x)}",
            f"{x}{subscript(w, x)}",
            f"{x}.permute({w.permutation(x.rank)})",
            f"{x}.transpose({dim}, {other})",
            f"{x}.unsqueeze({dim})",
            f"{x}.squeeze({dim})",
            f"{x}.diagonal({w.randint(-1, 1)}, {dim}, {other})",
            f"{x}.chunk(2, {dim})[{w.randrange(2)}]",
            f"{x}.unfold({dim}, {w.randint(1, 3)}, {w.randint(1, 3)})",
        ]
    )


@statement(4, has_dims)
def reshape(w, x):
    dim = w.randrange(x.rank)
    sizes = ", ".join(f"{x}.shape[{dim}]" for dim in w.permutation(x.rank))
    return w.choice(
        [
            f"{x}.flatten({dim}, {w.randrange(dim, x.rank)})",
            f"{x}.unflatten({dim}, {w.choice([(2, -1), (-1, 2), (3, -1), (-1, 4)])})",
            f"{x}.reshape({sizes})",
            f"{x}.reshape(-1)",
        ]
    )


@statement(2)
def broadcast(w, x):
    sizes = [-1] * x.rank
    sizes.insert(dim := w.randint(0, x.rank), w.choice([2, 3, 8]))
    return f"{x}.unsqueeze({dim}).expand({sizes})"


@statement(3, has_dims)
def rearrange(w, x):
    dim = w.randrange(x.rank)
    return w.choice(
        [
            f"{x}.clone()",
            f"{x}.contiguous()",
            f"{x}.contiguous(memory_format=torch.channels_last)",
            f"{x}.flip({dim})",
            f"{x}.roll({w.randint(-3, 3)}, {dim})",
            f"{x}.repeat({[w.randint(1, 2) for _ in range(x.rank)]})",
            f"{x}.tril({w.randint(-1, 1)})",
        ]
    )


@statement(3, has_dims, exact)
def cat(w, x):
    dim = w.randrange(x.rank)

    def piece():
        if w.one_in(3):
            return w.new_input(resized(x.shapes, dim, w.new_shapes(1)), None if w.one_in(4) else x.dtype)
        return w.pick(lambda value: value.is_exact and value.shapes == x.shapes)

    pieces = ", ".join(str(piece()) for _ in range(w.choice([1, 1, 2, 5])))
    return f"torch.{w.choice(['cat', 'cat', 'stack'])}([{x}, {pieces}], {dim})"


@statement(2, has_dims)
def pad(w, x):
    widths = [w.choice([0, 0, 1, 2, 5, -1]) for _ in range(2 * w.randint(1, x.rank))]
    return f"torch.nn.functional.pad({x}, {widths}, value={scalar(w, x)})"


# Elementwise.


@statement(8, exact)
def arithmetic(w, x):
    other = scalar(w, x) if w.one_in(4) else w.operand(x.shapes, x.dtype if w.one_in(2) else None)
    left, right = w.sample([x, other], 2)
    return f"{left} {w.choice('++--**/')} {right}"


@statement(2, exact, lambda x: not x.dtype.is_floating_point)
def integer_arithmetic(w, x):
    y = w.operand(x.shapes, x.dtype)
    return w.choice(
        [f"{x} & {y}", f"{x} | {y}", f"{x} ^ {y}", f"~{x}", f"{x} // ({y} % 5 + 1)", f"{x} % ({y} % 5 + 1)"]
    )


@statement(4, exact)
def comparison(w, x):
    y = w.operand(x.shapes)
    test = f"{x} {w.choice(['<', '<=', '==', '!=', '>'])} {scalar(w, x) if w.one_in(3) else y}"
    extreme = tie_free(f"torch.{w.choice(['maximum', 'minimum'])}({x}, {y})", x, y)
    return w.choice([test, f"torch.where({test}, {x}, {y})", f"{x}.masked_fill({test}, {scalar(w, x)})", extreme])


@statement(2, exact)
def unary(w, x):
    return w.choice([f"-{x}", f"{x}.abs()", f"{x}.floor()", f"{x}.clamp(1, 3)", f"{x}.isnan()", f"{x}.square()"])


@statement(3, exact)
def conversion(w, x):
    return cast(x, w.dtype())


@statement(1, lambda x: not x.is_exact)
def scale(w, x):
    return w.choice([f"-{x}", f"{x}.abs()", f"{x} * 0.5"])


@statement(1, exact)
def transcendental(w, x):
    return Inexact(f"{bounded(x)}.{w.choice(['exp', 'tanh', 'sigmoid', 'sin', 'erf'])}()")


# Reductions and scans.


@statement(6, has_dims, exact)
def reduction(w, x):
    dims, dim = some_dims(w, x), w.randrange(x.rank)
    return w.choice(
        [
            f"{summable(x)}.sum({dims})",
            f"{x} - {summable(x)}.sum({dim}, keepdim=True)",
            tie_free(f"{x}.{w.choice(['amax', 'amin'])}({dims})", x),
            f"{x}.{w.choice(['argmax', 'argmin'])}({dim})",
            f"({x} > 1).{w.choice(['any', 'all'])}({dims})",
        ]
    )


@statement(2, has_dims, has_elements, exact)
def statistic(w, x):
    wide, dim = f"{bounded(x)}.{w.choice(['float', 'double'])}()", w.randrange(x.rank)
    return Inexact(
        w.choice(
            [
                f"{wide}.abs().mean({some_dims(w, x)})",
                f"{wide}.var({some_dims(w, x)}, correction=0)",
                f"{wide}.softmax({dim})",
                f"{wide}.logsumexp({dim})",
            ]
        )
    )


@statement(3, has_dims, exact)
def scan(w, x):
    dim = w.randrange(x.rank)
    greatest = tie_free(f"{x}.{w.choice(['cummax', 'cummin'])}({dim}).values", x)
    return w.choice([tie_free(f"{summable(x)}.cumsum({dim})", x), greatest])


# Indexing.


@statement(3, has_dims, has_elements)
def indexed_read(w, x):
    dim, count = w.randrange(x.rank), w.new_shapes(1)
    match w.randrange(4):
        case 0:
            return f"{x}.index_select({dim}, {positions(w, x, dim, count)})"
        case 1:
            return f"{x}.gather({dim}, {positions(w, x, dim, resized(x.shapes, dim, count))})"
        case 2:
            return f"{x}[{':, ' * dim}-1 - {positions(w, x, dim, w.new_shapes(w.randint(1, 2)))}]"
    return f"{x}[{positions(w, x, 0, count)}, ..., {positions(w, x, -1, count)}]"


@statement(3, has_dims, has_elements, exact)
def indexed_sum(w, x):
    dim, count = w.randrange(x.rank), w.new_shapes(1)
    shapes = resized(x.shapes, dim, count)
    base, source = summable(x), summable(w.new_input(shapes, x.dtype))
    match w.randrange(3):
        case 0:
            text = f"{base}.index_add({dim}, {positions(w, x, dim, count)}, {source})"
        case 1:
            text = f"{base}.scatter_add({dim}, {positions(w, x, dim, shapes)}, {source})"
        case 2:
            text = f"{base}.scatter_reduce({dim}, {positions(w, x, dim, shapes)}, {source}, 'amax')"
    return tie_free(text, x)


# Mutation.


@statement(3, has_dims, has_elements, writable)
def indexed_write(w, x):
    """Positions repeat only where they all get one value, since the order of writes is free."""
    dim, count = w.randrange(x.rank), w.new_shapes(1)
    match w.randrange(4):
        case 0:
            return Write(f"{x}[{':, ' * dim}{positions(w, x, dim, count)}] = {scalar(w, x)}")
        case 1:
            return Write(f"{x}.scatter_({dim}, {positions(w, x, dim, resized(x.shapes, dim, count))}, {scalar(w, x)})")
    length = w.randint(1, x.least_size(dim))
    distinct = (
        f"(torch.arange({length}, device={x}.device) + {positions(w, x, dim, [()] * w.calls)}) % {x}.shape[{dim}]"
    )
    if w.one_in(2):
        return Write(f"{x}[{':, ' * dim}{distinct}] = {x}.narrow({dim}, 0, {length}).clone()")
    source = w.new_input(resized(x.shapes, dim, [(length,)] * w.calls), x.dtype)
    return Write(f"{x}.index_copy_({dim}, {distinct}, {source})")


@statement(5, writable)
def write(w, x):
    source = apart_from(x, w.operand(x.shapes, x.dtype))
    return Write(w.choice([f"{x}.{name}_({source})" for name in ("add", "mul", "copy")] + [f"{x}.neg_()"]))


@statement(3, has_dims, writable)
def partial_write(w, x):
    part, dim = f"{x}{subscript(w, x)}", w.randrange(x.rank)
    skip = ":, " * dim
    return Write(
        w.choice(
            [
                f"{part} = {scalar(w, x)}",
                f"{part} *= {scalar(w, x)}",
                f"{x}[{skip}1:] = {x}[{skip}:-1].clone()",
                f"{x}.add_({x}.flip({dim}))",
            ]
        )
    )


@statement(1, has_dims, writable)
def write_through_repeats(w, x):
    dim = w.randrange(x.rank)
    repeated = f"{x}[None].expand(3, *{x}.shape)"
    return Write(
        w.choice([f"{repeated}.fill_(3)", f"{repeated}[1].neg_()", f"{x}.unfold({dim}, 2, {w.randint(1, 3)}).zero_()"])
    )


@statement(1, writable)
def masked_write(w, x):
    return Write(f"{x}.masked_fill_({w.operand(x.shapes)} > 1, {scalar(w, x)})")


@statement(1, has_dims, writable, exact)
def write_by_position(w, x):
    return Write(f"{x}.tril_({w.randint(-1, 1)})" if x.rank > 1 else f"{x}[::2].zero_()")
