"""Lets peft prepare a quantized model for QLoRA, and merge adapters into its weights.

An adapter's update is mostly smaller than the step between two codes, so quantizing the sum would
lose it. A merged weight is therefore dense, until it is unmerged.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook

from epifuse.formats.qtensor import QTensor
from epifuse.hf.overrides import State, override, set_flag, states_of
from epifuse.hf.quantized_layers import Quantized
from epifuse.torch_compat import parameters_of

# With this flag, `prepare_model_for_kbit_training` turns on gradient checkpointing, and casts
# nothing to fp32. The flags of other quantizers would have transformers look for their packages.
_IS_QUANTIZED_FLAG = "hqq_quantized"
# Merging and unmerging in bf16 leave an error of about a quarter of this, relative to the weight.
_ROUNDING_ERROR = 2**-7


@dataclass
class _Merging(State):
    """The state of peft's layer around a quantized one."""

    set_aside: dict[str, Tensor] = field(default_factory=dict)  # the weight, while it is merged


def support_adapters(model: Module) -> None:
    """Prepare the adapters that `model` has around quantized layers, and those that it will get."""
    if not _has_quantized_layer(model):
        return
    _watch_new_adapters()
    for module in model.modules():
        if hasattr(module, "get_input_embeddings") and not hasattr(module, _IS_QUANTIZED_FLAG):
            set_flag(module, _IS_QUANTIZED_FLAG)
        for name, child in module.named_children():
            _add_merging(module, name, child)


def _has_quantized_layer(module: Module) -> bool:
    return any(any(states_of(each, Quantized)) for each in module.modules())


@functools.cache
def _watch_new_adapters() -> None:
    """Only this hook of PyTorch's tells a layer that peft has wrapped it."""
    register_module_module_registration_hook(_add_merging)


def _add_merging(layer: Module, name: str, child: Module | None) -> None:
    is_adapter = name == "base_layer" and all(hasattr(type(layer), each) for each in _BEHAVIORS)
    if not is_adapter or child is None or any(states_of(layer, _Merging)):
        return
    if _has_quantized_layer(child):
        state = _Merging()
        for method, behavior in _BEHAVIORS.items():
            override(layer, method, behavior, state)


def _merge(layer: Any, inner: Any, state: _Merging, /, *args: Any, **kwargs: Any) -> Any:
    weights, name = (
        parameters_of(layer.get_base_layer()),
        getattr(layer, "parameter_name", "weight"),
    )
    if isinstance(weight := weights.get(name), QTensor):
        weights[name] = Parameter(weight.dequantize().contiguous(), requires_grad=False)
        state.set_aside[name] = weight
    try:
        return inner(*args, **kwargs)
    finally:
        _put_back(layer, state)


def _unmerge(layer: Any, inner: Any, state: _Merging, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return inner(*args, **kwargs)
    finally:
        _put_back(layer, state)


def _put_back(layer: Any, state: _Merging) -> None:
    """Once nothing is merged, restore the quantized weight, unless other values were loaded."""
    weights = parameters_of(layer.get_base_layer())
    while state.set_aside and not layer.merged:
        name, quantized = state.set_aside.popitem()
        dense = weights[name]
        moved = quantized.to(dense.device, dense.dtype)
        values = moved.dequantize(torch.float32)
        if torch.dist(dense.detach().float(), values) <= _ROUNDING_ERROR * values.norm():
            weights[name] = moved if moved is quantized else Parameter(moved, requires_grad=False)


_BEHAVIORS = {"merge": _merge, "unmerge": _unmerge}
