"""`mode="reduce-overhead"`. On the CPU, a stand-in for capture has a real one's addresses and buffers."""

import itertools
import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import fusile
from eager import compile_whole
from fusile._frontend.import_fx import compile_graph
from fusile._options import Debug, Options
from fusile._pytorch import capture as capturing
from fusile._pytorch.tracing import Role

MODE = {"mode": "reduce-overhead"}
LARGE = (512, 256)


def pretend_to_capture(call, arguments, device):
    """Like a CUDA graph it runs nothing now, and later reads raw addresses that it does not keep alive."""

    def at_its_address(x):
        storage = torch._C._construct_storage_from_data_pointer(
            x.untyped_storage().data_ptr(), device, x.untyped_storage().nbytes()
        )
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    def as_bytes(x):
        return torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())

    inputs = pytree.tree_map_only(torch.Tensor, at_its_address, arguments)
    contents = [(as_bytes(x), as_bytes(x).clone()) for x in inputs if isinstance(x, torch.Tensor)]
    with torch.random.fork_rng([]):
        results = call(arguments)
    for memory, before in contents:
        memory.copy_(before)
    input_addresses = {memory.data_ptr() for memory, _ in contents}
    targets = pytree.tree_map_only(torch.Tensor, lambda x: as_bytes(at_its_address(x)), results)

    def replay():
        for target, result in zip(targets, call(list(inputs)), strict=True):
            if isinstance(target, torch.Tensor) and target.data_ptr() not in input_addresses:
                target.copy_(as_bytes(result))

    return replay, results


@pytest.fixture
def counts(device, monkeypatch):
    """How many graphs have been captured, and how many replays there were."""
    counts = {"captures": 0, "replays": 0}
    capture = capturing.capture
    if device == "cpu":
        capture = pretend_to_capture
        monkeypatch.setattr(capturing, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(capturing, "current_stream", lambda device: 0)

    def counted(*arguments):
        replay, results = capture(*arguments)
        counts["captures"] += 1

        def counted_replay():
            counts["replays"] += 1
            replay()

        return counted_replay, results

    monkeypatch.setattr(capturing, "capture", counted)
    return counts


def mlp(device):
    return nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 256)).to(device)


def fresh_inputs(count, device, shape=LARGE):
    """They are alive at once, so no two have one address."""
    return [torch.randn(shape, device=device) for _ in range(count)]


@torch.no_grad()
def test_inputs_that_move_are_replayed_and_earlier_results_stay_valid(device, counts):
    model, inputs = mlp(device), fresh_inputs(12, device)
    compiled, previous = compile_whole(model, **MODE), None
    for earlier, x in zip([None, *inputs], inputs, strict=False):
        y = compiled(x)
        torch.testing.assert_close(y, model(x))
        if earlier is not None:
            torch.testing.assert_close(previous, model(earlier))
        previous = y
    assert counts == {"captures": 2, "replays": 9}


def test_any_number_of_results_can_be_kept(device, counts, caplog):
    compiled, x = compile_whole(lambda x: x + 1, **MODE), torch.zeros(LARGE, device=device)
    kept = [compiled(x.add_(1))[0] for _ in range(8)]
    assert [each[0].item() for each in kept] == list(range(2, 10))
    assert counts["captures"] == 3 and caplog.text.count("still in use") == 1


def test_a_result_can_be_kept_by_its_storage(device, counts):
    compiled, x = compile_whole(lambda x: x + 1, **MODE), torch.zeros(LARGE, device=device)
    kept = [compiled(x.add_(1)).untyped_storage() for _ in range(4)]
    assert [x.new_empty(0).set_(each)[0].item() for each in kept] == [2, 3, 4, 5]


def test_an_empty_view_of_an_input_is_replayed(device, counts):
    compiled, x = compile_whole(lambda x: (x + 1, x[:0]), **MODE), torch.zeros(4, device=device)
    assert [compiled(x)[1].shape for _ in range(3)] == [(0,)] * 3 and counts["replays"] == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_seeds_and_numbers_on_the_host_are_obstacles():
    def obstacle(fn, *arguments):
        return compile_graph(make_fx(fn)(*arguments), Role(), Options(), Debug()).replay_calls(False)

    x = torch.randn(2, 4, 16, 32, device="cuda:0")
    attention = torch.ops.aten._scaled_dot_product_efficient_attention
    assert "efficient_attention.default may" in obstacle(lambda x: attention(x, x, x, None, True, 0.1)[:2], x)
    assert obstacle(lambda x: attention(x, x, x, None, True, 0.0)[:2], x) is None
    assert "not on cuda:0" in obstacle(lambda x: (x + 1, torch.rand(3)), x)
    assert "no strided tensor on cuda:0" in obstacle(lambda x, y: (x * y,), x, torch.rand(()))


def test_a_function_without_inputs_is_replayed(device, counts):
    compiled = compile_whole(lambda: torch.rand(8, device=device), **MODE)
    assert len(torch.stack([compiled() for _ in range(4)]).unique(dim=0)) == 4 and counts["replays"] == 3


@torch.no_grad()
def test_frozen_weights_are_replayed_and_a_change_is_noticed(device, counts):
    weight, x = nn.Parameter(torch.randn(64, device=device)), torch.randn(64, device=device)
    compiled = compile_whole(lambda x: x * weight.softmax(0), options={"cuda_graphs": True, "freeze": True})
    for step in range(8):
        torch.testing.assert_close(compiled(x), x * weight.softmax(0))
        if step == 3:
            weight.data.mul_(2)
    assert counts["replays"] >= 5


def test_small_results_tie_up_no_recording(device, counts):
    compiled, x = compile_whole(lambda x: x.sum(), **MODE), torch.zeros(4, device=device)
    kept = [compiled(x.add_(1)) for _ in range(8)]
    assert [each.item() for each in kept] == list(range(4, 36, 4))
    assert counts == {"captures": 1, "replays": 7}


def test_a_result_can_be_the_next_input(device, counts):
    compiled, x = compile_whole(lambda x: x.flip(0) + 1, **MODE), torch.zeros(LARGE, device=device)
    for _ in range(30):
        x = compiled(x)
    assert x.eq(30).all() and counts["captures"] <= 4 and counts["replays"] >= 20


@torch.no_grad()
def test_a_parameter_that_changes_or_moves_is_noticed(device, counts):
    model, (x,) = mlp(device), fresh_inputs(1, device)
    compiled, old = compile_whole(model, **MODE), []
    for step in range(12):
        if step % 4 == 3:
            old.append(model[0].weight.data)
            model[0].weight.data = torch.randn_like(old[-1]) / 16
        model[0].bias.add_(1)
        torch.testing.assert_close(compiled(x), model(x))
    assert counts["replays"] >= 6


def test_inputs_are_mutated_and_viewed_where_the_caller_has_them(device, counts):
    def step(total, x):
        total.add_(x.sum())
        return x, x[1:].t(), x * 2

    compiled, total = compile_whole(step, **MODE), torch.zeros((), device=device)
    for x in [torch.ones(5, 8, device=device)[1:, ::2] for _ in range(8)]:
        same, view, doubled = compiled(total, x)
        assert same is x and view.data_ptr() == x[1:].data_ptr() and view.stride() == (2, 8) and doubled.eq(2).all()
    assert total == 8 * 16 and counts["replays"] == 5


def test_random_numbers_differ_between_replays_and_follow_the_seed(device, counts):
    compiled, x = compile_whole(lambda x: x + torch.rand_like(x), **MODE), torch.zeros(64, device=device)

    def draws():
        torch.manual_seed(3)
        return torch.stack([compiled(x) for _ in range(4)])

    draws()
    assert torch.equal(draws(), draws()) and len(draws().unique(dim=0)) == 4 and counts["replays"] == 15


def test_training_replays_both_passes(device, counts):
    inputs = fresh_inputs(12, device)

    def train(compile):
        torch.manual_seed(0)
        model = mlp(device)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        loss_of, losses = compile(lambda x: (model(x) - x).square().mean()), []
        for first, second in itertools.pairwise(inputs):
            # Gradients add up, so the first pass's must outlive the second.
            for x in (first, second):
                losses.append(loss_of(x))
                losses[-1].backward()
            optimiser.step()
            optimiser.zero_grad()
        return torch.stack(losses).detach(), list(model.parameters())

    torch.testing.assert_close(train(lambda fn: compile_whole(fn, **MODE)), train(lambda fn: fn))
    assert counts["captures"] <= 6 and counts["replays"] >= 32


def test_only_so_many_shapes_are_recorded(device, counts, caplog):
    compiled = compile_whole(lambda x: x.softmax(0), dynamic=True, **MODE)
    inputs = [torch.randn(size, device=device) for size in range(2, 14)]
    for x in inputs * 3:
        torch.testing.assert_close(compiled(x), x.softmax(0))
    assert counts == {"captures": 8, "replays": 16} and caplog.text.count("more than 8 shapes") == 1


def test_threads_can_share_a_function(device, counts):
    # Not `fullgraph`: see test_many_threads_call_one_function.
    compiled, faults = torch.compile(lambda x: x * 2, backend="fusile", **MODE), []
    compiled(torch.ones(LARGE, device=device))

    def work(number):
        for _ in range(20):
            if not compiled(torch.full(LARGE, float(number), device=device)).eq(2 * number).all():
                faults.append(number)

    threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not faults and counts["replays"] > 0


@torch.library.custom_op("cuda_graphs::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x.nonzero() + 1, "aten.nonzero.default may wait"),
        (lambda x: opaque(x) * 2, "cuda_graphs.opaque.default may wait"),
        (lambda x: x * x[0].item(), "_local_scalar_dense"),
    ],
)
def test_what_cannot_be_captured_runs_normally_and_is_reported(device, counts, fn, reason):
    compiled, x = compile_whole(fn, **MODE), torch.arange(4, device=device)
    for _ in range(3):
        assert torch.equal(compiled(x.add_(1)), fn(x))
    assert counts["captures"] == 0
    assert reason in str(fusile.explain(fn, x, fullgraph=True, **MODE))


def test_the_mode_changes_nothing_on_the_cpu():
    report = fusile.explain(torch.sin, torch.ones(4), **MODE)
    assert report.uncaptured == ["nothing runs on a GPU"] and len(report.kernels) == 1


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_sampling_a_token_is_replayed_and_draws_anew(device, counts):
    def sample(logits):
        ordered, tokens = (logits / 0.8).topk(50)
        chances = ordered.softmax(-1)
        chances = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)
        return tokens.gather(1, torch.multinomial(chances, 1))

    logits, compiled = torch.randn(8, 49152, device=device), compile_whole(sample, **MODE)
    drawn = torch.cat([compiled(logits).clone() for _ in range(20)], 1)
    assert counts["captures"] == 1 and counts["replays"] >= 18
    assert (drawn[..., None] == logits.topk(50).indices[:, None]).any(-1).all()
    assert all(len(row.unique()) > 5 for row in drawn)
