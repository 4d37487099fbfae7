"""Lets `torch.compile(...).aot_compile` save a compiled function, so that another process need not trace it."""

# mypy: allow-untyped-calls, disable-error-code="attr-defined"

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._functorch import config as autograd_config

Run = Callable[[list[Any]], object]


def is_saving() -> bool:
    return bool(autograd_config.force_autograd_cache and autograd_config.bundled_autograd_cache)


@contextlib.contextmanager
def sharing_no_cache_entry() -> Iterator[None]:
    """Saving goes through AOTAutograd's cache, whose keys name neither the backend nor its options."""
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex) if is_saving() else contextlib.nullcontext():
        yield


def for_dynamo(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch 2.11 saves only what is of this class, and wraps only its own backends' results in it."""
    return BundledAOTAutogradSerializableCallable(compiled) if is_saving() else compiled


def saveable(module: fx.GraphModule, run: Run, recompile: Callable[[fx.GraphModule], Run]) -> Run:
    from fusile._pytorch.saved_graph import SavedGraph

    return SavedGraph(module, run, recompile)
