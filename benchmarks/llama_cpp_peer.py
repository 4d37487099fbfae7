#!/usr/bin/env python3
"""Decode with an exported SmolLM2-135M-Instruct, beside llama.cpp, with 16-bit and with 8-bit weights.

Both make 128 tokens from an empty cache, with a thread for each core. llama.cpp gets the same weights as float16, as
bfloat16 and as Q8_0. It needs `llama-bench` on the PATH.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
from transformers import AutoModelForCausalLM

import fusile
from decoding import MODEL

TOKENS = 128
THREADS = len(os.sched_getaffinity(0))
EXPORTER = Path(__file__).parents[1] / "examples" / "export_chat.py"


def write_gguf(model, kind, path):
    """Only for timing: it has no vocabulary, and the heads are not reordered for llama.cpp's rotary embedding."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        own = kind if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        elements = gguf.quantize(weight.detach().float().numpy(), own)
        writer.add_tensor(names.get_name(name, [".weight"]), elements, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rate_of_peer(path):
    command = ["llama-bench", "-m", path, "-p", "0", "-n", TOKENS, "-t", THREADS, "-r", 1, "-fa", "0,1", "-o", "json"]
    return max(
        run["avg_ts"] for run in json.loads(subprocess.check_output([*map(str, command)], stderr=subprocess.DEVNULL))
    )


def rate_of_fusile(path):
    model = fusile.load(path)
    decode = model["decode"]
    token = decode(np.array([1]))
    model.reset()
    start = time.perf_counter()
    for _ in range(TOKENS):
        token = decode(token)
    return TOKENS / (time.perf_counter() - start)


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    model, sides = AutoModelForCausalLM.from_pretrained(MODEL), {}
    with tempfile.TemporaryDirectory() as folder:
        for kind, flags in (("bfloat16", []), ("int8", ["--int8"])):
            subprocess.check_call([sys.executable, EXPORTER, path := f"{folder}/{kind}.fusile", *flags])
            sides[f"fusile {kind}"] = rate_of_fusile, path
        for kind in ("F16", "BF16", "Q8_0"):
            write_gguf(model, gguf.GGMLQuantizationType[kind], path := f"{folder}/{kind}.gguf")
            sides[f"llama.cpp {kind}"] = rate_of_peer, path
        rounds = [{side: rate_of(path) for side, (rate_of, path) in sides.items()} for _ in range(5)]
    for side in sides:
        print(f"{side:18}{statistics.median(each[side] for each in rounds):8.1f} tokens a second")


if __name__ == "__main__":
    main()
