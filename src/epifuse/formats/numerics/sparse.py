"""The 2:4 layout: two kept values of every four along a row, and where they stand.

Each four has half a byte of `positions`, `first + 4 * second`, with `first < second`.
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
FIRST_TWO = 0 + 4 * 1


def kept_count(columns: int) -> int:
    return (columns + GROUP - 1) // GROUP * KEPT


def position_bytes(columns: int) -> int:
    return row_bytes(kept_count(columns), POSITION_BITS)


def kept_of(piece: Piece) -> Piece:
    """The piece of the kept values that stands for a dense piece, which starts on a group."""
    return *piece[:-1], slice(kept_count(piece[-1].start), kept_count(piece[-1].stop))


def dense_pieces(shape: Sequence[int], device: torch.device) -> Iterator[Piece]:
    """Pieces of a dense weight whose codes and positions each start on a byte."""
    return block_regions(shape, (1, BYTE_ALIGNED_COLUMNS), device)


def _in_groups(row: Tensor) -> Tensor:
    return torch.unflatten(F.pad(row, (0, -row.shape[-1] % GROUP)), -1, (-1, GROUP))


def crowded_groups(values: Tensor) -> Tensor:
    """Where more than two of the four are not zero."""
    return (_in_groups(values) != 0).sum(-1) > KEPT


def compressed(codes: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of the largest two `values` of each four, and their positions. Ties go left."""
    order = _in_groups(values.abs()).argsort(dim=-1, descending=True, stable=True)
    places = order[..., :KEPT].sort().values
    kept = _in_groups(codes.view(RAW_BITS[codes.element_size()])).gather(-1, places)
    halves = (places[..., 0] + GROUP * places[..., 1]).int()
    halves = F.pad(halves, (0, halves.shape[-1] % 2), value=FIRST_TWO)
    return kept.flatten(-2).view(codes.dtype), pack(halves, 4).contiguous()


def _places(positions: Tensor, columns: int) -> Tensor:
    places = unpack(positions, POSITION_BITS, kept_count(columns))
    return torch.unflatten(places.long(), -1, (-1, KEPT))


def are_ordered(positions: Tensor, columns: int) -> bool:
    for piece in dense_pieces((*positions.shape[:-1], columns), positions.device):
        piece_positions = positions[bytes_of(kept_of(piece), POSITION_BITS)]
        first, second = _places(piece_positions, piece_shape(piece)[-1]).unbind(-1)
        if not (first < second).all():
            return False
    return True


def scattered(kept: Tensor, positions: Tensor, columns: int) -> Tensor:
    """The dense rows, with zeros between the `kept` values."""
    places = _places(positions, columns)
    zeros = kept.new_zeros(*places.shape[:-1], GROUP)
    return zeros.scatter(-1, places, kept.reshape(places.shape)).flatten(-2)[..., :columns]
