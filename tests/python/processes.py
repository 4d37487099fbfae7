"""Runs Python source in processes of its own."""

import os
import subprocess
import sys
import textwrap


def start(source, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output


def run(source, *arguments, **environment):
    return output_of(start(source, *arguments, **environment))
