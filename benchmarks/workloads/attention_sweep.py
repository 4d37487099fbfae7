"""Attention at many sizes, to compare with `fusile+matmul=aten`. The format is that of kernels.py."""

import torch
import torch.nn.functional as F

from workloads.kernels import _rand


def _workload(form, batch, heads, shared, queries, keys, depth, train=False, dropout=0.0):
    def library(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, form == "causal", enable_gqa=shared > 1)

    if dropout:
        library.is_random = True

    def spelled(q, k, v, mask):
        k, v = (x.repeat_interleave(shared, 1) for x in (k, v))
        return (q @ k.mT * depth**-0.5 + mask).softmax(-1) @ v

    def make(device):
        shapes = (queries, heads), (keys, heads // shared), (keys, heads // shared)
        factors = [_rand(device, batch, *shape, depth).transpose(1, 2).requires_grad_(train) for shape in shapes]
        masks = {
            "plain": None,
            "causal": None,
            "padded": torch.arange(keys, device=device)
            < torch.linspace(keys / 4, keys, batch).view(-1, 1, 1, 1).to(device),
            "triangle": torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril(),
            "learnt": _rand(device, 1, heads, queries, keys).requires_grad_(train),
            "row": torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=device),
            "matrix": torch.ones(batch, 1, queries, keys, dtype=torch.bool, device=device),
            "bias": _rand(device, 1, heads, queries, keys),
            "spelled": _rand(device, batch, 1, 1, keys),
        }
        return spelled if form == "spelled" else library, (*factors, masks[form])

    return make


# Most masks hide no key, which is the worst case for a generated kernel.
_CASES = [
    *[(form, 32, 12, 1, 128, 128, 64) for form in ("row", "matrix", "spelled")],
    *[(form, 16, 12, 1, 512, 512, 64) for form in ("row", "matrix", "bias")],
    *[(form, 2, 32, 4, 2048, 2048, 128) for form in ("row", "matrix", "spelled")],
    *[(form, 64, 12, 1, 197, 197, 64) for form in ("bias", "spelled")],
    *[(form, 4, 8, 1, 1024, 1024, depth) for form in ("row", "spelled") for depth in (80, 256)],
    *[(form, 16, 12, 1, 512, 512, 64, True) for form in ("row", "matrix", "spelled")],
    *[(form, 2, 32, 4, 2048, 2048, 128, True) for form in ("matrix", "spelled")],
    ("spelled", 32, 12, 1, 128, 128, 64, True),
    ("learnt", 16, 12, 1, 512, 512, 64, True),
    ("learnt", 64, 12, 1, 208, 208, 64, True),
    ("learnt", 2, 16, 1, 2048, 2048, 128, True),
    *[(form, 32, 12, 1, 512, 512, 64, True, 0.1) for form in ("plain", "causal", "row", "padded", "learnt")],
    *[(form, 4, 16, 1, 2048, 2048, depth, True, 0.1) for form in ("causal", "row", "triangle") for depth in (64, 128)],
    ("spelled", 2, 1, 1, 4096, 4096, 512),
    ("spelled", 16, 8, 1, 4096, 77, 40),
    ("row", 1, 32, 4, 32, 8192, 128),
    ("plain", 1, 32, 4, 1, 32768, 128),
    ("plain", 64, 32, 4, 1, 1024, 128),
    ("plain", 256, 12, 1, 1, 256, 64),
    ("plain", 8, 32, 4, 8, 4096, 128),
]
globals().update({"_".join(map(str, case)).replace("True", "train"): _workload(*case) for case in _CASES})
