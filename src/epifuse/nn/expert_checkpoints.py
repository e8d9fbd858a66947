"""Conversion of checkpoints' expert weights to one stacked tensor for each of the two layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
    per_expert = len(layers) // count
    if not any(isinstance(layer, QTensor) for layer in layers):
        return torch.unflatten(torch.cat([*layers]), 0, (count, -1))
    starts = range(0, len(layers), per_expert)
    return torch.stack([torch.cat([*layers[start : start + per_expert]]) for start in starts])
