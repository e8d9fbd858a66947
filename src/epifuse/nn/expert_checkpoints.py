"""From the ways that checkpoints hold experts to one tensor for each of their two layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scale_blocks import WHOLE
from epifuse.formats.qtensor import QTensor

WEIGHTS = ("gate_up_proj", "down_proj")
BIASES = ("gate_up_proj_bias", "down_proj_bias")
# For each of the WEIGHTS, the layers of one expert that make it: in Qwen's names, and Mixtral's.
_LAYERS = ((("gate_proj", "up_proj"), ("w1", "w3")), (("down_proj",), ("w2",)))
_FP8_BLOCK = (128, 128)


def fuse_experts(
    state: dict[str, Any], prefix: str, count: int, is_gpt_oss: bool, dtype: torch.dtype
) -> None:
    """Rewrites `state`. Quantised weights become QTensors that stand for `dtype`."""
    for weight, bias, namings in zip(WEIGHTS, BIASES, _LAYERS, strict=True):
        key = prefix + weight
        if is_gpt_oss:
            if f"{key}_blocks" in state and f"{key}_scales" in state:
                parts = state.pop(f"{key}_blocks"), state.pop(f"{key}_scales")
                state[key] = QTensor.from_mxfp4(*parts, dtype=dtype).mT
            continue
        if key in state:
            state[key] = _taken(state, key, dtype)
        for layers in namings:
            for fused, kind in ((key, "weight"), (prefix + bias, "bias")):
                keys = [f"{prefix}{at}.{layer}.{kind}" for at in range(count) for layer in layers]
                if fused not in state and _has_all(state, keys):
                    state[fused] = _stacked([_taken(state, own, dtype) for own in keys], count)


def _has_all(state: dict[str, Any], keys: Sequence[str]) -> bool:
    """Some without the others would be skipped in silence under `strict=False`."""
    missing = [key for key in keys if key not in state]
    if 0 < len(missing) < len(keys):
        raise ValueError(
            f"The state dict has {len(keys) - len(missing)} of a layer's {len(keys)} expert "
            f"tensors, and lacks {missing[0]!r}. They load together, so merge the checkpoint's "
            "shards first."
        )
    return not missing


def _taken(state: dict[str, Any], key: str, dtype: torch.dtype) -> Tensor:
    """Together with its block scales, if it has any."""
    tensor: Tensor = state.pop(key)
    scale = state.pop(f"{key}_scale_inv", None)
    if scale is None:
        return tensor
    return QTensor.from_parts(tensor, "e4m3", _FP8_BLOCK, scale=scale, dtype=dtype)


def _stacked(layers: Sequence[Tensor], count: int) -> Tensor:
    """Each expert's layers follow one another, and are joined along their outputs."""

    def joined(parts: Sequence[Any]) -> Tensor:
        return torch.unflatten(torch.cat([*parts]), 0, (count, -1))

    quantized = [own for own in layers if isinstance(own, QTensor)]
    if not quantized:
        return joined(layers)
    if any(layer.global_scale is not None for layer in quantized):
        quantized = [_with_global_scale_folded(layer) for layer in quantized]
    first = quantized[0]
    if len(quantized) < len(layers) or not all(_joins(own, first) for own in quantized):
        raise ValueError(
            f"Experts such as {first} cannot be joined. They must be quantised alike, in blocks "
            "that divide their rows, with no `perm`, swizzle or sparsity. Join their "
            "`dequantize()`s and quantise that."
        )
    return QTensor.from_parts(
        joined([own.codes for own in quantized]),
        first.format,
        first.block,
        scale=joined([own.scale for own in quantized]),
        zero=None if first.zero is None else joined([own.zero for own in quantized]),
        columns=first.shape[-1],
        dtype=first.dtype,
    )


def _with_global_scale_folded(weight: QTensor) -> QTensor:
    """`weight` with its global scale inside fp32 scales, because a stack has room for only one."""
    scale = weight._parts.scale.float()
    scale = scale if weight.global_scale is None else scale * weight.global_scale
    parts = weight._held._replace(scale=scale, global_scale=None)
    outline = weight._outline._replace(format=recipe_of(weight.format).element)
    return QTensor(parts, outline, weight.shape, weight.dtype)


def _joins(weight: QTensor, first: QTensor) -> bool:
    def kind(own: QTensor) -> tuple[Any, ...]:
        return own.format, own.block, own.shape, own.zero is None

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
