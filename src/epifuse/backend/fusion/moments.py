"""The variance over a matmul's rows, as batch norm takes it, from sums that one pass can collect.

The usual formula subtracts the mean first, which no tile knows. E[x^2] - E[x]^2 cancels instead:
where the mean is r standard deviations, fp32 loses about r^2 * 2^-23 of the variance. But rounding
x to 16 bits already costs the normalized values r * 2^-12 or more, which is the larger error for
any r that leaves them a digit. So the one-pass form is used only for values that have 16 bits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.backend.graph.operations import CAST, Operation, operation_of, value, viewed

aten = torch.ops.aten


def over_rows(operation: Operation) -> Callable[..., Any]:
    """Return the function with which an epilogue computes `operation`, a reduction over rows."""
    source = viewed(operation.operands[0])
    if (cast := operation_of(source)) and cast.target is CAST:
        source = cast.operands[0]
    is_narrow = value(source).dtype in (torch.bfloat16, torch.float16)
    is_biased = operation.arguments.get("correction") == 0
    if operation.target is aten.var_mean.correction and is_narrow and is_biased:
        return _var_mean
    return operation.target


def _var_mean(x: Tensor, dims: list[int], correction: float, keepdim: bool) -> Sequence[Tensor]:
    mean, mean_square = x.mean(dims, keepdim), x.square().mean(dims, keepdim)
    return (mean_square - mean.square()).clamp(min=0), mean
