"""Each token's log-probability, entropy, logsumexp and arg-max, and their gradients.

The forward matmul reduces the logits to a `Softmax`, which has a few numbers for each token. The
backward pass computes the logits again, and holds their gradient for one chunk of tokens at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.loss import epilogues
from epifuse.loss.chunks import (
    ChunkedLayer,
    Fill,
    Options,
    fp16_boost,
    rows_of,
    split_classes,
)
from epifuse.loss.epilogues import FAR_BELOW, WIDE_GROUP, Extras, Groups, Slopes, Softmax


def spread(values: Sequence[Any], present: Sequence[bool]) -> list[Any]:
    """Return the next of `values` for each true flag of `present`, and None for each false one."""
    return [values[sum(present[:index])] if flag else None for index, flag in enumerate(present)]


class LogProbs(ChunkedLayer):
    """The results and gradients of one call.

    `scale` multiplies the logits after `options.softcap`. The epilogues apply it only to each
    logit's difference from a peak, which is precise for likely classes at any size of logit.
    """

    def __init__(self, inputs: Sequence[Any], options: Options, scale: float) -> None:
        x, weight, bias, target = inputs
        super().__init__(x, weight, bias, target, options)
        self._scale = scale

    def softmax(self, extras: Extras) -> Softmax:
        """Return each token's softmax."""
        fields = self._reduced_by_token(lambda rows: self._softmax_of(rows, extras))
        return Softmax(*spread(fields, [True, True, True, extras.entropy, extras.argmax]))

    def results(self, softmax: Softmax, extras: Extras) -> list[Tensor]:
        """Return the log-probabilities and the extras, as columns.

        The caller may change them in place, so they share no memory with what is saved.
        """
        logsumexp = (
            softmax.log_total.add(softmax.peak, alpha=self._scale) if extras.logsumexp else None
        )
        values = softmax.log_prob, softmax.entropy, logsumexp
        results = [self._masked(column) for column in values if column is not None]
        return results if softmax.argmax is None else [*results, softmax.argmax]

    def gradients(
        self, softmax: Softmax, incoming: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor]:
        """Return the inputs' gradients, from those of the log-probs, entropy and logsumexp."""
        zeros = torch.zeros_like(softmax.peak)
        of_log_prob, of_entropy, of_logsumexp = (
            zeros if gradient is None else self._masked(gradient) for gradient in incoming
        )
        entropy = None if incoming[1] is None else softmax.entropy
        unit = zeros.new_full((), self._scale)
        if self._options.dtype == torch.float16 and len(self._x):
            bound = of_log_prob.abs() + of_logsumexp.abs()
            if entropy is not None:  # no p * |log(p) + entropy| exceeds 1 + entropy
                bound += of_entropy.abs() * (1 + entropy)
            boost = fp16_boost(bound)
            of_log_prob, of_entropy, of_logsumexp, unit = (
                of_log_prob * boost,
                of_entropy * boost,
                of_logsumexp * boost,
                unit / boost,
            )

        # A class with probability p gets p * (of_logsumexp - of_log_prob - of_entropy * (log(p) +
        # entropy)), and the target also gets of_log_prob.
        peak, log_total, log_prob, *_ = softmax
        inverse_total = log_total.neg().exp()
        constant, on_target, linear = of_logsumexp - of_log_prob, of_logsumexp, None
        if entropy is not None:
            constant = constant - of_entropy * (entropy - log_total)
            on_target = on_target - of_entropy * (entropy + log_prob.clamp(min=FAR_BELOW))
            linear = -of_entropy * inverse_total
        at_target = on_target * log_prob.exp() - of_log_prob * log_prob.expm1()
        slopes = Slopes(self._target, at_target, peak, constant * inverse_total, linear)
        fills = [self._recomputer(columns, slopes) for columns in self._ranges()]
        return self._gradients(fills, unit, wanted)

    def _softmax_of(self, rows: slice, extras: Extras) -> Sequence[Tensor]:
        """Return the fields of the `Softmax` of `rows` that are not None."""

        def run(epilogue: Any, columns: slice, *others: Any) -> Any:
            target = self._target[rows] - columns.start if columns.start else self._target[rows]
            arguments = self._classes(columns), self._scale, target, extras, *others
            operands = self._x[rows], self._weight[columns].T
            return self._logits_matmul(*operands, epilogue, *arguments, out_dtype=torch.float32)

        count, tail = len(self._weight), None
        body, rest = split_classes(count, min(count, WIDE_GROUP))
        if rest.start < count:
            present = [True, True, extras.entropy, True, extras.argmax]
            tail = Groups(*spread(run(epilogues.softmax_groups, rest), present))
        return [*run(epilogues.softmax, body, tail)]

    def _recomputer(self, columns: slice, slopes: Slopes) -> Fill:
        """Return a `Fill` that recomputes the logits of `columns`, and stores their gradient."""
        classes, weight = self._classes(columns), self._weight[columns].T
        slopes = slopes._replace(target=slopes.target - columns.start)

        def fill(rows: slice, chunk: Tensor) -> None:
            arguments = classes, self._scale, Slopes(*rows_of(slopes, rows))
            self._logits_matmul(
                self._x[rows], weight, epilogues.softmax_gradient, *arguments, out=chunk[:, columns]
            )

        return fill
