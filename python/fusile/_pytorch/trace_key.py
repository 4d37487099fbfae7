"""All that AOTAutograd's trace of one of Dynamo's graphs depends on, as a fingerprint.

A graph has none if tracing would run code that is neither PyTorch's nor Fusile's, such as a custom operator's fake
implementation or a tensor subclass. Any function that such code calls could have changed.
"""

import functools
import hashlib
import inspect
import itertools
import os
import re
import struct
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._functorch import config as autograd_config
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx.experimental import _config as shape_config
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fusile import _fusile
from fusile._pytorch.tensors import storage_of

_PACKAGES = ("torch", "fusile", "einops", "_operator", "math", "builtins")
# Their functions reach objects and processes that no graph shows.
_STATEFUL = ("torch._dynamo", "torch.distributed")
# Their graphs are all that they run.
_HIGHER_ORDER = (
    "associative_scan autograd_function_apply cond invoke_subgraph map_impl scan tag_activation_checkpoint while_loop"
)
_OWN_HOMES = ("torch", "builtins", "types", "typing", "typing_extensions")
_TRACED_KERNELS = re.compile(r"/(Auto|Composite|ADInplaceOrView|Functionalize|$)")
_VARIABLES = re.compile("(TORCH|PYTORCH|ATEN)_(?!LOGS|TRACE|HOME)")
_CONSTANTS = (bool, int, str, types.NoneType, types.EllipsisType)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.SymInt, torch.SymFloat, fx.Node)


class UncacheableError(Exception):
    """Says what the fingerprint cannot cover."""


def _fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


@functools.cache
def _versions() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).resolve().parents[1].rglob("*.py"))]
    extension = _fusile.__version__, os.path.getsize(_fusile.__file__), sorted(_fusile.lowered_operators().items())
    return _fingerprint(hashlib.sha256(b"".join(sources)).digest(), extension, sys.version)


def installation_key(options: object) -> str:
    """What holds from when `torch.compile` is called. `options` are those that bear on tracing."""
    configs = [config.get_config_copy() for config in (autograd_config, shape_config)]
    # The others are paths and tables of what to trace, whose effect the graph shows.
    dynamo = [item for item in torch._dynamo.config.get_config_copy().items() if isinstance(item[1], int | float)]
    variables = sorted(item for item in os.environ.items() if _VARIABLES.match(item[0]))
    tag, cpu = torch.compiler.config.cache_key_tag, torch.backends.cpu.get_cpu_capability()
    return _fingerprint(
        _versions(),
        torch.__version__,
        torch.version.git_version,
        options,
        _text_of(configs),
        dynamo,
        variables,
        tag,
        cpu,
    )


def graph_key(
    module: fx.GraphModule, examples: Sequence[object], decompositions: Mapping[Any, Any], weights: object
) -> str:
    inputs = list(_inputs(module, examples))
    devices = {each.device for each in examples if isinstance(each, torch.Tensor) and each.is_cuda}
    gpus = [(torch.cuda.get_device_name(device), torch.backends.cudnn.version()) for device in sorted(devices, key=str)]
    table = sorted((str(op), _code_of(function)) for op, function in decompositions.items())
    library = table, _overrides(), list(_functions())
    return _fingerprint(list(_graphs(module)), inputs, weights, _shapes(), _thread_state(), gpus, library)


def _overrides() -> list[str]:
    """ATen's kernels that were registered from Python. Tracing runs none of a device's."""
    names = sorted(name for name in torch.library._impls if name.startswith("aten/") and "/Meta" not in name)
    if traced := next(filter(_TRACED_KERNELS.search, names), None):
        raise UncacheableError(f"the kernel {traced} is the user's")
    return names


def _functions() -> Iterator[tuple[str, object]]:
    """Those of PyTorch's that its others call while they are traced, and that a library may have replaced."""
    public = {name: vars(torch).get(name) for name in (*dir(torch._C._VariableFunctions), *torch.functional.__all__)}
    others = torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft
    for name, value in itertools.chain(public.items(), *(vars(each).items() for each in others)):
        if callable(value) and not isinstance(value, type):
            function = getattr(value, "__func__", value)
            home = function.__globals__["__name__"] if inspect.isfunction(function) else type(function).__module__
            if home.partition(".")[0] not in _OWN_HOMES:
                raise UncacheableError(f"PyTorch's {name} has been replaced")
            yield name, getattr(function, "__name__", None)


def _name_of(target: Any) -> str:
    if isinstance(target, OpOverload | OpOverloadPacket):
        is_known = str(target).partition(".")[0] in ("aten", "prims", "fusile")
        name = str(target)
    elif isinstance(target, HigherOrderOperator):
        is_known, name = target.name() in _HIGHER_ORDER.split(), target.name()
    else:
        home = getattr(getattr(target, "__objclass__", target), "__module__", None) or ""
        package, own = home.partition(".")[0], getattr(target, "__name__", type(target).__name__)
        is_native = isinstance(target, types.BuiltinFunctionType | types.MethodDescriptorType)
        is_global = getattr(sys.modules.get(home), own, None) is target and _is_defined_in(target, package)
        is_known = package in _PACKAGES and not home.startswith(_STATEFUL) and (is_native or is_global)
        name = (
            f"{home}.{getattr(target, '__qualname__', '')}:{own}{getattr(sys.modules.get(package), '__version__', '')}"
        )
    if not is_known:
        raise UncacheableError(f"it calls {name}")
    return name


def _is_defined_in(function: object, package: str) -> bool:
    """A wrapper may have taken its name."""
    return not isinstance(function, types.FunctionType) or function.__globals__["__name__"].startswith(package)


def _code_of(function: Callable[..., object]) -> object:
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    if not isinstance(function, types.FunctionType):
        return _name_of(function)
    if not any(_is_defined_in(function, package) for package in ("torch", "fusile")):
        raise UncacheableError(f"{function.__qualname__} is a decomposition of the user's")
    return function.__qualname__, function.__code__.co_firstlineno


def _text_of(value: Any) -> str:
    if isinstance(value, float | complex):  # all NaNs have one `repr`
        return f"{value!r}:{struct.pack('dd', value.real, value.imag).hex()}"
    if isinstance(value, _CONSTANTS + _TORCH_CONSTANTS):
        return f"%{value.name}" if isinstance(value, fx.Node) else repr(value)
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({','.join(map(_text_of, value))})"
    if isinstance(value, set | frozenset):
        return _text_of(sorted(map(_text_of, value)))
    if isinstance(value, dict | slice):
        return _text_of([*value.items()] if isinstance(value, dict) else ["slice", value.start, value.stop, value.step])
    return _name_of(value)


def _graphs(root: fx.GraphModule) -> Iterator[str]:
    graphs = dict(root.named_modules(remove_duplicate=False))
    for path, module in graphs.items():
        if not isinstance(module, fx.GraphModule):
            raise UncacheableError(f"it holds a {type(module).__name__}")
        yield _text_of([path, module.meta.get("_checkpoint_context_fn"), module.meta.get("nested_region_config")])
        for node in module.graph.nodes:
            if node.op == "get_attr" and f"{path}.{node.target}".lstrip(".") not in graphs:
                raise UncacheableError(f"it holds {node.target}")
            notes = [node.meta.get(name) for name in ("custom", "tensor_dict")]
            yield _text_of([node.op, node.name, node.target, node.args, node.kwargs, notes])


def _inputs(module: fx.GraphModule, examples: Sequence[object]) -> Iterator[object]:
    """With their sizes in this call too, since what is saved and how kernels are scheduled follow from those."""
    sharing: dict[object, int] = {}
    for node, given in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        if isinstance(given, torch.SymInt):
            yield str(given), given.node.hint
            continue
        traced = node.meta.get("example_value")
        if type(given) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(traced, torch.Tensor):
            raise UncacheableError(f"it takes a {type(given).__name__}")
        assert isinstance(given, torch.Tensor)
        if given.layout != torch.strided or given.is_nested or given.is_quantized:
            raise UncacheableError("it takes a tensor that has no strides")
        yield [(each.shape, each.stride(), each.storage_offset()) for each in (given, traced)]
        yield type(given).__name__, given.dtype, given.device, str(torch._C._dispatch_keys(given))
        yield (
            given.requires_grad,
            given.is_leaf,
            given._is_view(),
            getattr(given, "grad_dtype", 0) if given.is_leaf else 0,
        )
        yield [sharing.setdefault(each, len(sharing)) for each in (storage_of(given), ("same", id(given)))]


def _shapes() -> object:
    """What tracing may take for granted without a guard."""
    context: Any = torch._guards.TracingContext.try_get()
    if context is None or context.fakify_first_call:
        raise UncacheableError("it does not come straight from Dynamo")
    known = context.fake_mode.shape_env
    asserted = [each.expr for group in known.deferred_runtime_asserts.values() for each in group]
    return known.var_to_range, known.replacements, [guard.expr for guard in known.guards], asserted


def _thread_state() -> object:
    """The settings that choose among decompositions, kernels, dtypes and layouts."""
    modes: list[Any] = [*torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    is_transformed = torch._C._functorch.peek_interpreter_stack()
    if is_transformed or has_hooks or not all(isinstance(mode, DeviceContext) for mode in modes):
        raise UncacheableError("a mode, a transform or a hook for saved tensors is active")
    backends, devices = torch.backends, torch._C._autocast_supported_devices()
    attention = "flash", "mem_efficient", "math", "cudnn"
    return (
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices],
        [torch.is_inference_mode_enabled(), torch.is_anomaly_enabled(), [mode.device for mode in modes]],
        [getattr(backends.cuda, f"{name}_sdp_enabled")() for name in attention],
        [torch._C._get_sdp_priority_order(), backends.cuda.fp16_bf16_reduction_math_sdp_allowed()],
        [backends.cudnn.enabled, backends.cudnn.deterministic, backends.mkldnn.enabled, torch._C._get_nnpack_enabled()],
        [
            backends.opt_einsum.enabled,
            backends.opt_einsum.strategy,
            torch.utils.deterministic.fill_uninitialized_memory,
        ],
        [backends.mha.get_fastpath_enabled(), torch._C._is_view_replay_enabled()],
    )
