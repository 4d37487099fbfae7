"""How a program's arguments and results nest, and the name that this gives each tensor."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from fusile._model import Tree


def nesting_of_arguments(program: ExportedProgram) -> tuple[Tree, list[str]]:
    """One dictionary of the positional and the keyword arguments, and the names of the tensors in it."""
    leaves = (spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT)
    positional, keywords = program.call_spec.in_spec.children()
    signature: Any = program.module_call_graph[0].signature
    given = (signature.forward_arg_names or [f"input_{k}" for k in range(positional.num_children)])[
        : positional.num_children
    ]
    names: list[str] = []
    pairs = zip([*given, *keywords.context], [*positional.children(), *keywords.children()], strict=True)
    return {"dict": [[key, _tree(spec, key, leaves, names)] for key, spec in pairs]}, names


def count_of_positional(program: ExportedProgram) -> int:
    return int(program.call_spec.in_spec.child(0).num_children)


def nesting_of_results(program: ExportedProgram) -> tuple[Tree, list[str]]:
    leaves = (spec.arg for spec in program.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT)
    spec, names = program.call_spec.out_spec, list[str]()
    return _tree(spec, "" if _keys_of(spec) else "output", leaves, names), names


def _tree(spec: Any, path: str, leaves: Iterator[object], names: list[str]) -> Tree:
    if spec.is_leaf():
        if isinstance(leaf := next(leaves), ConstantArgument):
            return {"constant": {"float": repr(float(leaf.value))} if isinstance(leaf.value, float) else leaf.value}
        # It also names a file.
        name = path.replace("/", "_")
        while name in names:
            name += "_"
        names.append(name)
        return {"tensor": len(names) - 1}
    keys = _keys_of(spec)
    pairs = zip(keys or range(spec.num_children), spec.children(), strict=True)
    items = [[key, _tree(child, f"{path}.{key}".lstrip("."), leaves, names)] for key, child in pairs]
    if keys is not None:
        return {"dict": items}
    return {"list" if spec.type is list else "tuple": [tree for _, tree in items]}


def _keys_of(spec: Any) -> Sequence[object] | None:
    """Of a dictionary, a dataclass, or a class like them, such as transformers' outputs."""
    context = spec.context if isinstance(spec.context, list) else None
    for keys in (context, *(context or ())):
        is_one_each = isinstance(keys, list) and len(keys) == spec.num_children
        if is_one_each and all(isinstance(key, str | int) for key in keys or ()):
            return keys
    return None
