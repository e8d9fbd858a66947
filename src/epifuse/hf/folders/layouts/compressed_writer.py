"""Writes QTensors as compressed-tensors stores them, for transformers and vLLM to read."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.formats.numerics.packing import pack
from epifuse.formats.numerics.recipes import VALUE_DTYPES, recipe_of
from epifuse.formats.numerics.scale_blocks import WHOLE
from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.layouts.base import (
    Inexpressible,
    Layer,
    Unused,
    UnusedByLayer,
    Written,
    host_copy,
)
from epifuse.hf.folders.layouts.compressed_config import GROUP_SIZES, Group, input_arguments

# The layout's name for each format. int8 has another where its inputs are quantized.
_FORMATS = {
    "int4": "pack-quantized",
    "uint4": "pack-quantized",
    "int8": "pack-quantized",
    "e4m3": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp6": "mxfp6-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_ZERO_DTYPES = {"uint4": torch.uint8, "int8": torch.int8}
_LEAST_GROUP = 16


def write(
    layers: dict[str, Layer],
    dense: Collection[str],
    aliases: Mapping[str, str],
    embeddings: Iterable[str],
    unused: Unused,
) -> Written:
    """Write `layers`, by their names in the folder.

    `dense` names the linear layers that are not quantized, and `embeddings` those of `layers` that
    are not linear. `aliases` has the names in the model, by which transformers finds the layers.
    """
    owners = {part for name in (*layers, *dense) for part in (name, name.rpartition(".")[0])}
    scales, sizes = unused.cache_scales.items(), {}
    tensors = {key: scale for key, scale in scales if key.rpartition(".")[0] in owners}
    members: dict[str, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        group, stored = _layer(layer, unused.layers.get(name))
        members[json.dumps(group, sort_keys=True)].append(name)
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}
        size, block = group["weights"]["group_size"], layer.weight.block
        if size and block and size != block[1]:
            sizes[name] = block[1]
    # Transformers gives the experts the first group's scheme.
    ordered = sorted(
        members.items(), key=lambda item: (".experts." not in item[1][0], -len(item[1]))
    )
    groups, embeddings = [], set(embeddings)
    for index, (text, names) in enumerate(ordered):
        # Beside other groups, only the experts are too many to list.
        is_default = index == 0 and (len(ordered) == 1 or ".experts." in names[0])
        named = [name for name in names if not is_default or name in embeddings]
        targets = dict.fromkeys([*named, *(aliases.get(name, name) for name in named)])
        groups.append(
            json.loads(text) | {"targets": [*(["Linear"] if is_default else []), *targets]}
        )
    formats = {group["format"] for group in groups}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": each for i, each in enumerate([*groups, *unused.groups])},
        "ignore": [*dense],
        "kv_cache_scheme": unused.kv_cache_scheme,
    }
    return Written(config | {GROUP_SIZES: sizes} if sizes else config, tensors)


def _layer(layer: Layer, unused: UnusedByLayer | None) -> tuple[Group, dict[str, Tensor]]:
    """Return the group of one layer, without its targets, and the layer's tensors."""
    weight = layer.weight
    if not _is_expressible(weight):
        raise Inexpressible
    group: Group = {"format": _FORMATS[weight.format], "input_activations": None}
    tensors: dict[str, Tensor] = {}
    if unused and unused.format == weight.format:
        group |= unused.activations
        tensors |= unused.tensors
    if layer.inputs is not None:
        group["input_activations"] = input_arguments(layer.inputs)
    if weight.format == "int8" and group["input_activations"]:
        group["format"] = "int-quantized"
    group["weights"], tensors["weight_scale"], zero = _grids(weight)
    if group["format"] == "pack-quantized":
        tensors |= _packed(weight, zero)
    else:
        is_packed = recipe_of(weight.format).encoding.bits < 8
        tensors["weight_packed" if is_packed else "weight"] = host_copy(weight.codes)
        if zero is not None:
            tensors["weight_zero_point"] = zero
    if weight.format == "nvfp4":
        tensors["weight_global_scale"] = _divisor(weight.global_scale)
    for name, tensor in (
        ("input_scale", layer.input_scale),
        ("input_zero_point", layer.input_zero),
    ):
        if tensor is not None:
            tensors[name] = host_copy(tensor).reshape(1)
    return group, tensors


def _is_expressible(weight: QTensor) -> bool:
    if weight.format not in _FORMATS or weight.axis != -1 or weight.swizzled:
        return False
    has_free_scale = recipe_of(weight.format).block is None
    zero = None if weight.zero is None else weight.zero.dtype
    return (
        weight.perm is None
        and weight.positions is None
        and (weight.global_scale is None or weight.format == "nvfp4")
        and (weight.scale.dtype in VALUE_DTYPES or not has_free_scale)
        and (zero == _ZERO_DTYPES.get(weight.format) or (zero is None and weight.format == "int8"))
    )


def _grids(weight: QTensor) -> tuple[dict[str, Any], Tensor, Tensor | None]:
    """Return the `weights` of the group, and the scales and zero points in their stored shape."""
    recipe, columns = recipe_of(weight.format), weight.size(-1)
    arguments: dict[str, Any] = {
        "type": "int" if "int" in weight.format else "float",
        "num_bits": recipe.encoding.bits,
        "symmetric": weight.zero is None,
        "dynamic": False,
        "group_size": None,
    }
    grids = [host_copy(grid) for grid in (weight.scale, weight.zero) if grid is not None]
    rows, size = weight.block or (WHOLE, WHOLE)
    if (rows, size) == (WHOLE, WHOLE):
        arguments["strategy"], grids = "tensor", [grid.reshape(1) for grid in grids]
    elif (rows, size) == (1, WHOLE):
        arguments["strategy"] = "channel"
    elif rows == 1:
        if (divisor := math.gcd(size, columns)) != size:
            if divisor < _LEAST_GROUP or grids[0].element_size() == 1:
                raise Inexpressible
            repeated = (grid.repeat_interleave(size // divisor, -1) for grid in grids)
            grids = [grid[:, : columns // divisor].contiguous() for grid in repeated]
        strategy = "tensor_group" if weight.format == "nvfp4" else "group"
        arguments |= {"strategy": strategy, "group_size": divisor}
    elif WHOLE in (rows, size) or weight.zero is not None:
        raise Inexpressible
    else:
        arguments |= {"strategy": "block", "block_structure": [rows, size]}
    if recipe.scale_dtype is not None:
        grids[0] = grids[0] if weight.format == "nvfp4" else grids[0].view(torch.uint8)
        arguments["scale_dtype"] = str(grids[0].dtype)
    return arguments, grids[0], None if weight.zero is None else grids[1]


def _packed(weight: QTensor, zero: Tensor | None) -> dict[str, Tensor]:
    """Pack integer codes into int32 words. Signed codes are stored with half their range added."""
    bits, is_signed = recipe_of(weight.format).encoding.bits, weight.format != "uint4"
    codes = host_copy(weight.codes).view(torch.uint8)
    if is_signed:
        codes ^= 0x88 if bits == 4 else 0x80
    tensors = {"weight_packed": _words(codes), "weight_shape": torch.tensor(weight.shape)}
    if zero is not None:
        offset = zero.int() + (1 << bits - 1 if is_signed else 0)
        if zero.dim() == 1:  # the zero point of a whole tensor is not packed
            tensors["weight_zero_point"] = (offset - (1 << bits - 1)).to(torch.int8)
        else:
            tensors["weight_zero_point"] = _words(pack(offset.mT, bits).byte()).mT.contiguous()
    return tensors


def _words(rows: Tensor) -> Tensor:
    """Return rows of bytes as int32, padded to a whole word."""
    padded = F.pad(rows, (0, -rows.size(-1) % 4))
    return padded.reshape(-1).view(torch.int32).view(len(rows), -1)


def _divisor(global_scale: Tensor | None) -> Tensor:
    """Return the number whose reciprocal, rounded to fp32, is the global scale.

    It is fp32 where some fp32 number has that reciprocal, and otherwise fp64.
    """
    scales = torch.ones(1) if global_scale is None else global_scale.cpu().unique()
    if len(scales) != 1 or not 0 < scales < torch.inf:
        raise Inexpressible
    nearest = scales.reciprocal()
    for divisor in (nearest, nearest.nextafter(nearest * 2), nearest.nextafter(nearest / 2)):
        if divisor.reciprocal() == scales:
            return divisor
    return scales.double().reciprocal()
