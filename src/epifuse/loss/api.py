"""`ef.linear_cross_entropy` and `ef.token_log_probs`, and the checks of their arguments."""

import math
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.config_json import traceable_config_text
from epifuse.formats.numerics.dtypes import dtype_name, dtype_names
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.loss import log_probs_op, op
from epifuse.loss.log_probs import spread
from epifuse.plan.config import Config

Reduction = Literal["none", "mean", "sum"]

_REDUCTIONS = get_args(Reduction)


class TokenLogProbs(NamedTuple):
    """The result of `ef.token_log_probs` with extras. A field that was not asked for is None."""

    log_probs: Tensor
    entropy: Tensor | None
    logsumexp: Tensor | None
    argmax: Tensor | None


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
    """Compute `F.cross_entropy(F.linear(x, weight, bias), target)` without storing all the logits.

    For "mean" and "sum", this call also computes the gradients of any inputs that require grad. To
    evaluate a model, therefore, call it under `torch.no_grad()`.

    Args:
        x: The tokens' features, of shape (..., K), in bfloat16, float16 or float32.
        weight: The layer's weight, of shape (classes, K), in the dtype of `x`. Under autocast, the
            two dtypes may differ.
        target: The index of each token's class, of shape (...). An index out of range raises on the
            CPU, and trips a device-side assertion on a GPU.
        bias: The layer's bias, of shape (classes,). Without `softcap`, -inf rules a class out.
        class_weight: A weight for each class, like the `weight` of `F.cross_entropy`.
        ignore_index: The target value of tokens that add nothing to the loss.
        reduction: "none", "mean" or "sum", as in `F.cross_entropy`.
        label_smoothing: The amount of smoothing, from 0 to 1, as in `F.cross_entropy`.
        softcap: If given, each logit `z` is replaced by `softcap * tanh(z / softcap)`.
        config: An `ef.Config` that overrides the planner's choices. Options that shape a kernel
            apply to the matmul that computes the logits.

    Returns:
        The loss in float32: a scalar or, for "none", a tensor with the shape of `target`.

    Raises:
        IndexError: On the CPU, if a target is neither a class nor `ignore_index`.
        NotImplementedError: If `class_weight` requires grad.

    Examples:
        >>> ef.linear_cross_entropy(hidden[:, :-1], lm_head.weight, tokens[:, 1:]).backward()
    """
    check_options(ignore_index, reduction, label_smoothing, softcap)
    checks.check_options(epilogue=None, args=(), grad=None, config=config)
    _check_tensors(x, weight, target, bias, class_weight)
    # Which of the three gradients the forward operator computes early, along with the loss.
    early = [
        reduction != "none"
        and torch.is_grad_enabled()
        and tensor is not None
        and tensor.requires_grad
        for tensor in (x, weight, bias)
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


def token_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    return_logsumexp: bool = False,
    return_argmax: bool = False,
    config: Config | None = None,
) -> Any:
    """Compute the log-probability of each token's target, without storing all the logits.

    The logits are `F.linear(x, weight, bias) * logit_scale`, then capped, and then divided by
    `temperature`. Every result describes these final logits. Gradients flow from every result but
    the arg-max, and the backward pass computes the logits again, one chunk of tokens at a time.

    Args:
        x: The tokens' features, of shape (..., K), in bfloat16, float16 or float32.
        weight: The layer's weight, of shape (classes, K), in the dtype of `x`. Under autocast, the
            two dtypes may differ.
        target: The index of each token's class, of shape (...). It is not shifted. An index out of
            range raises on the CPU, and trips a device-side assertion on a GPU.
        bias: The layer's bias, of shape (classes,). Without `softcap`, -inf rules a class out.
        ignore_index: The target value of tokens whose log-probability, entropy and logsumexp are 0,
            with no gradient. Such a token still has its arg-max.
        temperature: The positive number that divides the logits, after any soft cap.
        logit_scale: The positive number that multiplies the logits, before any soft cap.
        softcap: If given, each logit `z` is replaced by `softcap * tanh(z / softcap)`.
        return_entropy: Whether to compute the entropy of each token's distribution, in nats.
        return_logsumexp: Whether to compute the logsumexp of each token's logits.
        return_argmax: Whether to find each token's likeliest class. The first wins a tie.
        config: An `ef.Config` that overrides the planner's choices. Options that shape a kernel
            apply to the matmuls that compute the logits.

    Returns:
        The log-probabilities, in float32 and with the shape of `target`. If any `return_` option is
        set, a named tuple `(log_probs, entropy, logsumexp, argmax)` of tensors with that shape, in
        which those that were not asked for are None. The arg-max is int64.

    Raises:
        IndexError: On the CPU, if a target is neither a class nor `ignore_index`.

    Examples:
        >>> log_probs = ef.token_log_probs(hidden[:, :-1], lm_head.weight, tokens[:, 1:])
        >>> result = ef.token_log_probs(hidden, lm_head.weight, labels, return_entropy=True)
        >>> objective = advantages * result.log_probs + 0.01 * result.entropy
    """
    check_options(ignore_index, reduction="none", label_smoothing=0, softcap=softcap)
    for name, number in (("temperature", temperature), ("logit_scale", logit_scale)):
        if not _is_positive(number):
            raise ValueError(f"{name}={number!r} must be a positive, finite Python number.")
    extras = {
        "return_entropy": return_entropy,
        "return_logsumexp": return_logsumexp,
        "return_argmax": return_argmax,
    }
    for name, flag in extras.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name}={flag!r} must be True or False.")
    checks.check_options(epilogue=None, args=(), grad=None, config=config)
    _check_tensors(x, weight, target, bias, class_weight=None)
    flags = [*extras.values()]
    results = log_probs_op.forward(
        x.reshape(target.numel(), x.shape[-1]),
        weight,
        bias,
        target.reshape(-1).long(),
        ignore_index,
        temperature,
        logit_scale,
        softcap,
        _operand_dtype(x, weight),
        traceable_config_text(config),
        flags,
    )
    log_probs, *others = [result.view(target.shape) for result in results[: 1 + sum(flags)]]
    return TokenLogProbs(log_probs, *spread(others, flags)) if others else log_probs


def check_options(ignore_index: Any, reduction: Any, label_smoothing: Any, softcap: Any) -> None:
    if not isinstance(ignore_index, (int, torch.SymInt)):
        raise TypeError(f"ignore_index={ignore_index!r} must be an integer.")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} must be one of {_REDUCTIONS}.")
    if not (isinstance(label_smoothing, (int, float)) and 0 <= label_smoothing <= 1):
        raise ValueError(f"label_smoothing={label_smoothing!r} must be a number from 0 to 1.")
    if not (softcap is None or _is_positive(softcap)):
        raise ValueError(f"softcap={softcap!r} must be a positive, finite number, or None.")


def _is_positive(number: Any) -> bool:
    return isinstance(number, (int, float)) and 0 < number < math.inf


def _check_tensors(x: Any, weight: Any, target: Any, bias: Any, class_weight: Any) -> None:
    per_class = {"`bias`": bias, "`class_weight`": class_weight}
    per_class = {name: tensor for name, tensor in per_class.items() if tensor is not None}
    floating = {"`x`": x, "`weight`": weight, **per_class}
    for name, tensor in {**floating, "`target`": target}.items():
        if not torch.compiler.is_dynamo_compiling():
            checks.check_tensor(name, tensor)
            checks.check_memory(tensor)
        if tensor.device != x.device:
            raise ValueError(
                f"`x` is on {x.device} and {name} on {tensor.device}. Move them to one device."
            )
        if name in floating and tensor.dtype not in VALUE_DTYPES:
            raise TypeError(
                f"{name} is {dtype_name(tensor.dtype)}. "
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
    for name, tensor in per_class.items():
        if tensor.shape != weight.shape[:1]:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, and must have {tuple(weight.shape[:1])}: "
                "one entry for each class."
            )
    if class_weight is not None and class_weight.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("`class_weight` requires grad, but it gets none. Detach it.")


def _operand_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Return the dtype of the matmuls' operands: autocast's if it is on, or else that of `x`."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    if x.dtype != weight.dtype:
        raise TypeError(
            f"`x` is {dtype_name(x.dtype)} and `weight` is {dtype_name(weight.dtype)}, but they "
            "must match. Convert one with `.to()`, or use torch.autocast."
        )
    return x.dtype
