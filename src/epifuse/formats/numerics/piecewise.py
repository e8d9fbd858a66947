"""Quantize and dequantize a large tensor piece by piece, with the same bits as all at once.

Every shape and piece here has the packed axis last.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.formats.numerics.packing import pack, row_bytes, unpack, unpack_at, unswizzled
from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.numerics.pieces import (
    BYTE_ALIGNED_COLUMNS,
    Piece,
    block_regions,
    blocks_of,
    bytes_of,
    piece_shape,
    pieces,
    whole_piece,
)
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scale_blocks import Block, grid_shape
from epifuse.formats.numerics.scaling import (
    Extents,
    Scaling,
    block_extents,
    finite_amax,
    quantized,
    scale_values,
)
from epifuse.formats.numerics.sparse import POSITION_BITS, kept_of, scattered

Reader = Callable[[Piece], Tensor]  # gives the values of one piece of a tensor


def transposed_reader(read: Reader) -> Reader:
    """Return a reader of the `.mT` of the tensor that `read` gives."""
    return lambda piece: read((*piece[:-2], piece[-1], piece[-2])).mT


def finite_amax_in_pieces(read: Reader, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return the largest finite magnitude in the tensor that `read` gives."""
    maxima = (finite_amax(read(piece)) for piece in pieces(whole_piece(shape), device))
    return functools.reduce(torch.maximum, maxima)


def quantized_in_pieces(
    read: Reader,
    shape: Sequence[int],
    device: torch.device,
    scaling: Scaling,
    given_scale: Tensor | None,
    global_scale: Tensor | None,
) -> Parts:
    """Quantize the tensor that `read` gives into packed codes, scales and zero points."""
    encoding, grid = scaling.encoding, grid_shape(shape, scaling.block)
    codes_shape = *shape[:-1], row_bytes(shape[-1], encoding.bits)
    codes = torch.zeros(codes_shape, dtype=torch.uint8, device=device)
    scales = torch.empty(grid, dtype=scaling.stored_dtype, device=device)
    zeros = torch.empty(grid, dtype=torch.uint8, device=device) if scaling.has_zero else None
    for region in block_regions(shape, scaling.block, device):
        blocks, region_scale, extents = blocks_of(region, scaling.block), given_scale, None
        if given_scale is not None and given_scale.dim():
            region_scale = given_scale.expand(grid)[blocks]
        # Blocks span the pieces of such a region, so a first pass measures the whole blocks.
        region_pieces = [*pieces(region, device)]
        if len(region_pieces) > 1:
            piece_extents = (block_extents(read(piece).float(), scaling) for piece in region_pieces)
            extents = functools.reduce(Extents.merged, piece_extents)
        for piece in region_pieces:
            unpacked, scale, zero = quantized(
                read(piece), scaling, region_scale, global_scale, extents
            )
            _store_codes(codes, unpacked, piece, encoding.bits)
        scales[blocks] = scale.view(scales.dtype)
        if zeros is not None and zero is not None:
            zeros[blocks] = zero
    return Parts(codes.view(encoding.dtype), scales, zeros)


def _store_codes(packed: Tensor, codes: Tensor, piece: Piece, bits: int) -> None:
    """Put a piece's `codes` into the zeroed bytes of `packed`. Pieces may share a byte."""
    if bits == 8:
        packed[piece] = codes.view(torch.uint8)
        return
    aligned, lead = _from_byte_boundary(piece)
    packed[bytes_of(aligned, bits)].bitwise_or_(pack(F.pad(codes, (lead, 0)), bits))


def _from_byte_boundary(piece: Piece) -> tuple[Piece, int]:
    """Return `piece` widened to start on a byte, and the number of columns that this adds."""
    columns = piece[-1]
    lead = columns.start % BYTE_ALIGNED_COLUMNS
    return (*piece[:-1], slice(columns.start - lead, columns.stop)), lead


def values_reader(parts: Parts, quant_spec: QuantSpec, shape: Sequence[int]) -> Reader:
    """Return a function that dequantizes any piece of a QTensor to fp32."""
    encoding, block, scale = recipe_of(quant_spec.format).encoding, quant_spec.block, parts.scale
    if quant_spec.swizzled:
        scale = unswizzled(scale, *grid_shape(shape, block)[-2:])
    # For each column of the dequantized tensor, this is the stored column that holds it.
    stored_at = None if parts.perm is None else parts.perm.argsort().unsqueeze(-2)

    def read(piece: Piece) -> Tensor:
        if stored_at is None:
            aligned, lead = _from_byte_boundary(piece)
            values = _decoded(parts, quant_spec, aligned)[..., lead:]
            columns = torch.arange(piece[-1].start, piece[-1].stop, device=values.device)
        else:
            columns = stored_at[(*piece[:-2], slice(None), piece[-1])]
            piece = *piece[:-1], slice(0, shape[-1])
            values = encoding.decode(unpack_at(parts.codes[piece[:-1]], encoding.bits, columns))
        blocks = blocks_of(piece, block)
        if parts.zero is not None:
            values = values - _per_element(parts.zero[blocks].float(), block, piece, columns)
        values = values * _per_element(scale_values(scale[blocks]), block, piece, columns)
        if parts.global_scale is None:
            return values
        return values * parts.global_scale.expand(*shape[:-1], 1)[piece[:-1]]

    return read


def _decoded(parts: Parts, quant_spec: QuantSpec, piece: Piece) -> Tensor:
    """Return the unscaled values of the codes in `piece`, which must start on a byte."""
    encoding, columns = recipe_of(quant_spec.format).encoding, piece_shape(piece)[-1]
    if parts.positions is None:
        packed = parts.codes[bytes_of(piece, encoding.bits)]
        return encoding.decode(unpack(packed, encoding.bits, columns))
    kept = kept_of(piece)
    positions = parts.positions[bytes_of(kept, POSITION_BITS)]
    return scattered(encoding.decode(parts.codes[kept]), positions, columns)


def _per_element(grid: Tensor, block: Block, piece: Piece, columns: Tensor) -> Tensor:
    """Expand `grid`, which has a value for each block that overlaps `piece`, to one per element.

    The result covers the piece's rows and the listed `columns`. An axis that lies within one block
    is left to broadcast.
    """
    if block is None:
        return grid
    (block_rows, block_columns), (row_span, column_span) = block, piece[-2:]
    if grid.shape[-1] > 1:
        block_indices = columns // block_columns - column_span.start // block_columns
        grid = grid.gather(-1, block_indices.expand(*grid.shape[:-1], -1))
    if grid.shape[-2] > 1 and block_rows > 1:
        rows = torch.arange(row_span.start, row_span.stop, device=grid.device)
        grid = grid.index_select(-2, rows // block_rows - row_span.start // block_rows)
    return grid
