"""The `fusile` command. All of it but what it says of PyTorch is in src/cli."""

import importlib.util
import signal
import sys

from fusile import _fusile


def main() -> int:
    # Python would handle these only once the command had finished.
    for name in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(name, signal.SIG_DFL)
    words = sys.argv[1:]
    # A model needs none, and starts much sooner without. For a graph, PyTorch loads NVRTC.
    needs_pytorch = not any(word.endswith(".fusile") for word in words) and importlib.util.find_spec("torch")
    return _fusile.main(words, _pytorch() if needs_pytorch else "not installed")


def _pytorch() -> str:
    import torch

    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{torch.__version__}, {build}, {torch.get_num_threads()} threads"
