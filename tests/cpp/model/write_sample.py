"""Writes the models that model_test.cpp runs. Use it for a new version of the format, and keep the older files.

Its arguments are the file, and "cpu" or "cuda".
"""

import sys

import torch

import fusile


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter((torch.arange(32 * 48.0) * 7 % 5 - 2).view(32, 48))
        self.register_buffer("total", torch.ones(48))

    def forward(self, x=None):
        if x is None:
            return self.total
        y = (x @ self.weight).relu()
        self.total += y.sum(0)
        return y


device = sys.argv[2]
layer, rows = Layer().to(device), torch.export.Dim("rows", max=1000)
programs = {
    "add": torch.export.export(layer, (torch.ones(64, 32, device=device),), dynamic_shapes=[{0: rows}]),
    "total": torch.export.export(layer, ()),
}
fusile.export(programs, sys.argv[1], targets=["avx512", "avx2", "neon"] if device == "cpu" else ["sm_90", "sm_80"])
