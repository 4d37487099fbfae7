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


def path_with(module):
    """A PYTHONPATH on which a process finds that module of the tests."""
    return os.pathsep.join([os.path.dirname(module.__file__), *sys.path])


def run(source, *arguments, **environment):
    return output_of(start(source, *arguments, **environment))
