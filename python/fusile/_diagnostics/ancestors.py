"""The part of an FX graph on which some of its nodes depend."""

from collections.abc import Collection, Container

from torch import fx


def ancestors_of(results: Collection[fx.Node], known: Container[fx.Node] = ()) -> list[fx.Node]:
    """The results and the nodes that lead to them from those that are known, in order."""
    ancestors, pending = set(results), list(results)
    while pending:
        fresh = {each for each in pending.pop().all_input_nodes if each not in known and each not in ancestors}
        ancestors |= fresh
        pending += fresh
    return sorted(ancestors)
