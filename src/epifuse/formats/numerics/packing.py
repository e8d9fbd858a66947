"""Where a code's bits, and a swizzled scale's byte, lie in memory."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_SWIZZLE_ROWS, _SWIZZLE_COLS = 128, 4
_SWIZZLE_BANDS = 4  # of rows, which one tile interleaves


def row_bytes(columns: int, bits: int) -> int:
    return (columns * bits + 7) // 8


def pack(codes: Tensor, bits: int) -> Tensor:
    """Each row becomes a little-endian stream of bits, padded with zeros to a whole byte."""
    if bits >= 8:
        return codes
    return _recut(codes, bits, 8, row_bytes(codes.shape[-1], bits)).byte()


def unpack(packed: Tensor, bits: int, columns: int) -> Tensor:
    return packed if bits >= 8 else _recut(packed.int(), 8, bits, columns)


def unpack_at(packed: Tensor, bits: int, columns: Tensor) -> Tensor:
    """The codes at `columns`, whose leading axes broadcast against those of `packed`."""

    def bytes_at(places: Tensor) -> Tensor:
        return packed.view(torch.uint8).gather(-1, places.expand(*packed.shape[:-1], -1))

    if bits == 8:
        return bytes_at(columns).view(packed.dtype)
    first_bits = columns * bits
    words = bytes_at(first_bits // 8).int()
    if 8 % bits:  # a code may end in the next byte
        words |= bytes_at((first_bits + bits - 1) // 8).int() << 8
    return words >> (first_bits % 8).int() & (1 << bits) - 1


def _recut(fields: Tensor, old_bits: int, new_bits: int, count: int) -> Tensor:
    """The first `count` fields of `new_bits` in the same stream, in int32."""
    word_bits = math.lcm(old_bits, new_bits)
    per_word = word_bits // old_bits
    padded = F.pad(fields, (0, -fields.shape[-1] % per_word))
    words = padded[..., ::per_word]
    for place in range(1, per_word):
        words = words | padded[..., place::per_word] << place * old_bits
    cut = [words >> shift & (1 << new_bits) - 1 for shift in range(0, word_bits, new_bits)]
    return torch.stack(cut, -1).flatten(-2)[..., :count]


def _tile_counts(rows: int, cols: int) -> tuple[int, int]:
    return (rows + _SWIZZLE_ROWS - 1) // _SWIZZLE_ROWS, (cols + _SWIZZLE_COLS - 1) // _SWIZZLE_COLS


def swizzled_length(rows: int, cols: int) -> int:
    down, across = _tile_counts(rows, cols)
    return down * across * _SWIZZLE_ROWS * _SWIZZLE_COLS


def is_padded(rows: int, cols: int) -> bool:
    return swizzled_length(rows, cols) > rows * cols


def swizzled(scale: Tensor) -> Tensor:
    """Each matrix of one-byte scales as one row, in tiles of 128 x 4 that are padded with zeros."""
    *batch, rows, cols = scale.shape
    down, across = _tile_counts(rows, cols)
    padded = F.pad(scale.view(torch.uint8), (0, -cols % _SWIZZLE_COLS, 0, -rows % _SWIZZLE_ROWS))
    band_rows = _SWIZZLE_ROWS // _SWIZZLE_BANDS
    tiles = padded.reshape(*batch, down, _SWIZZLE_BANDS, band_rows, across, _SWIZZLE_COLS)
    return tiles.transpose(-4, -2).flatten(-5).view(scale.dtype)


def unswizzled(scale: Tensor, rows: int, cols: int) -> Tensor:
    down, across = _tile_counts(rows, cols)
    band_rows = _SWIZZLE_ROWS // _SWIZZLE_BANDS
    sizes = down, across, band_rows, _SWIZZLE_BANDS, _SWIZZLE_COLS
    tiles = scale.view(torch.uint8).reshape(*scale.shape[:-1], *sizes).transpose(-4, -2)
    return tiles.flatten(-2).flatten(-4, -2)[..., :rows, :cols].view(scale.dtype)
