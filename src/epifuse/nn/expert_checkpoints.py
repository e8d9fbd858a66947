"""Conversion of checkpoints' expert weights to one stacked tensor for each of the two layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scale_blocks import WHOLE
from epifuse.formats.qtensor import QTensor

WEIGHTS = ("gate_up_proj", "down_proj")
BIASES = ("gate_up_proj_bias", "down_proj_bias")
# For each of `WEIGHTS`, the per-expert layers that make it up, by Qwen's names and by Mixtral's.
_LAYERS = ((("gate_proj", "up_proj"), ("w1", "w3")), (("down_proj",), ("w2",)))
_FP8_BLOCK = (128, 128)


def fuse_experts(
    state: dict[str, Any], prefix: str, count: int, is_gpt_oss: bool, dtype: torch.dtype
) -> None:
    """Rewrite `state` in place, so that it has the keys in `WEIGHTS` and `BIASES`.

    `count` is the number of experts. Quantized weights become QTensors that dequantize to `dtype`.
    """
    for weight, bias, namings in zip(WEIGHTS, BIASES, _LAYERS, strict=True):
        key = prefix + weight
        if is_gpt_oss:
            if f"{key}_blocks" in state and f"{key}_scales" in state:
                parts = state.pop(f"{key}_blocks"), state.pop(f"{key}_scales")
                state[key] = QTensor.from_mxfp4(*parts, dtype=dtype).mT
            continue
        if key in state:
            state[key] = _pop_weight(state, key, dtype)
        for layers in namings:
            for fused, kind in ((key, "weight"), (prefix + bias, "bias")):
                keys = [
                    f"{prefix}{expert}.{layer}.{kind}"
                    for expert in range(count)
                    for layer in layers
                ]
                if fused not in state and _has_all(state, keys):
                    state[fused] = _stacked(
                        [_pop_weight(state, name, dtype) for name in keys], count
                    )


def _has_all(state: dict[str, Any], keys: Sequence[str]) -> bool:
    """Whether `state` has every one of `keys`.

    Having only some is an error, since `strict=False` would silently skip those tensors.
    """
    missing = [key for key in keys if key not in state]
    if 0 < len(missing) < len(keys):
        raise ValueError(
            f"The state dict has {len(keys) - len(missing)} of a layer's {len(keys)} expert "
            f"tensors, and lacks {missing[0]!r}. They load together, so merge the checkpoint's "
            "shards first."
        )
    return not missing


def _pop_weight(state: dict[str, Any], key: str, dtype: torch.dtype) -> Tensor:
    """Remove a tensor from `state`, and return it. With block scales, it becomes a QTensor."""
    tensor: Tensor = state.pop(key)
    scale = state.pop(f"{key}_scale_inv", None)
    if scale is None:
        return tensor
    return QTensor.from_parts(tensor, "e4m3", _FP8_BLOCK, scale=scale, dtype=dtype)


def _stacked(layers: Sequence[Tensor], count: int) -> Tensor:
    """Stack `layers` into one tensor with a leading axis of `count` experts.

    The layers of one expert are adjacent in `layers`, and are concatenated along their outputs.
    """

    def stack(parts: Sequence[Any]) -> Tensor:
        return torch.unflatten(torch.cat([*parts]), 0, (count, -1))

    quantized = [layer for layer in layers if isinstance(layer, QTensor)]
    if not quantized:
        return stack(layers)
    if any(layer.global_scale is not None for layer in quantized):
        quantized = [_with_global_scale_folded(layer) for layer in quantized]
    first = quantized[0]
    if len(quantized) < len(layers) or not all(_can_stack(layer, first) for layer in quantized):
        raise ValueError(
            f"Experts such as {first} cannot be joined. They must be quantized alike, in blocks "
            "that divide their rows, with no `perm`, swizzle or sparsity. Join their "
            "`dequantize()`s and quantize that."
        )
    return QTensor.from_parts(
        stack([layer.codes for layer in quantized]),
        first.format,
        first.block,
        scale=stack([layer.scale for layer in quantized]),
        zero=None if first.zero is None else stack([layer.zero for layer in quantized]),
        columns=first.shape[-1],
        dtype=first.dtype,
    )


def _with_global_scale_folded(weight: QTensor) -> QTensor:
    """Fold the global scale of `weight` into fp32 block scales.

    A stack of experts can have only one global scale, whereas each expert may have its own.
    """
    scale = weight._parts.scale.float()
    scale = scale if weight.global_scale is None else scale * weight.global_scale
    parts = weight._raw_parts._replace(scale=scale, global_scale=None)
    spec = weight._quant_spec._replace(format=recipe_of(weight.format).element)
    return QTensor(parts, spec, weight.shape, weight.dtype)


def _can_stack(weight: QTensor, first: QTensor) -> bool:
    """Whether `weight` is quantized like `first`, in a layout that can be concatenated by rows."""

    def kind(tensor: QTensor) -> tuple[Any, ...]:
        return tensor.format, tensor.block, tensor.shape, tensor.zero is None

    block_rows = weight.block[0] if weight.block else WHOLE
    extras = weight.perm, weight.positions
    return (
        kind(weight) == kind(first)
        and block_rows != WHOLE
        and weight.shape[-2] % block_rows == 0
        and weight.axis == -1
        and not weight.swizzled
        and all(part is None for part in extras)
    )
