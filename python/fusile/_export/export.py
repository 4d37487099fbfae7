"""`fusile.export`: programs that share weights and state, as one zip archive."""

import json
import os
import struct
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from fusile._export.program import Operand, Program, Target
from fusile._export.weights import ALIGNMENT, Weights, as_stored
from fusile._files import replacing
from fusile._fusile import MODEL_VERSION, Exported, __version__, export_targets
from fusile._pytorch.exported_program import Held


def export(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    path: str | os.PathLike[str],
    *,
    targets: Sequence[str] | None = None,
    cores: int | None = None,
) -> None:
    """Writes a model that runs without PyTorch. Named programs share the weights and buffers that they have in common.

    `targets` are what to compile for: by default this machine's best instruction set and "avx2", or the architecture of
    the programs' GPU, such as "sm_90". Weights are laid out for the first. Work is cut up for so many `cores` or
    multiprocessors, by default this machine's, but runs on any number.
    """
    path = Path(path)
    if cores is not None and (type(cores) is not int or not 0 < cores <= 4096):
        raise ValueError(f"cores must be a whole number from 1 to 4,096, not {cores!r}.")
    programs = [Program(*pair) for pair in _by_name(program).items()]
    state, device = _state_of(programs), _device_of(programs)
    targets = _checked_targets(targets, device)
    frozen = _freeze(programs, set(state), Target(targets[0], cores or 0, device))
    obstacles = [line for pair in zip(programs, frozen, strict=True) for line in Program.obstacles(*pair)]
    if obstacles:
        lines = "\n".join(dict.fromkeys(obstacles))
        raise NotImplementedError(f"An exported model has no PyTorch to fall back on, for these operators:\n{lines}")

    weights, members = Weights(), dict[str, str | bytes]()

    def place(held: Held) -> Operand:
        return {"state": list(state).index(held.memory)} if held.memory in state else {"weight": weights.add(*held)}

    entries = []
    for number, (each, graph) in enumerate(zip(programs, frozen, strict=True)):
        members[name := f"programs/{number}/graph.txt"] = graph.text()
        kernels = {
            target: _add_kernels(members, f"programs/{number}/{target}", graph.kernels_for(target))
            for target in targets
        }
        operands = each.operands(graph, device, place)
        entries.append(each.entry | {"graph": name, "kernels": kernels, "operands": operands})
    buffers = [
        {
            "name": held.name,
            "bytes": held.tensor.nbytes,
            "weight": None if _is_zeros(held.tensor) else weights.add(*held),
        }
        for held in state.values()
    ]
    header = {"format": "fusile-model", "version": MODEL_VERSION, "written by": f"Fusile {__version__}"}
    members["manifest.json"] = json.dumps(
        header | {"device": device.type, "weights": list(weights.tensors), "state": buffers, "programs": entries}
    )
    with replacing(path) as file:
        _write_archive(file, weights, members)


def _by_name(program: object) -> Mapping[str, ExportedProgram]:
    programs: Mapping[str, Any] = program if isinstance(program, Mapping) else {"forward": program}
    if not programs or not all(isinstance(name, str) and name and name.isprintable() for name in programs):
        raise ValueError(f"A model needs one program or more, each with a string for its name, not {list(programs)}.")
    for each in programs.values():
        if not isinstance(each, ExportedProgram):
            raise TypeError(f"fusile.export takes what torch.export.export returns, not a {type(each).__name__}.")
    return programs


def _device_of(programs: Sequence[Program]) -> torch.device:
    """If any of them uses a GPU, all their work moves there."""
    gpus = {gpu for each in programs for gpu in each.gpus()}
    if len(gpus) > 1:
        raise ValueError(f"An exported model runs on one GPU, but this one uses {sorted(map(str, gpus))}.")
    return gpus.pop() if gpus else torch.device("cpu")


def _checked_targets(targets: Sequence[str] | None, device: torch.device) -> list[str]:
    runs_here = dict(export_targets(device))
    if targets is None:
        targets = [name for name, runs in runs_here.items() if runs][:1] + ["avx2"] * (device.type == "cpu")
    if isinstance(targets, str) or not targets or not set(targets) <= runs_here.keys():
        raise ValueError(f"targets must be a list of some of {list(runs_here)} on {device}, not {targets!r}.")
    return list(dict.fromkeys(targets))


def _state_of(programs: Sequence[Program]) -> dict[object, Held]:
    """The tensors that any of them writes to, by their memory. Any other must be that very one, or apart from it."""
    state = {held.memory: held for each in programs for held in each.written}
    others = {(each.name, held.name): held for each in programs for held in each.held.values()}
    spans = {held.memory: _span_of(held.tensor) for held in others.values()}
    for written in state.values():
        for (program, name), other in others.items():
            if other.memory == written.memory:
                continue
            if name == written.name:
                raise ValueError(
                    f"The buffer {name!r} is written to, but {program!r} has one of its own by that name. To share it, "
                    "export all programs from one module, or put one tensor in their state_dicts."
                )
            (start, end), (other_start, other_end) = spans[written.memory], spans[other.memory]
            if max(start, other_start) < min(end, other_end):
                raise ValueError(f"The buffer {written.name!r} is written to, so it must not overlap {name!r}.")
    return state


def _span_of(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * (tensor.numel() > 0)


def _is_zeros(tensor: torch.Tensor) -> bool:
    return not as_stored(tensor).flatten().view(torch.uint8).any()


def _freeze(programs: Sequence[Program], state: set[object], target: Target) -> list[Exported]:
    """A weight that one program reads as it lies, as decoding does, is not held a second time in another's layout."""
    frozen = [each.freeze(state, target) for each in programs]
    read = [each.held_at(graph.inputs_read) for each, graph in zip(programs, frozen, strict=True)]
    for k, each in enumerate(programs):
        by_others = set[object]().union(*read[:k], *read[k + 1 :])
        if shared := by_others & each.held_at(set(frozen[k].inputs_hoisted)):
            frozen[k] = each.freeze(state | shared, target)
    return frozen


def _add_kernels(members: dict[str, str | bytes], stem: str, kernels: dict[str, Any]) -> dict[str, Any]:
    """Gives them with the names of members in place of their bytes."""
    names = {key: f"{stem}.{key}" for key, value in kernels.items() if isinstance(value, bytes)}
    members.update({name: kernels[key] for key, name in names.items()})
    return kernels | names


def _write_archive(file: BinaryIO, weights: Weights, members: Mapping[str, str | bytes]) -> None:
    """The weights come first, and an extra field that means nothing aligns them."""
    first = zipfile.ZipInfo("weights.safetensors")
    first.CRC = first.compress_size = 0
    padding = -(len(first.FileHeader(zip64=True)) + 4) % ALIGNMENT
    first.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(first, "w", force_zip64=True) as member:
            weights.write(member)
        for name, contents in members.items():
            archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_DEFLATED if name.endswith(".txt") else None)
