"""The steps around a mixture-of-experts layer's matmuls: sorting by expert, and combining.

`sort` makes the `offsets` and `gather` that `ef.grouped_matmul` takes, and `combine` sums each
token's results. `ef.nn.MoE` is a whole layer built from these steps.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse.dispatch.args.checks import check_tensor
from epifuse.dispatch.moe_combine import combined
from epifuse.dispatch.run.moe_rows import ROW_DTYPES
from epifuse.dispatch.run.moe_sort import sort_choices
from epifuse.formats.numerics.dtypes import INDEX_DTYPES, dtype_name, dtype_names
from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.ir.passes.grouping import MAX_GROUPS

__all__ = ["Routing", "combine", "sort"]


class Routing(NamedTuple):
    """The order of T tokens' k expert choices, once they are sorted by expert.

    Each choice becomes one row of the grouped matmul. All four tensors are int32.

    Attributes:
        offsets: Shape (E,), the end row of each of the E experts.
        gather: Shape (T * k,), the token of each row.
        slots: Shape (T, k), the row of each choice, or -1 if the choice was dropped.
        order: Shape (T * k,), the choice of each row, as `t * k + j` for token t's choice j. Each
            dropped choice leaves a spare row at the end, whose `gather` and `order` are -1.
    """

    offsets: Tensor
    gather: Tensor
    slots: Tensor
    order: Tensor


def sort(experts: Tensor, num_experts: int) -> Routing:
    """Sort tokens' expert choices by expert, and by position within an expert, on the device.

    Args:
        experts: The experts that each of T tokens chose, of shape (T, k), in int32 or int64, as
            `topk` returns them. A value of -1 or `num_experts` drops the choice. Any other value
            out of range raises on the CPU, and trips a device-side assertion on a GPU.
        num_experts: The number of experts, at most 1,024.

    Returns:
        A `Routing`, which holds the indices for `ef.grouped_matmul` and `ef.moe.combine`.

    Examples:
        >>> routing = ef.moe.sort(logits.topk(8).indices, 128)
        >>> y = ef.grouped_matmul(x, weights.mT, routing.offsets, gather=routing.gather)
    """
    check_choices(experts, num_experts)
    return Routing(*sort_choices(experts, num_experts))


def check_choices(experts: Any, num_experts: Any) -> None:
    """Raise unless `sort` can take these arguments."""
    _check_matrix("`experts`", experts, "(tokens, choices)", INDEX_DTYPES)
    if isinstance(num_experts, bool) or not isinstance(num_experts, (int, torch.SymInt)):
        raise TypeError(f"num_experts={num_experts!r} must be an int.")
    if not 1 <= num_experts <= MAX_GROUPS:
        raise ValueError(f"num_experts={num_experts} must be from 1 to {MAX_GROUPS:,}.")


def combine(y: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum each token's expert results: `out[t]` is the sum of `weights[t, j] * y[slots[t, j]]`.

    The sum is taken in fp32 and in a fixed order. Gradients flow to `y` and `weights`.

    Args:
        y: The experts' results, of shape (rows, N).
        slots: The row of `y` for each of T tokens' k choices, of shape (T, k), in int32 or int64. A
            value of -1 drops the choice. Any other value that is not a row of `y` raises on the
            CPU, and trips a device-side assertion on a GPU.
        weights: The weight of each choice, of shape (T, k). The default is 1.

    Returns:
        A tensor of shape (T, N), with the dtype of `y`.

    Examples:
        >>> out = ef.moe.combine(y, routing.slots, weights)
    """
    _check_matrix("`y`", y, "(rows, features)", ROW_DTYPES)
    _check_matrix("`slots`", slots, "(tokens, choices)", INDEX_DTYPES)
    if weights is not None:
        _check_matrix("`weights`", weights, "(tokens, choices)", ROW_DTYPES)
        if weights.shape != slots.shape:
            raise ValueError(
                f"`weights` has shape {tuple(weights.shape)}, but `slots` has "
                f"{tuple(slots.shape)}. Give one weight for each slot."
            )
    for name, tensor in (("`slots`", slots), ("`weights`", weights)):
        if tensor is not None and tensor.device != y.device:
            raise ValueError(
                f"{name} is on {tensor.device}, but `y` is on {y.device}. Move it there."
            )
    return combined(y, slots, weights)


def _check_matrix(name: str, tensor: Any, axes: str, dtypes: tuple[torch.dtype, ...]) -> None:
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        check_tensor(name, tensor)
    if tensor.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and must be {axes}. Reshape it.")
    if tensor.dtype not in dtypes:
        raise TypeError(
            f"{name} is {dtype_name(tensor.dtype)}. Convert it to one of {dtype_names(dtypes)}."
        )
