"""Notices a patch to the code that a graph was traced from.

Dynamo guards on most of the functions that it inlines, but not on a submodule's `forward`.
"""

import operator
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph
from torch.nn import Module


class TracedCode:
    """The methods of some modules' classes, and the functions in the files that define those."""

    def __init__(self) -> None:
        # For each class or file: a reference to it, a getter of its functions, and those functions.
        self._owners: dict[int, tuple[weakref.ref[Any], Callable[[Any], Any], Any]] = {}

    def add(self, module: Module) -> None:
        for kind in {type(each) for each in module.modules()}:
            bases = [base for base in kind.__mro__ if base not in Module.__mro__]
            methods = {name for base in bases for name in _function_names(base)}
            self._watch(kind, {"forward", "__call__", *methods})
            for file in filter(None, (sys.modules.get(base.__module__) for base in bases)):
                self._watch(file, {"__name__", *_function_names(file)})

    def _watch(self, owner: Any, names: set[str]) -> None:
        getter = operator.attrgetter(*names)
        # The dictionary is a new one, since another thread may be reading the old one.
        self._owners = self._owners | {id(owner): (weakref.ref(owner), getter, getter(owner))}

    def is_patched(self) -> bool:
        try:
            for reference, getter, functions in self._owners.values():
                if (owner := reference()) is not None and getter(owner) != functions:
                    return True
        except AttributeError:
            return True
        return False


def _function_names(owner: Any) -> list[str]:
    """The `kernels` package turns some functions into instances of `Module` that hold nothing."""
    return [
        name
        for name, item in vars(owner).items()
        if isinstance(item, FunctionType | staticmethod)
        or (isinstance(item, Module) and next(item.parameters(), None) is None)
    ]


def check_calls(graph: Graph) -> None:
    """Raise if `graph` calls a patched function of `F` by name, and so applies the patch twice."""
    for node in graph.nodes:
        is_functional = getattr(node.target, "__module__", None) == F.__name__
        if is_functional and getattr(F, node.target.__name__, node.target) is not node.target:
            raise NotImplementedError(f"`F.{node.target.__name__}` is patched")
