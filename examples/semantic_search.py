"""Rank sentences by their meaning with a pretrained encoder, compiled by Fusile.

Needs `transformers`, and downloads the model (90 MB) from huggingface.co on first use.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Knead the dough for ten minutes, then leave it to rise somewhere warm.",
    "The night train to Vienna leaves from platform four.",
    "Merging loops keeps intermediate values out of memory, so the code runs quicker.",
    "Otters hold hands while they sleep so that they do not drift apart.",
    "The central bank left interest rates unchanged.",
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How does a compiler make programs faster?")
    query = parser.parse_args().query

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(MODEL).to(device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer([query, *SENTENCES], padding=True, truncation=True, return_tensors="pt").to(device)

    def similarities(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The cosine between the first text's embedding and each other's."""
        tokens = model(input_ids, attention_mask).last_hidden_state
        embeddings = F.normalize((tokens * attention_mask[..., None]).sum(1))
        return embeddings[1:] @ embeddings[0]

    compiled = torch.compile(similarities, backend="fusile", fullgraph=True)
    scores = compiled(batch.input_ids, batch.attention_mask)

    for score, sentence in sorted(zip(scores.tolist(), SENTENCES, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")
    error = (scores - similarities(batch.input_ids, batch.attention_mask)).abs().max().item()
    print(f"Largest difference from eager: {error:.1e}")


if __name__ == "__main__":
    main()
