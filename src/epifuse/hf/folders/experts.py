"""Joins the weights of single experts into the stacks that transformers' modules hold."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.nn import Module
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from epifuse.formats.qtensor import QTensor
from epifuse.hf.folders.files import Files
from epifuse.hf.weights import experts_weight_names

_INDEX = re.compile(r"(.*\.)(\d+)(\..*)")


def stacking_converters(model: Module) -> list[Any]:
    """Return converters for experts that a dense folder stacks, but quantization tools do not."""
    stacks = [module for module in model.modules() if len(experts_weight_names(module)) == 2]
    if not stacks or not all(
        module.has_gate and getattr(module, "is_concatenated", True) for module in stacks
    ):
        return []
    first = [r"experts.*.gate_proj.weight", r"experts.*.up_proj.weight"]
    return [
        WeightConverter(first, "experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter(r"experts.*.down_proj.weight", "experts.down_proj", [MergeModulelist(0)]),
    ]


def is_listed_when_quantized(module: Module) -> bool:
    """Whether transformers swaps these experts for a list of MLPs in a quantized model."""
    return type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION


def list_experts(model: Any, files: Files) -> None:
    """Swap a stack of experts for a list of MLPs, as in Llama 4, if the folder has such a list."""
    if not any(".experts.0." in key for key in files):
        return
    for name, module in [*model.named_modules()]:
        if is_listed_when_quantized(module) and not experts_weight_names(module):
            kind: Any = MODULES_TO_PATCH_FOR_QUANTIZATION[type(module).__name__]["module_name"]
            model.set_submodule(name, kind(model.config.get_text_config()))


def check_complete(keys: dict[str, list[str]], patterns: Sequence[str], count: int) -> None:
    """Raise ValueError unless `keys`, by source pattern, has each of `count` experts in each."""
    for pattern in patterns:
        if "*" not in pattern:
            continue
        if pattern not in keys:
            raise ValueError(f"The tensors that match `{pattern}` are missing.")
        found = [match for key in keys[pattern] if (match := _INDEX.fullmatch(key))]
        indices: Collection[int] = {int(match[2]) for match in found}
        for index in range(count if found else 0):
            if index not in indices:
                raise ValueError(f"The expert `{found[0][1]}{index}{found[0][3]}` is missing.")


def joinable(weights: list[QTensor], projections: int) -> list[QTensor]:
    """Return `weights` with the same values, in a form that can be stacked and concatenated.

    `projections` is 2 for the experts' gate and up projections, whose rows are concatenated.
    """
    # Importing drops zero points that are all the middle of the range, as an unused expert's are.
    if any(weight.zero is not None for weight in weights):
        weights = [_with_zero_points(each) if each.zero is None else each for each in weights]
    return [*map(_without_partial_blocks, weights)] if projections > 1 else weights


def _without_partial_blocks(weight: QTensor) -> QTensor:
    """Give each row its own copy of the scales, if the last block of rows is not whole."""
    rows, columns = weight.block or (1, 1)
    if weight.format != "e4m3" or rows <= 1 or weight.size(-2) % rows == 0:
        return weight
    scale = weight.scale.float().repeat_interleave(rows, -2)[..., : weight.size(-2), :]
    return QTensor.from_parts(weight.codes, "e4m3", (1, columns), scale=scale, dtype=weight.dtype)


def _with_zero_points(weight: QTensor) -> QTensor:
    if weight.format == "int4":
        codes, format, zero = weight.codes ^ 0x88, "uint4", torch.tensor(8, dtype=torch.uint8)
    elif weight.format == "int8":
        codes, format, zero = weight.codes, "int8", torch.tensor(0, dtype=torch.int8)
    else:
        return weight
    parts: dict[str, Any] = {"scale": weight.scale, "zero": zero, "perm": weight.perm}
    return QTensor.from_parts(
        codes, format, weight.block, **parts, columns=weight.size(-1), dtype=weight.dtype
    )
