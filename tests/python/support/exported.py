"""Exports a module or a function, and compares what the file computes with eager."""

import copy
from collections.abc import Mapping

import torch
from torch import nn
from torch.utils import _pytree as pytree

import fusile


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def as_module(function):
    return function if isinstance(function, nn.Module) else Function(function)


def tensors(results):
    """With PyTorch's tensors for DLPack's arrays."""
    return pytree.tree_map(lambda x: torch.from_dlpack(x) if hasattr(x, "__dlpack__") else x, results)


def export_and_load(folder, function, arguments, dynamic=None, **options):
    program = torch.export.export(as_module(function), tuple(arguments), dynamic_shapes=dynamic)
    fusile.export(program, folder / "model.fusile", **options)
    return fusile.load(folder / "model.fusile")


@torch.no_grad()
def assert_like_eager(model, function, *arguments, tolerance=None):
    """Compares the results, and the arguments after the call."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    actual, expected = tensors(model(*ours)), function(*theirs)
    expected = dict(expected) if isinstance(expected, Mapping) else expected
    torch.testing.assert_close((actual, ours), (expected, theirs), atol=tolerance, rtol=tolerance)
