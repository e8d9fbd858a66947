"""Has transformers' `get_memory_footprint` count a quantized weight's codes and scales."""

from typing import Any

from torch.nn import Module

from epifuse.formats.qtensor import QTensor
from epifuse.hf.overrides import State, override


def add_footprint(model: Module) -> None:
    if hasattr(type(model), "get_memory_footprint"):
        override(model, "get_memory_footprint", _footprint, State())


def _footprint(model: Module, inner: Any, _: State, /, return_buffers: bool = True) -> int:
    """Correct transformers' sum, which multiplies each tensor's length by its dtype's size."""
    tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
    quantized = [tensor for tensor in tensors if isinstance(tensor, QTensor)]
    saved = sum(tensor.numel() * tensor.element_size() - tensor.nbytes for tensor in quantized)
    return int(inner(return_buffers)) - saved
