"""The products that give an operand's gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from epifuse.formats.blocks import turned_shape
from epifuse.ops.custom_op import run_program
from epifuse.plan.config import Config
from epifuse.program.backward import product_program

Factors = tuple[torch.Tensor, torch.Tensor]


class Form(NamedTuple):
    """What a gradient should look like, so that autograd need not copy it."""

    shape: tuple[Any, ...]
    by_columns: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), bool(tensor.stride(-1) != 1 and tensor.stride(-2) == 1))


def summed_products(
    terms: Sequence[Factors],
    form: Form,
    dtype: torch.dtype,
    config: Config,
    into: torch.Tensor | None = None,
) -> torch.Tensor:
    """Summed over the terms in fp32, and over the batch axes that `form` broadcasts along.

    With `into`, the sum is added to that tensor in place.
    """
    if form.by_columns:
        swapped = [(right.mT, left.mT) for left, right in terms]
        turned = Form(turned_shape(form.shape), False)
        return summed_products(swapped, turned, dtype, config, None if into is None else into.mT).mT
    total = into
    for number, term in enumerate(terms, 1):
        left, right = _folded(*term, form.shape)
        rank, stored = max(left.dim(), right.dim()) - 1, dtype
        if number < len(terms):
            stored = torch.float32
        program = product_program(rank, int(form.shape[-1]), stored, total is not None)
        addends = [] if total is None else [_with_rank(total, rank + 1)]
        outs = addends if into is not None else []
        (total,) = run_program(program, [left, right], addends, [], config, outs)
    assert total is not None
    return _with_rank(total, len(form.shape))


def _with_rank(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    """With leading axes of size 1 added or dropped."""
    extra = tensor.dim() - rank
    return tensor[(0,) * extra + (None,) * -extra] if extra else tensor


def _folded(left: torch.Tensor, right: torch.Tensor, shape: Sequence[Any]) -> Factors:
    """With the batch axes that are summed over made part of K."""
    rank = max(left.dim(), right.dim())
    if rank == 2:
        return left, right
    left, right = _with_rank(left, rank), _with_rank(right, rank)
    batch = [y if x == 1 else x for x, y in zip(left.shape[:-2], right.shape[:-2], strict=True)]
    kept = [*[1] * (rank - len(shape)), *shape[:-2]]
    summed = [axis for axis in range(rank - 2) if kept[axis] == 1 and batch[axis] != 1]
    if not summed:
        return left, right

    depth = math.prod(batch[axis] for axis in summed) * left.size(-1)

    def fold(tensor: torch.Tensor) -> torch.Tensor:
        last = [*range(rank - 2 - len(summed), rank - 2)]
        moved = tensor.expand(*batch, -1, -1).movedim(summed, last)
        return moved.reshape(*kept, depth, tensor.size(-1))

    return fold(left.mT).mT, fold(right)
