"""Makes fp8 copies of an ordinary tensor in one pass, and wraps such copies as matmul operands.

The Program has no real matmul, so it runs as a standalone kernel. It can be traced, like any other.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from epifuse.dispatch.run.matmul_op import run_program
from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.numerics.scale_blocks import transposed_shape
from epifuse.formats.qtensor import QTensor
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import (
    ANY_SIZE,
    COLUMNS,
    COPY_BLOCK,
    LOOKUP,
    ROWS,
    Builder,
    Node,
    Piece,
    Program,
    QuantizedCopy,
    Result,
)
from epifuse.ir.passes.quantized_copies import with_quantized_copies
from epifuse.plan.config import Config


class CopyParts(NamedTuple):
    """The two tensors of a `QuantizedCopy`. K is the last axis of the codes."""

    codes: Tensor
    scales: Tensor

    def as_a(self, copy: QuantizedCopy) -> QTensor:
        """Return the operand of shape (..., M, K)."""
        return self._operand(copy, transposed=False)

    def as_b(self, copy: QuantizedCopy) -> QTensor:
        """Return the operand of shape (..., K, N)."""
        return self._operand(copy, transposed=True)

    def _operand(self, copy: QuantizedCopy, transposed: bool) -> QTensor:
        quant_spec = QuantSpec("e4m3", (copy.block_rows, COPY_BLOCK), transposed=transposed)
        shape = transposed_shape(self.codes.shape, transposed)
        return QTensor(Parts(self.codes, self.scales), quant_spec, shape, torch.bfloat16)


def as_copy_parts(results: Sequence[Tensor]) -> list[CopyParts]:
    """Pair the codes and the scales that `with_quantized_copies` has added as results."""
    return [*map(CopyParts, results[::2], results[1::2])]


def empty_operands(rows: Sequence[int], width: int, device: torch.device) -> list[Tensor]:
    """An A and a B with K = 0, which give their sizes to a Program that has no real matmul."""
    shapes = (*rows, 0), (0, width)
    return [torch.empty(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


def quantized_copies(
    x: Tensor, copies: tuple[QuantizedCopy, ...], config: Config, gather: Tensor | None = None
) -> list[CopyParts]:
    """Quantize each matrix of `x`, or the rows `x[gather]` of a single matrix.

    An index of -1 gives a row of zeros. No other index may be out of range.
    """
    rows, width = x.shape[:-1] if gather is None else gather.shape, int(x.shape[-1])
    index_dtype = None if gather is None else gather.dtype
    program = copying_program(x.dtype, len(rows), width, copies, index_dtype)
    tensors = [x] if gather is None else [x, gather]
    return as_copy_parts(
        run_program(program, empty_operands(rows, width, x.device), tensors, [], config)
    )


@functools.lru_cache(maxsize=256)
def copying_program(
    dtype: torch.dtype,
    rank: int,
    width: int,
    copies: tuple[QuantizedCopy, ...],
    index_dtype: torch.dtype | None = None,
) -> Program:
    """Return the Program whose results are the `copies` of its tensor, over `rank` leading axes.

    With an `index_dtype`, a second tensor says which row of the first each row is.
    """
    builder, leading, columns = Builder(), tuple(range(-rank - 1, -1)), Columns.run(width)
    dims = *leading, width
    if index_dtype is None:
        read = Node.reading("input", dtype, columns, source=0, axes=(*leading, COLUMNS))
        value, tensors = builder.cast(builder.add(read), torch.float32), [dims]
    else:
        index = builder.add(Node("input", index_dtype, source=1, axes=(ROWS,)))
        zero = builder.constant(0, index_dtype)
        row = builder.apply("maximum", index_dtype, index, zero)
        read = Node.reading("input", dtype, columns, source=0, axes=(LOOKUP, COLUMNS))
        value = builder.cast(builder.add(read._replace(operands=(row,))), torch.float32)
        value = builder.masked(builder.apply("ge", torch.bool, index, zero), value)
        tensors = [(ANY_SIZE, width), (ROWS,)]
    result = Result(dims, torch.float32, (Piece(value, columns),))
    plain = Program(tuple(builder.nodes), (result,), (width,), tuple(tensors))
    program = with_quantized_copies(plain, 0, copies)
    return program.with_results(Builder(program.nodes), program.results[1:])
