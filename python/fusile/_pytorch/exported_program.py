"""An ExportedProgram as the graph that `torch.compile` would have traced for it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fusile._fusile import with_default_floating_point
from fusile._pytorch import Run
from fusile._pytorch.exported_sizes import OpenSizes
from fusile._pytorch.partition import with_views
from fusile._pytorch.patches import settings_for_tracing
from fusile._pytorch.retracing import copy_of
from fusile._pytorch.tracing import Role, Rules, compile_through_aten

aten = torch.ops.aten


class Held(NamedTuple):
    """A parameter, a buffer or a constant."""

    name: str
    tensor: torch.Tensor

    @property
    def memory(self) -> object:
        """Equal for tensors that are the same under two names."""
        return self.tensor.data_ptr(), self.tensor.dtype, self.tensor.shape, self.tensor.stride()


class Flat(NamedTuple):
    """A graph that writes to its inputs in place, and gives only the user's results, each as a row-major copy."""

    module: fx.GraphModule
    # For each of its inputs. None for one of the caller's.
    held: list[Held | None]
    examples: list[Any]


def with_plain_weights(program: ExportedProgram) -> ExportedProgram:
    """A tensor subclass, such as a quantised weight, becomes the tensors inside it."""
    has_subclass = any(map(is_traceable_wrapper_subclass, program.state_dict.values()))
    return program.run_decompositions({}) if has_subclass else program


def flatten(program: ExportedProgram, sizes: OpenSizes) -> Flat:
    flat = Flat(copy_of(program.graph_module), [], [])
    graph, tensors = flat.module.graph, {**program.constants, **program.state_dict}
    # By the names under which outputs refer to them.
    targets: dict[object, fx.Node] = {}
    by_memory: dict[object, fx.Node] = {}
    arguments = []
    for node in graph.nodes:
        node.meta.pop("unbacked_bindings", None)  # they name the program's own symbols
        if node.target is aten.lstm.input:
            node.target = _lstm
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for spec, node in zip(program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True):
        name, stand_in = spec.target or spec.arg.name, None
        if isinstance(spec.arg, ConstantArgument):
            arguments.append(spec.arg.value)
            _replace(node, spec.arg.value)
        elif spec.kind == InputKind.USER_INPUT:
            _require_plain(name, node, node.meta["val"])
            arguments.append(sizes.like(node.meta["val"]))
            flat.held.append(None)
            flat.examples.append(arguments[-1])
        elif isinstance(tensor := tensors.get(name), torch.Tensor) and tensor.layout == torch.strided:
            _require_plain(name, node, tensor)
            tensor = tensor.detach().resolve_conj().resolve_neg()
            held = Held(name, torch.view_as_real(tensor) if tensor.is_complex() else tensor)
            if stand_in := by_memory.get(held.memory):
                _replace(node, stand_in)
            else:
                flat.held.append(held)
                flat.examples.append(sizes.like(held.tensor))
                stand_in = by_memory[held.memory] = _as_complex(node, body) if tensor.is_complex() else node
        else:
            raise ValueError(f"An exported model cannot hold {name!r}, which is no strided tensor.")
        targets[name] = stand_in or node
    _give_user_results(program, graph, targets)
    flat.module.recompile()
    # On symbolic sizes, the guards that `torch.export` kept become those of the new trace.
    if any(isinstance(each, torch.SymInt) for example in arguments for each in getattr(example, "shape", [example])):
        getattr(program.module(), "_guards_fn", lambda *_: None)(*arguments)
    return flat


def _lstm(x: torch.Tensor, states: list[torch.Tensor], *arguments: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch 2.11 traces the last states with a dimension too many."""
    output, *last = aten.lstm.input(x, states, *arguments)
    return output, *(new.reshape(old.shape) for new, old in zip(last, states, strict=True))


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return not tensor.storage_offset() and tensor.permute(tensor.dim_order()).is_contiguous()


def _require_plain(name: str, node: fx.Node, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        return
    if value.device.type not in ("cpu", "cuda"):
        raise ValueError(f"Fusile exports programs for the CPU and for CUDA, but {name!r} is on {value.device}.")
    # The model keeps no gap, so the strides in the call would address other elements.
    users = (user for view in with_views([node]) for user in view.users)
    if any("as_strided" in str(user.target) for user in users) and not _fills_its_storage(value):
        raise ValueError(f"as_strided may reach outside {name!r}, which is only a part of its storage. Clone it.")


def _replace(old: fx.Node, new: Any) -> None:
    for user in list(old.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda each: new if each is old else each)
    old.graph.erase_node(old)


def _as_complex(pairs: fx.Node, body: fx.Node) -> fx.Node:
    with pairs.graph.inserting_before(body):
        view = pairs.graph.call_function(aten.view_as_complex.default, (pairs,))
    pairs.replace_all_uses_with(view, lambda user: user is not view)
    return view


def _give_user_results(program: ExportedProgram, graph: fx.Graph, targets: Mapping[object, fx.Node]) -> None:
    output, results, writes = graph.output_node(), [], []
    values: Any = output.args[0]
    with graph.inserting_before(output):
        for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
            if isinstance(spec.arg, ConstantArgument):
                continue
            if isinstance(traced := value.meta["val"], torch.Tensor):
                copy = graph.call_function(aten.clone.default, (value,), {"memory_format": torch.contiguous_format})
            elif isinstance(traced, torch.SymInt | int):
                copy = graph.call_function(aten.scalar_tensor.default, (value,), {"dtype": torch.int64})
            else:
                raise ValueError(f"An exported model gives tensors and sizes, but not a {type(traced).__name__}.")
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(copy)
            elif spec.kind.name.endswith("_MUTATION"):
                writes.append((targets[spec.target], copy))
            else:
                raise ValueError(f"An exported model cannot give a {spec.kind.name}. Export it for inference.")
        for write in writes:
            graph.call_function(aten.copy_.default, write)
    output.args = (tuple(results),)


def trace(flat: Flat, sizes: OpenSizes, decompositions: Mapping[Any, Callable[..., object]]) -> fx.GraphModule:
    """The graph of ATen operators, with the same inputs."""
    traced = []

    def keep(module: fx.GraphModule, role: Role) -> Run:
        if role.written_afterwards:
            raise ValueError("An exported model cannot change the sizes or the strides of an input or a buffer.")
        traced.append(module)
        return lambda _: None

    with (
        torch._guards.tracing(torch._guards.TracingContext(sizes.mode)),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        # As under `torch.export`. Choosing among libraries would guard on sizes, and would keep an LSTM whole.
        _ignore_backend_decomps(),
        settings_for_tracing(keeps_unused_draws=False),
    ):
        rules = Rules(decompositions, lambda _: None)
        with_default_floating_point(lambda: compile_through_aten(flat.module, flat.examples, keep, rules, None))
    return traced[0]
