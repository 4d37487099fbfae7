"""Where in the user's program an operator came from."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import fx

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in .*\n?(?! *File ") *(.*)', re.MULTILINE)
_PYTORCH = Path(torch.__file__).parent


class Line(NamedTuple):
    """A line of source."""

    file: str
    number: int
    text: str

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    def __str__(self) -> str:
        return f"{self.short_path}:{self.number}: {self.text}"

    @property
    def short_path(self) -> str:
        """From the nearest folder that Python imports from, such as "transformers/models/bert/modeling_bert.py"."""
        path = Path(self.file)
        inside = [
            path.relative_to(root) for root in map(os.path.abspath, [".", *sys.path]) if path.is_relative_to(root)
        ]
        return str(min([*inside, path], key=lambda each: len(each.parts)))


def nodes_at(nodes: Sequence[fx.Node], origins: Iterable[int]) -> list[fx.Node]:
    """The compiler knows a node by its position in the graph, and gives -1 for work of its own."""
    return [nodes[origin] for origin in origins if origin >= 0]


def innermost(frames: Sequence[Line]) -> Sequence[Line]:
    """The last that is not PyTorch's own, if there is any."""
    return ([frame for frame in frames if not Path(frame.file).is_relative_to(_PYTORCH)] or frames)[-1:]


def lines_of(nodes: Iterable[fx.Node]) -> list[Line]:
    """For each node the innermost line, without repeats."""
    lines: list[Line] = []
    for node in nodes:
        frames = [
            Line(file, int(number), text) for file, number, text in _FRAME.findall(node.meta.get("stack_trace") or "")
        ]
        lines += innermost(frames)
    return list(dict.fromkeys(lines))
