"""Keeps what AOTAutograd has traced, so that another process need not.

An entry is AOTAutograd's own, with a `SavedGraph` for each compiled graph. But the key is Fusile's, and so is the
folder: PyTorch's key names no backend, and it unpickles whatever lies in its folder.
"""

import contextlib
import functools
import logging
import os
import pickle
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.precompile_context import PrecompileContext
from torch._functorch._aot_autograd.aot_autograd_result import BundledAOTAutogradCacheArtifact
from torch._functorch._aot_autograd.autograd_cache import (
    AOTAutogradCache,
    AOTAutogradCacheArtifact,
    should_use_local_autograd_cache,
)
from torch._inductor.codecache import sha256_hash
from torch.compiler._cache import CacheArtifactManager

from fusile._fusile import find_cached, is_cache_on, store_cached
from fusile._pytorch import Run
from fusile._pytorch.saved_graph import SavedGraph, pickled
from fusile._pytorch.tensors import storage_of, with_real_tensors

log = logging.getLogger("fusile")


def keeps_traces() -> bool:
    return should_use_local_autograd_cache() and (is_cache_on() or torch._dynamo.config.caching_precompile)


class Key(NamedTuple):
    installation: str
    graph: str


class CachedTrace:
    """The entry for one of Dynamo's graphs. AOTAutograd calls `look_up` and `save` in place of its own cache's.

    Without a key, the entry is only made, as `aot_compile` needs. `compile_graph` takes an ATen graph and its role.
    """

    def __init__(self, module: object, key: Key | None, compile_graph: Callable[[fx.GraphModule, Any], Run]) -> None:
        self.module, self.compile_graph, self._key = module, compile_graph, key
        self.key = "".join(("fusile", *(key or ())))
        self._backend_id = getattr(module, "_backend_id", None)
        self._earlier_guards = len(_guards()) if key else 0
        self._entry: Any = None
        self._obstacle = ""

    def look_up(self) -> tuple[object, bytes] | None:
        for content in self._contents() if self._key else ():
            try:
                # Unpickling the body of a branch traces its code with proxies.
                with with_real_tensors(), torch._C._EnableTorchFunction():
                    entry = pickle.loads(content)
            except Exception as error:  # it may hold a tensor on a GPU that this process lacks
                log.info("a cached trace is not used, since %s", error)
                continue
            self._publish(entry, content)
            return entry, content
        return None

    def compile_and_keep(self, graph: fx.GraphModule, role: object) -> Run:
        assert self._key is not None
        run, content = self.compile_graph(graph, role), b""
        try:
            content = pickled(graph)
        except Exception as error:
            self._obstacle = str(error)
        return SavedGraph(content, run, functools.partial(_Compiler(self._key.installation), role=role))

    def save(self, entry: Any) -> None:
        entry.pre_save()
        self._entry = entry

    def store(self, examples: Sequence[object], writes: bool) -> None:
        """Once tracing is over. It may have added guards that an entry cannot hold: any but those on integers."""
        integers = {each.node._expr for each in examples if isinstance(each, torch.SymInt)}
        storages = [storage_of(each) for each in examples if isinstance(each, torch.Tensor)]
        if writes and len(set(storages)) < len(storages):
            self._obstacle = "it writes, and its inputs share memory"
        if not all(guard.expr.free_symbols <= integers for guard in _guards()[self._earlier_guards :]):
            self._obstacle = "it depends on the value of a float"
        entry, self._entry = self._entry, None
        try:
            with with_real_tensors():
                content = pickle.dumps(entry)
        except Exception as error:
            self._obstacle = str(error)
        if self._obstacle:
            log.info("a trace is not cached, since %s", self._obstacle)
        elif entry is not None:
            store_cached(self.key, content)
            self._publish(entry, content)

    def _publish(self, entry: object, content: bytes) -> None:
        """To `save_cache_artifacts`, and to `caching_precompile`."""
        CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), self.key, content + self.key.encode())
        if torch._dynamo.config.caching_precompile and self._backend_id is not None:
            PrecompileContext.record_artifact(BundledAOTAutogradCacheArtifact(self._backend_id, entry))

    def _contents(self) -> Iterator[bytes]:
        if (content := find_cached(self.key)) is not None:
            yield content
        # `load_cache_artifacts` writes here, and names each file by its checksum.
        for path in Path(AOTAutogradCache._get_tmp_dir_for_key(self.key)).glob("*"):
            content = _read_if_own(path)
            if sha256_hash(content) == path.name and content.endswith(self.key.encode()):
                yield content.removesuffix(self.key.encode())


def _read_if_own(path: Path) -> bytes:
    """Nothing if another user could have written it."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        is_own = status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if is_own and stat.S_ISREG(status.st_mode):
            return file.read()
    return b""


current_trace: ContextVar[CachedTrace | None] = ContextVar("current_trace", default=None)


def _guards() -> list[Any]:
    context: Any = torch._guards.TracingContext.get()
    return list(context.fake_mode.shape_env.guards)


class _Compiler:
    """In an entry, it stands for whichever backend and options load that."""

    def __init__(self, installation: str) -> None:
        self._installation = installation

    def __call__(self, graph: fx.GraphModule, role: object) -> Run:
        return self._find()(graph, role)

    def __deepcopy__(self, _: object) -> "_Compiler":
        return self

    def __setstate__(self, state: dict[str, str]) -> None:
        """`caching_precompile` finds an entry by a function's name alone. An error in unpickling makes that a miss."""
        vars(self).update(state)
        self._find()

    def _find(self) -> Callable[[fx.GraphModule, Any], Run]:
        if trace := current_trace.get():
            return trace.compile_graph
        frame: Any = sys._getframe()
        while frame is not None and not (frame.f_code.co_name == "compile" and frame.f_globals is vars(torch)):
            frame = frame.f_back
        wrapper = frame and frame.f_locals["backend"]
        ask = getattr(getattr(wrapper, "compiler_fn", None), "compiler_for_precompiled", None)
        compile_graph: Callable[[fx.GraphModule, Any], Run] | None = ask and ask(self._installation, **wrapper.kwargs)
        if compile_graph is None:
            raise RuntimeError("Fusile precompiled this function with other options, settings or versions.")
        return compile_graph
