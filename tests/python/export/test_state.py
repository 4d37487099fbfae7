"""Programs that share weights, and buffers that they write to."""

import copy
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fusile
import processes
from exported import assert_like_eager, export_and_load, tensors

WIDTH = 256


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(40, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.register_buffer("cache", torch.zeros(2, 1, 4, 600, WIDTH // 4), persistent=False)
        self.register_buffer("length", torch.tensor(3))

    def forward(self, tokens):
        positions = self.length + torch.arange(tokens.shape[0])
        q, *pair = self.mix(self.embed(tokens)).unflatten(1, (3, 1, 4, -1)).movedim(0, 3)
        self.cache.index_copy_(3, positions, torch.stack(pair))
        self.length += tokens.shape[0]
        return F.scaled_dot_product_attention(q, *self.cache, torch.arange(600) <= positions[:, None])[0, :, -1]


def programs(prefill, decode):
    return {
        "prefill": torch.export.export(prefill, (torch.arange(40),), dynamic_shapes=[{0: Dim("length", max=500)}]),
        "decode": torch.export.export(decode, (torch.arange(1),)),
    }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    module, path = Decoder(), tmp_path_factory.mktemp("state") / "model.fusile"
    fusile.export(programs(module, module), path)
    assert module.length == 3
    return module, path


def converse(model, module, seed):
    module, generator = copy.deepcopy(module), torch.Generator().manual_seed(seed)
    for length in (17, 1, 1, 50, 1):
        tokens = torch.randint(40, [length], generator=generator)
        assert_like_eager(model["prefill" if length > 1 else "decode"], module, tokens)


def test_prefill_and_decode_share_one_cache_until_it_is_reset(exported):
    module, path = exported
    model = fusile.load(path)
    assert model.programs == ["prefill", "decode"]
    converse(model, module, 0)
    model.reset()
    converse(model, module, 1)
    with pytest.raises(TypeError, match="several programs"):
        model(torch.arange(1))
    with pytest.raises(KeyError, match="no program 'encode'"):
        model["encode"]


def test_the_file_holds_each_weight_once_and_no_zeros(exported):
    module, path = exported
    weights = sum(each.nbytes for each in module.parameters())
    assert weights < zipfile.ZipFile(path).getinfo("weights.safetensors").file_size < weights + 2000


def test_each_thread_has_a_state_of_its_own(exported):
    module, path = exported
    model = fusile.load(path)
    model["decode"](torch.arange(1))
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(lambda seed: converse(model.fresh(), module, seed), range(12)))) == 12


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(50_000, dtype=torch.int64))

    def forward(self):
        return self.counts.add_(1)


def test_calls_that_share_a_state_take_turns(tmp_path):
    model = export_and_load(tmp_path, Counter(), [])
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda _: tensors(model()).unique().item(), range(200))
    assert sorted(counts) == list(range(1, 201))


def test_a_child_that_is_forked_during_a_call_does_not_hang(tmp_path):
    export_and_load(tmp_path, Counter(), [])
    source = """
        import fusile, numpy, os, signal, sys, threading
        model = fusile.load(sys.argv[1])
        for _ in range(2):
            threading.Thread(target=lambda: any(model() is None for _ in iter(int, 1)), daemon=True).start()
        for _ in range(20):
            if os.fork() == 0:
                signal.alarm(20)
                try:
                    counts = model()
                except RuntimeError as error:
                    counts = "forked during a call" in str(error) and model.fresh()()
                os._exit(len(numpy.unique(numpy.from_dlpack(counts))) - 1)
            print(os.wait()[1], flush=True)
        os._exit(0)
    """
    assert processes.run(source, tmp_path / "model.fusile").split() == ["0"] * 20


def test_two_buffers_of_one_name_are_refused(tmp_path):
    with pytest.raises(ValueError, match="'cache' is written to, but 'decode' has one of its own"):
        fusile.export(programs(Decoder(), Decoder()), tmp_path / "model")


def test_a_buffer_under_two_names_is_one_but_a_part_of_it_is_refused(tmp_path):
    class Aliased(Counter):
        def __init__(self, view):
            super().__init__()
            self.register_buffer("other", view(self.counts))

        def forward(self):
            return self.counts.add_(1).sum() + self.other.sum()

    module = Aliased(lambda counts: counts)
    model = export_and_load(tmp_path, module, [])
    assert [tensors(model()).item() for _ in range(2)] == [100_000, 200_000]
    with pytest.raises(ValueError, match="'counts' is written to, so it must not overlap 'other'"):
        export_and_load(tmp_path, Aliased(lambda counts: counts[5:]), [])
