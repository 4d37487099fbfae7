"""Export a chat model to one file, for examples/cpp/chat.cpp.

    python export_chat.py chat.fusile [--int8]

Needs `transformers`, and downloads the model (270 MB) from huggingface.co on first use. The file has three programs.
`prefill` and `decode` take tokens, add them to one cache, and give the likeliest next one. `vocabulary` gives each
token's bytes.
"""

import argparse
import inspect
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache
from transformers.convert_slow_tokenizer import bytes_to_unicode

import fusile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Int8Linear(nn.Module):
    """A weight in bytes, with a scale for each row. Fusile expands it as it is read."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(weight.abs().amax(1) / 127)
        self.codes = nn.Buffer((weight.float() / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.codes.to(x.dtype)) * self.scale


class Int8Embedding(Int8Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.codes[x] * self.scale[x, None]


def quantise(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | nn.Embedding):
            kind = Int8Linear if isinstance(module, nn.Linear) else Int8Embedding
            model.set_submodule(name, kind(module.weight.detach()))


class Chat(nn.Module):
    """The cache's tensors are buffers, so that they become the exported model's state."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.context, config = model, context, model.config
        self.layers = nn.ModuleList(nn.Module() for _ in range(config.num_hidden_layers))
        for layer in self.layers:
            layer.keys = nn.Buffer(torch.zeros(1, config.num_key_value_heads, context, config.head_dim).bfloat16())
            layer.values = nn.Buffer(torch.zeros_like(layer.keys))
        self.length = nn.Buffer(torch.tensor(0))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        cache: Any = StaticCache(config=self.model.config, max_cache_len=self.context)
        for layer, own in zip(cache.layers, self.layers, strict=True):
            layer.keys, layer.values, layer.cumulative_length = own.keys, own.values, self.length.clone()
            layer.device, layer.is_initialized = tokens.device, True
        # Its name differs between releases of transformers.
        keyword = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        logits: torch.Tensor = self.model(tokens[None], logits_to_keep=1, **{keyword: cache}).logits
        self.length.add_(tokens.shape[0])
        return logits[0].argmax(-1)


class Vocabulary(nn.Module):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
        words = [
            [byte_of[letter] for letter in word] for word in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        ]
        self.letters = nn.Buffer(torch.tensor([*itertools.chain(*words)], dtype=torch.uint8))
        self.ends = nn.Buffer(torch.tensor([*map(len, words)]).cumsum(0))

    def forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.letters, self.ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--int8", action="store_true", help="store the weights in 8 bits, and not in bfloat16")
    parser.add_argument("--context", type=int, default=2048, help="the most tokens in a conversation")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    if arguments.int8:
        quantise(model)
    chat, length = Chat(model, arguments.context), torch.export.Dim.DYNAMIC(max=arguments.context)
    programs = {
        "prefill": torch.export.export(chat, (torch.arange(48),), dynamic_shapes=[{0: length}]),
        "decode": torch.export.export(chat, (torch.arange(1),)),
        "vocabulary": torch.export.export(Vocabulary(AutoTokenizer.from_pretrained(MODEL)), ()),
    }
    fusile.export(programs, arguments.path)


if __name__ == "__main__":
    main()
