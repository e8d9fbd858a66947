"""Memory layouts: codes packed into bytes, and scales in the swizzled layout.

The swizzled layout is the one that cuBLAS uses for block scales. A matrix of one-byte scales is cut
into tiles of 128 x 4, and each tile interleaves its four bands of 32 rows.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SWIZZLE_ROWS, _SWIZZLE_COLS = 128, 4
_SWIZZLE_BANDS = 4  # the bands of rows that one tile interleaves


def row_bytes(columns: int, bits: int) -> int:
    """Return the bytes in a packed row of `columns` codes that have `bits` bits each."""
    return (columns * bits + 7) // 8


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack each row of `codes` into a little-endian bit stream, zero-padded to a whole byte."""
    if bits >= 8:
        return codes
    return _recut(codes, bits, 8, row_bytes(codes.shape[-1], bits)).byte()


def unpack(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Return the first `columns` codes of each packed row. The inverse of `pack`."""
    return packed if bits >= 8 else _recut(packed.int(), 8, bits, columns)


def unpack_at(packed: Tensor, bits: int, columns: Tensor) -> Tensor:
    """Return the codes at the indices `columns`, whose leading axes broadcast against `packed`."""

    def bytes_at(byte_indices: Tensor) -> Tensor:
        return packed.view(torch.uint8).gather(-1, byte_indices.expand(*packed.shape[:-1], -1))

    if bits == 8:
        return bytes_at(columns).view(packed.dtype)
    first_bits = columns * bits
    words = bytes_at(first_bits // 8).int()
    if 8 % bits:  # a code may end in the next byte
        words |= bytes_at((first_bits + bits - 1) // 8).int() << 8
    return words >> (first_bits % 8).int() & (1 << bits) - 1


def _recut(fields: Tensor, old_bits: int, new_bits: int, count: int) -> Tensor:
    """Read fields of `old_bits` as a bit stream, and return its first `count` fields of `new_bits`.

    The fields are int32, both before and after.
    """
    word_bits = math.lcm(old_bits, new_bits)
    per_word = word_bits // old_bits
    padded = F.pad(fields, (0, -fields.shape[-1] % per_word))
    words = padded[..., ::per_word]
    for place in range(1, per_word):
        words = words | padded[..., place::per_word] << place * old_bits
    cut = [words >> shift & (1 << new_bits) - 1 for shift in range(0, word_bits, new_bits)]
    return torch.stack(cut, -1).flatten(-2)[..., :count]


def _tile_counts(rows: int, cols: int) -> tuple[int, int]:
    return (rows + SWIZZLE_ROWS - 1) // SWIZZLE_ROWS, (cols + _SWIZZLE_COLS - 1) // _SWIZZLE_COLS


def swizzled_length(rows: int, cols: int) -> int:
    """Return the bytes in a swizzled matrix of `rows` x `cols` scales, including its padding."""
    down, across = _tile_counts(rows, cols)
    return down * across * SWIZZLE_ROWS * _SWIZZLE_COLS


def is_padded(rows: int, cols: int) -> bool:
    """Whether swizzling a matrix of `rows` x `cols` scales adds padding."""
    return swizzled_length(rows, cols) > rows * cols


def swizzled(scale: Tensor) -> Tensor:
    """Flatten each matrix of one-byte scales into one row of zero-padded 128 x 4 tiles."""
    *batch, rows, cols = scale.shape
    down, across = _tile_counts(rows, cols)
    padded = F.pad(scale.view(torch.uint8), (0, -cols % _SWIZZLE_COLS, 0, -rows % SWIZZLE_ROWS))
    band_rows = SWIZZLE_ROWS // _SWIZZLE_BANDS
    tiles = padded.reshape(*batch, down, _SWIZZLE_BANDS, band_rows, across, _SWIZZLE_COLS)
    return tiles.transpose(-4, -2).flatten(-5).view(scale.dtype)


def unswizzled(scale: Tensor, rows: int, cols: int) -> Tensor:
    """Return the `rows` x `cols` matrices of scales that `swizzled` flattened."""
    down, across = _tile_counts(rows, cols)
    band_rows = SWIZZLE_ROWS // _SWIZZLE_BANDS
    sizes = down, across, band_rows, _SWIZZLE_BANDS, _SWIZZLE_COLS
    tiles = scale.view(torch.uint8).reshape(*scale.shape[:-1], *sizes).transpose(-4, -2)
    return tiles.flatten(-2).flatten(-4, -2)[..., :rows, :cols].view(scale.dtype)
