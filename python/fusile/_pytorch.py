"""Every use of PyTorch's private Python APIs."""

# mypy: allow-untyped-calls, disable-error-code="attr-defined"

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import config as autograd_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._library.utils import get_layout_constraint_tag
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.fx.experimental.symbolic_shapes import resolve_unbacked_bindings, statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import CheckpointPolicy

from fusile._fusile import Callee, Function, Layout, TracedInteger, TracedTensor

aten = torch.ops.aten

FLOAT8_SATURATES = bool(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isfinite())

# Tensors as handles of the C ABI.

capsules_of = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
tensors_of = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs


def materialise(tensor: torch.Tensor) -> torch.Tensor:
    """An equal tensor whose memory holds its values."""
    if not (tensor._is_zerotensor() or tensor.is_neg()):
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.as_strided([span if tensor.numel() else 0], [1])
    values = memory.resolve_neg() if tensor.is_neg() else torch.zeros(span, dtype=tensor.dtype, device=tensor.device)
    return values.as_strided(tensor.shape, tensor.stride())


def elementwise_order(*operands: torch.Tensor) -> list[int]:
    """The dimensions of the result that eager would allocate for these operands, outermost first."""
    return compute_elementwise_output_logical_to_physical_perm(*operands)[0]


# From Dynamo's graph to graphs of ATen operators.


def compile_through_aten(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    compile_graph: Callable[[fx.GraphModule], Function],
    decompositions: Mapping[Any, Callable[..., object]],
) -> Callable[..., Any]:
    """Has AOTAutograd trace `module`, and `compile_graph` compile the inference graph, or the forward and backward."""
    if any(isinstance(argument, list | tuple | dict) for argument in example_inputs):
        again = functools.partial(compile_through_aten, compile_graph=compile_graph, decompositions=decompositions)
        return flatten_graph_inputs(module, example_inputs, again)

    def forward(graph: fx.GraphModule, _: object) -> Function:
        # No saved tensor is overwritten, so `retain_graph` need not be refused.
        if (context := torch._guards.TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
        return compile_graph(graph)

    def backward(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        function = compile_graph(graph)
        placeholders = graph.graph.find_nodes(op="placeholder")
        tangents = [position for position, node in enumerate(placeholders) if _is_tangent(node)]

        def run(arguments: list[Any]) -> object:
            # Nothing guards a gradient against being a lazily negated view.
            for position in tangents:
                if isinstance(arguments[position], torch.Tensor):
                    arguments[position] = materialise(arguments[position])
            return function(arguments)

        untraced: Callable[..., Any] = torch._dynamo.disable(run)
        untraced._boxed_call = True
        return untraced

    compilers: dict[str, Any] = {"fw_compiler": forward, "bw_compiler": torch._dynamo.disable(backward)}
    with _keeping_upsampling_whole():
        compiled = aot_module_simplified(
            module,
            example_inputs,
            **compilers,
            partition_fn=_partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )
    untraced: Callable[..., Any] = torch._dynamo.disable(compiled)
    return untraced


def decompositions_of(ops: Sequence[OpOverload]) -> dict[Any, Callable[..., object]]:
    return {op: decomposition_table[op] for op in ops}


_UPSAMPLING = [
    *(
        getattr(aten, f"{name}{dims}d")
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for dims in (1, 2, 3)
    ),
    *(getattr(aten, f"upsample_{name}") for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]


def _upsample_to_size(op: OpOverload, image: torch.Tensor, size: object, *options: Any) -> object:
    """The overload that takes either a size or factors, in terms of `op`, which takes both."""
    *flags, factors = options
    return op(image, upsample_compute_output_size(image.shape, size, factors), *flags, *(factors or ()))


@contextlib.contextmanager
def _keeping_upsampling_whole() -> Iterator[None]:
    """Tracing would replace it by indexing, with positions that are rounded otherwise than eager's."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    with contextlib.ExitStack() as stack:
        for packet in _UPSAMPLING:
            for op in (packet.default, packet.vec):
                stack.enter_context(mock.patch.dict(op.py_kernels))
                stack.enter_context(mock.patch.dict(op._dispatch_cache, clear=True))
            for key in keys:
                packet.default.py_kernels.pop(key, None)
                packet.vec.py_kernels[key] = functools.partial(_upsample_to_size, packet.default)
        yield


def _is_tangent(placeholder: fx.Node) -> bool:
    return placeholder.name.startswith("tangents")


def _partition(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    # Left alone, the partitioner saves an input in place of its clone, even if the input is then overwritten.
    for clone in joint.graph.find_nodes(op="call_function", target=aten.clone.default):
        if clone.args[0].op == "placeholder" and not _is_tangent(clone.args[0]):
            clone.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # Its search for common subexpressions imports all of Inductor, and has merged random draws. Fusile does its own.
    with autograd_config.patch(cse=False):
        return min_cut_rematerialization_partition(joint, *arguments, **keywords)


# What the nodes of those graphs hold.

_LAYOUTS = {torch.Tag.flexible_layout: Layout.ANY, torch.Tag.needs_contiguous_strides: Layout.CONTIGUOUS}
# A schema gives the defaults of these types as numbers. One that is not listed becomes an opaque argument.
_ENUM_DEFAULTS: dict[str, dict[object, object]] = {
    "ScalarType": {4: torch.int64},
    "MemoryFormat": {0: torch.contiguous_format},
    "Layout": {0: torch.strided},
}


@functools.cache
def callee(target: Any) -> Callee:
    if isinstance(target, HigherOrderOperator):
        return Callee(f"higher_order.{target.name()}", target, False, True, Layout.EXACT, [])
    if not isinstance(target, OpOverload):
        is_arithmetic = target.__module__ in ("_operator", "math", "builtins", "torch")
        return Callee(target.__name__, target, False, not is_arithmetic, Layout.EXACT, [])
    schema = target._schema
    is_aten = target.namespace == "aten"
    # Another library's operator may be a collective, whose order matters.
    is_pure = target.namespace in ("aten", "prims") and bool(schema.returns) and not schema.is_mutable
    has_effects = not is_pure or torch.Tag.nondeterministic_seeded in target.tags
    layout = _LAYOUTS.get(get_layout_constraint_tag(target), Layout.EXACT)
    # Views depend on their operand's strides, and attention wants the padded rows that it was traced with.
    if target.is_view or any(word in schema.name for word in ("view", "as_strided", "attention")):
        layout = Layout.EXACT
    parameters = [(argument.name, _default(argument)) for argument in schema.arguments]
    return Callee(str(target), target._op if is_aten else target, is_aten, has_effects, layout, parameters)


def _default(argument: Any) -> object:
    names = _ENUM_DEFAULTS.get(str(argument.real_type).removeprefix("Optional[").removesuffix("]"))
    value = argument.default_value
    return value if names is None or value is None else names.get(value, ...)


def is_known(condition: bool) -> bool:
    """Whether a condition on traced sizes holds for all of them. It adds no guard."""
    return statically_known_true(condition)


class SymbolicSizes:
    """Describes the traced values of one graph, whose symbolic integers become sympy expressions."""

    _LIMIT = 2**63 - 1
    _DATA_DEPENDENT_HINT = 1024

    def __init__(self) -> None:
        self._shape_env: Any = None  # that of the symbolic integers seen so far

    def traced(self, value: object) -> object:
        if isinstance(value, torch.Tensor) and _is_plain(value):
            return TracedTensor(
                value.dtype,
                getattr(value, "fake_device", None) or value.device,
                tuple(map(self._integer, value.shape)),
                tuple(map(self._integer, value.stride())),
                self._integer(value.storage_offset()),
                torch._C._storage_address(value),
            )
        if isinstance(value, torch.SymInt) or type(value) is int:
            return TracedInteger(self._integer(value))
        return None if value is None else ...

    def _integer(self, value: int | torch.SymInt) -> object:
        if isinstance(value, int):
            return value
        self._shape_env = value.node.shape_env
        return value.node.expr

    def bound_by(self, node: fx.Node) -> list[tuple[object, Callable[[object], object]]]:
        """Each data-dependent size that `node` reveals, and how to read it from the node's result."""
        if self._shape_env is None:
            return []
        paths = resolve_unbacked_bindings(self._shape_env, node.meta.get("unbacked_bindings")) or {}
        return [(size, functools.partial(pytree.key_get, kp=path)) for size, path in paths.items() if size.is_integer]

    def describe(self, size: Any) -> tuple[int, int, int]:
        """The least value of an expression, the greatest, and a typical one."""
        bounds = self._shape_env.bound_sympy(size)
        least = int(bounds.lower) if bounds.lower > -self._LIMIT else -self._LIMIT - 1
        most = int(bounds.upper) if bounds.upper < self._LIMIT else self._LIMIT
        example = size.xreplace(self._shape_env.backed_var_to_val)
        hint = int(example) if example.is_number else self._DATA_DEPENDENT_HINT
        return least, most, min(max(hint, least), most)


def _is_plain(tensor: torch.Tensor) -> bool:
    hidden_state = tensor.is_neg() or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor()
    return tensor.layout == torch.strided and not hidden_state


def evaluator(expression: Any) -> tuple[Callable[..., object], list[object]]:
    """A function that computes a sympy expression, and the symbols that are its parameters."""
    symbols = list(expression.free_symbols)

    @functools.lru_cache(maxsize=256)
    def evaluate(*values: int) -> object:
        return sympy_interp(PythonReferenceAnalysis, dict(zip(symbols, values, strict=True)), expression)

    return evaluate, symbols


# Dynamo's caches.


@contextlib.contextmanager
def leaving_no_trace(backend: object) -> Iterator[None]:
    """Compilations by `backend` within neither depend on Dynamo's history nor become a part of it."""
    compiled: set[CodeType] = set()
    config = torch._dynamo.config
    # The sizes that each frame has seen decide which ones become dynamic.
    sizes_seen: dict[object, object] = collections.defaultdict(torch._dynamo.pgo.CodeState)
    try:
        with (
            torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: compiled.add(code)),
            mock.patch.object(torch._dynamo.pgo, "_CODE_STATE", sizes_seen),
            config.patch(recompile_limit=config.accumulated_recompile_limit),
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
