"""The two ends of a mixture-of-experts layer: sorting tokens by expert, and summing them again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse.dispatch.args.checks import PLAIN_TYPES, check_tensor
from epifuse.dispatch.moe_combine import combined
from epifuse.dispatch.run.moe_rows import ROW_DTYPES
from epifuse.dispatch.run.moe_sort import sort_choices
from epifuse.formats.numerics.dtypes import INDEX_DTYPES, dtype_name, dtype_names
from epifuse.ir.passes.grouping import MAX_GROUPS

__all__ = ["Routing", "combine", "sort"]


class Routing(NamedTuple):
    """Where each of T tokens' k choices stands, once they are sorted by expert. All are int32.

    Attributes:
        offsets: (E,), where each expert's rows end.
        gather: (T * k,), the token of each row.
        slots: (T, k), the row of each choice, or -1 if it was dropped.
        order: (T * k,), the choice of each row, as `t * k + j`. Each dropped choice leaves a
            spare row at the end, whose `gather` and `order` are -1.
    """

    offsets: Tensor
    gather: Tensor
    slots: Tensor
    order: Tensor


def sort(experts: Tensor, num_experts: int) -> Routing:
    """Sort tokens' choices by expert, and within an expert by position, on the device.

    Args:
        experts: (T, k), int32 or int64, as `topk` gives. -1 or `num_experts` drops a choice.
            Anything else that is out of range raises on the CPU, and trips a device-side
            assertion on a GPU.
        num_experts: At most 1,024.

    Example:
        >>> routing = ef.moe.sort(logits.topk(8).indices, 128)
        >>> y = ef.grouped_matmul(x, weights.mT, routing.offsets, gather=routing.gather)
    """
    _check_matrix("`experts`", experts, "(tokens, choices)", INDEX_DTYPES)
    if isinstance(num_experts, bool) or not isinstance(num_experts, (int, torch.SymInt)):
        raise TypeError(f"num_experts={num_experts!r} must be an int.")
    if not 1 <= num_experts <= MAX_GROUPS:
        raise ValueError(f"num_experts={num_experts} must be from 1 to {MAX_GROUPS:,}.")
    return Routing(*sort_choices(experts, num_experts))


def combine(y: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """`out[t] = sum(weights[t, j] * y[slots[t, j]])`, in fp32 and in a fixed order.

    `y` and `weights` get gradients. The result has `y`'s dtype.

    Args:
        y: (rows, N), the experts' results.
        slots: (T, k), int32 or int64. -1 drops a choice. Anything else that is not a row of `y`
            raises on the CPU, and trips a device-side assertion on a GPU.
        weights: (T, k). The default is 1.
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
