"""Nothing guards an exported model, so it checks its inputs itself."""

import contextlib

import numpy as np
import pytest
import torch
from torch.export import Dim

import fusile
from exported import assert_like_eager, export_and_load, tensors

ROWS, HALF = Dim("rows", min=3, max=40), Dim("half", max=9)


def function(x, index, doubled, out):
    out.add_(x.sum())
    return x[index] + doubled.sum()


def inputs(rows=5, half=3, **changes):
    named = {"x": torch.randn(rows, 4), "index": torch.arange(rows).flip(0), "doubled": torch.randn(2 * half + 1)}
    return list((named | {"out": torch.randn(3, 4)} | changes).values())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_and_load(
        tmp_path_factory.mktemp("inputs"), function, inputs(), [{0: ROWS}, {0: ROWS}, {0: 2 * HALF + 1}, None]
    )


@pytest.mark.parametrize(("rows", "half"), [(3, 1), (40, 9), (17, 4)])
def test_all_of_the_range_works(rows, half, model):
    assert_like_eager(model, function, *inputs(rows, half))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": 41}, "size 0 of 'x' is 41, but must be at most 40"),
        ({"rows": 2}, "size 0 of 'x' is 2, but must be at least 3"),
        ({"half": 10}, "size 0 of 'doubled' is 21, but must be at most 19"),
        ({"doubled": torch.ones(6)}, "size 0 of 'doubled' is 6, but must be a multiple of 2 plus 1"),
        ({"index": torch.arange(4)}, "size 0 of 'index' is 4, but must be 5, to agree with size 0 of 'x'"),
        ({"x": torch.ones(5, 3)}, "size 1 of 'x' is 3, but must be 4"),
        ({"x": torch.ones(20)}, r"'x' has the sizes \[20\], but must have 2 dimensions"),
        ({"x": np.ones((5, 4))}, "'x' has the dtype f64, but must have f32"),
        ({"x": torch.ones(5, 4, dtype=torch.cfloat)}, "'x' has a dtype that no model takes"),
        ({"index": torch.arange(5) + 1}, "5 is out of bounds for a dimension of size 5"),
        ({"out": torch.ones(4).expand(3, 4)}, "'out' is written to, so its elements must not share memory"),
        ({"out": read_only(np.ones((3, 4), np.float32))}, "'out' is written to, but is read-only"),
    ],
)
def test_what_is_wrong_is_named(changes, message, model):
    with pytest.raises(RuntimeError, match=message):
        model(*inputs(**changes))


def test_a_list_is_no_array(model):
    with pytest.raises(TypeError, match="'index' must be an array that supports DLPack, not list"):
        model(*inputs(index=[0, 1, 2, 3, 4]))


def test_a_lazy_negation_is_not_lost(model):
    with pytest.raises(ValueError, match="'doubled' is negated lazily"):
        model(*inputs(doubled=torch.ones(7, dtype=torch.cfloat).conj().imag))


def test_an_input_that_is_written_must_not_overlap_another(model):
    x = torch.randn(5, 4)
    with pytest.raises(RuntimeError, match="'out' is written to, so it must not overlap 'x'"):
        model(*inputs(x=x, out=x[2:]))


LAYOUTS = {
    "transposed": lambda x: x.T.copy().T,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "with gaps": lambda x: x.repeat(2, 1)[:, ::2],
    "unaligned": lambda x: np.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_numpy_arrays_may_lie_in_any_way(layout, model):
    x, index, doubled, out = inputs()
    written = layout(out.numpy())
    result = np.from_dlpack(model(read_only(layout(x.numpy())), index.numpy(), doubled.numpy(), written))
    torch.testing.assert_close(torch.tensor(result), function(x, index, doubled, out))
    torch.testing.assert_close(torch.tensor(written.copy()), out)


def test_a_result_outlives_later_calls_and_the_model(tmp_path):
    model = export_and_load(tmp_path, lambda x: (x + 1).cumsum(0) * 2, [torch.ones(3)])
    results = [tensors(model(torch.full([3], float(value)))) for value in range(3)]
    del model
    assert [each.tolist() for each in results] == [[2, 4, 6], [4, 8, 12], [6, 12, 18]]


def branching(x):
    return x + 1 if x.shape[0] % 3 == 0 else x - 1


def written_copy(x):
    """For one row, it is no copy."""
    pairs = torch.stack([x, -x], 1).T
    return pairs.contiguous().add_(1) + pairs


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (branching, 12, 10, "must satisfy|multiple of 3"),
        (lambda x: x.view(2, -1).sum(0), 10, 7, "must satisfy|multiple of 2"),
        (lambda x: x[:2] * 2, 2, 1, "at least 2"),
        (lambda x: x[1] * 2, 2, 1, "at least 2"),
        (lambda x: x.select(0, 4) * 2, 5, 4, "at least 5|out of range"),
        (lambda x: x.squeeze() * 2, 2, 1, "at least 2"),
        (lambda x: torch.nn.functional.pad(x[None], (2, 2), mode="circular"), 2, 1, "at least 2"),
        (written_copy, 2, 1, "at least 2"),
        (lambda x: torch.no_grad()(written_copy)(x), 2, 1, "at least 2"),
    ],
)
def test_sizes_that_the_graph_is_wrong_for_are_refused(function, good, bad, message, tmp_path):
    model = export_and_load(tmp_path, function, [torch.ones(6)], [{0: Dim.DYNAMIC}])
    assert_like_eager(model, function, torch.randn(good))
    with pytest.raises(RuntimeError, match=message):
        model(torch.ones(bad))


def test_a_write_that_reaches_the_same_tensors_allows_a_size_of_one(tmp_path):
    def function(x):
        with torch.no_grad():
            return (x * 2).relu_() + torch.stack([x, -x], 1).relu_().T.contiguous()

    assert_like_eager(export_and_load(tmp_path, function, [torch.ones(6)], [{0: Dim.DYNAMIC}]), function, torch.ones(1))


def test_a_named_size_is_one_only_if_it_was_declared_so(tmp_path):
    def centred(x):
        return x - x.mean() if x.shape[0] > 1 else x

    with pytest.raises(RuntimeError, match="is 1, but must be at least 2"):
        export_and_load(tmp_path, centred, [torch.ones(6)], [{0: Dim("rows", min=2)}])(torch.ones(1))


@pytest.mark.parametrize(("least", "takes_one"), [(2, False), (None, True)])
def test_a_program_from_a_file_keeps_its_least_size(least, takes_one, tmp_path):
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(6),), dynamic_shapes=[{0: Dim("rows", min=least)}])
    torch.export.save(program, tmp_path / "program.pt2")
    fusile.export(torch.export.load(tmp_path / "program.pt2"), tmp_path / "model.fusile")
    with contextlib.nullcontext() if takes_one else pytest.raises(RuntimeError, match="must be at least 2"):
        assert_like_eager(fusile.load(tmp_path / "model.fusile"), torch.relu, torch.ones(1))


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x, at: x[at] + at, ()),
        (lambda x, at: x[at : at + 2] * 2, ()),
        (lambda x, at: x[:at].sum(0), (0, 1)),
        (lambda x, at: x * torch.sym_min(at, 1) + torch.sym_max(at, 2), ()),
        (lambda x, at: x[0] if at == 0 else x[at] * 2, (0,)),
        (lambda x, at: x[0] if at == 1 else x[at] * 2, (1,)),
    ],
)
def test_an_integer_may_be_whatever_the_graph_is_right_for(function, refused, tmp_path):
    x = torch.randn(9, 4)
    model = export_and_load(tmp_path, function, [x, 3], [None, Dim.DYNAMIC])
    for at in range(5):
        with pytest.raises(RuntimeError, match="must") if at in refused else contextlib.nullcontext():
            assert_like_eager(model, function, x, at)


def test_an_integer_is_neither_a_float_nor_too_large(tmp_path):
    model = export_and_load(tmp_path, lambda x, n: x + n % 10, [torch.ones(2), 3], [None, Dim.DYNAMIC])
    with pytest.raises(OverflowError):
        model(torch.ones(2), 2**64)
    with pytest.raises(TypeError, match="'n' must be an integer, not float"):
        model(torch.ones(2), 3.0)
    with pytest.raises(BufferError, match="byte order"):
        model(np.ones(2, ">f4"), 3)


@pytest.mark.parametrize("viewed", [lambda x: x, lambda x: x[1:]])
def test_as_strided_is_refused_on_an_example_with_gaps(viewed, tmp_path):
    def corner(x):
        return viewed(x).as_strided((2, 3), x.stride()) + 1

    x = torch.randn(4, 10)
    assert_like_eager(export_and_load(tmp_path, corner, [x]), corner, x)
    with pytest.raises(ValueError, match="as_strided may reach outside 'x'"):
        export_and_load(tmp_path, corner, [x[:, :8]])


def test_a_size_that_follows_from_two_others_is_checked(tmp_path):
    def joined(a, b, both):
        return torch.cat([a, b]) + both

    model = export_and_load(tmp_path, joined, [torch.ones(3), torch.ones(4), torch.ones(7)], [{0: Dim.DYNAMIC}] * 3)
    assert_like_eager(model, joined, torch.randn(5), torch.randn(6), torch.randn(11))
    with pytest.raises(RuntimeError, match=r"must satisfy .*both\.shape\[0\]"):
        model(torch.ones(5), torch.ones(6), torch.ones(10))
