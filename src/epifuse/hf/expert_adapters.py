"""Runs peft's LoRA on quantized experts beside their codes.

peft would add each adapter's whole update to a dequantized copy of the weights, in every call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from epifuse.hf.experts import UPDATES, takes_update
from epifuse.hf.overrides import State, override
from epifuse.nn.experts import LowRank


def add_expert_adapter(layer: Module) -> None:
    """Override the `forward` of `layer`, if it is peft's wrapper for `target_parameters`."""
    if hasattr(type(layer), "get_delta_factors"):
        override(layer, "forward", _forward, State(), is_innermost=True)


def _forward(layer: Any, inner: Any, _: State, /, *args: Any, **kwargs: Any) -> Any:
    experts, name = layer.get_base_layer(), layer.parameter_name
    adapters = [adapter for adapter in layer.active_adapters if adapter in layer.lora_A]
    is_active = bool(adapters) and not (layer.disable_adapters or layer.merged)
    is_plain_call = len(args) == 3 and all(key == UPDATES for key in kwargs)
    if not (is_active and is_plain_call and takes_update(experts, name, args[0])):
        return inner(*args, **kwargs)
    update = _update(layer, adapters, experts.is_transposed)
    return layer.base_layer(*args, **{UPDATES: {**kwargs.get(UPDATES, {}), name: update}})


def _update(layer: Any, adapters: list[str], inputs_first: bool) -> LowRank:
    """Return the sum of the `adapters`' updates, with their factors joined along the rank."""
    firsts: list[Tensor] = []
    seconds: list[Tensor] = []
    for adapter in adapters:
        left, right, scaling = layer.get_delta_factors(adapter)
        firsts.append(left if inputs_first else right.mT)
        seconds.append((right if inputs_first else left.mT) * scaling)
    return torch.cat(firsts, -1).contiguous(), torch.cat(seconds, -2).contiguous()
