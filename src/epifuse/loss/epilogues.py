"""The loss, the log-probabilities and their gradients, as epilogues of the logits' matmul."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 64  # logits that share a peak (a maximum); it divides the fastest tiles' widths
WIDE_GROUP = 128  # the same for the log-probabilities, which store three fp32 values for each group
# A floor for exponents, whose power is 0 in fp32. A term such as p * log(p) would be NaN at -inf.
FAR_BELOW = -256.0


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


class Groups(NamedTuple):
    """The softmax of one range of classes, in groups of logits that each have their own peak.

    A logit's *distance* is its scaled difference from its group's peak, in bits, and its term is 2
    to that power. The sums leave out the target's term, so that a probability near 1 keeps its
    difference from 1. The first three fields have a column for each group, and the others have one.
    """

    peaks: Tensor
    sums: Tensor  # of the terms
    moments: Tensor | None  # the sums of the terms times their distances, for the entropy
    of_target: Tensor  # the target's logit, or 0 if the target is outside the range
    argmax: Tensor | None


class Softmax(NamedTuple):
    """Each token's softmax of `scale * logits`. All fields have shape (tokens, 1).

    The logsumexp is `scale * peak + log_total`. Rounding that sum would change the probabilities of
    large logits, so its two parts are kept.
    """

    peak: Tensor  # the largest logit
    log_total: Tensor
    log_prob: Tensor  # of the target
    entropy: Tensor | None
    argmax: Tensor | None


class Slopes(NamedTuple):
    """Each token's gradient of its scaled logits. All fields have shape (tokens, 1).

    A logit whose scaled difference from `peak` is `d` gets `exp(d) * (constant + linear * d)`.
    """

    target: Tensor  # the target class, counted from the first class of the range
    at_target: Tensor  # the gradient that the target's logit gets instead
    peak: Tensor
    constant: Tensor
    linear: Tensor | None


class Extras(NamedTuple):
    """Which optional results `ef.token_log_probs` computes."""

    entropy: bool
    logsumexp: bool
    argmax: bool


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
    peaks, distances = _below_peaks(logits.unflatten(-1, (-1, GROUP)))
    return [peaks, distances.flatten(-2), *_summary(logits, classes, target, others)]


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


def softmax_groups(
    acc: Tensor, classes: Classes, scale: float, target: Tensor, extras: Extras
) -> list[Tensor]:
    """Return the fields of the range's `Groups` that are not None."""
    return _present(_groups(acc, classes, scale, target, extras))


def softmax(
    acc: Tensor, classes: Classes, scale: float, target: Tensor, extras: Extras, tail: Groups | None
) -> list[Tensor]:
    """Return the fields of the `Softmax` that are not None. `tail` has the classes after these."""
    body = _groups(acc, classes, scale, target, extras)
    peak, of_target, argmax = body.peaks.amax(-1, keepdim=True), body.of_target, body.argmax
    if tail is not None:
        if argmax is not None and tail.argmax is not None:
            argmax = torch.where(tail.peaks > peak, tail.argmax + acc.shape[-1], argmax)
        peak, of_target = torch.maximum(peak, tail.peaks), of_target + tail.of_target

    sums, moments = [], []
    for groups in (body,) if tail is None else (body, tail):
        gaps = _in_bits(groups.peaks - peak, scale).clamp(min=FAR_BELOW)
        factors = gaps.exp2()
        sums.append((factors * groups.sums).sum(-1, keepdim=True))
        if groups.moments is not None:
            moments.append((factors * (groups.moments + gaps * groups.sums)).sum(-1, keepdim=True))
    distance = (of_target - peak) * scale
    excess = sum(sums, distance.expm1())  # the total of all the terms, less 1
    log_total, entropy = excess.log1p(), None
    if moments:
        own = distance.exp() * distance.clamp(min=FAR_BELOW)
        entropy = log_total - sum((part * math.log(2) for part in moments), own) / (excess + 1)
    return _present(Softmax(peak, log_total, distance - log_total, entropy, argmax))


def softmax_gradient(acc: Tensor, classes: Classes, scale: float, slopes: Slopes) -> Tensor:
    """Return the gradient of the logits, which are computed from `acc`, divided by `scale`."""
    logits = _logits(acc, classes)
    # This matmul may add in another order than the one that found the peak, and so exceed it.
    distances = ((logits - slopes.peak) * scale).clamp(max=0.0)
    factors = slopes.constant
    if slopes.linear is not None:
        factors = factors + slopes.linear * distances.clamp(min=FAR_BELOW)
    is_target = _is_target(acc, slopes.target)
    result = torch.where(is_target, slopes.at_target, distances.exp() * factors)
    return result if classes.softcap is None else result * _slope(logits, classes.softcap)


def _groups(acc: Tensor, classes: Classes, scale: float, target: Tensor, extras: Extras) -> Groups:
    """Return the `Groups` of a range, which is one group unless `WIDE_GROUP` divides its width."""
    logits, is_target, width = _logits(acc, classes), _is_target(acc, target), acc.shape[-1]
    shape = -1, width if width % WIDE_GROUP else WIDE_GROUP
    peaks, distances = _below_peaks(logits.unflatten(-1, shape))
    distances = _in_bits(distances, scale)
    terms = torch.where(is_target.unflatten(-1, shape), 0.0, distances.exp2())
    return Groups(
        peaks,
        terms.sum(-1),
        (terms * distances.clamp(min=FAR_BELOW)).sum(-1) if extras.entropy else None,
        torch.where(is_target, logits, 0.0).sum(-1, keepdim=True),
        logits.argmax(-1, keepdim=True) if extras.argmax else None,
    )


def _below_peaks(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return each group's peak, and each logit minus that peak."""
    peaks = groups.amax(-1).clamp(min=torch.finfo(torch.float32).min)  # a group may be all -inf
    return peaks, groups - peaks.unsqueeze(-1)


def _in_bits(differences: Tensor, scale: float) -> Tensor:
    """Scale differences of logits for `exp2`, which takes fewer instructions than `exp`."""
    return differences * (scale / math.log(2))


def _present(fields: Sequence[Tensor | None]) -> list[Tensor]:
    return [field for field in fields if field is not None]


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
