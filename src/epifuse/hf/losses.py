"""Computes a loss from `DeferredLogits` without the logits.

The model's own code has applied any scale, soft cap, cast and shift to the deferred tensor. Those
steps are read back here, so nothing depends on how a family spells them.
"""

import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.hf.logits import SCALINGS, DeferredLogits, Layout, Operands, aten
from epifuse.loss.api import linear_cross_entropy, token_log_probs
from epifuse.torch_compat import aten_log_softmax

_NO_CLASS = -(2**62)  # an `ignore_index` that no target has


class _Formula(NamedTuple):
    """The logits are `scale * F.linear(x, weight, bias)`, with any soft cap after that.

    If `factor` is not None, the tensor is `factor` times their log-softmax.
    """

    operands: Operands
    x: Tensor
    scale: float = 1.0
    softcap: float | None = None
    factor: float | None = None

    def autocast(self) -> AbstractContextManager[Any]:
        """The autocast that the head ran under, which may have ended."""
        dtype = self.operands.dtype
        is_cast = {self.x.dtype, self.operands.weight.dtype} != {dtype}
        return torch.autocast(self.x.device.type, dtype if is_cast else None, enabled=is_cast)

    def scaled(self) -> tuple[Tensor, Tensor | None]:
        """Return `x` and the bias, with the scale moved into them."""
        x, bias = self.x, self.operands.bias
        if math.isclose(self.scale, 1):
            return x, bias
        return x * self.scale, None if bias is None else bias * self.scale

    def finish(self, result: Tensor) -> Tensor:
        self.operands.usage.is_loss_fused = True
        self.operands.add_fsdp_hooks(result)
        self.operands.outlive_step(result)
        return result


def _formula(tensor: Any, dim: int) -> _Formula | None:
    """Describe `tensor`, whose dimension `dim` must be all the classes, or return None."""
    if not (isinstance(tensor, DeferredLogits) and tensor.is_attached and tensor.numel()):
        return None
    buffer, operands = tensor.buffer, tensor.buffer.operands
    if buffer.values is not None or operands.is_watched or not -tensor.dim() <= dim < tensor.dim():
        return None
    operands.check()
    classes, formula = len(operands.weight), _Formula(operands, operands.x)
    for layout, operator, args, _ in buffer.steps:
        x = _rows(formula.x, layout, -1, classes)
        if x is None or (after := _after(formula, operator, args, len(layout.shape))) is None:
            return None
        formula = after._replace(x=x)
    x = _rows(formula.x, Layout.of(tensor), dim, classes)
    return None if x is None else formula._replace(x=x)


def _rows(x: Tensor, layout: Layout, dim: int, classes: int) -> Tensor | None:
    """Return the rows of `x` for a view of its logits, or None if the view cuts across rows."""
    shape, strides = [*layout.shape], [*layout.strides]
    if not shape or (shape.pop(dim), strides.pop(dim)) != (classes, 1):
        return None
    if any(step % classes for step in (*strides, layout.offset)):
        return None
    width, x = x.shape[-1], x.contiguous()
    row_strides = [stride // classes for stride in strides]
    rows = torch.empty_strided(shape, row_strides, device="meta")
    if rows.is_contiguous() and rows.numel() * width == x.numel():
        return x.view(*shape, width)
    offset = x.storage_offset() + layout.offset // classes * width
    return x.as_strided((*shape, width), (*(stride * width for stride in row_strides), 1), offset)


def _after(formula: _Formula, operator: Any, args: Any, rank: int) -> _Formula | None:
    """Return the formula after one more operator, or None if it has no such form."""
    _, _, scale, softcap, factor = formula
    if operator in SCALINGS or operator is aten.neg.default:
        number = args[0] if args else -1
        if not 0 < abs(number) < math.inf:
            return None
        number = 1 / number if operator.overloadpacket is aten.div else number
        if factor is not None:
            return formula._replace(factor=factor * number)
        scaled = formula._replace(scale=scale * number, softcap=softcap and softcap * number)
        return scaled if number > 0 else None
    if operator is aten.tanh.default:
        return formula._replace(softcap=1.0) if softcap is None and factor is None else None
    if operator is aten_log_softmax:
        is_over_classes = args[0] % rank == rank - 1
        return formula._replace(factor=1.0) if is_over_classes and factor is None else None
    return formula  # a copy or a cast


def _is_index(target: Any, x: Tensor) -> bool:
    fits = type(target) is Tensor and (target.shape, target.device) == (x.shape[:-1], x.device)
    return fits and target.dtype == torch.int64


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    formula = _formula(input, 1)
    if not formula or formula.factor is not None or not _is_index(target, formula.x):
        return None
    if (size_average, reduce) != (None, None) or (weight is not None and weight.requires_grad):
        return None
    is_autocast = torch.is_autocast_enabled(input.device.type)
    x, bias = formula.scaled()
    with formula.autocast():
        loss = linear_cross_entropy(
            x,
            formula.operands.weight,
            target,
            bias=bias,
            class_weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=formula.softcap,
            config=formula.operands.config,
        )
    return formula.finish(loss).to(torch.float32 if is_autocast else input.dtype, copy=True)


def _log_probs(tensor: DeferredLogits, formula: _Formula, target: Tensor) -> Tensor:
    with formula.autocast():
        result = token_log_probs(
            formula.x,
            formula.operands.weight,
            target,
            bias=formula.operands.bias,
            ignore_index=_NO_CLASS,
            logit_scale=formula.scale,
            softcap=formula.softcap,
            return_logsumexp=True,
            config=formula.operands.config,
        )
    if torch.is_grad_enabled():
        tensor.buffer.logsumexps[Layout.of(tensor)] = formula.finish(result.logsumexp)
    return formula.finish(result.log_probs)


def _gather(input: Any, dim: Any, index: Any, **others: Any) -> Tensor | None:
    """One log-probability for each token."""
    formula = _formula(input, dim) if isinstance(dim, int) and not others else None
    if not formula or formula.factor is None or index.dim() != input.dim():
        return None
    if index.shape[dim] != 1 or not _is_index(target := index.squeeze(dim), formula.x):
        return None
    return (_log_probs(input, formula, target) * formula.factor).unsqueeze(dim).to(input.dtype)


def _sum(
    input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **others: Any
) -> Tensor | None:
    """The sum of each token's log-probabilities, which `Trainer` takes to smooth the labels."""
    formula = _formula(input, dim) if isinstance(dim, int) and not others else None
    if not formula or formula.factor is None:
        return None
    weight, (x, bias) = formula.operands.weight, formula.scaled()
    logsumexp = input.buffer.logsumexps.get(Layout.of(input))
    if logsumexp is not None and formula.softcap is None:
        # The sum of the logits is linear in the weight, so it needs no second matmul.
        total = (x.float() * weight.sum(0, dtype=torch.float32)).sum(-1) - len(weight) * logsumexp
        total = total if bias is None else total + bias.sum(dtype=torch.float32)
    else:
        any_class = x.new_zeros(x.shape[:-1], dtype=torch.int64)
        with formula.autocast():
            total = -len(weight) * linear_cross_entropy(
                *(x, weight, any_class),
                bias=bias,
                reduction="none",
                label_smoothing=1.0,
                softcap=formula.softcap,
                config=formula.operands.config,
            )
    total = formula.finish(total) * formula.factor
    return (total.unsqueeze(dim) if keepdim else total).to(dtype or input.dtype)


SHORTCUTS: dict[Any, Any] = {
    F.cross_entropy: _cross_entropy,
    **dict.fromkeys((torch.gather, Tensor.gather), _gather),
    **dict.fromkeys((torch.sum, Tensor.sum), _sum),
}
