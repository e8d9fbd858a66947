"""The differentiable weighted sum of selected rows behind `ef.moe.combine`."""

from typing import Any

import torch
from torch import Tensor

from epifuse.dispatch.autograd.function import readable
from epifuse.dispatch.run.matmul_op import LIBRARY, is_traced
from epifuse.dispatch.run.moe_rows import combined_rows, dotted_rows, summed_by_index, summed_rows

LIBRARY.define(
    "combine(Tensor y, Tensor slots, Tensor? weights, Tensor? inverse) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def combined(
    y: Tensor, slots: Tensor, weights: Tensor | None = None, inverse: Tensor | None = None
) -> Tensor:
    """`combined_rows` with gradients.

    `inverse` lists, for each row of `y`, the rows of the result that it is added to. It spares the
    backward pass a sort, and may only be given without `weights`.
    """
    if torch.compiler.is_dynamo_compiling() or is_traced((y, slots, weights, inverse)):
        result: Tensor = torch.ops.epifuse.combine(y, slots, weights, inverse)
        return result
    return _run(y, slots, weights, inverse)


def _run(y: Tensor, slots: Tensor, weights: Tensor | None, inverse: Tensor | None) -> Tensor:
    wanted = y.requires_grad or (weights is not None and weights.requires_grad)
    if wanted and torch.is_grad_enabled():
        return Combine.apply(y, slots, weights, inverse)  # type: ignore[no-any-return, no-untyped-call]
    return combined_rows(y, slots, weights)


# A graph keeps this operator, and so its gradient, until a compiler lowers it.
LIBRARY.impl("combine", _run, "CompositeImplicitAutograd")


class Combine(torch.autograd.Function):
    """The autograd node of `combined`."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, slots: Tensor, weights: Tensor | None, inverse: Tensor | None
    ) -> Tensor:
        ctx.rows = y.shape[0]
        ctx.save_for_backward(y if ctx.needs_input_grad[2] else None, slots, weights, inverse)
        return combined_rows(y, slots, weights)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # under compiled autograd
            return torch.compiler.disable(Combine.backward)(ctx, incoming)  # type: ignore[no-any-return]
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "ef.moe.combine has no second derivative, so its backward pass cannot run with "
                "create_graph=True. Use (y[slots] * weights[..., None]).sum(1) there."
            )
        (y, slots, weights, inverse), cotangent = ctx.saved_tensors, readable(incoming)
        assert cotangent is not None
        grad_y = grad_weights = None
        if ctx.needs_input_grad[0] and inverse is not None:
            grad_y = summed_rows(cotangent, inverse)
        elif ctx.needs_input_grad[0]:
            grad_y = summed_by_index(cotangent, slots, ctx.rows, weights=weights)
        if ctx.needs_input_grad[2]:
            grad_weights = dotted_rows(y, slots, cotangent, weights.dtype)
        return grad_y, None, grad_weights, None
