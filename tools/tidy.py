"""Run clang-tidy, in parallel, on each of the project's units in a build folder's compilation database.

clang-tidy takes longer than the compiler, so a pass is remembered, for all clones, under a hash of everything that
decides it: the tool's version, its settings, the compile command and the bytes of every file that the source includes.
"""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusile-tidy"

# One entry of compile_commands.json.
Unit = dict[str, str]


@functools.cache
def digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def files_read(unit: Unit) -> list[Path]:
    """The source and all that it includes, as the compiler reports them."""
    command = shlex.split(unit["command"])
    command[command.index("-o") + 1] = "-"
    rule = subprocess.check_output([*command, "-M"], cwd=unit["directory"], text=True)
    _target, *names = shlex.split(rule.replace("\\\n", " "))
    return [Path(unit["directory"], name) for name in names]


def fingerprint(unit: Unit, tidy: list[str]) -> str:
    setup = [subprocess.check_output([*tidy, flag, unit["file"]], text=True) for flag in ("--version", "--dump-config")]
    text = "\n".join([*setup, *tidy, unit["command"]]).replace(str(ROOT), "")
    return hashlib.sha256(b"".join([text.encode(), *map(digest, files_read(unit))])).hexdigest()


def passes(unit: Unit, tidy: list[str]) -> bool:
    stamp = PASSES / fingerprint(unit, tidy)
    if not stamp.exists():
        result = subprocess.run([*tidy, unit["file"]], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if result.returncode != 0:
            print(result.stdout, flush=True)
            return False
        stamp.touch()
    return True


def is_ours(unit: Unit) -> bool:
    return "nanobind-static" not in unit["file"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the clang-tidy to run")
    parser.add_argument("build", type=Path, help="the folder that holds compile_commands.json")
    options = parser.parse_args()

    units = list(filter(is_ours, json.loads((options.build / "compile_commands.json").read_text())))
    tidy = [options.program, "--quiet", "-p", str(options.build)]
    PASSES.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda unit: passes(unit, tidy), units))
    print(f"clang-tidy: findings in {results.count(False)} of {len(units)} units")
    return 0 if units and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
