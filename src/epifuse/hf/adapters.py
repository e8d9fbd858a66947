"""Lets peft prepare a quantized model for QLoRA, train copies of its layers, and merge adapters.

An adapter's update is mostly smaller than the step between two codes, so quantizing the sum would
lose it. A merged weight is therefore dense, until it is unmerged.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook

from epifuse.formats.qtensor import QTensor
from epifuse.hf.activations import InputScheme, buffer_names, input_scheme, set_input_scheme
from epifuse.hf.expert_adapters import add_expert_adapter
from epifuse.hf.overrides import Behavior, State, override, set_flag, states_of
from epifuse.hf.quantized_layers import Quantized, quantized_weights
from epifuse.torch_compat import parameters_of

# With this flag, `prepare_model_for_kbit_training` turns on gradient checkpointing, and casts
# nothing to fp32. The flags of other quantizers would have transformers look for their packages.
_IS_QUANTIZED_FLAG = "hqq_quantized"
# Merging and unmerging in bf16 leave an error of about a quarter of this, relative to the weight.
_ROUNDING_ERROR = 2**-7


class _SetAside(NamedTuple):
    """A quantized weight, and how its input was quantized."""

    weight: QTensor
    scheme: InputScheme | None
    buffers: list[Tensor | None]  # the scheme's static scale and zero point


@dataclass
class _Wrapper(State):
    """The state of peft's layer around a quantized one."""

    set_aside: dict[str, _SetAside] = field(default_factory=dict)  # by the weight's name


def support_adapters(model: Module) -> None:
    """Prepare the adapters that `model` has around quantized layers, and those that it will get."""
    if not _has_quantized_layer(model):
        return
    _watch_new_adapters()
    for module in model.modules():
        if hasattr(module, "get_input_embeddings") and not hasattr(module, _IS_QUANTIZED_FLAG):
            set_flag(module, _IS_QUANTIZED_FLAG)
        for name, child in module.named_children():
            _support_wrapper(module, name, child)


def _has_quantized_layer(module: Module) -> bool:
    return any(any(states_of(each, Quantized)) for each in module.modules())


@functools.cache
def _watch_new_adapters() -> None:
    """Only this hook of PyTorch's tells a layer that peft has wrapped it."""
    register_module_module_registration_hook(_support_wrapper)


def _support_wrapper(layer: Module, name: str, child: Module | None) -> None:
    """Override the methods of `layer`, if it is peft's wrapper around a quantized `child`."""
    behaviors = _BEHAVIORS.get(name)
    if not behaviors or child is None or not all(hasattr(type(layer), each) for each in behaviors):
        return
    if _has_quantized_layer(child) and not any(states_of(layer, _Wrapper)):
        state = _Wrapper()
        for method, behavior in behaviors.items():
            override(layer, method, behavior, state)
        add_expert_adapter(layer)


def _update(layer: Any, inner: Any, _: _Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Dequantize the copy that peft makes of each of the `modules_to_save`, so that it trains."""
    outcome = inner(*args, **kwargs)
    for module in getattr(layer, "modules_to_save", Module()).modules():
        for name, weight in quantized_weights(module).items():
            _dequantize(module, name, weight)
    return outcome


def _dequantize(module: Module, name: str, weight: QTensor) -> None:
    values = weight.dequantize().detach().contiguous()
    parameters_of(module)[name] = Parameter(values, weight.requires_grad)
    set_input_scheme(module, None, name)


def _merge(layer: Any, inner: Any, state: _Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    if isinstance(weight := parameters_of(base).get(name), QTensor):
        buffers = [getattr(base, buffer, None) for buffer in buffer_names(name)]
        state.set_aside[name] = _SetAside(weight, input_scheme(base, name), buffers)
        _dequantize(base, name, weight)
    try:
        return inner(*args, **kwargs)
    finally:
        _put_back(layer, state)


def _unmerge(layer: Any, inner: Any, state: _Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return inner(*args, **kwargs)
    finally:
        _put_back(layer, state)


def _put_back(layer: Any, state: _Wrapper) -> None:
    """Once nothing is merged, restore the quantized weight, unless other values were loaded."""
    base = layer.get_base_layer()
    while state.set_aside and not layer.merged:
        name, (weight, scheme, buffers) = state.set_aside.popitem()
        dense = getattr(base, name).detach()
        moved = weight.to(dense.device, dense.dtype)
        values = cast(QTensor, moved).dequantize(torch.float32)
        if torch.dist(dense.float(), values) <= _ROUNDING_ERROR * values.norm():
            parameters_of(base)[name] = moved if moved is weight else Parameter(moved, False)
            scale, zero = (each if each is None else each.to(dense.device) for each in buffers)
            set_input_scheme(base, scheme, name, scale=scale, zero=zero)


# By the name under which a wrapper holds the layer, the methods to override.
_BEHAVIORS: dict[str, dict[str, Behavior]] = {
    "base_layer": {"merge": _merge, "unmerge": _unmerge},
    "original_module": {"update": _update},
}
