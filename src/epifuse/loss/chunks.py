"""The products of the loss, over a few tokens at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse.api.matmul import matmul
from epifuse.dispatch.autograd.function import for_backward
from epifuse.dispatch.run.standalone_quantize import empty_operands
from epifuse.loss import epilogues
from epifuse.loss.epilogues import GROUP, Classes, Labels
from epifuse.plan.config import Config
from epifuse.plan.problem.layout import ceil_div, round_up
from epifuse.torch_compat import assert_async

# Each chunk rounds the weight's gradient once more, so their number does not grow with the tokens.
_CHUNKS = 6
_TILE_ROWS = 128
_FEWEST_ROWS = 512  # below this, a chunk mostly waits for the weight and its gradient
_FEWEST_LOGITS = 2**24
_FP16_TOP_EXPONENT = 14
_BAD_TARGET = "epifuse: a `target` is neither one of the classes nor `ignore_index`"

# Writes the gradient of some tokens' logits into a chunk, for one range of the classes.
_Fill = Callable[[slice, Tensor], None]


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    dtype: torch.dtype  # of the products' operands
    config: Config


def chunk_rows(tokens: int, classes: int) -> int:
    rows = max(ceil_div(tokens, _CHUNKS), _FEWEST_ROWS, _FEWEST_LOGITS // classes)
    return round_up(rows, _TILE_ROWS)


def empty_gradients(inputs: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor]:
    """For x, the weight and the bias. In fp16 they would underflow until the loss is scaled."""
    return [
        own.new_empty(own.shape, dtype=torch.float32 if own.dtype == torch.float16 else own.dtype)
        for own, is_wanted in zip(inputs, wanted, strict=True)
        if is_wanted and own is not None
    ]


def elementwise(epilogue: Callable[..., Tensor], *args: Any, out: Tensor, config: Config) -> None:
    """One pass over memory: an epilogue that ignores its product, whose K is 0."""
    rows, columns = out.shape
    a, b = empty_operands([rows], columns, out.device)
    matmul(a, b, epilogue, *args, out=out, config=config)


class Head:
    """One call's tokens and classes.

    The *body* is the classes that fill whole groups, whose rows TMA can store. The *tail* is the
    few after them. Their logits are never kept, since it costs nothing to compute them twice.
    """

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        options: Options,
    ) -> None:
        self._inputs, self._options = (x, weight, bias), options
        self._x, self._weight = x.detach().to(options.dtype), weight.detach().to(options.dtype)
        self._of_logits = partial(matmul, config=options.config)
        self._of_gradient = partial(matmul, config=for_backward(options.config))
        count = len(weight)
        self._body = slice(0, count - count % GROUP)
        self._tail = slice(self._body.stop, count)

        target = target[:, None]
        nearest = target.clamp(0, count - 1)
        self._target, self._ignored = nearest.int(), target == options.ignore_index
        share = options.label_smoothing / count
        self._smoothing: Tensor | float | None = share or None
        self._all_smoothing: Tensor | float = options.label_smoothing
        if class_weight is None:
            weights = torch.ones_like(target, dtype=torch.float32)
        else:
            class_weight = class_weight.detach().float()
            weights = class_weight[nearest]
            if share:
                self._smoothing = class_weight * share
                self._all_smoothing = self._smoothing.sum()
        if options.config.checked is False:
            weights.masked_fill_(nearest != target, torch.nan)
        else:
            assert_async(((nearest == target) | self._ignored).all(), _BAD_TARGET)
        weights.masked_fill_(self._ignored, 0)
        self._divisor = weights.sum() if options.reduction == "mean" else weights.new_ones(())
        self._on_target = weights * (1 - options.label_smoothing) if share else weights

    def summary(self) -> list[Tensor]:
        """See `epilogues.summarise`. It takes one product, and stores no logits."""
        return self._summary(slice(0, len(self._weight)))

    def loss(self, summary: Sequence[Tensor]) -> Tensor:
        logsumexp, of_target, *smoothed = summary
        losses = (logsumexp - of_target) * self._on_target
        if smoothed:
            losses += logsumexp * self._all_smoothing - smoothed[0]
        # The result must not be a view, or autograd would forbid the caller to update it in place.
        losses = torch.where(self._ignored[:, 0], 0.0, losses[:, 0])
        return losses if self._options.reduction == "none" else losses.sum() / self._divisor

    def summary_and_gradients(self, wanted: Sequence[bool]) -> tuple[list[Tensor], list[Tensor]]:
        """The gradients are those of the reduced loss. The logits are computed once."""
        body, dtype = self._body, self._options.dtype
        labels, unit = self._labels(None)
        if not body.stop:
            summary = self.summary()
            fill = self._recomputer(self._tail, labels, summary[0])
            return summary, self._gradients([fill], unit, wanted)

        others = self._summary(self._tail) if self._tail.stop > body.stop else []
        summary = [
            torch.empty_like(self._on_target)
            for _ in range(2 + bool(self._options.label_smoothing))
        ]
        classes, weight = self._classes(body), self._weight[body].T

        def fill_body(rows: slice, chunk: Tensor) -> None:
            chunk, own, outs = chunk[:, body], _labels_of(labels, rows), _rows_of(summary, rows)
            distances = chunk if dtype == torch.float32 else chunk.view(torch.float16)
            peaks, *_ = self._of_logits(
                self._x[rows],
                weight,
                epilogues.summarise_and_keep,
                classes,
                own.target,
                _rows_of(others, rows),
                out=(None, distances, *outs),
            )
            kept = peaks, distances, classes, own, outs[0]
            elementwise(epilogues.gradient_from_kept, *kept, out=chunk, config=self._options.config)

        fills: list[_Fill] = [fill_body]
        if others:
            fills.append(self._recomputer(self._tail, labels, summary[0]))
        return summary, self._gradients(fills, unit, wanted)

    def gradients(
        self, logsumexp: Tensor, incoming: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor]:
        """Given the gradient of the loss. The logits are computed again."""
        labels, unit = self._labels(incoming.reshape(-1, 1))
        ranges = [own for own in (self._body, self._tail) if own.stop > own.start]
        fills = [self._recomputer(own, labels, logsumexp) for own in ranges]
        return self._gradients(fills, unit, wanted)

    def _classes(self, columns: slice) -> Classes:
        bias, smoothing = self._inputs[2], self._smoothing
        return Classes(
            None if bias is None else bias.detach()[columns],
            self._options.softcap,
            smoothing[columns] if isinstance(smoothing, Tensor) else smoothing,
        )

    def _summary(self, columns: slice) -> list[Tensor]:
        arguments = self._classes(columns), self._target - columns.start
        return [*self._of_logits(self._x, self._weight[columns].T, epilogues.summarise, *arguments)]

    def _labels(self, incoming: Tensor | None) -> tuple[Labels, Tensor]:
        """Also returns the unit in which they give the logits' gradient."""
        # With every target ignored the mean is NaN, but PyTorch's gradients are 0.
        unit = self._divisor.reciprocal().masked_fill_(self._divisor == 0, 0)

        def weighted(scale: Tensor | None) -> Labels:
            on_target = self._on_target if scale is None else self._on_target * scale
            if self._smoothing is None:
                return Labels(self._target, on_target, None, on_target)
            counted = (~self._ignored).float() if scale is None else ~self._ignored * scale
            return Labels(
                self._target, on_target, counted, on_target + counted * self._all_smoothing
            )

        if incoming is not None:
            incoming = incoming.masked_fill(self._ignored, 0)
        labels = weighted(incoming)
        if self._options.dtype != torch.float16 or not len(self._x):
            return labels, unit
        # Most probabilities are below fp16's normal range, so move the largest term to its top.
        exponent = labels.in_all.abs().amax().log2().ceil().clamp(min=-100)
        boost = (_FP16_TOP_EXPONENT - exponent).exp2()
        return weighted(boost if incoming is None else incoming * boost), unit / boost

    def _recomputer(self, columns: slice, labels: Labels, logsumexp: Tensor) -> _Fill:
        classes, weight = self._classes(columns), self._weight[columns].T
        labels = labels._replace(target=labels.target - columns.start)

        def fill(rows: slice, chunk: Tensor) -> None:
            arguments = classes, _labels_of(labels, rows), logsumexp[rows]
            self._of_logits(
                self._x[rows], weight, epilogues.gradient, *arguments, out=chunk[:, columns]
            )

        return fill

    def _gradients(
        self, fills: Sequence[_Fill], unit: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor]:
        tokens, count = len(self._x), len(self._weight)
        results = empty_gradients(self._inputs, wanted)
        if not tokens:
            return [result.zero_() for result in results]
        remaining = iter(results)
        for_x, for_weight, for_bias = (next(remaining) if own else None for own in wanted)
        step = min(chunk_rows(tokens, count), tokens)
        buffer = self._x.new_empty(step, round_up(count, GROUP))[:, :count]
        column_sums = []
        for start in range(0, tokens, step):
            rows, chunk = slice(start, start + step), buffer[: tokens - start]
            for fill in fills:
                fill(rows, chunk)
            if for_x is not None:
                self._of_gradient(chunk, self._weight, torch.mul, unit, out=for_x[rows])
            if for_weight is not None:
                update = (_scale_and_add, unit, for_weight) if start else (torch.mul, unit)
                self._of_gradient(chunk.T, self._x[rows], *update, out=for_weight)
            if for_bias is not None:
                column_sums.append(chunk.sum(0, dtype=torch.float32))
        if for_bias is not None:
            for_bias.copy_(torch.stack(column_sums).sum(0) * unit)
        return results


def _scale_and_add(acc: Tensor, scale: Tensor, total: Tensor) -> Tensor:
    return acc * scale + total


def _rows_of(tensors: Sequence[Tensor], rows: slice) -> list[Tensor]:
    return [tensor[rows] for tensor in tensors]


def _labels_of(labels: Labels, rows: slice) -> Labels:
    return Labels._make(own if own is None else own[rows] for own in labels)
