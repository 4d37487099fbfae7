"""The `fusile` command. All of it but what it says of PyTorch is in src/cli."""

import signal
import sys

import torch

from fusile import _fusile


def main() -> int:
    # Python would handle these only once the command had finished.
    for name in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(name, signal.SIG_DFL)
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return _fusile.main(sys.argv[1:], f"{torch.__version__}, {build}, {torch.get_num_threads()} threads")
