"""Decompositions of the loss functions for which PyTorch's own decompositions do not suffice.

Some of PyTorch's decompositions give other results than its kernels do. Others compute on a scalar
in Python, which would make that scalar a constant of the kernel. This module also replaces the
losses that divide by a count taken from a shape: see `COUNTING_LOSSES`.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.errors import invalid
from epifuse.lowering.decompositions import Primitives, decomposition, scalar_like

# ATen's codes for `reduction`.
_NONE, _MEAN = 0, 1


def _reduce_losses(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


@decomposition("huber_loss")
def _huber_loss(
    lowering: Primitives, x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0
) -> Tensor:
    if delta <= 0:
        raise invalid("huber_loss does not support non-positive values for delta")
    gaps, knee = (x.float() - target).abs(), scalar_like(x, delta)
    losses = torch.where(gaps < knee, 0.5 * gaps * gaps, knee * (gaps - 0.5 * knee))
    return _reduce_losses(losses, reduction).to(torch.result_type(x, target))


@decomposition("huber_loss_backward")
def _huber_loss_backward(
    lowering: Primitives, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    knee = scalar_like(x, delta)
    slopes = (x.float() - target).clamp(-knee, knee)
    mean_factor = 1 / max(slopes.numel(), 1) if reduction == _MEAN else 1
    return (slopes * (gradient.float() * mean_factor)).to(x.dtype)


@decomposition("smooth_l1_loss")
def _smooth_l1_loss(
    lowering: Primitives, x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0
) -> Tensor:
    if beta < 0:
        raise invalid("smooth_l1_loss does not support negative values for beta")
    gaps, knee = (x.float() - target).abs(), scalar_like(x, beta)
    losses = torch.where(gaps < knee, 0.5 * gaps * gaps / knee, gaps - 0.5 * knee)
    return _reduce_losses(losses, reduction).to(torch.result_type(x, target))


def _hinge(margins: Tensor, counted: Tensor) -> Tensor:
    """Return the `counted` margins that are above zero. As in PyTorch's kernels, NaN gives 0."""
    return torch.where(counted & (margins > 0), margins, 0)


@decomposition("multi_margin_loss")
def _multi_margin_loss(
    lowering: Primitives,
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    weight_fits = weight is None or weight.shape == scores.shape[1:]
    if p not in (1, 2) or scores.dim() > 2 or len(labels) != len(scores) or not weight_fits:
        raise invalid(
            "multi_margin_loss needs p of 1 or 2, a target for each row, and a weight for each "
            "class"
        )
    others = lowering.positions(scores, -1) != labels
    terms = _hinge(margin - scores.gather(-1, labels) + scores, others)
    weighted = terms**p
    if weight is not None:
        weighted = torch.where(terms > 0, weighted * weight[labels], 0)
    losses = weighted.mean(-1)
    return _reduce_losses(losses if target.dim() else losses.squeeze(0), reduction)


@decomposition("multilabel_margin_loss_forward")
def _multilabel_margin_loss(
    lowering: Primitives, x: Tensor, target: Tensor, reduction: int
) -> tuple[Any, Any]:
    """Compute the loss as PyTorch's kernel does, where a row's labels end at its first -1.

    PyTorch's decomposition instead counts the labels after that as class 0.
    """
    if x.dim() > 2 or target.shape != x.shape:
        raise invalid(
            f"multilabel_margin_loss needs a target of the input's shape, {tuple(x.shape)}, and at "
            "most two dimensions"
        )
    scores, labels = torch.atleast_1d(x, target)
    classes = lowering.positions(scores, -1)
    ends = torch.where(labels < 0, classes, scores.size(-1)).amin(-1, keepdim=True)
    listed = classes < ends
    labelled_scores = scores.gather(-1, torch.where(listed, labels, 0))
    is_target = torch.zeros_like(scores, dtype=torch.bool)
    for label in torch.where(listed, labels, -1).split(1, -1):
        is_target = is_target | (classes == label)
    terms = torch.zeros_like(scores)
    for score, counted in zip(labelled_scores.split(1, -1), listed.split(1, -1), strict=True):
        terms = terms + _hinge(1 - score + scores, counted & ~is_target)
    return _reduce_losses(terms.mean(-1), reduction), is_target.to(x.dtype).reshape(x.shape)


def _reduction(options: dict[str, Any]) -> str:
    """Return the reduction that `options` ask for, by name or through the deprecated flags."""
    averages, reduces = options.get("size_average"), options.get("reduce")
    if averages is None and reduces is None:
        return str(options.get("reduction", "mean"))
    if not (reduces or reduces is None):
        return "none"
    return "mean" if averages or averages is None else "sum"


def _summing(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with the reduction changed to a sum."""
    return options | {"size_average": None, "reduce": None, "reduction": "sum"}


def _kl_div(lowering: Primitives, x: Tensor, target: Tensor, **options: Any) -> Tensor:
    if _reduction(options) != "batchmean" or not x.dim():
        return F.kl_div(x, target, **options)
    return F.kl_div(x, target, **_summing(options)) / lowering.count(x, [0])


def _averages_over_shape(x: Tensor, target: Tensor, reduction: str) -> bool:
    """Whether cross entropy divides by a count from the shape, as for probability targets.

    With class indices as targets, PyTorch divides by a sum of weights instead.
    """
    return reduction == "mean" and target.shape == x.shape and x.dim() > 1 and x.size(1) > 0


def _sample_count(lowering: Primitives, x: Tensor) -> Tensor:
    return lowering.count(x, [0, *range(2, x.dim())])


def _cross_entropy(lowering: Primitives, x: Tensor, target: Tensor, **options: Any) -> Tensor:
    if not _averages_over_shape(x, target, _reduction(options)):
        return F.cross_entropy(x, target, **options)
    return F.cross_entropy(x, target, **_summing(options)) / _sample_count(lowering, x)


@wraps(F.cross_entropy, assigned=("__name__",), updated=())  # errors quote this name
def smoothed_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    confidence: float,
    smoothing: float,
) -> Tensor:
    """Cross entropy with label smoothing, where the host passes `1 - smoothing` as `confidence`."""
    class_dim = 0 if x.dim() == 1 else 1
    per_class = scalar_like(x, smoothing) / x.size(class_dim)
    if target.shape == x.shape:
        smoothed = target * confidence + per_class
        return F.cross_entropy(x, smoothed, weight, ignore_index=ignore_index, reduction=reduction)
    logs = x.log_softmax(class_dim)
    exact = F.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction)
    weighted = logs if weight is None else logs * weight.view(-1, *(1,) * (x.dim() - class_dim - 1))
    ignored = target == ignore_index
    spread = -weighted.sum(class_dim).masked_fill(ignored, 0)
    if reduction == "mean":
        weights = torch.ones_like(spread)
        if weight is not None:
            weights = weights * weight[target.masked_fill(ignored, 0).unsqueeze(-1)].squeeze(-1)
        spread = spread.sum() / weights.masked_fill(ignored, 0).sum()
    elif reduction == "sum":
        spread = spread.sum()
    return (exact * confidence + spread * per_class).to(exact.dtype)


def _smoothed_cross_entropy(
    lowering: Primitives,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    *factors: float,
) -> Tensor:
    leading_args = x, target, weight, ignore_index
    if not _averages_over_shape(x, target, reduction):
        return smoothed_cross_entropy(*leading_args, reduction, *factors)
    return smoothed_cross_entropy(*leading_args, "sum", *factors) / _sample_count(lowering, x)


# Losses that divide by a number of rows. A grouped matmul's shape includes rows that belong to no
# group, which must not be counted, and no ATen operator shows that a divisor came from a shape. So
# these steps are replaced as a whole, by functions that count the rows at run time, as `mean` does.
COUNTING_LOSSES: dict[Any, Callable[..., Tensor]] = {
    F.kl_div: _kl_div,
    F.cross_entropy: _cross_entropy,
    smoothed_cross_entropy: _smoothed_cross_entropy,
}
