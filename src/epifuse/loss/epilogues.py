"""The loss and its gradient, as epilogues of the matmul that computes the logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 64  # logits that share a peak (a maximum); it divides the fastest tiles' widths


class Classes(NamedTuple):
    """The bias, soft cap and label smoothing of one range of classes."""

    bias: Tensor | None
    softcap: float | None
    smoothing: Tensor | float | None  # the probability that label smoothing gives each class


class Labels(NamedTuple):
    """Each token's target, and the weights of its loss's terms. All have shape (tokens, 1)."""

    target: Tensor  # the target class, counted from the first class of the range
    on_target: Tensor  # the weight of the target's term
    on_smoothing: Tensor | None  # the factor of each class's `smoothing`
    in_all: Tensor  # the sum of the weights over all the classes


def exponentials(
    acc: Tensor, shift: Tensor, target: Tensor, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Return `exp(logits - shift)` with 0 at the target, times a cap's derivative, and its sums.

    The sums leave out the derivative.
    """
    logits = _logits(acc, Classes(bias, softcap, smoothing=None))
    values = torch.where(_is_target(acc, target), 0.0, (logits - shift).exp())
    stored = values if softcap is None else values * _slope(logits, softcap)
    return stored, values.sum(-1, keepdim=True)


def exponentials_and_logits(
    acc: Tensor, shift: Tensor, target: Tensor, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, ...]:
    """Return the results of `exponentials`, and then the logits."""
    logits = _logits(acc, Classes(bias, softcap, smoothing=None))
    return *exponentials(acc, shift, target, bias, softcap), logits


def column_sums(_: Tensor, values: Tensor, factors: Tensor) -> Tensor:
    return (values * factors).sum(0)


def summarise(
    acc: Tensor, classes: Classes, target: Tensor, others: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return each token's logsumexp, its target's logit and, with smoothing, its smoothed logit.

    The smoothed logit is the sum of the logits times `classes.smoothing`. `others` is the summary
    of the classes outside this range, which is merged in.
    """
    return _summary(_logits(acc, classes), classes, target, others)


def summarise_and_keep(
    acc: Tensor, classes: Classes, target: Tensor, others: Sequence[Tensor]
) -> list[Tensor]:
    """Return each group's peak, each logit's distance below its peak, and then the summary.

    Rounding a logit itself to 16 bits would change its probability by several percent. However
    large the logits are, a distance is small, and so precise, wherever the probability matters.
    """
    logits = _logits(acc, classes)
    groups = logits.unflatten(-1, (-1, GROUP))
    peaks = groups.amax(-1).clamp(min=torch.finfo(torch.float32).min)  # a group may be all -inf
    distances = (groups - peaks.unsqueeze(-1)).flatten(-2)
    return [peaks, distances, *_summary(logits, classes, target, others)]


def gradient(acc: Tensor, classes: Classes, labels: Labels, logsumexp: Tensor) -> Tensor:
    """Return the gradient of the logits, which are computed from `acc`."""
    return _gradient(
        _logits(acc, classes), _is_target(acc, labels.target), classes, labels, logsumexp
    )


def gradient_from_kept(
    _: Tensor, peaks: Tensor, distances: Tensor, classes: Classes, labels: Labels, logsumexp: Tensor
) -> Tensor:
    """Return the gradient of the logits, which are rebuilt from `summarise_and_keep`'s results."""
    logits = (distances.unflatten(-1, (-1, GROUP)) + peaks.unsqueeze(-1)).flatten(-2)
    # The shape of a value that is computed from arguments alone would be traced for each length.
    return _gradient(logits, _is_target(distances, labels.target), classes, labels, logsumexp)


def _logits(acc: Tensor, classes: Classes) -> Tensor:
    logits, cap = acc if classes.bias is None else acc + classes.bias, classes.softcap
    return logits if cap is None else cap * (logits * (1 / cap)).tanh()


def _slope(capped: Tensor, softcap: float) -> Tensor:
    return (1 - (capped * (1 / softcap)).square()).relu()


def _is_target(logits: Tensor, target: Tensor) -> Tensor:
    return torch.arange(logits.shape[-1], dtype=target.dtype, device=logits.device) == target


def _summary(
    logits: Tensor, classes: Classes, target: Tensor, others: Sequence[Tensor]
) -> list[Tensor]:
    terms = [torch.where(_is_target(logits, target), logits, 0.0)]
    if classes.smoothing is not None:
        terms.append(logits * classes.smoothing)
    logsumexp = logits.logsumexp(-1, keepdim=True)
    summary = [logsumexp, *(term.sum(-1, keepdim=True) for term in terms)]
    if not others:
        return summary
    return [torch.logaddexp(summary[0], others[0]), *map(torch.add, summary[1:], others[1:])]


def _gradient(
    logits: Tensor, is_target: Tensor, classes: Classes, labels: Labels, logsumexp: Tensor
) -> Tensor:
    result = (logits - logsumexp).exp() * labels.in_all
    result = torch.where(is_target, result - labels.on_target, result)
    if classes.smoothing is not None and labels.on_smoothing is not None:
        result = result - labels.on_smoothing * classes.smoothing
    if classes.softcap is not None:
        result = result * _slope(logits, classes.softcap)
    return result
