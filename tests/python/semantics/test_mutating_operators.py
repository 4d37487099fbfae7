"""Custom operators that overwrite their arguments."""

import pytest
import torch

import fusile
from eager import assert_like_eager, compile_whole

handed = []


@torch.library.custom_op("fusile_tests::put", mutates_args=["cache"])
def put(cache: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    handed.append(cache)
    cache[0] += 1
    cache[1] = key.flatten()[: cache[1].numel()].view_as(cache[1])
    return cache.sum()


@torch.library.custom_op("fusile_tests::peek", mutates_args=())
def peek(cache: torch.Tensor) -> torch.Tensor:
    return cache.sum()


@torch.library.custom_op("fusile_tests::count_up", mutates_args=["xs"], tags=[torch.Tag.needs_contiguous_strides])
def count_up(xs: list[torch.Tensor]) -> None:
    handed.extend(xs)
    for number, x in enumerate(xs, 1):
        x[1:] += number


put.register_fake(lambda cache, key: cache.new_empty(()))
peek.register_fake(lambda cache: cache.new_empty(()))


def layer_by_layer(cache, key):
    total = 0
    for layer in range(3):
        total = total + put(cache[layer], key * 2) * peek(cache[layer])
    return total


def between_other_edits(cache, key):
    cache[2] = key
    total = put(cache, torch.stack([key, key]) + cache[1].sum())
    cache[0, 1] = 7
    return total + cache


def old_contents_returned(cache, key):
    return cache.clone(), cache[1] * 2, put(cache, key), cache


IN_PLACE = {
    "whole": put,
    "layer by layer": layer_by_layer,
    "between other edits": between_other_edits,
    "old contents returned": old_contents_returned,
    "given a clone of itself": lambda cache, key: put(cache, cache.clone()),
}


def intermediates(cache, key):
    y, first, second = cache.mT + 1, torch.zeros_like(key), torch.zeros_like(key)
    count_up([first, second, y[1]])
    return put(y[1:], key), y, first, second


OTHERS = {
    "old contents needed later": lambda cache, key: cache.clone() * put(cache, key),
    "a clone": lambda cache, key: put(cache.clone(), key) + put(cache, key) + put(cache.clone()[1], key),
    "intermediates": intermediates,
    "parts that are not contiguous": lambda cache, key: count_up([cache[:, 1], cache[:, 2], key.T]),
    "complex": lambda cache, key: put(cache * 1j, key),
}


def arguments(device, rows=4):
    return torch.randint(5, (5, rows, 6), device=device).float()[2:], torch.randint(5, (rows, 6), device=device).float()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", IN_PLACE | OTHERS)
def test_matches_eager(name, dynamic, device):
    fn = (IN_PLACE | OTHERS)[name]
    assert_like_eager(fn, *arguments(device), compiled=compile_whole(lambda *both: fn(*both), dynamic=dynamic))


@pytest.mark.parametrize("wrapper_has_views", [False, True])
@pytest.mark.parametrize("name", IN_PLACE)
def test_is_handed_the_callers_memory(name, wrapper_has_views, device):
    cache, key = arguments(device)
    expected = cache.clone()
    IN_PLACE[name](expected, key)
    handed.clear()
    with torch._inductor.config.patch(enable_auto_functionalized_v2=wrapper_has_views):
        compile_whole(lambda *both: IN_PLACE[name](*both))(cache, key)
    assert {tensor.untyped_storage().data_ptr() for tensor in handed} == {cache.untyped_storage().data_ptr()}
    assert torch.equal(cache, expected)


def test_is_handed_the_layout_that_its_tag_asks_for(device):
    handed.clear()
    compile_whole(OTHERS["parts that are not contiguous"])(*arguments(device))
    assert [tensor.is_contiguous() for tensor in handed] == [True] * 3


def test_nothing_copies_the_cache(device):
    report = fusile.explain(lambda cache, key: put(cache[1], key), *arguments(device))
    assert (report.kernels, report.fallbacks) == ([], ["fusile_tests.put.default"])


@torch.library.custom_op("fusile_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
    x.add_(1)
    return torch.stack([each.sum() for each in (x, *others)])


bump.register_fake(lambda x, others: x.new_empty(1 + len(others)))


def after_other_writes(layer):
    layer[0] += 2
    return bump(layer[1:], []) + bump(layer[:, 1:3], []) + bump(layer[2], [])


def viewed_before_other_writes(layer):
    row, rows = layer[2], layer[1:]
    layer[0] += 2
    return bump(row, [rows]) + bump(rows, [row])


PARTS = {
    "a slice": lambda layer: bump(layer[:, 1:3], []),
    "a row": lambda layer: bump(layer[1], []),
    "after other writes": after_other_writes,
    "viewed before other writes": viewed_before_other_writes,
    "of an intermediate": lambda layer: (bump((y := layer * 2)[1:].detach()[1:], []), y),
    "also read": lambda layer: bump(layer[1], [layer[1], layer, layer[:, 2], layer[0]]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("name", PARTS)
def test_writes_to_a_part_of_an_input_wherever_that_lies(name, dtype, dynamic, device):
    compiled = compile_whole(PARTS[name], dynamic=dynamic)
    ours = torch.arange(60, device=device).view(3, 4, 5).to(dtype)
    theirs = ours.clone()
    for layer in (1, 0, 2):
        torch.testing.assert_close((compiled(ours[layer]), ours), (PARTS[name](theirs[layer]), theirs))


@pytest.mark.parametrize("view", [torch.view_as_real, torch.imag, lambda z: torch.view_as_complex(z.real.clone())])
def test_writes_to_a_view_of_another_dtype(view, device):
    def fn(z):
        written = view(z)
        return bump(written, []), written * 1

    assert_like_eager(fn, torch.randn(3, 2, dtype=torch.complex64, device=device))


def test_a_region_writes_to_a_part_of_an_input_wherever_that_lies(device):
    @torch.compiler.nested_compile_region
    def accumulate(total):
        return total.add_(1).clone()

    def fn(layer):
        return accumulate(layer.view(2, 2, 5)[:, 1]) + accumulate(layer.view(2, 2, 5)[:, 0])

    compiled, (ours, theirs) = compile_whole(fn), (torch.zeros(3, 4, 5, device=device) for _ in range(2))
    with torch.no_grad():
        for layer in (1, 0, 2, 2):
            torch.testing.assert_close((compiled(ours[layer]), ours), (fn(theirs[layer]), theirs))


def test_writes_through_a_tensor_and_its_detached_twin_both_count(device):
    assert_like_eager(lambda x: count_up([x[0], x.detach()[1]]), torch.zeros(2, 4, device=device))


def test_parts_of_one_tensor_that_come_as_two_inputs_are_written_in_compiled_code(device):
    keys, values = cache = torch.zeros(2, 4, device=device)
    report = fusile.explain(lambda keys, values: count_up([keys, values]), keys, values)
    assert report.fallbacks == ["fusile_tests.count_up.default"]
    assert cache.tolist() == [[0, 1, 1, 1], [0, 2, 2, 2]]


@pytest.mark.parametrize("options", [{}, {"graph_pass": lambda module: None}])
def test_writes_to_the_right_part_after_regions_have_written(options, device):
    accumulate = torch.compiler.nested_compile_region(lambda total: total.add_(3).sum())

    def fn(layer):
        return accumulate(layer) + accumulate(layer) + bump(layer[2:], [layer])

    compiled, (ours, theirs) = compile_whole(fn, options=options), (torch.zeros(50, device=device) for _ in range(2))
    with torch.no_grad():
        for start in (6, 1, 0):
            results = [run(x[start : start + 24].view(4, 6)) for run, x in ((compiled, ours), (fn, theirs))]
            torch.testing.assert_close((results[0], ours), (results[1], theirs))


@pytest.mark.parametrize("options", [{}, {"graph_pass": lambda module: None}])
@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_returns_a_dynamic_view_of_what_it_has_written(dtype, has_gradients, options, device):
    def fn(layer, scale):
        return bump(layer, []) * scale, layer[len(layer) // 2 :]

    compiled = compile_whole(fn, dynamic=True, options=options)
    ours, theirs = (torch.arange(120, device=device).view(5, 4, 6).to(dtype) for _ in range(2))
    scale = torch.ones((), device=device, requires_grad=has_gradients)
    for layer in (1, 0, 2):
        torch.testing.assert_close((compiled(ours[layer], scale), ours), (fn(theirs[layer], scale), theirs))


def test_a_graph_pass_leaves_a_dynamic_part_where_it_was(device):
    def fn(layer):
        half = layer[(len(layer) - 1) // 2 :]
        half.add_(1).fill_(3)
        count_up([layer, half])
        return layer * 1

    compiled = compile_whole(fn, dynamic=True, options={"graph_pass": lambda module: None})
    assert_like_eager(fn, torch.arange(30.0, device=device)[6:].view(4, 6), compiled=compiled)


@pytest.mark.xfail(torch.__version__.startswith("2.11."), reason="it cannot trace such a call in a region")
def test_a_call_inside_a_region_writes_to_a_part_of_each_layer(device):
    layer = torch.compiler.nested_compile_region(lambda cache: bump(cache[1:], []))
    with torch.no_grad():
        assert_like_eager(lambda caches: layer(caches[0]) + layer(caches[1]), torch.zeros(3, 3, device=device))


def test_retyped_halves_of_a_cache_are_written_in_compiled_code(device):
    def fn(cache):
        count_up([half.view(torch.int32) for half in cache.unbind()])

    assert_like_eager(fn, torch.zeros(2, 4, device=device))
    assert fusile.explain(fn, torch.zeros(2, 4, device=device)).fallbacks == ["fusile_tests.count_up.default"]


@torch.library.custom_op("fusile_tests::take_positive", mutates_args=["x"])
def take_positive(x: torch.Tensor) -> torch.Tensor:
    taken = x[x > 0]
    x.clamp_(max=0)
    return taken


take_positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def test_the_size_of_its_result_may_depend_on_data(device):
    assert_like_eager(lambda x: (take_positive(x) * 2, x + 1), torch.randn(9, device=device))


@torch.library.custom_op("fusile_tests::advance", mutates_args=["angle"])
def advance(angle: torch.Tensor) -> torch.Tensor:
    return (1j * angle.add_(1)).exp()


advance.register_fake(lambda angle: torch.empty_like(angle, dtype=torch.complex64))


def test_its_result_may_be_complex(device):
    assert_like_eager(lambda x: (advance(x), x + 1), torch.randn(9, device=device))


READ_BESIDE = {
    "the rest": lambda x: bump(x[1].detach(), [x[0], x[2]]),
    "the whole": lambda x: bump(x[1].detach(), [x]),
    "across its gaps": lambda x: bump(x[:, ::2].detach(), [x[1]]),
    "retyped": lambda x: (bump(x[1].view(torch.int32), [x.view(torch.int32)[2]]), x)[1],
}


@pytest.mark.parametrize("name", READ_BESIDE)
def test_may_read_what_lies_beside_the_base_that_it_writes(name, device):
    assert_like_eager(lambda x: READ_BESIDE[name](x * 2), torch.arange(12.0, device=device).view(3, 4))


def test_inputs_that_were_traced_as_parts_of_one_tensor_may_later_lie_apart(device):
    compiled = compile_whole(lambda written, read: bump(written, [read]))
    first, second = torch.arange(16.0, device=device).view(2, 2, 4)
    for written, read in (first.chunk(2, 1), (first[:, :2], second[:, 2:])):
        assert compiled(written, read).tolist() == [written.sum().item(), read.sum().item()]
