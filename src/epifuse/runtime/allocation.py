"""Allocates a prepared call's results and workspaces, whose layouts are known in advance."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import are_deterministic_algorithms_enabled

from epifuse.torch_compat import current_device, empty_strided_cuda

Allocator = Callable[[], torch.Tensor]


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Allocator:
    """Return a function that does what `torch.empty_strided` does with these arguments."""
    shape, strides, device_index = tuple(shape), tuple(strides), device.index
    through_dispatcher = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda":
        return through_dispatcher

    def allocate() -> torch.Tensor:
        # The shortcut knows only the current device, and would not fill the memory with NaN, as
        # PyTorch's deterministic mode does.
        if current_device() == device_index and not are_deterministic_algorithms_enabled():
            return empty_strided_cuda(shape, strides, dtype)
        return through_dispatcher()

    return allocate
