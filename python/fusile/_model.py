"""An exported model as a Python callable. Nothing here imports PyTorch."""

import copy
import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from fusile._fusile import Session

# How arguments or results nest. docs/reference/model-file.md gives the form.
Tree = dict[str, Any]


class Model:
    """Named programs, their weights, and one state: the buffers that they write to.

    Call it if it has one program, and otherwise `model["name"]`. Arguments nest as they did for `torch.export.export`.
    Tensors go in and come out as DLPack arrays, which `numpy.from_dlpack` and `torch.from_dlpack` take without a copy.
    On a GPU a call only queues its work. Inputs may be there or on the CPU, and results are there.
    """

    def __init__(self, session: Session, threads: int, stream: int = 0) -> None:
        self._session, self._threads, self._stream = session, threads, stream
        self._programs = {each["name"]: each for each in json.loads(session.manifest.encode())["programs"]}

    @property
    def programs(self) -> list[str]:
        return list(self._programs)

    @property
    def target(self) -> str:
        """What the kernels were compiled for, such as "avx2" or "sm_90"."""
        return self._session.target

    @property
    def device(self) -> str:
        """Where it runs, such as "cpu" or "cuda:0"."""
        return self._session.device

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if len(self._programs) > 1:
            raise TypeError(f"The model has several programs. Call one as model[name], of {self.programs}.")
        return self._run(next(iter(self._programs.values())), *args, **kwargs)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._programs:
            raise KeyError(f"The model has no program {name!r}. It has {self.programs}.")
        return functools.partial(self._run, self._programs[name])

    def fresh(self) -> "Model":
        """The same weights and kernels, with a new state as it was exported. Calls that share a state take turns."""
        return Model(self._session.fresh(), self._threads, self._stream)

    def on_stream(self, stream: int) -> "Model":
        """The same model and state, whose calls go to the CUDA stream with this handle. The default stream is 0."""
        if type(stream) is not int or not 0 <= stream < 2**63:
            raise ValueError(f"stream must be a handle, such as torch.cuda.Stream().cuda_stream, not {stream!r}.")
        other = copy.copy(self)
        other._stream = stream
        return other

    def reset(self) -> None:
        """Puts the state back as it was exported."""
        self._session.reset()

    def seed(self, value: int) -> None:
        """Makes the random numbers of the calls that follow repeatable."""
        self._session.seed(value % 2**64)

    def _run(self, program: dict[str, Any], /, *args: object, **kwargs: object) -> Any:
        names = [name for name, _ in program["arguments"]["dict"][: program["positional"]]]
        if len(args) > len(names):
            raise TypeError(f"{program['name']!r} takes {names} by position, but was given {len(args)}.")
        given = dict(zip(names, args, strict=False))
        if repeated := given.keys() & kwargs.keys():
            raise TypeError(f"The argument {min(repeated)!r} is given twice.")
        inputs: list[object] = []
        _flatten(program["arguments"], given | kwargs, "", inputs)
        return _unflatten(program["results"], self._session.run(program["name"], inputs, self._threads, self._stream))


def load(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    threads: int | None = None,
    gpu: int = 0,
    cuda_graphs: bool = False,
) -> Model:
    """Opens a file that `fusile.export` wrote. It holds machine code, so trust it as you would a program.

    By default it takes the fastest kernels that this processor runs, and uses a thread for each core. A model for a GPU
    runs on the one whose index is `gpu`. With `cuda_graphs` it replays calls that repeat, and no other thread may
    wait for the whole device while it is called.
    """
    if threads is not None and (type(threads) is not int or not 0 < threads < 2**16):
        raise ValueError(f"threads must be a whole number from 1 to 65,535, not {threads!r}.")
    if type(gpu) is not int or not 0 <= gpu < 2**16:
        raise ValueError(f"gpu must be the index of a CUDA device, not {gpu!r}.")
    return Model(Session(path, target or "", gpu, bool(cuda_graphs)), threads or 0)


def _flatten(tree: Tree, value: Any, path: str, inputs: list[object]) -> None:
    ((kind, inner),) = tree.items()
    if kind == "tensor":
        if getattr(value, "is_neg", bool)():
            raise ValueError(f"The input {path!r} is negated lazily, which DLPack cannot tell. Call resolve_neg().")
        inputs.append(value)
    elif kind == "constant":
        if repr(float(value) if isinstance(value, float) else value) != repr(_constant(inner)):
            raise ValueError(
                f"The argument {path!r} was exported as the constant {_constant(inner)!r}, but is {value!r}."
            )
    elif kind == "dict":
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        keys = [key for key, _ in inner]
        missing = [key for key, each in inner if key not in items and "constant" not in each]
        if missing or (items is value and not items.keys() <= set(keys)):
            raise TypeError(f"{repr(path) if path else 'The arguments'} must be {keys}, not {list(items)}.")
        for key, each in inner:
            if key in items:
                _flatten(each, items[key], f"{path}.{key}".lstrip("."), inputs)
    elif isinstance(value, list | tuple) and len(value) == len(inner):
        for position, (each, item) in enumerate(zip(inner, value, strict=True)):
            _flatten(each, item, f"{path}.{position}", inputs)
    else:
        raise TypeError(f"The argument {path!r} must be a {kind} of {len(inner)} items.")


def _unflatten(tree: Tree, outputs: list[object]) -> Any:
    ((kind, inner),) = tree.items()
    if kind == "tensor":
        return outputs[inner]
    if kind == "constant":
        return _constant(inner)
    if kind == "dict":
        return {key: _unflatten(each, outputs) for key, each in inner}
    return (list if kind == "list" else tuple)(_unflatten(each, outputs) for each in inner)


def _constant(stored: Any) -> object:
    """A float is stored as text, since JSON has no infinity."""
    return float(stored["float"]) if isinstance(stored, dict) else stored
