"""Turns the state dict of a model with QTensors into a folder's tensors and config.

A layout of another tool is used only where transformers would find every layer in it. It would
make a layer that it does not find at random, with no more than a warning.
"""

import warnings
from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Linear, Module
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from epifuse.formats.qtensor import QTensor
from epifuse.hf.activations import buffer_names, input_scheme
from epifuse.hf.folders.experts import is_listed_when_quantized
from epifuse.hf.folders.layouts import bitsandbytes, compressed_writer, mxfp4, native
from epifuse.hf.folders.layouts.base import Inexpressible, Layer, Unused, Written
from epifuse.hf.folders.names import Names, leaf, owner
from epifuse.hf.weights import experts_weight_names, has_inputs_first


def folder_contents(
    model: Any, tensors: dict[str, Tensor], unused: Unused, has_original_names: bool
) -> Written:
    """Return all that a folder holds for the state dict `tensors`, which is used up."""
    for name, tensor in tensors.items():
        if tensor.is_meta:
            tensors[name] = load_offloaded_parameter(model, name)
    for name in model._keys_to_ignore_on_save or ():
        tensors.pop(name, None)
    layers = _take_layers(model, tensors)
    tensors = remove_tied_weights_from_state_dict(tensors, model)
    if has_original_names:
        tensors = revert_weight_conversion(model, tensors)
    try:
        written = _in_common_layout(model, layers, tensors, unused, has_original_names)
    except Inexpressible:
        written = native.write(layers)
    return Written(written.config, tensors | written.tensors)


def _take_layers(model: Any, tensors: dict[str, Any]) -> dict[str, Layer]:
    """Remove the quantized weights and their inputs' scales from `tensors`, and return them."""
    layers = {}
    for name in [name for name, tensor in tensors.items() if isinstance(tensor, QTensor)]:
        weight, inputs = tensors.pop(name), input_scheme(_module(model, name), leaf(name))
        buffers = (tensors.pop(f"{owner(name)}.{each}", None) for each in buffer_names(leaf(name)))
        layer = Layer(weight, inputs, *buffers)
        source = model.all_tied_weights_keys.get(name)
        if source is None or model.get_parameter(source) is not model.get_parameter(name):
            layers[name] = layer
    return layers


def _in_common_layout(
    model: Any, layers: dict[str, Layer], dense: dict[str, Tensor], unused: Unused, renames: bool
) -> Written:
    """Write `layers` as another tool would, or raise Inexpressible."""
    if any(map(is_listed_when_quantized, model.modules())):
        raise Inexpressible
    conversions = getattr(model, "_weight_conversions", None)
    names = Names(
        model, get_model_conversion_mapping(model) if conversions is None else conversions
    )
    skipped = _dense_layers(model, layers, dense, names)
    if model.config.model_type == "gpt_oss" and layers.keys() == _stacks(model):
        return mxfp4.write(layers, skipped)
    matrices, origins = _matrices(model, layers, names, renames)
    modules = {name: _module(model, origin) for name, origin in origins.items()}
    if any(layer.weight.format == "nf4" for layer in layers.values()):
        if not all(type(each) is Linear or _is_conv1d(each) for each in modules.values()):
            raise Inexpressible
        return bitsandbytes.write(matrices, skipped)
    if not all(
        isinstance(module, Linear | Embedding) or experts_weight_names(module)
        for module in modules.values()
    ):
        raise Inexpressible
    aliases = {
        name: owner(origin)
        for name, origin in origins.items()
        if not experts_weight_names(modules[name])
    }
    embeddings = [name for name, module in modules.items() if isinstance(module, Embedding)]
    written = compressed_writer.write(matrices, skipped, aliases, embeddings, unused)
    if any(layers[name].weight.format == "nvfp4" for name in layers.keys() & _stacks(model)):
        warnings.warn(
            "Transformers 5.27 ignores the global scales of NVFP4 experts, and so gets wrong "
            "results from a folder such as this. Load it with ef.from_pretrained, or with vLLM.",
            stacklevel=1,
        )
    return written


def _matrices(
    model: Any, layers: dict[str, Layer], names: Names, renames: bool
) -> tuple[dict[str, Layer], dict[str, str]]:
    """Return the folder's linear layers by name, and the parameter that each is part of."""
    weights: dict[str, Any] = {name: layer.weight for name, layer in layers.items()}
    try:
        weights = revert_weight_conversion(model, weights) if renames else weights
    except (NotImplementedError, ValueError) as error:  # it would cut a block, or reorder rows
        raise Inexpressible from error
    members: dict[str, dict[str, QTensor]] = defaultdict(dict)
    for key, weight in weights.items():
        target = names.target(key)
        if not (target and isinstance(weight, QTensor) and weight.dim() == 2):
            raise Inexpressible
        is_expert = bool(experts_weight_names(_module(model, target.name)))
        if leaf(key) != "weight" or bool(target.converter) != is_expert:
            raise Inexpressible
        members[target.name][owner(key)] = weight
    matrices: dict[str, Layer] = {}
    origins: dict[str, str] = {}
    for origin, parts in members.items():
        layer, module = layers[origin], _module(model, origin)
        if experts_weight_names(module):
            matrices |= _experts(layer, parts)
        else:
            by_output: Any = (
                layer.weight.mT if has_inputs_first(module, leaf(origin)) else layer.weight
            )
            matrices |= dict.fromkeys(parts, layer._replace(weight=by_output))
        origins |= dict.fromkeys(parts, origin)
    return matrices, origins


def _experts(stack: Layer, weights: dict[str, QTensor]) -> dict[str, Layer]:
    """Return a layer for each of the `weights` that were cut from `stack`."""
    # Joining gate and up gave each row a copy of its tensor's scale.
    if all(map(_has_one_scale, weights.values())):
        weights = {name: _with_one_scale(weight) for name, weight in weights.items()}
    layers = {}
    for name, weight in weights.items():
        index = next(int(part) for part in reversed(name.split(".")) if part.isdigit())
        scale, zero = (
            each if each is None or each.numel() == 1 else each.flatten()[index]
            for each in (stack.input_scale, stack.input_zero)
        )
        layers[name] = Layer(weight, stack.inputs, scale, zero)
    return layers


def _has_one_scale(weight: QTensor) -> bool:
    others = weight.zero, weight.global_scale, weight.perm, weight.positions
    return (
        (weight.block, weight.axis) == ((1, -1), -1)
        and all(part is None for part in others)
        and bool((weight.scale == weight.scale[0]).all())
    )


def _with_one_scale(weight: QTensor) -> QTensor:
    scale, columns = weight.scale[0, 0], weight.size(-1)
    return QTensor.from_parts(
        weight.codes, weight.format, scale=scale, columns=columns, dtype=weight.dtype
    )


def _dense_layers(
    model: Module, layers: dict[str, Layer], dense: dict[str, Tensor], names: Names
) -> list[str]:
    """Return every name, in the model or in the folder, of a linear layer that is not quantized."""
    skipped = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, Linear) or _is_conv1d(module)) and f"{name}.weight" not in layers
    ]
    for key, tensor in dense.items():  # other runtimes also have routers and experts as such layers
        target = leaf(key) == "weight" and tensor.dim() == 2 and names.target(key)
        if target and not isinstance(_module(model, target.name), Embedding):
            skipped.append(owner(key))
    return [*dict.fromkeys(skipped)]


def _stacks(model: Module) -> set[str]:
    """Return the names of the experts' weights."""
    modules = model.named_modules()
    return {f"{path}.{name}" for path, module in modules for name in experts_weight_names(module)}


def _module(model: Module, parameter: str) -> Module:
    return model.get_submodule(owner(parameter))


def _is_conv1d(module: Module) -> bool:
    return type(module).__name__ == "Conv1D"
