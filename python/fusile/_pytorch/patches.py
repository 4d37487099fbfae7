"""Every change that Fusile makes to PyTorch's behaviour.

The patches are in place only while some thread needs them, and act only on that thread. So do the settings, but for
PyTorch 2.11, which has one set for the process.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
import torch._dynamo
from torch._decomp import decomposition_table
from torch._dynamo import eval_frame
from torch._functorch import config as autograd_config
from torch._functorch import partitioners
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._higher_order_ops import auto_functionalize
from torch._inductor import config as inductor_config
from torch._subclasses.functional_tensor import FunctionalTensorMode

from fusile._fusile import Recomputation, lowered_operators
from fusile._pytorch.frames import FrameLog
from fusile._pytorch.mutating_calls import describe_by_strides
from fusile._pytorch.tangents import layout_of_tangent
from fusile._pytorch.trace_cache import CachedTrace, current_trace
from fusile._pytorch.whole_operators import UPSAMPLING, in_layout_of_image, kernels_that_keep_operators_whole
from fusile._pytorch.writes import functionalise_exactly

aten = torch.ops.aten

_is_tracing = ContextVar("is_tracing", default=False)
_is_cutting = ContextVar("is_cutting", default=False)
# In place of Dynamo's record of the sizes that each frame has seen, which decides which ones become dynamic.
_sizes_seen: ContextVar[Any] = ContextVar("sizes_seen", default=None)
_frames: ContextVar[FrameLog | None] = ContextVar("frames", default=None)
_lock, _users, _undo = threading.Lock(), 0, contextlib.ExitStack()


class _Kernels(collections.UserDict[Any, Any]):
    """An operator's Python kernels, of which a tracing thread has its own."""

    def __init__(self, usual: dict[Any, Any], traced: dict[Any, Any]) -> None:
        self._both = usual, traced

    data = property(lambda self: self._both[_is_tracing.get()])


class _NoCache(dict[Any, Any]):
    def __setitem__(self, key: object, value: object) -> None:
        """The dispatcher's C++ would hand one thread's kernel to another."""


def _key_of_trace(usual: Any, module: object, *arguments: Any, **named: Any) -> object:
    trace = current_trace.get()
    return (trace.key, []) if trace and trace.module is module else usual(module, *arguments, **named)


def _for_own_key(usual: Any, own: Any) -> object:
    def choose(key: str, *arguments: Any, **named: Any) -> object:
        trace = current_trace.get()
        return own(trace, *arguments) if trace and trace.key == key else usual(key, *arguments, **named)

    return staticmethod(choose)


def _observed(usual: Any, observe: Any) -> object:
    def call(*arguments: Any, **named: Any) -> object:
        if (frames := _frames.get()) is None:
            return usual(*arguments, **named)
        with observe(frames, *arguments, **named):
            return usual(*arguments, **named)

    return call


def _install() -> None:
    def replace(owner: Any, name: str, value: object) -> None:
        _undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    def replace_entry(table: dict[Any, Any], key: object, value: object) -> None:
        _undo.callback(table.__setitem__, key, table[key])
        table[key] = value

    def when_tracing(usual: Any, instead: Any) -> Any:
        return lambda *args, **named: instead(usual, *args, **named) if _is_tracing.get() else usual(*args, **named)

    replace(
        FunctionalTensorMode,
        "__torch_dispatch__",
        when_tracing(FunctionalTensorMode.__torch_dispatch__, functionalise_exactly),
    )
    replace(
        MemoryFormatMeta, "from_tensor", staticmethod(when_tracing(MemoryFormatMeta.from_tensor, layout_of_tangent))
    )
    describe = auto_functionalize.write_view_information_to_args
    replace(auto_functionalize, describe.__name__, when_tracing(describe, describe_by_strides))
    classes = partitioners.get_default_op_list
    replace(partitioners, "get_default_op_list", lambda: _operator_classes(classes) if _is_cutting.get() else classes())
    shared_record = torch._dynamo.pgo.get_code_state
    replace(torch._dynamo.pgo, "get_code_state", lambda: shared_record() if (own := _sizes_seen.get()) is None else own)
    replace(autograd_cache, "autograd_cache_key", functools.partial(_key_of_trace, autograd_cache.autograd_cache_key))
    cache = autograd_cache.AOTAutogradCache
    replace(cache, "_lookup", _for_own_key(cache._lookup, lambda trace, *_: trace.look_up()))
    replace(cache, "save", _for_own_key(cache.save, lambda trace, entry, *_: trace.save(entry)))
    to_set = eval_frame._callback_from_stance
    replace(
        eval_frame,
        "_callback_from_stance",
        lambda own: to_set(frames.outermost(own) if (frames := _frames.get()) else own),
    )
    for owner, name, observe in FrameLog.HOOKS:
        replace(owner, name, _observed(getattr(owner, name), observe))
    for op, kernels in kernels_that_keep_operators_whole():
        op._dispatch_cache.clear()  # another thread may register a kernel meanwhile
        replace_entry(vars(op), "_dispatch_cache", _NoCache())
        replace_entry(vars(op), "py_kernels", _Kernels(op.py_kernels, kernels))  # assigning would copy it
    for key in decomposition_table.keys() & [packet.default for packet in UPSAMPLING]:
        replace_entry(decomposition_table, key, when_tracing(decomposition_table[key], in_layout_of_image))


@contextlib.contextmanager
def _patched(switch: ContextVar[Any], value: object) -> Iterator[None]:
    global _users
    token = switch.set(value)
    try:
        with _lock:
            if (_users := _users + 1) == 1:
                _install()
        yield
    finally:
        switch.reset(token)
        with _lock:
            if (_users := _users - 1) == 0:
                _undo.close()


def tracing_exactly(is_on: bool = True) -> contextlib.AbstractContextManager[None]:
    """Writes are traced as eager makes them, tangents lie as their outputs do, and some operators stay whole."""
    return _patched(_is_tracing, is_on)


def knowing_what_fuses() -> contextlib.AbstractContextManager[None]:
    """For Fusile's own calls of the partitioner. Given that, PyTorch's for a `scan` may save what it cannot return."""
    return _patched(_is_cutting, True)


@functools.cache
def _operator_classes(get_usual: Callable[[], Any]) -> Any:
    """The partitioner knows only the operators that Inductor decomposes others into."""
    usual, costs = get_usual(), {name.rpartition(".")[0]: cost for name, cost in lowered_operators().items()}
    packets = {getattr(aten, name): cost for name, cost in costs.items() if "." not in name and hasattr(aten, name)}
    return dataclasses.replace(
        usual,
        fusible_ops=usual.fusible_ops.union(op for op in packets if packets[op] != Recomputation.UNFUSED),
        recomputable_ops=usual.recomputable_ops.union(op for op in packets if packets[op] == Recomputation.CHEAP),
        view_ops=usual.view_ops.union([aten.transpose, aten._unsafe_view, aten.detach]),
    )


@contextlib.contextmanager
def settings_for_tracing(keeps_unused_draws: bool) -> Iterator[None]:
    # From this, Dynamo's optimiser for DDP learns that the result's first call gives fake tensors, and makes that call.
    torch._dynamo.utils.counters["aot_autograd"]["total"] += 1
    autocast = autograd_config.backward_pass_autocast
    with (
        # A draw moves the generator on, even if nothing reads it. Tracing asks Inductor whether that counts.
        # Only the second wrapper of a mutating operator can be undone, so that it works in place.
        inductor_config.patch(fallback_random=keeps_unused_draws, enable_auto_functionalized_v2=True),
        # PyTorch's manual has users call the backward outside autocast. Tracing would cast all its products.
        autograd_config.patch(backward_pass_autocast="off" if autocast == "same_as_forward" else autocast),
        # The search for common subexpressions imports all of Inductor, and has merged random draws.
        autograd_config.patch(cse=False),
    ):
        yield


@contextlib.contextmanager
def caching_as(trace: CachedTrace) -> Iterator[None]:
    """The entry holds the graphs themselves, and is made without waiting for a backward pass."""
    settings = autograd_config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True)
    with _patched(current_trace, trace), settings:
        yield


def take_donated_inputs() -> Sequence[int]:
    """The inputs of the backward that only it sees. Each call checks for `retain_graph`, which need not be refused."""
    context = torch._guards.TracingContext.try_get()
    if not context or not context.fw_metadata:
        return ()
    donated, context.fw_metadata.bw_donated_idxs = context.fw_metadata.bw_donated_idxs, []
    return donated or ()


class _InPlaceOfInductor(torch._TorchCompileInductorWrapper):
    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        return torch._TorchCompileWrapper("fusile", *arguments, **named)


def replace_inductor() -> contextlib.ExitStack:
    """Sends every later `torch.compile` that names Inductor, or no backend, to Fusile, on any thread.

    Closing the result undoes that, as does leaving a `with` block on it.
    """
    undo = contextlib.ExitStack()
    undo.callback(setattr, torch, "_TorchCompileInductorWrapper", torch._TorchCompileInductorWrapper)
    vars(torch)["_TorchCompileInductorWrapper"] = _InPlaceOfInductor
    if hasattr(torch.compiler, "set_default_backend"):
        undo.callback(torch.compiler.set_default_backend, torch.compiler.get_default_backend())
        torch.compiler.set_default_backend(None)
    return undo


@contextlib.contextmanager
def isolated_compilation(backend: object, frames: FrameLog) -> Iterator[None]:
    """Compilations by `backend` within neither depend on Dynamo's history nor become a part of it."""
    compiled: set[CodeType] = set()
    sizes_seen: dict[object, object] = collections.defaultdict(torch._dynamo.pgo.CodeState)
    try:
        with (
            _patched(_sizes_seen, sizes_seen),
            _patched(_frames, frames),
            torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: compiled.add(code)),
            torch._dynamo.config.patch(
                recompile_limit=2**30, accumulated_recompile_limit=2**30, caching_precompile=False
            ),
        ):
            yield
    finally:
        for code in compiled:
            entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
            own = [entry for entry in entries if getattr(entry.backend, "compiler_fn", None) is backend]
            # Entries cannot be removed one by one. One that is tied to another object is no recompilation.
            for entry in own:
                entry.guard_manager.id_matched_objs["<explain>"] = weakref.ref(backend)
            if own and len(own) == len(entries):
                torch._C._dynamo.eval_frame.reset_code(code)


@functools.cache
def listen_to_record_stream(listener: Callable[[torch.Tensor, torch.Stream], None]) -> object:
    """Has `listener` told of each call of `record_stream` from now on, on any thread."""

    def record_stream(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
        if type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter):
            listener(tensor, stream)
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        aten.record_stream.default.redispatch(keys & below, tensor, stream)

    # Every call passes this key, at which the operator has no kernel to replace.
    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", torch._dynamo.disable(record_stream), "BackendSelect", with_keyset=True)
    return library
