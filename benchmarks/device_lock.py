"""Lets several processes take one GPU in turns, so that none is timed while another uses it."""

import contextlib
import fcntl

import torch

_path = None


@contextlib.contextmanager
def held():
    """Does nothing until `share` has been called. It may be nested."""
    global _path
    path, _path = _path, None
    try:
        with contextlib.ExitStack() as files:
            if path:
                fcntl.flock(files.enter_context(open(path, "a")), fcntl.LOCK_EX)
            yield
    finally:
        _path = path


def share(path):
    """Joins the processes that lock this file. Inductor's own tuning then holds the lock too, but Fusile's does not."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    global _path
    _path = path
    torch.set_num_threads(1)
    CachingAutotuner.bench = held()(CachingAutotuner.bench)
    AlgorithmSelectorCache.benchmark_choices = classmethod(held()(AlgorithmSelectorCache.benchmark_choices.__func__))
