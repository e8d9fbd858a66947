"""Refuses to compile a Python loop over the tokens, as in a recurrent layer with no kernel.

Dynamo unrolls a loop. Each length would need a graph of its own, and a long one would take hours.
"""

import operator
from collections import Counter
from typing import Any

from torch import Tensor
from torch.fx import Graph

NODE_LIMIT = 1500  # a layer without such a loop has a few hundred
_MOST_ON_ONE_LINE = 4  # more calls of one operator than this come from a loop


class LoopError(Exception):
    """Its text says why a module is better left to Python."""


class Loops:
    """How often each line of code has called each operator, in the graphs of one class."""

    def __init__(self) -> None:
        self._counts: dict[tuple[Any, ...], int] = {}

    def check(self, graph: Graph) -> None:
        """Raise if a loop is longer or shorter in `graph` than it was in an earlier one."""
        counts = Counter(
            (
                node.meta.get("stack_trace"),
                tuple(path for path, _ in node.meta.get("nn_module_stack", {}).values()),
                node.target,
            )
            for node in graph.nodes
            if node.op in ("call_function", "call_method") and node.target is not operator.getitem
            if isinstance(node.meta.get("example_value"), Tensor)
        )
        for place, count in counts.items():
            earlier = self._counts.setdefault(place, count)
            if earlier != count and max(earlier, count) > _MOST_ON_ONE_LINE:
                raise LoopError("it has a Python loop whose length changes")
