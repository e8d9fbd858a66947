"""The 2:4 sparse layout: two kept values in each group of four along a row, and their positions.

Each group has half a byte of `positions`, which holds `first + 4 * second`, with `first < second`.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.formats.numerics.dtypes import RAW_BITS
from epifuse.formats.numerics.packing import pack, row_bytes, unpack
from epifuse.formats.numerics.pieces import (
    BYTE_ALIGNED_COLUMNS,
    Piece,
    block_regions,
    bytes_of,
    piece_shape,
)

GROUP, KEPT = 4, 2
POSITION_BITS = 2  # for each kept value
FIRST_TWO = 0 + 4 * 1  # the positions of a group that keeps its first two values, for padding


def kept_count(columns: int) -> int:
    """Return how many values a row of `columns` keeps. A partial group keeps two as well."""
    return (columns + GROUP - 1) // GROUP * KEPT


def position_bytes(columns: int) -> int:
    """Return the bytes of positions for a row of `columns`."""
    return row_bytes(kept_count(columns), POSITION_BITS)


def kept_of(piece: Piece) -> Piece:
    """Return the piece of the kept values for a dense `piece`, which must start on a group."""
    return *piece[:-1], slice(kept_count(piece[-1].start), kept_count(piece[-1].stop))


def dense_pieces(shape: Sequence[int], device: torch.device) -> Iterator[Piece]:
    """Yield pieces of a dense weight whose codes and positions each start on a byte."""
    return block_regions(shape, (1, BYTE_ALIGNED_COLUMNS), device)


def _in_groups(row: Tensor) -> Tensor:
    return torch.unflatten(F.pad(row, (0, -row.shape[-1] % GROUP)), -1, (-1, GROUP))


def crowded_groups(values: Tensor) -> Tensor:
    """Return a flag for each group of four: whether more than two of its values are nonzero."""
    return (_in_groups(values) != 0).sum(-1) > KEPT


def compressed(codes: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes of the two `values` of largest magnitude in each group, and their positions.

    Ties go to the lower column.
    """
    order = _in_groups(values.abs()).argsort(dim=-1, descending=True, stable=True)
    indices = order[..., :KEPT].sort().values
    kept = _in_groups(codes.view(RAW_BITS[codes.element_size()])).gather(-1, indices)
    nibbles = (indices[..., 0] + GROUP * indices[..., 1]).int()
    nibbles = F.pad(nibbles, (0, nibbles.shape[-1] % 2), value=FIRST_TWO)
    return kept.flatten(-2).view(codes.dtype), pack(nibbles, 4).contiguous()


def _kept_indices(positions: Tensor, columns: int) -> Tensor:
    """Unpack `positions` into a pair of indices, each from 0 to 3, for each group."""
    indices = unpack(positions, POSITION_BITS, kept_count(columns))
    return torch.unflatten(indices.long(), -1, (-1, KEPT))


def are_ordered(positions: Tensor, columns: int) -> bool:
    """Whether `first < second` holds in every group of `positions`."""
    for piece in dense_pieces((*positions.shape[:-1], columns), positions.device):
        piece_positions = positions[bytes_of(kept_of(piece), POSITION_BITS)]
        first, second = _kept_indices(piece_positions, piece_shape(piece)[-1]).unbind(-1)
        if not (first < second).all():
            return False
    return True


def scattered(kept: Tensor, positions: Tensor, columns: int) -> Tensor:
    """Return dense rows of `columns`, with the `kept` values at `positions` and zeros elsewhere."""
    indices = _kept_indices(positions, columns)
    zeros = kept.new_zeros(*indices.shape[:-1], GROUP)
    return zeros.scatter(-1, indices, kept.reshape(indices.shape)).flatten(-2)[..., :columns]
