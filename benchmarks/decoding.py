#!/usr/bin/env python3
"""Decode token by token with a pretrained language model and a static cache, and report tokens a second.

It downloads the model (270 MB) from huggingface.co on first use. Every backend is fed the tokens that eager chose, and
the last column says how often it would have chosen the same.
"""

import argparse
import inspect
import statistics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, StaticCache

from measure import compiled, level_the_cpu_field, seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A compiler that fuses loops makes programs faster because"
SHAPES = LlamaConfig(
    vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9,
    num_key_value_heads=3, tie_word_embeddings=True,
)  # fmt: skip


class Decoder:
    def __init__(self, model, prompt, backend, tokens):
        self.model, self.prompt, self.tokens = model, prompt, tokens
        self.cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + tokens)
        # Its name differs between releases of transformers.
        self.keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.step = compiled(self.choose, backend)

    def choose(self, tokens):
        return self.model(tokens, use_cache=True, **{self.keyword: self.cache}).logits[:, -1:].argmax(-1)

    def decode(self, forced=None):
        """The seconds after the prompt, and the tokens that it chose."""
        self.cache.reset()
        chosen = [self.choose(self.prompt)]

        def go_on():
            for position in range(self.tokens):
                chosen.append(self.step((forced or chosen)[position]).clone())

        return seconds(go_on, self.prompt.device.type), chosen


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["fusile", "inductor"], metavar="BACKEND")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--random", action="store_true", help="random weights of the same shapes, and no download")
    options = parser.parse_args()
    if options.device == "cpu":
        level_the_cpu_field(options.backends)

    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    if options.random:
        model, prompt = AutoModelForCausalLM.from_config(SHAPES, dtype=dtype).eval(), torch.arange(10)[None]
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids
    model, prompt = model.to(options.device), prompt.to(options.device)
    decoders = {backend: Decoder(model, prompt, backend, options.tokens) for backend in ["eager", *options.backends]}
    _, expected = decoders["eager"].decode()
    first = {backend: decoder.decode(expected) for backend, decoder in decoders.items()}
    rounds = [{backend: decoder.decode(expected)[0] for backend, decoder in decoders.items()} for _ in range(5)]

    print(f"{'':24}{'tokens/s':>10}{'first run, s':>14}{'as eager':>10}")
    for backend, (first_seconds, chosen) in first.items():
        rate = options.tokens / statistics.median(each[backend] for each in rounds)
        agreed = statistics.fmean(map(torch.equal, chosen, expected))
        print(f"{backend:24}{rate:10.1f}{first_seconds:14.1f}{agreed:10.0%}")


if __name__ == "__main__":
    main()
