"""Every use of PyTorch's private Python APIs."""

from fusile._pytorch import capture, onednn
from fusile._pytorch.calls import callee, custom_operator, is_in_flight, prepare_call
from fusile._pytorch.history import leaving_no_trace
from fusile._pytorch.retracing import differ_only_in_layout, has_data_dependent_size, map_arguments, tracing_like
from fusile._pytorch.saving import Run, is_saving, saveable
from fusile._pytorch.sizes import SymbolicSizes, evaluator, example_of, is_known, is_static
from fusile._pytorch.tensors import (
    FLOAT8_SATURATES,
    capsules_of,
    elementwise_order,
    is_fake,
    is_profiling,
    materialise,
    reserve_storage_number,
    span_of,
    stamp_of,
    storage_of,
    suggest_memory_format,
    tensors_of,
    with_real_tensors,
)
from fusile._pytorch.tracing import (
    POINTWISE,
    Role,
    compile_through_aten,
    decompositions_of,
    has_higher_order_operator,
    positional_names,
    taking_gradients,
)
from fusile._pytorch.upsampling import UPSAMPLING

__all__ = [
    "FLOAT8_SATURATES",
    "POINTWISE",
    "UPSAMPLING",
    "Role",
    "Run",
    "SymbolicSizes",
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
    "leaving_no_trace",
    "map_arguments",
    "materialise",
    "onednn",
    "positional_names",
    "prepare_call",
    "reserve_storage_number",
    "saveable",
    "span_of",
    "stamp_of",
    "storage_of",
    "suggest_memory_format",
    "taking_gradients",
    "tensors_of",
    "tracing_like",
    "with_real_tensors",
]
