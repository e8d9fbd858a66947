"""Adds fp8 copies of a result to a Program, for later matmuls to take as operands.

fp8 wgmma needs both operands K-major. A weight's gradient sums over the tokens, so training needs
each activation and each gradient in both orientations. `QuantizedCopy` describes the layouts.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import COPY_BLOCK, ROWS, Builder, Piece, Program, QuantizedCopy, Result

# For the A of a matmul that sums over the value's columns. No row's codes depend on another row.
BY_ROWS = QuantizedCopy(block_rows=1, transposed=False)
# For the B of such a matmul. One scale for 128 of B's columns keeps the main loop fast.
BY_SQUARES = QuantizedCopy(COPY_BLOCK, transposed=False)
# For either operand of a matmul that sums over the value's rows.
TRANSPOSED = QuantizedCopy(COPY_BLOCK, transposed=True)


def with_quantized_copies(
    program: Program, index: int, copies: Sequence[QuantizedCopy], keeps_result: bool = True
) -> Program:
    """Return `program` with two more results for each of `copies`: its e4m3 codes and its scales.

    Result `index` must have all the leading axes first. Its other dimensions are flattened into the
    copies' columns. The copies are made from the value in fp32, before it is rounded for storing.
    Unless it `keeps_result`, the Program no longer stores that result, which keeps its place.

    A resizable Program must have been resized to the call's N.
    """
    result, builder = program.results[index], Builder(program.nodes)
    pieces = tuple(Piece(_in_fp32(builder, node), columns) for node, columns in result.pieces)
    rank = max((dim + 1 for dim, size in enumerate(result.dims) if size < 0), default=1)
    dims = *result.dims[: rank - 1], ROWS, sum(piece.columns.width for piece in pieces)
    results = [*program.results]
    if not keeps_result:
        results[index] = result._replace(pieces=())
    results += [
        Result(dims, dtype, pieces, contiguous=True, copy=copy)
        for copy in copies
        for dtype in (torch.float8_e4m3fn, torch.float32)
    ]
    return replace(program.with_results(builder, results), resizable=False)


def _in_fp32(builder: Builder, index: int) -> int:
    """Return the node's value before any final cast, marked as tolerant of fast approximations."""
    node = builder.nodes[index]
    is_rounded = node.op == "cast" and node.dtype.is_floating_point
    value = builder.cast(node.operands[0] if is_rounded else index, torch.float32)
    return builder.apply("coarse", torch.float32, value)


def is_in_whole_blocks(columns: Columns, width: int) -> bool:
    """Whether a piece's `columns` of a result that is `width` wide share no block with the rest."""
    ends = columns.offset, columns.offset + columns.width
    is_run = columns == Columns.run(columns.width, columns.offset)
    return is_run and all(end % COPY_BLOCK == 0 or end == width for end in ends)


def quantizes_in_one_pass(result: Result) -> bool:
    """Whether one kernel can compute `result` and quantize it, without storing it in between."""
    width = sum(piece.columns.width for piece in result.pieces)
    return all(is_in_whole_blocks(piece.columns, width) for piece in result.pieces)
