"""The suites that measure.py and check.py run.

They sit in a package because a top-level `kernels` module would shadow the one that `transformers` imports.
"""

import fnmatch
import importlib
import inspect

import torch


class AsModule(torch.nn.Module):
    """A workload's function, with the module that it calls, for an exporter."""

    def __init__(self, fn):
        super().__init__()
        self.fn = fn
        (self.model,) = (c.cell_contents for c in fn.__closure__ if isinstance(c.cell_contents, torch.nn.Module))

    def forward(self, *arguments):
        return self.fn(*arguments)


def select(suite, globs=("*",), device="cpu"):
    """The public functions of the module `suite` whose names match one of `globs`, by name."""
    module = importlib.import_module(f"{__name__}.{suite}")
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(value) and name[0] != "_" and any(fnmatch.fnmatch(name, glob) for glob in globs)
        if getattr(value, "device", device) == device
    }
