"""Keeps a module with quantized weights running on their codes in a pickled copy.

A pickle holds no override. Without these few, the copy would multiply by dequantized weights, leave
its inputs unquantized, and fail to save.
"""

import functools
from typing import Any

from torch.nn import Module

from epifuse.hf.adapters import support_adapters
from epifuse.hf.experts import add_experts
from epifuse.hf.folders.save import add_saving
from epifuse.hf.footprint import add_footprint
from epifuse.hf.overrides import State, override
from epifuse.hf.quantized_layers import add_quantized
from epifuse.hf.weights import has_quantized_weights
from epifuse.plan.config import Config


def add_pickling(module: Module) -> None:
    """Have a pickled copy of `module` get `support_quantized`, if it needs that."""
    if _needs_support(module):
        override(module, "__reduce_ex__", _reduced, State())


def support_quantized(module: Module) -> None:
    """Give `module`, which has no overrides, those that run and save its quantized weights."""
    if _needs_support(module):
        add_experts(module, Config(), None)
        add_quantized(module)
        add_saving(module)
        add_footprint(module)
        support_adapters(module)
        add_pickling(module)


def _needs_support(module: Module) -> bool:
    """Whether `module` is a layer with quantized weights, or a model that has such a layer."""
    return has_quantized_weights(module, recurse=hasattr(type(module), "save_pretrained"))


def _reduced(module: Any, inner: Any, _: State, /, protocol: int) -> Any:
    if not _needs_support(module):  # an adapter has been merged into it
        return inner(protocol)
    return _empty_module, (type(module),), module.__getstate__()


def _empty_module(kind: type[Module]) -> Module:
    """Return the module that unpickling fills. Pickles hold this function's name."""
    module = object.__new__(kind)
    vars(module)["__setstate__"] = functools.partial(_fill, module)
    return module


def _fill(module: Any, attributes: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(attributes)
    support_quantized(module)
