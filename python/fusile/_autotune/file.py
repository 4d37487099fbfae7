"""The file in which a team keeps the decisions of tuning. docs/reference/tuning-file.md gives its format."""

import contextlib
import fcntl
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from fusile._files import write_whole

FORMAT = "fusile-tuning"
VERSION = 1
MAX_BYTES = 64 << 20
# Of an entry. One without it is from a release that gave graphs with products, and some knobs, other names.
REVISION = 2
_RENAMED_KNOBS = {"along_kept": "across", "splits": "split", "abreast": "interleaved"}
# What LLVM 14 calls the CPUs that are newer than it.
_FORMER_CPUS = {
    "znver4": "znver3",
    "znver5": "generic",
    **dict.fromkeys(("emeraldrapids", "graniterapids"), "icelake-client"),
    **dict.fromkeys(("raptorlake", "meteorlake", "arrowlake", "arrowlake-s", "lunarlake", "sierraforest"), "goldmont"),
}


class Decision(TypedDict):
    id: str
    subject: str
    choice: str


class Dynamic(TypedDict):
    """A graph with symbolic sizes: a fingerprint that does not depend on them, and those that it was tuned for."""

    graph: str
    sizes: dict[str, int]


def decisions_on(hardware: str, by_hardware: dict[str, list[Decision]]) -> list[Decision] | None:
    """In today's names."""
    cpu, space, rest = hardware.partition(" ")
    found = by_hardware.get(hardware, by_hardware.get(_FORMER_CPUS.get(cpu, cpu) + space + rest))
    rename = functools.partial(re.sub, r"\w+(?==)", lambda knob: _RENAMED_KNOBS.get(knob[0], knob[0]))
    return found and [{**decision, "choice": rename(decision["choice"])} for decision in found]


class TuningFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"The folder of the tuning file {self.path} does not exist.")

    def decisions_for(self, graph: str) -> dict[str, list[Decision]]:
        """By hardware."""
        return {entry["hardware"]: entry["decisions"] for entry in self._read()["graphs"] if entry["graph"] == graph}

    def older_decisions(self, hardware: str) -> list[list[Decision]]:
        """Of each entry whose graph may have another id today, the longest first."""
        older = (entry for entry in self._read()["graphs"] if "revision" not in entry)
        found = (decisions_on(hardware, {entry["hardware"]: entry["decisions"]}) for entry in older)
        return sorted(filter(None, found), key=len, reverse=True)

    def dynamic_graph(self, name: str) -> Dynamic | None:
        known = (entry["dynamic"] for entry in self._read()["graphs"] if "dynamic" in entry)
        return next((dynamic for dynamic in known if dynamic["graph"] == name), None)

    def add(self, graph: str, hardware: str, decisions: list[Decision], dynamic: Dynamic | None) -> None:
        """Keeps all that the file holds. The caller has the lock."""
        document = self._read()
        entry = {"graph": graph, "hardware": hardware, "revision": REVISION, "decisions": decisions}
        document["graphs"].append(entry | {"dynamic": dynamic} if dynamic else entry)
        document["graphs"].sort(key=lambda each: (each["graph"], each["hardware"]))
        try:
            write_whole(self.path, json.dumps(document, indent=2) + "\n")
        except OSError as error:
            raise OSError(error.errno, f"Cannot write the tuning file {self.path}: {error.strerror}") from error

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The lock is on the folder, since writing replaces the file."""
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def _read(self) -> dict[str, Any]:
        if not self.path.exists():
            return {"format": FORMAT, "version": VERSION, "graphs": []}
        try:
            if self.path.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
            return _validated(json.loads(self.path.read_bytes()))
        except (ValueError, RecursionError, OSError) as error:
            raise ValueError(f"Cannot read the tuning file {self.path}: {error}") from error


def _validated(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it does not have "format": "{FORMAT}"')
    _require(document, "the file", version=int)
    if document["version"] != VERSION:
        origin = "is from a newer Fusile" if document["version"] > VERSION else "does not exist"
        raise ValueError(f"its version, {document['version']}, {origin}; this one reads version {VERSION}")
    _require(document, "the file", graphs=list)
    for number, entry in enumerate(document["graphs"]):
        _require(entry, f"graphs[{number}]", graph=str, hardware=str, decisions=list)
        if "dynamic" in entry:
            _require(entry["dynamic"], where := f"graphs[{number}].dynamic", graph=str, sizes=dict)
            if not all(type(size) is int and 0 <= size < 2**62 for size in entry["dynamic"]["sizes"].values()):
                raise ValueError(f'each of the "sizes" of {where} must be a whole number from 0 to 2^62')
        for position, decision in enumerate(entry["decisions"]):
            _require(decision, f"graphs[{number}].decisions[{position}]", id=str, subject=str, choice=str)
    return document


def _require(value: object, where: str, **fields: type) -> None:
    names = {int: "a whole number", str: "a string", list: "a list", dict: "an object"}
    for name, kind in fields.items():
        if not isinstance(value, dict) or type(value.get(name)) is not kind:
            raise ValueError(f'{where} must have "{name}", {names[kind]}')
