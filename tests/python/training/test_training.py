"""Training loops, compiled and in eager."""

import copy
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from eager import compile_whole
from hub import download


class Cube(torch.autograd.Function):
    """Its gradient is not the true one, to show that it is the one used."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


class Network(nn.Module):
    """It is smooth, since one rounding that flips a ReLU or a maximum would swamp all others."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.AvgPool2d(2))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(36, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 5))

    def forward(self, images, labels):
        scores = checkpoint(self.head, Cube.apply(self.features(images) / 4), use_reentrant=False)
        return F.cross_entropy(scores, labels)


def train(model, run, device, dtype):
    """Takes three steps of two batches each, and gives the losses and the model's state."""
    torch.manual_seed(1)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler(device, init_scale=256, enabled=dtype == torch.float16)
    losses = []
    for _ in range(3):
        for images in torch.randn(2, 8, 3, 8, 8, device=device):
            with torch.autocast(device, dtype, enabled=dtype is not None):
                losses.append(run(images, torch.randint(5, [8], device=device)))
            scaler.scale(losses[-1]).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
    return torch.cat([x.detach().flatten().float() for x in [*losses, *model.state_dict().values()]])


def test_accumulation_checkpoints_custom_gradients_and_statistics(device):
    eager = Network().to(device)
    ours = copy.deepcopy(eager)
    torch.testing.assert_close(train(ours, compile_whole(ours), device, None), train(eager, eager, device, None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_strays_from_float32_no_further_than_in_eager(dtype, device):
    exact = Network().to(device)
    ours, eager = copy.deepcopy(exact), copy.deepcopy(exact)
    truth = train(exact, exact, device, None)
    errors = [
        (train(model, run, device, dtype) - truth).norm()
        for model, run in [(ours, compile_whole(ours)), (eager, eager)]
    ]
    assert 0 < errors[0] < 2 * errors[1]


def test_the_scaler_sees_an_overflow(device):
    layer = nn.Linear(4, 4, device=device)
    before = layer.weight.clone()
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20)
    with torch.autocast(device, torch.float16):
        loss = compile_whole(lambda x: layer(x).tanh().float().sum())(torch.ones(2, 4, device=device))
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1))
    scaler.update()
    assert (scaler.get_scale(), torch.equal(layer.weight, before)) == (2.0**19, True)


def saved_by(fn, *leaves):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        fn(*leaves)
    return saved


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.mish(F.hardswish(F.silu(x))).sin(),
        lambda x: F.leaky_relu(F.elu(x) * 2).softmax(-1).tanh().sum(),
        lambda x: F.log_softmax(x.double(), -1).mean(),
    ],
)
def test_cheap_values_are_computed_again_rather_than_saved(fn, device):
    x = torch.randn(64, 64, device=device, requires_grad=True)
    assert sum(tensor.nbytes for tensor in saved_by(compile_whole(fn), x)) == x.nbytes


def test_dropout_saves_only_its_mask(device):
    x = torch.randn(64, 64, device=device, requires_grad=True)
    assert [tensor.dtype for tensor in saved_by(compile_whole(F.dropout), x)] == [torch.bool]


observers = []


@torch.library.custom_op("fusile_tests::observe", mutates_args=())
def observe(x: torch.Tensor) -> torch.Tensor:
    for observer in observers:
        observer()
    return x.clone()


observe.register_fake(torch.empty_like)
observe.register_autograd(lambda _, gradient: observe(gradient))


def test_a_saved_tensor_is_freed_at_its_last_use(device):
    def fn(x, weight):
        return ((observe(x) @ weight).tanh() @ weight).sum()

    leaves = [torch.randn(size, 8, device=device, requires_grad=True) for size in (5, 8)]
    loss = compile_whole(fn, options={"matmul": "aten"})(*leaves)
    storages = [weakref.ref(x.untyped_storage()) for x in loss.grad_fn.saved_tensors if x.numel() == 40]
    alive = []
    observers.append(lambda: alive.append(sum(storage() is not None for storage in storages)))
    try:
        loss.backward()
    finally:
        observers.clear()
    assert (len(storages), alive) == (2, [0])


def test_fine_tuning_follows_eagers_loss_curve():
    download("distilbert/distilgpt2")

    def losses(*arguments):
        script = Path(__file__).parents[3] / "examples" / "train.py"
        lines = subprocess.check_output([sys.executable, script, *arguments], text=True).splitlines()
        return torch.tensor([float(line.split()[-1]) for line in lines])

    ours, eager = losses("--eager-random"), losses("--backend", "eager")
    assert len(eager) == 30
    assert eager[-4:].mean() < eager[:4].mean() / 2
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=0)
