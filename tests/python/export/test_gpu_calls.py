"""The order of a model's calls on a GPU: streams, threads, state, memory and CUDA graphs."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim

import fusile
from exported import tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda"
WIDTH = 64
# About 30 ms, in which the host gets far ahead.
LONG_CYCLES = 50_000_000


class Recurrence(nn.Module):
    """All its numbers are small integers. It has steps enough to be worth copying an argument for a CUDA graph."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(3, (WIDTH, WIDTH), device=GPU).float())
        self.register_buffer("memory", torch.ones(WIDTH, device=GPU))

    def forward(self, x):
        for _ in range(8):
            x = (x @ self.weight + self.memory) % 7
        self.memory.copy_(x.sum(0) % 5)
        return x


def rows_of(count):
    return torch.randint(7, (count, WIDTH), device=GPU).float()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    module, path = Recurrence(), tmp_path_factory.mktemp("calls") / "model.fusile"
    programs = {
        "many": torch.export.export(module, (rows_of(100),), dynamic_shapes=[{0: Dim("rows")}]),
        "one": torch.export.export(module, (rows_of(1),)),
    }
    fusile.export(programs, path)
    return module, path


@pytest.fixture(params=[False, True], ids=["launched", "replayed"])
def pair(request, exported):
    """The model, and a module in the same state."""
    return fusile.load(exported[1], cuda_graphs=request.param), copy.deepcopy(exported[0])


def call(model, x):
    return tensors(model["one" if len(x) == 1 else "many"](x))


def converse(model, module, counts):
    """Every input and every result has an address of its own."""
    inputs = [rows_of(count) for count in counts]
    results = [call(model, x) for x in inputs]
    assert all(torch.equal(result, module(x)) for result, x in zip(results, inputs, strict=True))


def test_calls_with_new_addresses_and_growing_sizes(pair):
    converse(*pair, [1] * 9 + [40] * 9 + [1, 300, 1, 40, 300, 1, 1, 40, 40])


def test_calls_with_the_same_addresses(pair):
    model, module = pair
    for x in (rows_of(1), rows_of(50)):
        for _ in range(8):
            assert torch.equal(call(model, x.copy_(rows_of(len(x)))), module(x))


def test_more_sizes_than_are_kept(pair):
    model, module = pair
    x = rows_of(80)
    for count in [count for count in range(80, 1, -1) for _ in range(3)] + [80, 2]:
        assert torch.equal(call(model, x[:count]), module(x[:count]))


def test_the_state_is_reset_and_results_outlive_the_model(pair, exported):
    model, module = pair
    converse(model, module, [1] * 8)
    model.reset()
    converse(model, copy.deepcopy(exported[0]), [1] * 8)
    x = rows_of(9)
    result = model.fresh()["many"](x)
    gc.collect()
    assert torch.equal(torch.from_dlpack(result), copy.deepcopy(exported[0])(x))


def test_calls_are_replayed_only_if_asked(exported):
    def launches(**options):
        model, x = fusile.load(exported[1], **options), rows_of(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(12):
                model["one"](x)
            torch.cuda.synchronize()
        return sum("LaunchKernel" in event.name for event in profile.events())

    assert launches() > 2 * launches(cuda_graphs=True) > 0


def test_producer_model_and_consumer_may_each_have_a_stream(pair):
    model, module = pair
    producer, consumer, *own = (torch.cuda.Stream() for _ in range(4))
    inputs, results = [rows_of(40) for _ in range(8)], []
    torch.cuda.synchronize()
    for turn, x in enumerate(inputs):
        with torch.cuda.stream(own[0]):
            torch.cuda._sleep(LONG_CYCLES * (turn == 2))
        with torch.cuda.stream(producer):
            torch.cuda._sleep(LONG_CYCLES * (turn == 0))
            # The copy is dropped at once, and PyTorch would give its memory to the next.
            result = model.on_stream(own[turn % 2].cuda_stream)["many"](x.clone())
        with torch.cuda.stream(consumer):
            torch.cuda._sleep(LONG_CYCLES * (turn == 4))
            results.append(torch.from_dlpack(result).clone())
    torch.cuda.synchronize()
    assert all(torch.equal(result, module(x)) for result, x in zip(results, inputs, strict=True))


def test_a_call_does_not_wait_for_the_gpu(pair):
    model, _ = pair
    x = rows_of(40)
    for _ in range(4):
        call(model, x)
    torch.cuda._sleep(20 * LONG_CYCLES)
    call(model, x)
    assert not torch.cuda.current_stream().query()


def test_each_thread_has_a_state_and_a_stream_of_its_own(pair, exported):
    def work(_):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            converse(pair[0].fresh().on_stream(stream.cuda_stream), copy.deepcopy(exported[0]), [1] * 9 + [30] * 9)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(12)))) == 12


def test_threads_that_share_a_state_take_turns(pair):
    model, module = pair
    x = rows_of(1)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: call(model, x).tolist(), range(60)))
    assert sorted(results) == sorted(module(x).tolist() for _ in range(60))


def test_a_capture_of_the_callers_is_refused(pair):
    x = rows_of(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 0
        with pytest.raises(RuntimeError, match="cannot be captured"):
            pair[0].on_stream(torch.cuda.current_stream().cuda_stream)["one"](x)
