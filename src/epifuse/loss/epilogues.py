"""The loss and its gradient, as epilogues of the product that gives the logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 64  # columns that share a peak. It divides the widths of the fastest tiles


class Classes(NamedTuple):
    """What a range of the classes adds to their product."""

    bias: Tensor | None
    softcap: float | None
    smoothing: Tensor | float | None  # each one's share of every label


class Labels(NamedTuple):
    """For each token, the weights of the terms of its loss. All have shape (tokens, 1)."""

    target: Tensor  # counted from the first class of the range
    on_target: Tensor
    on_smoothing: Tensor | None
    in_all: Tensor  # the sum over the classes


def summarise(
    acc: Tensor, classes: Classes, target: Tensor, others: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Each token's logsumexp, its target's logit and, with smoothing, its smoothed logit.

    `others` is the summary of the classes outside this range.
    """
    return _summary(_logits(acc, classes), classes, target, others)


def summarise_and_keep(
    acc: Tensor, classes: Classes, target: Tensor, others: Sequence[Tensor]
) -> list[Tensor]:
    """The peak of each group of logits and their distances below it, and then the summary.

    In 16 bits, a logit's own rounding would change its probability by several percent. The
    distances are small wherever the probability is not, however large the logits are.
    """
    logits = _logits(acc, classes)
    groups = logits.unflatten(-1, (-1, GROUP))
    peaks = groups.amax(-1).clamp(min=torch.finfo(torch.float32).min)  # a group may be all -inf
    distances = (groups - peaks.unsqueeze(-1)).flatten(-2)
    return [peaks, distances, *_summary(logits, classes, target, others)]


def gradient(acc: Tensor, classes: Classes, labels: Labels, logsumexp: Tensor) -> Tensor:
    return _gradient(_logits(acc, classes), classes, labels, logsumexp)


def gradient_from_kept(
    _: Tensor, peaks: Tensor, distances: Tensor, classes: Classes, labels: Labels, logsumexp: Tensor
) -> Tensor:
    logits = (distances.unflatten(-1, (-1, GROUP)) + peaks.unsqueeze(-1)).flatten(-2)
    return _gradient(logits, classes, labels, logsumexp)


def _logits(acc: Tensor, classes: Classes) -> Tensor:
    logits, cap = acc if classes.bias is None else acc + classes.bias, classes.softcap
    return logits if cap is None else cap * (logits * (1 / cap)).tanh()


def _is_target(logits: Tensor, target: Tensor) -> Tensor:
    return torch.arange(logits.shape[-1], dtype=target.dtype, device=logits.device) == target


def _summary(
    logits: Tensor, classes: Classes, target: Tensor, others: Sequence[Tensor]
) -> list[Tensor]:
    terms = [torch.where(_is_target(logits, target), logits, 0.0)]
    if classes.smoothing is not None:
        terms.append(logits * classes.smoothing)
    summary = [logits.logsumexp(-1, True), *(term.sum(-1, True) for term in terms)]
    if not others:
        return summary
    return [torch.logaddexp(summary[0], others[0]), *map(torch.add, summary[1:], others[1:])]


def _gradient(logits: Tensor, classes: Classes, labels: Labels, logsumexp: Tensor) -> Tensor:
    result = (logits - logsumexp).exp() * labels.in_all
    result = torch.where(_is_target(logits, labels.target), result - labels.on_target, result)
    if classes.smoothing is not None and labels.on_smoothing is not None:
        result = result - labels.on_smoothing * classes.smoothing
    if classes.softcap is not None:
        result = result * (1 - (logits * (1 / classes.softcap)).square()).relu()
    return result
