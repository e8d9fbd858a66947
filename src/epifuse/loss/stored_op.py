"""The loss as an operator that saves all its exponentials, for the `torch.compile` backend.

It holds as much as the logits until the backward pass, as Inductor's loss does. In return, that
pass is two ordinary matmuls, whatever the reduction, and the logits themselves can be a result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.dispatch.args.config_json import config_from_text
from epifuse.dispatch.interop.dispatch_modes import Matmul, register_matmuls
from epifuse.loss import exponentials
from epifuse.loss.chunks import Options
from epifuse.loss.op import check_targets
from epifuse.routes.compile_ahead import Ahead
from epifuse.routes.reference import without_autocast


@torch.library.custom_op("epifuse::stored_cross_entropy", mutates_args=())
def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    softcap: float | None,
    config: str,
    returns_logits: bool,
) -> list[Tensor]:
    """Return the loss, the exponentials, their rows' factors, and perhaps the logits.

    `x` and `weight` are bf16. Only the loss has a gradient.
    """
    check_targets(target, len(weight), ignore_index)
    Ahead.runs_a_model = True
    options = Options(ignore_index, reduction, 0, softcap, x.dtype, config_from_text(config))
    with without_autocast(x.device):
        inputs = x, weight, bias, target, class_weight
        return exponentials.loss_and_exponentials(inputs, options, returns_logits)


@forward.register_fake
def _results(x: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    *_, reduction, _, _, returns_logits = arguments
    tokens, classes = x.shape[0], weight.shape[0]
    return [
        x.new_empty((tokens,) if reduction == "none" else (), dtype=torch.float32),
        x.new_empty(tokens, exponentials.padded(classes)),
        x.new_empty(tokens, 1, dtype=torch.float32),
        *([x.new_empty(tokens, classes)] if returns_logits else []),
    ]


def _matmuls(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> list[Matmul]:
    return [Matmul(x, weight, x.shape[0], x.shape[1], weight.shape[0], adds=bias is not None)]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    # As in eager PyTorch, an operand is saved only for the other's gradient, so it may be changed.
    x, weight = inputs[:2]
    ctx.classes = weight.shape[0]
    ctx.save_for_backward(
        x if weight.requires_grad else None, weight if x.requires_grad else None, *output[1:3]
    )


def _backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    x, weight, stored, factors = ctx.saved_tensors
    stored, factors = stored[:, : ctx.classes], factors * grad_outputs[0].reshape(-1, 1)
    of_x, of_weight, of_bias, *others = ctx.needs_input_grad
    return (
        (stored @ weight) * factors if of_x else None,
        stored.T @ (x * factors).to(x.dtype) if of_weight else None,
        (stored * factors).sum(0) if of_bias else None,
        *(None for _ in others),
    )


forward.register_autograd(_backward, setup_context=_save)
register_matmuls(torch.ops.epifuse.stored_cross_entropy.default, _matmuls)
