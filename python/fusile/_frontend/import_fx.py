"""One walk over an FX graph of ATen operators, which hands each node to the compiler."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch
from torch import fx

from fusile._autotune.tuner import Tuner
from fusile._diagnostics.reproduction import write_reproduction
from fusile._frontend.control_flow import control_at
from fusile._frontend.graph_pass import map_promised
from fusile._fusile import Function, Importer, InternalError, Matmul, Value
from fusile._options import Debug, Options
from fusile._pytorch import Run
from fusile._pytorch.calls import callee, is_in_flight, prepare_call
from fusile._pytorch.higher_order import FUNCTIONALISED
from fusile._pytorch.mutating_calls import TracedOperand, prepare_mutating_call
from fusile._pytorch.partition import base_of, with_views
from fusile._pytorch.retracing import differ_only_in_layout
from fusile._pytorch.sizes import Bound, SymbolicSizes, has_data_dependent_size
from fusile._pytorch.tensors import storage_of
from fusile._pytorch.tracing import Role
from fusile._pytorch.writes import written_inputs


def _is_literal(node: fx.Node, held: torch.Tensor) -> bool:
    """Whether tracing made the tensor from a Python number, as it does for `x[0] = 1` on any device."""
    return (
        held.is_cpu
        and held.dim() == 0
        and all(use.target is torch.ops.aten.lift_fresh_copy.default for use in node.users)
    )


def _storage_of(value: object) -> int | None:
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return storage_of(cast(torch.Tensor, value)) if is_strided else None


def _as_traced(node: fx.Node, promised: torch.Tensor | None) -> object:
    return node.meta.get("val") if promised is None else promised


def _exposed_real_views(graph: fx.Graph) -> set[fx.Node]:
    """The real views of complex tensors whose memory can be seen, and not just their elements. PyTorch makes those."""
    views = graph.find_nodes(op="call_function", target=torch.ops.aten.view_as_real.default)
    if not views:
        return set()

    def storages(nodes: Iterable[fx.Node]) -> list[int | None]:
        return [_storage_of(node.meta.get("val")) for node in nodes]

    returned = Counter(storages(graph.output_node().all_input_nodes))
    given = storages(graph.find_nodes(op="placeholder"))
    exposed = {storage for storage, count in returned.items() if count > 1 or storage in given}
    exposed.update(storages(node for node in graph.nodes if "as_strided" in str(node.target)))
    return with_views(view for view in views if _storage_of(view.meta["val"]) in exposed)


def _declare_signature(importer: Importer, graph: fx.Graph, role: Role, freezes: bool) -> None:
    """Which inputs never change, which must not share memory, and which outputs do."""
    inputs = graph.find_nodes(op="placeholder")
    storages = [_storage_of(node.meta.get("val")) for node in inputs]
    written = written_inputs(graph) | {inputs[position] for position in role.written_afterwards}
    # What is saved for a backward must not change with the input.
    if role.weights is not None:
        importer.return_views_of_written_inputs()
    if freezes and role.weights is not None:
        importer.freeze({position for position in role.weights if inputs[position] not in written})
    # A backward cannot be left to eager, so it works on a copy of an input that overlaps one which it writes.
    for position, node in enumerate(inputs if written and not role.gradients else ()):
        if storages[position] is not None and (node.users or node in written):
            importer.guard_against_overlap(position, node in written)

    # AOTAutograd makes any other view of an input again, but saves a view for the backward as it is.
    sources = {storages[k]: (k, inputs[k]) for k in range(len(inputs)) if role.is_forward}
    (outputs,), _ = map_promised(graph.output_node(), lambda node, promised: (node, _as_traced(node, promised)))
    for position, output in enumerate(outputs):
        if isinstance(output, tuple) and (storage := _storage_of(output[1])) is not None:
            source, node = sources.setdefault(storage, (len(inputs) + position, output[0]))
            is_input_itself = node is output[0] and source < len(inputs)
            if source != len(inputs) + position and not is_input_itself:
                importer.add_alias(position, source, node is output[0])


def compile_graph(
    module: fx.GraphModule,
    role: Role,
    options: Options,
    debug: Debug,
    tuner: Tuner | None = None,
    watch: Callable[[Importer, dict[fx.Node, Any]], None] | None = None,
    bounds: Mapping[object, Bound] | None = None,
    compile_body: Callable[[fx.Node, fx.GraphModule], Run] | None = None,
) -> Function:
    """`watch` sees what each node became, before that is compiled."""
    sizes = SymbolicSizes(bounds or {}, tuner.sizes_for(module.graph) if tuner else {})
    importer, outputs, values = import_graph(module, sizes, compile_body, is_backward=bool(role.gradients))
    importer.donate(set(role.donated))
    _declare_signature(importer, module.graph, role, options.freeze)
    if watch:
        watch(importer, values)
    return importer.compile(outputs, Matmul[options.matmul.upper()], tuner, debug.schedule_seed, debug.schedule_kind)


def import_graph(
    module: fx.GraphModule,
    sizes: SymbolicSizes,
    compile_body: Callable[[fx.Node, fx.GraphModule], Run] | None = None,
    ignores_devices: bool = False,
    is_backward: bool = False,
) -> tuple[Importer, list[object], dict[fx.Node, Any]]:
    """Also gives the outputs, and what each node became. Reports know a node by its position in the graph.

    Without `compile_body`, branches and loops are left to PyTorch.
    `ignores_devices` is for a graph that will move to one device as a whole.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = [sizes.traced(node.meta.get("val", ...)) for node in placeholders]
    importer = Importer(sizes.describe, inputs, is_backward)
    if ignores_devices:
        importer.ignore_devices()
    exposed = _exposed_real_views(module.graph)
    values: dict[fx.Node, Any] = dict(zip(placeholders, importer.inputs, strict=True))
    laid_out: dict[tuple[fx.Node, int], Value | None] = {}

    def resolve(node: fx.Node, promised: torch.Tensor | None) -> Any:
        if promised is None or not isinstance(values[node], Value):
            return values[node]
        if (key := (node, id(promised))) not in laid_out:
            laid_out[key] = importer.laid_out_as(values[node], sizes.traced(promised))
        return laid_out[key] or values[node]

    def resolve_output(node: fx.Node, promised: torch.Tensor | None) -> Any:
        if promised is not None and not differ_only_in_layout(node.meta["val"], promised):
            if has_data_dependent_size(promised):
                return values[node]  # a node that the pass made anew has given that size another name
            raise ValueError(f"graph_pass replaced the output {promised} with {node.meta['val']}.")
        return resolve(node, promised)

    def integer(traced: object) -> Value:
        return importer.integer(sizes.traced(traced))

    def call(node: fx.Node) -> Any:
        target, (arguments, keywords) = node.target, map_promised(node, resolve)
        if compile_body and (control := control_at(module, node)):
            groups = [
                [resolve(*pair) if isinstance(pair[0], fx.Node) else pair[0] for pair in group]
                for group in control.groups
            ]
            target, keywords = control.run, {}
            arguments = (*(compile_body(node, body) for body in control.bodies), *groups)
        if node.target is operator.getitem and isinstance(arguments[0], list):
            return arguments[0][arguments[1]]
        example = node.meta.get("val", ...)
        is_sequence = isinstance(example, list | tuple)
        # An opaque result is never read, not even to copy it into the layout that it was traced with.
        describe = (lambda _: ...) if is_in_flight(node) or node in exposed else sizes.traced
        if target is FUNCTIONALISED:
            _, traced = map_promised(
                node, lambda each, promised: TracedOperand(_as_traced(each, promised), base_of(each))
            )
            prepared = prepare_mutating_call(arguments[0], keywords, traced, integer)
        else:
            prepared = prepare_call(target, arguments, keywords)
        results = importer.call(
            *prepared,
            [describe(item) for item in (example if is_sequence else [example])],
            is_sequence,
            sizes.bound_by(node),
        )
        return results if is_sequence else results[0]

    def attribute(node: fx.Node) -> Any:
        held = operator.attrgetter(str(node.target))(module)
        if not isinstance(held, torch.Tensor):
            return held
        if not _is_literal(node, held):
            return importer.constant(held, sizes.traced(held))
        make = callee(torch.ops.aten.scalar_tensor.default)
        options = {"dtype": held.dtype, "device": held.device}
        return importer.call(make, (held.tolist(),), options, [sizes.traced(held)], False, [])[0]

    for position, node in enumerate(module.graph.nodes):
        importer.move_to(position)
        if node.op == "call_function":
            try:
                values[node] = call(node)
            except InternalError as error:
                operands = {each: each.meta.get("val") for each in node.all_input_nodes}
                script = write_reproduction(module, [node], operands, importer.graph_text())
                raise InternalError(f"{error}\nThis reproduces it: python {script}") from None
        elif node.op == "get_attr":
            values[node] = attribute(node)
        elif node.op not in ("placeholder", "output"):
            raise NotImplementedError(f"Fusile cannot compile a graph with a {node.op} node: {node.format_node()}")
    (outputs,), _ = map_promised(module.graph.output_node(), resolve_output)
    return importer, list(outputs), values
