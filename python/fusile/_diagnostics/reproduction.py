"""Writes a script that runs some nodes of an ATen graph through Fusile, and needs no other file."""

import base64
import io
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fusile._pytorch.sizes import example_of
from fusile._pytorch.tensors import is_fake

_MOST_BYTES_KEPT = 64 << 10
_MOST_NOT_FINITE_KEPT = 16

_SCRIPT = '''\
"""Fusile failed, or diverged from ATen, on these operators with PyTorch {version}. This raises if it still does."""

import base64
import io
import math
import operator
from math import inf, nan

import torch
from torch import device


def saved(text):
    return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)


def like(size, stride, dtype, device, least, most, not_finite):
    """It stands in for a tensor that was too large to keep, or only traced."""
    values = least + (most - least) * torch.rand(size, dtype=torch.float64)
    for position, value in not_finite.items():
        values[position] = value
    tensor = torch.empty_strided(size, stride, dtype=dtype, device=device)
    return tensor.copy_(values if dtype.is_floating_point else values.round())

{function}

inputs = [
{inputs}]
torch.compile(forward, backend="fusile", options={{"verify": True, "matmul": "generated"}})(None, *inputs)
'''


def write_reproduction(
    module: fx.GraphModule, nodes: list[fx.Node], known: dict[fx.Node, Any], graph_text: str
) -> Path:
    """The last of `nodes` is the result, and `known` has their real or traced operands.

    `graph_text` is written beside the script, with the suffix ".graph".
    """
    graph = fx.Graph()
    inputs: list[str] = []
    copies: dict[fx.Node, Any] = {}

    def as_input(node: fx.Node, value: Any) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        copies[node] = graph.placeholder(f"input_{len(inputs)}") if is_tensor else example_of(value)
        inputs.extend([_spelled(value)] if is_tensor else [])

    for node in dict.fromkeys(each for user in nodes for each in user.all_input_nodes):
        if node.op == "get_attr":
            as_input(node, fx.Interpreter(module).fetch_attr(str(node.target)))
        elif node in known:
            as_input(node, known[node])
    for node in nodes:
        if node.op != "get_attr":
            copies[node] = graph.call_function(node.target, *fx.map_arg((node.args, node.kwargs), copies.__getitem__))  # type: ignore[arg-type]
    graph.output(copies[nodes[-1]])

    function = graph.python_code("self").src.replace("_operator.", "operator.").strip()
    source = _SCRIPT.format(
        version=torch.__version__, function=f"\n{function}\n", inputs="".join(f"    {each},\n" for each in inputs)
    )
    folder = Path(tempfile.mkdtemp(prefix="fusile-"))
    (folder / "reproduction.graph").write_text(graph_text)
    (folder / "reproduction.py").write_text(source)
    return folder / "reproduction.py"


def _spelled(tensor: torch.Tensor) -> str:
    is_traced = is_fake(tensor)
    if not is_traced and tensor.nbytes <= _MOST_BYTES_KEPT:
        torch.save(tensor, file := io.BytesIO())
        return f"saved({base64.b64encode(file.getvalue()).decode()!r})"
    least, most, not_finite = (0, 1, {}) if is_traced else _summary_of(tensor.double())
    size, stride = (tuple(map(example_of, numbers)) for numbers in (tensor.shape, tensor.stride()))
    return f"like({size}, {stride}, {tensor.dtype}, {str(tensor.device)!r}, {least}, {most}, {not_finite})"


def _summary_of(tensor: torch.Tensor) -> tuple[float, float, dict[tuple[int, ...], float]]:
    """The range of the finite values, and the first few NaNs and infinities of each sign, by position."""
    least, most = tensor.nan_to_num(0, 0, 0).aminmax()
    kinds = (tensor.isnan(), tensor.isposinf(), tensor.isneginf())
    positions = [tuple(position) for kind in kinds for position in kind.nonzero()[:_MOST_NOT_FINITE_KEPT].tolist()]
    return least.item(), most.item(), {position: tensor[position].item() for position in positions}
