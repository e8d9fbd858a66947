"""Products that PyTorch computes, for the routes that have no GEMM kernel of their own."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence

import torch

from epifuse.formats.k_blocked import unblock


def plain_pair(
    tensors: Sequence[torch.Tensor], source: int, blocked: Collection[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The A and B of one product. `blocked` has the products whose B is K-blocked."""
    a, b = tensors[2 * source : 2 * source + 2]
    return a, unblock(b, a.shape[-1]).mT if source in blocked else b


def in_row_blocks(
    multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    a: torch.Tensor,
    b: torch.Tensor,
    block_rows: int,
) -> torch.Tensor:
    """`a @ b` in fp32, from products of one shape and alignment, by which PyTorch picks its kernel.

    `a` has all the batch axes.
    """
    product = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
    block = a.new_zeros(block_rows, a.shape[-1])

    def fill(results: torch.Tensor, rows: torch.Tensor, matrix: torch.Tensor) -> None:
        for target, own in zip(results.split(block_rows), rows.split(block_rows), strict=True):
            block[: len(own)] = own
            target.copy_(multiply(block, matrix)[: len(own)])

    if math.prod(b.shape[:-2]) == 1:
        fill(product.flatten(0, -2), a.flatten(0, -2), b[(0,) * (b.dim() - 2)])
    else:
        b = b.expand(*a.shape[:-2], -1, -1)
        for index in itertools.product(*map(range, a.shape[:-2])):
            fill(product[index], a[index], b[index].clone())  # the copies are aligned alike
    return product
