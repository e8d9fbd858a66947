"""Cut a large tensor into pieces, so that work on it needs only small temporaries.

Quantizing or dequantizing one element takes tens of bytes of temporaries. For a whole weight at
once, the temporaries would be many times the size of the weight.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from epifuse.formats.numerics.scale_blocks import WHOLE, Block
from epifuse.torch_compat import are_functorch_transforms_active, is_jit_tracing

# A slice of each axis, with a start and a stop that lie within the axis.
Piece = tuple[slice, ...]

# A CPU's piece stays in its caches. A GPU's piece is large enough to hide the launches.
CPU_PIECE_ELEMENTS = 2**18
GPU_PIECE_ELEMENTS = 2**25
# At any width of code, 8 columns fill whole bytes. So do their 2:4 positions.
BYTE_ALIGNED_COLUMNS = 8


def needs_pieces(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether work over `shape`, on the device of `tensor`, is too large to do at once.

    Traced work is never cut, because a compiler fuses it and a loop would fix its sizes.
    """
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    if is_jit_tracing() or are_functorch_transforms_active():
        return False
    return math.prod(shape) > _piece_elements(tensor.device)


def whole_piece(shape: Sequence[int]) -> Piece:
    return tuple(slice(0, length) for length in shape)


def piece_shape(piece: Piece) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in piece)


def pieces(region: Piece, device: torch.device) -> Iterator[Piece]:
    """Yield pieces that cover `region` in row-major order, each small enough for `device`."""
    return _cut(region, _piece_lengths(piece_shape(region), device))


def block_regions(shape: Sequence[int], block: Block, device: torch.device) -> Iterator[Piece]:
    """Yield regions of whole scale blocks that cover `shape`.

    Each region is as near to the size of one piece as its blocks allow.
    """
    block_lengths = (WHOLE,) * len(shape) if block is None else (*[1] * (len(shape) - 2), *block)
    lengths = []
    for length, piece_length, block_length in zip(
        shape, _piece_lengths(shape, device), block_lengths, strict=True
    ):
        if block_length == WHOLE or piece_length == length:
            lengths.append(max(length, 1))
        else:
            lengths.append(max(piece_length // block_length, 1) * block_length)
    return _cut(whole_piece(shape), lengths)


def blocks_of(piece: Piece, block: Block) -> Piece:
    """Return the piece of the grid of scales whose blocks overlap `piece`."""
    if block is None:
        return ()
    spans = (
        slice(0, 1) if length == WHOLE else slice(span.start // length, -(-span.stop // length))
        for span, length in zip(piece[-2:], block, strict=True)
    )
    return *piece[:-2], *spans


def bytes_of(piece: Piece, bits: int) -> Piece:
    """Return the piece of the packed bytes that holds `piece`, at `bits` bits per element."""
    columns = piece[-1]
    return *piece[:-1], slice(columns.start * bits // 8, -(-columns.stop * bits // 8))


def _piece_elements(device: torch.device) -> int:
    return CPU_PIECE_ELEMENTS if device.type == "cpu" else GPU_PIECE_ELEMENTS


def _piece_lengths(shape: Sequence[int], device: torch.device) -> list[int]:
    """Return a piece's shape: as much as fits of each axis, starting from the last."""
    lengths: list[int] = []
    for length in reversed(shape):
        lengths.insert(0, max(min(length, _piece_elements(device) // math.prod(lengths)), 1))
    return lengths


def _cut(region: Piece, lengths: Sequence[int]) -> Iterator[Piece]:
    spans = (
        [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]
        for span, step in zip(region, lengths, strict=True)
    )
    return itertools.product(*spans)
