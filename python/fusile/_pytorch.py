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
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import config as autograd_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops import auto_functionalize
from torch._library.custom_ops import _maybe_get_opdef
from torch._library.utils import get_layout_constraint_tag
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import (
    compute_unbacked_bindings,
    has_free_unbacked_symbols,
    is_nested_int,
    resolve_unbacked_bindings,
    statically_known_true,
)
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import CheckpointPolicy

from fusile._fusile import Callee, Function, Layout, TracedFloat, TracedInteger, TracedTensor

aten = torch.ops.aten

FLOAT8_SATURATES = bool(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isfinite())

is_profiling = torch._C._autograd._profiler_enabled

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
        placeholders = graph.graph.find_nodes(op="placeholder")
        tangents = [position for position, node in enumerate(placeholders) if _is_tangent(node)]
        function = compile_graph(graph)  # a user's pass may rename them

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


UPSAMPLING = [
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
        for packet in UPSAMPLING:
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
def callee(target: Any, wrapped: OpOverload | None = None) -> Callee:
    """`wrapped` is the custom operator that a higher-order one calls."""
    if isinstance(target, HigherOrderOperator):
        layout = Layout.CONTIGUOUS if wrapped and _layout(wrapped) == Layout.CONTIGUOUS else Layout.EXACT
        return Callee(f"higher_order.{target.name()}", target, False, True, layout, [], True, 0)
    if not isinstance(target, OpOverload):
        is_arithmetic = getattr(target, "__module__", None) in ("_operator", "math", "builtins", "torch")
        return Callee(target.__name__, target, False, not is_arithmetic, Layout.EXACT, [], True, 0)
    schema = target._schema
    is_aten = target.namespace == "aten"
    # Another library's operator may be a collective, whose order matters.
    is_pure = target.namespace in ("aten", "prims") and bool(schema.returns) and not schema.is_mutable
    has_effects = not is_pure or torch.Tag.nondeterministic_seeded in target.tags
    layout = _layout(target)
    # Views depend on their operand's strides, and attention wants the padded rows that it was traced with.
    sees_storage = target.is_view or any(word in schema.name for word in ("view", "as_strided"))
    if sees_storage or "attention" in schema.name:
        layout = Layout.EXACT
    parameters = [(argument.name, _default(argument)) for argument in schema.arguments]
    # Only `torch.library.custom_op` checks that a result is no view of an operand.
    may_alias = sees_storage if is_aten else _maybe_get_opdef(target) is None
    return Callee(
        str(target), target._op if is_aten else target, is_aten, has_effects, layout, parameters, may_alias, 0
    )


def _layout(op: OpOverload) -> Layout:
    return _LAYOUTS.get(get_layout_constraint_tag(op), Layout.EXACT)


def _wrapped_operator(target: object, arguments: Sequence[object]) -> OpOverload | None:
    if not isinstance(target, HigherOrderOperator):
        return None
    return next((argument for argument in arguments[:2] if isinstance(argument, OpOverload)), None)


def custom_operator(node: fx.Node) -> object:
    """What the node calls, if that is opaque code, which may depend on the strides that it is handed."""
    if isinstance(node.target, HigherOrderOperator):
        return _wrapped_operator(node.target, node.args) or node.target
    is_custom = isinstance(node.target, OpOverload) and node.target.namespace not in ("aten", "prims")
    return node.target if is_custom else None


def prepare_call(target: Any, arguments: Any, keywords: Any) -> tuple[Callee, tuple[object, ...], dict[str, object]]:
    """What to call for a node, and with what."""
    # PyTorch adds these after decompositions have run, when it turns Python floats into tensors.
    if target is torch.ops.prims.convert_element_type.default and len(arguments) == 2:
        return callee(aten._to_copy.default), arguments[:1], {"dtype": arguments[1]}
    wrapped = _wrapped_operator(target, arguments)
    if wrapped and isinstance(target, auto_functionalize.AutoFunctionalized | auto_functionalize.AutoFunctionalizedV2):
        rest = dict(keywords)
        names, _ = auto_functionalize.get_mutable_args(wrapped)
        bases = rest.pop("_all_bases") if "_all_bases" in rest else [rest.pop(name) for name in names]
        offsets = [getattr(base, "traced_offset", None) for base in bases]
        if bases and all(offsets):
            return _in_place_callee(wrapped, len(bases), "_all_bases" in keywords), (bases, offsets), rest
    return callee(target, wrapped), arguments, keywords


@functools.cache
def _in_place_callee(op: OpOverload, base_count: int, has_views: bool) -> Callee:
    """Undoes the functional wrapper of a mutating operator. With `has_views`, keywords say which parts of the bases."""
    names, types = auto_functionalize.get_mutable_args(op)
    layout = _layout(op)

    def run(bases: list[torch.Tensor], traced_offsets: list[int], /, **keywords: Any) -> tuple[object, ...]:
        def regenerate(view: Any) -> Any:
            if isinstance(view, auto_functionalize.AsStridedViewInfo):
                view.storage_offset += int(bases[view.base_index].storage_offset()) - traced_offsets[view.base_index]
            return view.regenerate_view(bases)

        if has_views:
            views = auto_functionalize.read_view_information_from_args(names, types, keywords, bases)
            mutated = pytree.tree_map_only(auto_functionalize.ViewInfo, regenerate, views)
        else:
            mutated = dict(zip(names, bases, strict=True))
        result = (_call_with_contiguous if layout == Layout.CONTIGUOUS else _call)(op, mutated, keywords)
        return result if isinstance(result, tuple) else (result,)

    return Callee(str(op), run, False, True, layout, [], False, base_count)


def _call(op: OpOverload, mutated: dict[str, Any], keywords: dict[str, Any]) -> object:
    return op(**mutated, **keywords)


def _call_with_contiguous(op: OpOverload, mutated: dict[str, Any], keywords: dict[str, Any]) -> object:
    stand_ins = pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, mutated)
    result = _call(op, stand_ins, keywords)
    for tensor, stand_in in zip(pytree.tree_leaves(mutated), pytree.tree_leaves(stand_ins), strict=True):
        if tensor is not stand_in:
            tensor.copy_(stand_in)
    return result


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
        if (isinstance(value, torch.SymInt) and not is_nested_int(value)) or type(value) is int:
            return TracedInteger(self._integer(value))
        if isinstance(value, torch.SymFloat):
            return TracedFloat()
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


# Tracing again, after a user's pass.


def map_arguments(node: fx.Node, convert: Callable[[object, fx.Node], object]) -> tuple[Any, Any]:
    """The node's args and kwargs, with each node among them converted, given a key for its position."""
    arguments, keywords = pytree.tree_map_with_path(
        lambda path, leaf: convert(path, leaf) if isinstance(leaf, fx.Node) else leaf, (node.args, node.kwargs)
    )
    return arguments, keywords


def differ_only_in_layout(value: object, tensor: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    alike = (value.dtype, value.device, value.dim()) == (tensor.dtype, tensor.device, tensor.dim())
    return alike and all(is_known(left == right) for left, right in zip(value.shape, tensor.shape, strict=True))


def has_data_dependent_size(tensor: torch.Tensor) -> bool:
    return has_free_unbacked_symbols(tensor)


@contextlib.contextmanager
def tracing_like(values: Sequence[object]) -> Iterator[Callable[..., None]]:
    """Yields a function that sets a node's traced value by making a call on traced values. It adds no guard."""
    mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None) or FakeTensorMode()

    def retrace(node: fx.Node, function: Any, arguments: Any, keywords: Any) -> None:
        if node.meta.get("unbacked_bindings"):
            return  # tracing again would give its data-dependent sizes new names
        node.meta["val"] = value = function(*arguments, **keywords)
        if isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor):
            node.meta["val"] = mode.from_tensor(value, static_shapes=True)
        if bindings := compute_unbacked_bindings(mode.shape_env, value):
            node.meta["unbacked_bindings"] = bindings

    without_guards = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, without_guards, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield retrace


# Dynamo's caches.


@contextlib.contextmanager
def leaving_no_trace(backend: object) -> Iterator[None]:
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
