"""Language models with random weights: one step of decoding, and one of training. The format is that of kernels.py.

A `decode_*` step has 512 tokens in a static cache of 2,048, and `fn.bytes` counts the weights that it must read. On
a GPU, compare under `reduce-overhead`.
"""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from workloads.kernels import _dtype, _rand
from workloads.products import GatedBlock, Int4Linear, Int8Linear, _module, _pick, _plain


def _rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


class Layer(nn.Module):
    def __init__(self, batch, width, inner, heads, kv_heads, linear):
        super().__init__()
        self.depth = depth = width // heads
        self.norm, self.mlp = nn.RMSNorm(width, 1e-5), GatedBlock(width, inner, linear)
        self.q, self.k, self.v = (linear(width, count * depth) for count in (heads, kv_heads, kv_heads))
        self.out = linear(width, width)
        self.register_buffer("keys", torch.randn(batch, kv_heads, 2048, depth))
        self.register_buffer("values", torch.randn(batch, kv_heads, 2048, depth))

    def forward(self, x, position, cos, sin, mask):
        h = self.norm(x)
        q, k, v = (p(h).unflatten(-1, (-1, self.depth)).transpose(1, 2) for p in (self.q, self.k, self.v))
        self.keys.index_copy_(2, position, _rotate(k, cos, sin))
        self.values.index_copy_(2, position, v)
        h = F.scaled_dot_product_attention(_rotate(q, cos, sin), self.keys, self.values, mask, enable_gqa=True)
        return self.mlp(x + self.out(h.transpose(1, 2).flatten(2)))


class Decoder(nn.Module):
    def __init__(self, batch, layers, width, inner, heads, kv_heads, words, linear):
        super().__init__()
        self.layers = nn.ModuleList(Layer(batch, width, inner, heads, kv_heads, linear) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width, 1e-5), linear(width, words)
        angles = torch.outer(torch.arange(2048.0), 1e4 ** -torch.linspace(0, 1, width // heads // 2)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x, position):
        mask = torch.arange(2048, device=x.device) <= position[:, None]
        for layer in self.layers:
            x = layer(x, position, self.cos[position], self.sin[position], mask)
        return self.head(self.norm(x))


def _decode(device, batch, linear):
    """Llama 3.2 1B's shapes on a GPU. On a CPU, 12 layers of a model of about 0.6B."""
    shape = _pick(device, (16, 2048, 8192, 32, 8, 128256), (12, 1024, 3072, 16, 8, 49152))
    x, position = _rand(device, batch, 1, shape[1]), torch.tensor([512], device=device)
    fn, args = _module(device, lambda: Decoder(batch, *shape, linear), x, position)
    unread_cache = shape[0] * 2 * batch * shape[4] * (2048 - 513) * shape[1] // shape[3] * x.element_size()
    fn.bytes -= unread_cache
    return fn, args


def decode_one(device):
    return _decode(device, 1, _plain)


def decode_batch_16(device):
    return _decode(device, 16, _plain)


def decode_int8(device):
    return _decode(device, 1, Int8Linear)


def decode_int4(device):
    return _decode(device, 1, Int4Linear)


def _train(device, kind, config):
    with torch.device(device):
        model = kind(config).to(_dtype(device))
    tokens = torch.randint(config.vocab_size, _pick(device, (4, 2048), (1, 256)), device=device)

    def fn(tokens):
        return model(input_ids=tokens, labels=tokens).loss.to(_dtype(device))

    fn.parameters, fn.bytes = list(model.parameters()), 0
    return fn, (tokens,)


def _sizes(device):
    width, words = _pick(device, (1024, 151936), (512, 32000))
    return {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 128,
        "head_dim": 64,
        "vocab_size": words,
        "use_cache": False,
    }


def train_qwen3(device):
    return _train(device, hf.Qwen3ForCausalLM, hf.Qwen3Config(**_sizes(device)))


def train_gemma2(device):
    """Its capped scores rule out the library's attention."""
    config = hf.Gemma2Config(**_sizes(device), sliding_window=512, attn_implementation="eager")
    return _train(device, hf.Gemma2ForCausalLM, config)
