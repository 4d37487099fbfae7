"""Compile a GPT-2-sized transformer and a few fusion-bound functions, and compare each with eager PyTorch."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
BATCH = 16 if DEVICE == "cuda" else 1
WIDTH, HEADS, LAYERS, VOCABULARY, CONTEXT = 768, 12, 12, 50257, 1024

Function = Callable[..., Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(self.attention_norm(x)).unflatten(2, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.feed_forward(x)
        return output


class Transformer(nn.Module):
    """The smallest GPT-2's shape, 124 million parameters, with random weights."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.words) + self.positions[: tokens.shape[1]]
        return F.linear(self.layers(x), self.words)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return (scores * 0.125).masked_fill(mask, -torch.inf).softmax(-1)


def residual_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + residual, weight.shape, weight, bias)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def workloads() -> Iterator[tuple[str, Function, tuple[Tensor, ...]]]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, device=DEVICE, dtype=DTYPE)

    x, residual = randn(BATCH, 4096, 1024), randn(BATCH, 4096, 1024)
    weight, bias = randn(1024), randn(1024)
    future = torch.ones(512, 512, dtype=torch.bool, device=DEVICE).triu(1)
    tokens = torch.randint(VOCABULARY, (BATCH, 128), device=DEVICE)
    yield "bias + GELU", bias_gelu, (x, bias)
    yield "masked softmax", masked_softmax, (randn(BATCH, HEADS, 512, 512), future)
    yield "residual + layer norm", residual_layer_norm, (x, residual, weight, bias)
    yield "RMS norm", rms_norm, (x, weight)
    yield "GPT-2-sized transformer", Transformer().to(DEVICE, DTYPE), (tokens,)


def seconds(function: Function, args: tuple[Tensor, ...], calls: int = 1) -> float:
    """The wall time of one call, as the mean of `calls` in a row."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*args)
    synchronize()
    return (time.perf_counter() - start) / calls


def compare(name: str, eager: Function, args: tuple[Tensor, ...]) -> None:
    compiled = torch.compile(eager, backend="fusile", fullgraph=True)
    compile_time = seconds(compiled, args)
    error = (compiled(*args).float() - eager(*args).float()).abs().max().item()

    # The two take turns, so that whatever else the machine is doing slows both alike.
    calls = max(1, int(0.05 / seconds(eager, args)))
    rounds = [(seconds(eager, args, calls), seconds(compiled, args, calls)) for _ in range(7)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:24}{compile_time:10.2f}{before * 1e3:10.3f}{after * 1e3:11.3f}{before / after:9.2f}x{error:15.1e}")


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    # Loading PyTorch's tracer is paid once in a process, and is no part of any one compile.
    torch.compile(lambda x: x + 1, backend="fusile")(torch.ones(8, device=DEVICE))

    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"PyTorch {torch.__version__}, {machine}, {DTYPE}. Compile time is the first call, tracing included.\n")
    print(f"{'':24}{'compile s':>10}{'eager ms':>10}{'Fusile ms':>11}{'speed-up':>10}{'largest error':>15}")
    for workload in workloads():
        compare(*workload)


if __name__ == "__main__":
    main()
