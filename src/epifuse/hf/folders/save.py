"""Has `save_pretrained` write a model's QTensors as codes, in the layout that most tools read."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn import Module

from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.layouts.base import Layout, Unused
from epifuse.hf.folders.layouts.compressed import Compressed
from epifuse.hf.overrides import State, override

_UNUSED = "_epifuse_unused"


def add_saving(module: Module) -> None:
    """Override `save_pretrained`, if `module` is a transformers model with quantized weights."""
    is_model = hasattr(type(module), "save_pretrained") and hasattr(
        type(module), "base_model_prefix"
    )
    if is_model and any(isinstance(weight, QTensor) for weight in module.parameters()):
        override(module, "save_pretrained", _save, State())


def keep_unused(model: Module, layout: Layout, cache_scales: dict[str, Tensor]) -> None:
    """Keep with `model` what its folder has for other runtimes, so that saving does not lose it."""
    if isinstance(layout, Compressed):
        unused = vars(model)[_UNUSED] = layout.unused()
        unused.tensors |= cache_scales


def _save(model: Any, inner: Any, _: State, /, *args: Any, **kwargs: Any) -> Any:
    from epifuse.hf.folders.writing import folder_contents  # it imports transformers

    call = inspect.signature(type(model).save_pretrained).bind(model, *args, **kwargs)
    arguments = call.arguments
    tensors = arguments.get("state_dict")
    tensors = dict(model.state_dict() if tensors is None else tensors)
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapter or not any(isinstance(each, QTensor) for each in tensors.values()):
        return inner(*args, **kwargs)
    unused = vars(model).get(_UNUSED) or Unused()
    written = folder_contents(model, tensors, unused, arguments.get("save_original_format", True))
    arguments |= {"state_dict": written.tensors, "save_original_format": False}
    model.config.quantization_config = written.config
    try:
        return inner(*call.args[1:], **call.kwargs)
    finally:
        del model.config.quantization_config
