"""`torch.arange` in an epilogue, and what is computed from it alone.

Positions cost a kernel nothing, so they are recorded, and so are the cheap steps that make masks of
them. Any other work that touches neither the product nor an argument must stay ordinary PyTorch.
For that, the positions are made after all.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from epifuse.frontend.proxy import BINARY, COMPARISONS, Proxy
from epifuse.torch_compat import disable_torch_function, tree_leaves, tree_map_only

_CHEAP = frozenset(
    [
        *COMPARISONS,
        *("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "neg", "abs"),
        *("and_", "or_", "xor", "invert", "lshift", "rshift", "where", "ones_like", "zeros_like"),
        *("unsqueeze", "expand", "expand_as", "to", "float", "int", "long"),
    ]
)
_IN_PLACE_OPERATORS = frozenset(getattr(operator, f"__i{name}__") for name in BINARY)

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Positions:
    def __init__(self) -> None:
        self._recipes: dict[tuple[int], Call] = {}

    def keep(self, proxy: Proxy, call: Call) -> Proxy:
        self._recipes[proxy.reference] = call
        return proxy

    def call(self, record: Callable[..., Any], call: Call) -> Any:
        function, args, kwargs = call
        if _writes_to_a_proxy(*call):
            self._recipes.clear()  # any of them may be a view of it
        items = tree_leaves((args, kwargs))
        if any(type(item) is Proxy and item.reference not in self._recipes for item in items):
            return record(*call)
        dtypes = (item.dtype if type(item) is torch.Tensor else item for item in items)
        if _is_cheap(function, args) and all(dtype is not torch.float64 for dtype in dtypes):
            return self.keep(record(*call), call)
        return self._made(call)

    def _made(self, call: Call) -> Any:
        function, *rest = call
        args, kwargs = tree_map_only(Proxy, lambda p: self._made(self._recipes[p.reference]), rest)
        with disable_torch_function():
            return function(*args, **kwargs)


def _writes_to_a_proxy(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    by_name = name == "setitem" or (name.endswith("_") and name not in _CHEAP)
    writes = by_name or function in _IN_PLACE_OPERATORS or bool(kwargs.get("inplace"))
    return writes and bool(args) and type(args[0]) is Proxy


def _is_cheap(function: Any, args: tuple[Any, ...]) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("view", "reshape"):
        return sum(size != 1 for size in tree_leaves(args[1:])) <= 1
    if name == "getitem":
        whole = (None, ..., slice(None))
        return all(not torch.is_tensor(part) and part in whole for part in tree_leaves(args[1]))
    return name in _CHEAP
