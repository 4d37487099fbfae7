"""One of a model's programs, from an ExportedProgram to what the manifest says of it."""

from collections.abc import Callable, Set
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fusile._diagnostics.source_lines import lines_of, nodes_at
from fusile._export.attention import choose_no_library
from fusile._export.decompositions import with_those_for_export
from fusile._export.nesting import count_of_positional, nesting_of_arguments, nesting_of_results
from fusile._export.weights import DTYPES, as_stored
from fusile._frontend.attention import prefer_fused_attention
from fusile._frontend.decompositions import decompositions_for
from fusile._frontend.import_fx import import_graph
from fusile._frontend.regions import splice_regions
from fusile._fusile import Exported
from fusile._options import Options
from fusile._pytorch.calls import operators
from fusile._pytorch.exported_program import Held, flatten, trace, with_plain_weights
from fusile._pytorch.exported_sizes import OpenSizes
from fusile._pytorch.loss_dtypes import correct_loss_dtypes
from fusile._pytorch.retracing import insert_call, values_of
from fusile._pytorch.sizes import SymbolicSizes
from fusile._pytorch.writes import written_inputs

aten = torch.ops.aten

# Tracing has checked these.
_SETTLED = operators("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")

# An operand as the manifest has it.
Operand = dict[str, int] | None


class Target(NamedTuple):
    """What a graph is frozen for. With 0 `cores`, it is for those of this machine."""

    name: str
    cores: int
    device: torch.device


class Program:
    """Its graph takes each open size, then the inputs of the flat graph, and then seeds."""

    def __init__(self, name: str, program: ExportedProgram) -> None:
        program = with_plain_weights(program)
        self.name, self._sizes = name, OpenSizes(program)
        flat = flatten(program, self._sizes)
        choose_no_library(flat.module)
        prefer_fused_attention(flat.module, eager_random=False)
        correct_loss_dtypes(flat.module)
        self._module = trace(flat, self._sizes, with_those_for_export(decompositions_for(flat.module, Options())))
        splice_regions(self._module)
        graph = self._module.graph
        nodes, written = graph.find_nodes(op="placeholder"), written_inputs(graph)
        self.held: dict[fx.Node, Held] = {node: held for node, held in zip(nodes, flat.held, strict=False) if held}
        self.written = [held for node, held in self.held.items() if node in written]

        given = [node for node in nodes[: len(flat.held)] if node not in self.held]
        self._operands: dict[fx.Node, Operand] = {node: {"input": k} for k, node in enumerate(given)}
        arguments, input_names = nesting_of_arguments(program)
        results, output_names = nesting_of_results(program)
        inputs = [self._input(name, node, node in written) for name, node in zip(input_names, given, strict=True)]
        returned: Any = graph.output_node().args[0]
        outputs = [*map(_output, output_names, values_of(returned))]
        self._sizes.allow_ones(flat.module, self._module)
        self.entry: dict[str, Any] = {
            "name": name,
            "sizes": self._sizes.ranges(),
            "inputs": inputs,
            "outputs": outputs,
            "checks": self._take_assertions(),
            "arguments": arguments,
            "positional": count_of_positional(program),
            "results": results,
        }
        self._add_inputs()

    def _input(self, name: str, node: fx.Node, is_written: bool) -> dict[str, Any]:
        value = node.meta["val"]
        if not isinstance(value, torch.Tensor):
            number: dict[str, Any] = {
                "dtype": "i64",
                "sizes": [],
                "order": [],
                "value": self._sizes.extent_of(value, name),
            }
            return {"name": name, **number, "written": False}
        sizes = [self._sizes.extent_of(size, f"{name}.shape[{dim}]") for dim, size in enumerate(value.shape)]
        return _output(name, value) | {"sizes": sizes, "order": value.dim_order(), "written": is_written}

    def _take_assertions(self) -> list[str]:
        """One of sizes is checked before a call. One of a tensor becomes a further output, and gives its message."""
        graph, messages = self._module.graph, []
        output: Any = graph.output_node()
        for node in list(graph.nodes):
            if node.target is aten._assert_async.msg:
                output.args = ((*output.args[0], insert_call(node, aten.ne.Scalar, node.args[0], 0)),)
                messages.append(node.args[1])
            elif node.target is aten._assert_scalar.default:
                if not self._sizes.require(*values_of(node.args[:1])):
                    continue
            elif node.target not in _SETTLED:
                continue
            graph.erase_node(node)
        return messages

    def _add_inputs(self) -> None:
        graph = self._module.graph
        first = next(iter(graph.nodes))
        for number, size in enumerate(self._sizes.given.values()):
            with graph.inserting_before(first):
                graph.placeholder(f"size_{number}").meta["val"] = size
        for draw in graph.find_nodes(op="call_function", target=torch.ops.fusile.seeds.default):
            with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
                seeds = graph.placeholder("seeds")
            seeds.meta["val"], self._operands[seeds] = draw.meta["val"], {"seeds": draw.args[0]}
            draw.replace_all_uses_with(seeds)
            graph.erase_node(draw)

    def _inputs(self) -> list[fx.Node]:
        return [node for node in self._module.graph.nodes if node.op == "placeholder"]

    def gpus(self) -> set[torch.device]:
        values = pytree.tree_leaves(values_of(self._module.graph.nodes))
        return {each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda}

    def held_at(self, positions: Set[int]) -> set[object]:
        """The memory of the weights and the buffers among those of its inputs."""
        inputs = enumerate(self._inputs())
        return {self.held[node].memory for position, node in inputs if position in positions and node in self.held}

    def freeze(self, unfrozen: Set[object], target: Target) -> Exported:
        """The tensors whose memory is `unfrozen` are read as they are."""
        importer, outputs, _ = import_graph(self._module, SymbolicSizes({}, {}), ignores_devices=True)
        inputs = enumerate(self._inputs())
        importer.freeze({k for k, node in inputs if node in self.held and self.held[node].memory not in unfrozen})
        for violation, message in self._sizes.requirements():
            importer.require(violation, message)
        return importer.freeze_for(outputs, *target)

    def obstacles(self, frozen: Exported) -> list[str]:
        nodes, found = list(self._module.graph.nodes), []
        # One with no reason only converts another's operand or result, unless it computes with a Python number.
        for name, origin, reason in [each for each in frozen.obstacles if each[2]] or frozen.obstacles:
            places = [f"\n    {line}" for line in lines_of(nodes_at(nodes, [origin]))]
            found.append(f"  {name}: {reason or 'it needs Python'}{''.join(places)}")
        return found

    def operands(self, frozen: Exported, device: torch.device, place: Callable[[Held], Operand]) -> list[Operand]:
        """`place` puts a tensor in the file."""
        inputs = self._inputs()
        held = [self.held.get(node) for node in inputs]
        held += [Held(f"{self.name}/constant {k}", each) for k, each in enumerate(frozen.constants)]
        sources = [_without_gaps(each.tensor.to(device)) for k in frozen.inputs_hoisted if (each := held[k])]
        hoisted = frozen.hoist(sources)
        held += [Held(f"{self.name}/hoisted {k}", each) for k, each in enumerate(hoisted)]
        own = {position: self._operands.get(node) for position, node in enumerate(inputs)}
        read = frozen.inputs_read
        return [None if k not in read else place(each) if each else own[k] for k, each in enumerate(held)]


def _without_gaps(tensor: torch.Tensor) -> torch.Tensor:
    order = tensor.dim_order()
    return as_stored(tensor).permute([order.index(dim) for dim in range(tensor.dim())])


def _output(name: str, value: torch.Tensor) -> dict[str, Any]:
    if value.dtype not in DTYPES:
        raise ValueError(f"An exported model can neither take nor give {value.dtype}, which {name!r} has.")
    sizes = [size if isinstance(size, int) else -1 for size in value.shape]
    return {"name": name, "dtype": DTYPES[value.dtype].manifest, "sizes": sizes}
