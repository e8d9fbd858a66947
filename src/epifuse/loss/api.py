"""`ef.linear_cross_entropy`, and the checks of its arguments."""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.config_json import traceable_config_text
from epifuse.formats.numerics.dtypes import dtype_name, dtype_names
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.loss import op
from epifuse.plan.config import Config

Reduction = Literal["none", "mean", "sum"]

_REDUCTIONS = get_args(Reduction)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    config: Config | None = None,
) -> Tensor:
    """Compute `F.cross_entropy(F.linear(x, weight, bias), target)` without holding the logits.

    For "mean" and "sum", the gradients are computed in this call, if any input requires them.
    So evaluate under `torch.no_grad()`.

    Args:
        x: Shape (..., K), in bfloat16, float16 or float32.
        weight: Shape (classes, K), in the same dtype. Under autocast, the two may differ.
        target: Shape (...), the index of each token's class. One that is out of range raises on
            the CPU. On a GPU it trips a device-side assertion.
        bias: Shape (classes,). Without a soft cap, -inf rules a class out.
        class_weight: Shape (classes,). This is `F.cross_entropy`'s `weight`.
        ignore_index: As in `F.cross_entropy`.
        reduction: "none", "mean" or "sum", as in `F.cross_entropy`.
        label_smoothing: As in `F.cross_entropy`.
        softcap: Replaces each logit `z` with `softcap * tanh(z / softcap)`.
        config: Overrides for the planner. Those that shape a kernel apply to the logits' product.

    Returns:
        The loss in float32: a scalar or, for "none", with the shape of `target`.

    Example:
        >>> ef.linear_cross_entropy(hidden[:, :-1], lm_head.weight, tokens[:, 1:]).backward()
    """
    check_options(ignore_index, reduction, label_smoothing, softcap)
    checks.check_options(None, (), None, config)
    _check_tensors(x, weight, target, bias, class_weight)
    early = [
        reduction != "none" and torch.is_grad_enabled() and own is not None and own.requires_grad
        for own in (x, weight, bias)
    ]
    loss: Tensor = op.forward(
        x.reshape(target.numel(), x.shape[-1]),
        weight,
        bias,
        target.reshape(-1).long(),
        class_weight,
        ignore_index,
        reduction,
        label_smoothing,
        softcap,
        _operand_dtype(x, weight),
        traceable_config_text(config),
        early,
    )[0]
    return loss.view(target.shape) if reduction == "none" else loss


def check_options(ignore_index: Any, reduction: Any, label_smoothing: Any, softcap: Any) -> None:
    if not isinstance(ignore_index, (int, torch.SymInt)):
        raise TypeError(f"ignore_index={ignore_index!r} must be an integer.")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} must be one of {_REDUCTIONS}.")
    if not (isinstance(label_smoothing, (int, float)) and 0 <= label_smoothing <= 1):
        raise ValueError(f"label_smoothing={label_smoothing!r} must be a number from 0 to 1.")
    if not (softcap is None or (isinstance(softcap, (int, float)) and 0 < softcap < math.inf)):
        raise ValueError(f"softcap={softcap!r} must be a positive, finite number, or None.")


def _check_tensors(x: Any, weight: Any, target: Any, bias: Any, class_weight: Any) -> None:
    per_class = {"`bias`": bias, "`class_weight`": class_weight}
    per_class = {name: own for name, own in per_class.items() if own is not None}
    floating = {"`x`": x, "`weight`": weight, **per_class}
    for name, own in {**floating, "`target`": target}.items():
        if not torch.compiler.is_dynamo_compiling():
            checks.check_tensor(name, own)
            checks.check_memory(own)
        if own.device != x.device:
            raise ValueError(
                f"`x` is on {x.device} and {name} on {own.device}. Move them to one device."
            )
        if name in floating and own.dtype not in VALUE_DTYPES:
            raise TypeError(
                f"{name} is {dtype_name(own.dtype)}. "
                f"Convert it to one of {dtype_names(VALUE_DTYPES)}."
            )
    if target.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise TypeError(
            f"`target` is {dtype_name(target.dtype)}, and must hold class indices, not "
            "probabilities. Convert it with `.long()`."
        )
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1] or not weight.shape[0]:
        raise ValueError(
            f"`x` has shape {tuple(x.shape)} and `weight` {tuple(weight.shape)}, but they must be "
            "(..., K) and (classes, K), with at least one class."
        )
    if target.shape != x.shape[:-1]:
        raise ValueError(
            f"`target` has shape {tuple(target.shape)}, but `x` has {tuple(x.shape)}, so it must "
            f"have {tuple(x.shape[:-1])}: one class for each token."
        )
    for name, own in per_class.items():
        if own.shape != weight.shape[:1]:
            raise ValueError(
                f"{name} has shape {tuple(own.shape)}, and must have {tuple(weight.shape[:1])}: "
                "one entry for each class."
            )
    if class_weight is not None and class_weight.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("`class_weight` requires grad, but it gets none. Detach it.")


def _operand_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    if x.dtype != weight.dtype:
        raise TypeError(
            f"`x` is {dtype_name(x.dtype)} and `weight` is {dtype_name(weight.dtype)}, but they "
            "must match. Convert one with `.to()`, or use torch.autocast."
        )
    return x.dtype
