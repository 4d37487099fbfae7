"""Dynamo's caches."""

# mypy: allow-untyped-calls, disable-error-code="attr-defined"

import collections
import contextlib
import weakref
from collections.abc import Iterator
from types import CodeType
from unittest import mock

import torch
import torch._dynamo


@contextlib.contextmanager
def isolated_compilation(backend: object) -> Iterator[None]:
    """Compilations by `backend` within neither depend on Dynamo's history nor become a part of it."""
    compiled: set[CodeType] = set()
    no_limit = 2**30
    # The sizes that each frame has seen decide which ones become dynamic.
    sizes_seen: dict[object, object] = collections.defaultdict(torch._dynamo.pgo.CodeState)
    try:
        with (
            torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: compiled.add(code)),
            mock.patch.object(torch._dynamo.pgo, "_CODE_STATE", sizes_seen),
            torch._dynamo.config.patch(recompile_limit=no_limit, accumulated_recompile_limit=no_limit),
        ):
            yield
    finally:
        for code in compiled:
            _forget(code, backend)


def _forget(code: CodeType, backend: object) -> None:
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
    own = [entry for entry in entries if getattr(entry.backend, "compiler_fn", None) is backend]
    if len(own) == len(entries):
        torch._C._dynamo.eval_frame.reset_code(code)
        return
    # Entries cannot be removed one by one. One that is tied to another object does not count as a recompilation.
    for entry in own:
        entry.guard_manager.id_matched_objs["<explain>"] = weakref.ref(backend)
