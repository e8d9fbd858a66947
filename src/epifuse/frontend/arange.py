"""`torch.arange` in an epilogue, and the values that are computed from it alone.

A kernel already knows each element's position, so `arange` is recorded as a step, and so are the
cheap operations that turn positions into masks. Any other operation that touches neither the
accumulator nor an argument must run as ordinary PyTorch. For such an operation, the positions are
materialized as real tensors after all.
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
    """Tracks the proxies that depend only on `arange`, with the call that produced each."""

    def __init__(self) -> None:
        self._producers: dict[tuple[int], Call] = {}

    def keep(self, proxy: Proxy, call: Call) -> Proxy:
        """Note that `proxy`, the result of `call`, depends only on `arange`. Return `proxy`."""
        self._producers[proxy.reference] = call
        return proxy

    def call(self, record: Callable[..., Any], call: Call) -> Any:
        """Pass `call` to `record`, or run it eagerly if it is costly work on positions alone."""
        function, args, kwargs = call
        if _writes_to_a_proxy(*call):
            self._producers.clear()  # any tracked proxy may be a view of the one that is written
        items = tree_leaves((args, kwargs))
        if any(type(item) is Proxy and item.reference not in self._producers for item in items):
            return record(*call)
        dtypes = (item.dtype if type(item) is torch.Tensor else item for item in items)
        if _is_cheap(function, args) and all(dtype is not torch.float64 for dtype in dtypes):
            return self.keep(record(*call), call)
        return self._materialize(call)

    def _materialize(self, call: Call) -> Any:
        """Run `call` on real tensors, recomputing each proxy among its arguments."""
        function, *rest = call
        args, kwargs = tree_map_only(
            Proxy, lambda p: self._materialize(self._producers[p.reference]), rest
        )
        with disable_torch_function():
            return function(*args, **kwargs)


def _writes_to_a_proxy(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    by_name = name == "setitem" or (name.endswith("_") and name not in _CHEAP)
    writes = by_name or function in _IN_PLACE_OPERATORS or bool(kwargs.get("inplace"))
    return writes and bool(args) and type(args[0]) is Proxy


def _is_cheap(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether a call on positions is worth fusing. A view is, if it only adds axes of size 1."""
    name = getattr(function, "__name__", "")
    if name in ("view", "reshape"):
        return sum(size != 1 for size in tree_leaves(args[1:])) <= 1
    if name == "getitem":
        trivial_indices = (None, ..., slice(None))
        return all(
            not torch.is_tensor(part) and part in trivial_indices for part in tree_leaves(args[1])
        )
    return name in _CHEAP
