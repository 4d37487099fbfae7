"""Every use of PyTorch's private Python APIs."""

from fusile._pytorch import capture, onednn
from fusile._pytorch.calls import callee, custom_operator, is_in_flight, prepare_call
from fusile._pytorch.dynamo_cache import isolated_compilation
from fusile._pytorch.overlaps import UntraceableWriteError
from fusile._pytorch.releases import CLAMP_SATURATES, FLOAT8_SATURATES, ROUNDS_DOUBLES_ONCE
from fusile._pytorch.retracing import differ_only_in_layout, has_data_dependent_size, map_arguments, tracing_like
from fusile._pytorch.saving import Run, is_saving, saveable
from fusile._pytorch.sizes import SymbolicSizes, evaluator, example_of, is_known, is_static
from fusile._pytorch.streams import on_stream
from fusile._pytorch.tensors import (
    capsules_of,
    elementwise_order,
    is_fake,
    is_profiling,
    materialise,
    placement_of,
    span_of,
    storage_of,
    suggest_memory_format,
    tensors_of,
    with_real_tensors,
)
from fusile._pytorch.tracing import (
    POINTWISE,
    Role,
    Traced,
    compile_through_aten,
    decompositions_of,
    has_higher_order_operator,
    keeping_unused_draws,
    positional_names,
    taking_gradients,
)
from fusile._pytorch.unused_outputs import autograd_node_of, leaving_unused_gradients_out, size_node
from fusile._pytorch.watching import Watch
from fusile._pytorch.whole_operators import UPSAMPLING
from fusile._pytorch.writes import written_inputs

__all__ = [
    "CLAMP_SATURATES",
    "FLOAT8_SATURATES",
    "POINTWISE",
    "ROUNDS_DOUBLES_ONCE",
    "UPSAMPLING",
    "Role",
    "Run",
    "SymbolicSizes",
    "Traced",
    "UntraceableWriteError",
    "Watch",
    "autograd_node_of",
    "callee",
    "capsules_of",
    "capture",
    "compile_through_aten",
    "custom_operator",
    "decompositions_of",
    "differ_only_in_layout",
    "elementwise_order",
    "evaluator",
    "example_of",
    "has_data_dependent_size",
    "has_higher_order_operator",
    "is_fake",
    "is_in_flight",
    "is_known",
    "is_profiling",
    "is_saving",
    "is_static",
    "isolated_compilation",
    "keeping_unused_draws",
    "leaving_unused_gradients_out",
    "map_arguments",
    "materialise",
    "on_stream",
    "onednn",
    "placement_of",
    "positional_names",
    "prepare_call",
    "saveable",
    "size_node",
    "span_of",
    "storage_of",
    "suggest_memory_format",
    "taking_gradients",
    "tensors_of",
    "tracing_like",
    "with_real_tensors",
    "written_inputs",
]
