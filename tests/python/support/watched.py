"""A backend that shows what it compiles."""

from fusile._backend import Backend


class Watched(Backend):
    def __init__(self, on_compiled, debug=None):
        super().__init__(debug)
        self._on_compiled = on_compiled

    def _adopt(self, module, function, seconds):
        self._on_compiled(function)
        return function


def library_calls(function):
    return [step["ops"][0] for step in function.steps if step["reason"]]
