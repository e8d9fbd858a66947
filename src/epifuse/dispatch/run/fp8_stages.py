"""The forward pass of a chain whose matmuls run in fp8, and the operands that both passes make.

Each matmul takes quantized copies of its operands. A tensor from outside the chain takes one launch
to quantize. A result that a later matmul reads is quantized by the epilogue that computes it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from epifuse.dispatch.args.precision import check_runs_fp8
from epifuse.dispatch.run.moe_rows import taken_rows
from epifuse.dispatch.run.quantized_copies import CopyParts, as_copy_parts, quantized_copies
from epifuse.dispatch.run.traced_stage import StageArgs, TracedStage
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import COPY_BLOCK, REDUCTIONS, Program, QuantizedCopy, ancestors
from epifuse.ir.passes.grouping import has_rows
from epifuse.ir.passes.quantized_copies import (
    BY_ROWS,
    BY_SQUARES,
    TRANSPOSED,
    quantizes_in_one_pass,
    with_quantized_copies,
)
from epifuse.plan.config import Config

_MAX_SOURCE_BLOCKS = 2  # the widest tile holds this many blocks of the accumulators' columns


class Fp8Matrix(NamedTuple):
    """The copies of an activation or a gradient, with None for a copy that nothing reads."""

    by_rows: CopyParts | None  # for the forward matmul or the dgrad
    transposed: CopyParts | None  # for the wgrad

    @classmethod
    def of(cls, copies: Sequence[QuantizedCopy], parts: Sequence[CopyParts]) -> "Fp8Matrix":
        parts_by_copy = dict(zip(copies, parts, strict=True))
        return cls(parts_by_copy.get(BY_ROWS), parts_by_copy.get(TRANSPOSED))

    @classmethod
    def quantizing(
        cls, x: Tensor, copies: tuple[QuantizedCopy, ...], config: Config, gather: Tensor | None
    ) -> "Fp8Matrix":
        """Make the `copies` of `x`, or of `x[gather]`, in one launch."""
        if gather is not None and x.shape[0] == 0:  # the quantizer reads row 0 for an index of -1
            x, gather = taken_rows(x, gather), None
        return cls.of(copies, quantized_copies(x, copies, config, gather))


def wanted_copies(by_rows: bool, transposed: bool) -> tuple[QuantizedCopy, ...]:
    return tuple(copy for copy, wanted in ((BY_ROWS, by_rows), (TRANSPOSED, transposed)) if wanted)


def quantized_weight(b: Tensor, config: Config) -> Tensor:
    """Quantize `b`, of shape (..., K, N), in square blocks, as a K-major operand."""
    if b.stride(-2) == 1:
        return quantized_copies(b.mT, (BY_SQUARES,), config)[0].as_b(BY_SQUARES)
    ((codes, scales),) = quantized_copies(b, (TRANSPOSED,), config)
    if b.shape[-2] % COPY_BLOCK:  # this copy pads K, and the other operand's does not
        codes = codes[..., : b.shape[-2]]
    return CopyParts(codes, scales).as_b(TRANSPOSED)


def fuses_copies(program: Program, index: int, rows: Any) -> bool:
    """Whether the kernel that computes result `index`, which has `rows` rows, can quantize it too.

    Otherwise the plan would spill fp32, and it is faster to quantize the stored result.
    """
    result = program.results[index]
    if len(result.dims) != 2 or not has_rows(result, rows) or not quantizes_in_one_pass(result):
        return False
    for piece in result.pieces:
        nodes = [program.nodes[at] for at in ancestors(program.nodes, [piece.node])]
        reads = [node.columns for node in nodes if node.op == "acc"]
        if (
            any(node.op in REDUCTIONS for node in nodes)
            or len(reads) > _MAX_SOURCE_BLOCKS
            or any(read != Columns.run(piece.columns.width, read.offset) for read in reads)
            or (reads and result.dims[1] % COPY_BLOCK)
        ):
            return False
    return bool(result.pieces)


class Fp8Forward:
    """Runs the stages of one call in turn, and hands each stage's copies on to the next.

    `transposes` says for each stage whether its wgrad will need the transposed copy of A. If a
    grouped stage needs one, every offset must be a multiple of `COPY_BLOCK`.

    Attributes:
        transposed_a: That copy, for the stage that ran last.
    """

    def __init__(self, transposes: Sequence[bool]) -> None:
        self._copies_by_stage = [wanted_copies(True, transposed) for transposed in transposes]
        self._next_a: Fp8Matrix | None = None
        self.transposed_a: CopyParts | None = None

    def run(
        self,
        stage: TracedStage,
        program: Program,
        lefts: Sequence[Tensor],
        stage_args: StageArgs,
        scalars: Sequence[Any],
        config: Config,
    ) -> list[Tensor]:
        """Run the next stage, as `TracedStage.run` does. An intermediate may have no memory."""
        (a,), indices = lefts, stage_args.indices
        check_runs_fp8(a.device, config)
        copies, *self._copies_by_stage = self._copies_by_stage
        gather = indices.gather if indices else None
        by_rows, self.transposed_a = self._next_a or Fp8Matrix.quantizing(a, copies, config, gather)
        assert by_rows

        count, next_copies = len(program.results), None
        if self._copies_by_stage:
            width = int(stage_args.rights[0].shape[-1])
            program = program.resized(width) if program.resizable else program
            if fuses_copies(program, 0, by_rows.codes.shape[0]):
                next_copies = self._copies_by_stage[0]
                program = with_quantized_copies(program, 0, next_copies, keeps_result=False)
        stage_args = stage_args._replace(
            rights=[quantized_weight(b, config) for b in stage_args.rights],
            indices=indices and indices._replace(gather=None),  # the quantizer has gathered
        )
        results = stage.run(program, [by_rows.as_a(BY_ROWS)], stage_args, scalars, config)
        self._next_a = (
            Fp8Matrix.of(next_copies, as_copy_parts(results[count:])) if next_copies else None
        )
        return results[:count]
