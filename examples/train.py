"""Fine-tune a pretrained language model, with its forward, backward and optimiser step compiled by Fusile.

    python train.py
    torchrun --standalone --nproc-per-node 2 train.py

Needs `transformers`, and downloads the model (350 MB) from huggingface.co on first use. The text is Python's licence.
With `--backend eager` and with `--eager-random`, the two runs draw the same dropout masks and can be compared.
"""

import argparse
import os
import sysconfig
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
BATCH = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=32, help="the tokens of each sequence")
    parser.add_argument("--layers", type=int, default=6, help="keep only so many of the model's layers")
    parser.add_argument("--backend", choices=["fusile", "eager"], default="fusile")
    parser.add_argument("--eager-random", action="store_true", help="draw exactly the numbers that eager does")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))

    text = (Path(sysconfig.get_path("stdlib")) / "LICENSE.txt").read_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), verbose=False).input_ids)
    places = torch.arange(4 * ranks * BATCH * arguments.length) % len(tokens)
    batches = tokens[places].view(4, ranks, BATCH, -1)[:, rank].to(arguments.device)

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    del model.transformer.h[arguments.layers :]
    model.to(arguments.device).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5)
    if ranks > 1:
        dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
        model = DistributedDataParallel(model)

    def loss_of(batch: torch.Tensor) -> Any:
        """Since it does not return the logits, large ones are never held whole."""
        return model(batch, labels=batch).loss

    forward, update = loss_of, optimiser.step
    if arguments.backend == "fusile":
        forward = torch.compile(loss_of, backend="fusile", options={"eager_random": arguments.eager_random})
        update = torch.compile(update, backend="fusile")

    torch.manual_seed(rank)
    for step in range(arguments.steps):
        batch = batches[step % len(batches)].clone()
        loss = forward(batch)
        loss.backward()
        update()
        optimiser.zero_grad()
        if rank == 0:
            print(f"step {step:3}  loss {loss.item():.6f}")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
