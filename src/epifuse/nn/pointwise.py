"""Tells whether an activation is pointwise, and so gives the same values for any input shape.

Blocks of scales run along the tokens, so an fp8 layer flattens its input to a matrix. It may fuse
only an activation that cannot notice that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from epifuse.fusions import Activation
from epifuse.torch_compat import TorchDispatchMode, aten_to_copy

_SHAPE_QUERIES = {"shape", "size", "numel", "dim", "ndim", "stride", "__len__"}


class _RefuseShapeQueries(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A property arrives as the `__get__` method of its descriptor.
        named = func.__self__ if func.__name__ == "__get__" else func
        if named.__name__ in _SHAPE_QUERIES:
            raise ValueError("The activation reads its input's shape.")
        return func(*args, **(kwargs or {}))


class _RefuseOtherOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        takes_no_tensor = not any(isinstance(arg, Tensor | list | tuple) for arg in args)
        if not (torch.Tag.pointwise in func.tags or func is aten_to_copy or takes_no_tensor):
            raise ValueError(f"The activation calls {func}, which is not pointwise.")
        return func(*args, **(kwargs or {}))


def is_pointwise(activation: Activation) -> bool:
    """Whether `activation` calls only pointwise operators, on nothing but its input and scalars."""
    probe = torch.empty(2, 3, 5, device="meta")
    try:
        with _RefuseShapeQueries(), _RefuseOtherOperators():  # type: ignore[no-untyped-call]
            result = activation(probe)
    except Exception:  # a tensor of its own, for example, does not match the probe
        return False
    return isinstance(result, Tensor) and result.shape == probe.shape
