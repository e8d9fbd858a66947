"""The matrices of a call: an A and a B for each product, in one list."""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.formats.dtypes import dtype_name, dtype_names
from epifuse.ops.checks import check_tensor

OPERAND_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_PRODUCTS = 4


def is_several(operand: Any) -> bool:
    return isinstance(operand, (tuple, list))


def paired(a: Any, b: Any) -> list[torch.Tensor]:
    """A lone `a` or `b` goes with each of the other's."""
    count = len(b) if is_several(b) else len(a) if is_several(a) else 1
    a_each, b_each = (own if is_several(own) else [own] * count for own in (a, b))
    if len(a_each) != count or not 0 < count <= MAX_PRODUCTS:
        raise ValueError(
            f"`a` has {len(a_each)} matrices and `b` has {len(b_each)}. Give 1 to {MAX_PRODUCTS} "
            "b's, with one `a` for all or one for each."
        )
    return [operand for pair in zip(a_each, b_each, strict=True) for operand in pair]


def under_autocast(operands: list[Any]) -> list[Any]:
    """Converted as those of `torch.matmul` would be. One that stands twice still does."""
    if not torch._C._is_any_autocast_enabled():
        return operands
    first = operands[0]
    kind = first.device.type if isinstance(first, torch.Tensor) else None
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    converted: list[Any] = []
    for slot, own in enumerate(operands):
        earlier = [at for at in range(slot) if operands[at] is own]
        eligible = isinstance(own, torch.Tensor) and own.dtype in OPERAND_DTYPES
        converted.append(converted[earlier[0]] if earlier else own.to(dtype) if eligible else own)
    return converted


def product_sizes(operands: Sequence[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Checks the operands, and returns the sizes of the leading axes and the products' widths."""
    first = operands[0]
    batch: list[int] = []
    for slot, operand in enumerate(operands):
        name = f"`{'ab'[slot % 2]}{f'[{slot // 2}]' * (len(operands) > 2)}`"
        check_tensor(name, operand, is_b=slot % 2 == 1)
        _check_operand(name, operand, first)
        if slot % 2 and operands[slot - 1].shape[-1] != operand.shape[-2]:
            raise ValueError(
                f"`a` has shape {tuple(operands[slot - 1].shape)} and {name} "
                f"{tuple(operand.shape)}, but they must be (..., M, K) and (..., K, N). "
                "For a weight stored as (N, K), pass `weight.T`."
            )
        if slot % 2 == 0 and operand.shape[-2] != first.shape[-2]:
            raise ValueError(
                f"{name} has {operand.shape[-2]} rows and the first `a` has {first.shape[-2]}, but "
                "they must match. Use separate calls."
            )
        batch[:0] = [1] * (operand.dim() - 2 - len(batch))
        for dim in range(-1, 1 - operand.dim(), -1):
            size = operand.shape[dim - 2]
            if size != batch[dim] and size != 1 and batch[dim] != 1:
                raise ValueError(
                    f"The batch axes of {name} {tuple(operand.shape)} do not broadcast with "
                    f"{tuple(batch)}. Each pair must be equal, or hold a 1."
                )
            batch[dim] = size if batch[dim] == 1 else batch[dim]
    return (*batch, first.shape[-2]), tuple(b.shape[-1] for b in operands[1::2])


def _check_operand(name: str, operand: Any, first: torch.Tensor) -> None:
    if operand.dim() < 2:
        raise ValueError(
            f"{name} has shape {tuple(operand.shape)}, and needs at least two dimensions. "
            "For a vector, use a[None] or b[:, None]."
        )
    if operand.dtype not in OPERAND_DTYPES:
        raise TypeError(
            f"{name} is {dtype_name(operand.dtype)}. "
            f"Convert it to one of {dtype_names(OPERAND_DTYPES)}."
        )
    if operand.dtype != first.dtype:
        raise TypeError(
            f"`a` is {dtype_name(first.dtype)} and {name} is {dtype_name(operand.dtype)}, but they "
            "must match. Convert one with `.to()`."
        )
    if operand.device != first.device:
        raise ValueError(
            f"`a` is on {first.device} and {name} on {operand.device}. Move them to one device."
        )
