"""What a kernel's text depends on of its operands, and the shape of the stages that hold them."""

import math
from typing import NamedTuple

import torch

from epifuse.arch import HOPPER
from epifuse.formats.numerics.encodings import ELEMENTS, ENCODINGS
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES, QuantLayout, View
from epifuse.plan.tile.tile_shape import LINE_BYTES, Tiling, step_elements, tile_bytes

WGMMA_DEPTH = HOPPER.wgmma_k_bytes // 2  # along K, for 16-bit operands
PROMOTED_STEP = 128
LONGEST_STEP = 256
POSITION_LINE_BYTES = TMA_ALIGNMENT_BYTES
MAX_PIECE_COLS = 128
SMALL_M_LAYERS = 4  # of 16-bit lines, which a whole line of 4-bit codes meets
_MAX_SCALE_WORDS = 4  # that a thread holds of one row, for one step


class BlockGrid(NamedTuple):
    """Scales or zero points."""

    dtype: torch.dtype
    rows: int  # of one block, or 0 for them all
    cols: int
    swizzled: bool
    run: int  # how many of a row's can be loaded as one word

    def words(self, step: int) -> int:
        """The registers that hold a row's for one step."""
        blocks = max(step // self.cols, 1) if self.cols else 1
        return max(blocks // self.run, 1)


class OperandSpec(NamedTuple):
    element: str | None  # None for fp32, which is multiplied as TF32
    scale: BlockGrid | None = None
    zero: BlockGrid | None = None
    sparse: bool = False
    index_dtype: torch.dtype | None = None  # if it is gathered
    unfolded: bool = False  # it is a convolution's

    @property
    def bits(self) -> int:
        return ENCODINGS[self.element].bits if self.element else 32

    @property
    def dtype(self) -> torch.dtype:
        return ENCODINGS[self.element].dtype if self.element else torch.float32

    @property
    def grids(self) -> dict[str, BlockGrid]:
        return {name: own for name, own in (("scale", self.scale), ("zero", self.zero)) if own}


def operand_spec_of(operand: View) -> OperandSpec:
    coding, index_dtype = operand.coding, operand.index.dtype if operand.index else None
    if coding is None:
        unfolded = operand.unfolding is not None
        return OperandSpec(ELEMENTS.get(operand.dtype), index_dtype=index_dtype, unfolded=unfolded)
    scale = _grid(coding.scale, coding, coding.swizzled) if coding.scale else None
    zero = _grid(coding.zero, coding, swizzled=False) if coding.zero else None
    return OperandSpec(coding.element, scale, zero, coding.positions is not None, index_dtype)


def _grid(part: View, coding: QuantLayout, swizzled: bool) -> BlockGrid:
    adjacent = part.aligned and (swizzled or part.strides[-1] == 1)
    run = math.gcd(4 // part.dtype.itemsize, part.cols, *part.strides[:-1]) if adjacent else 1
    return BlockGrid(part.dtype, *coding.block, swizzled, run)


class Phase(NamedTuple):
    """Products that share A and a kind of B, so that one wgmma computes them side by side."""

    sources: tuple[int, ...]
    a_k_major: bool
    b_k_major: bool
    a: OperandSpec
    b: OperandSpec
    promotes: bool = False  # each step's sum is added to the others in fp32
    whole: bool = False  # the accumulator has the bits of int32 sums

    @property
    def dtype(self) -> torch.dtype:
        """Of the operand that the tensor cores take as it is."""
        return max(self.a, self.b, key=lambda feed: feed.bits).dtype

    @property
    def decoded(self) -> OperandSpec | None:
        """The operand that is decoded in registers, if one is."""
        narrower = min(self.a, self.b, key=lambda feed: feed.bits)
        return narrower if self.a.bits != self.b.bits else None

    @property
    def swapped(self) -> bool | None:
        """Only wgmma's left side can be decoded or sparse. None leaves the choice open."""
        if self.b.sparse or self.decoded:
            return self.b.sparse or self.b.bits < self.a.bits
        return None

    def stage(self, tiling: Tiling) -> "StageShape":
        layers = self._layers(tiling)
        step = step_elements(self.dtype) * layers

        def side(feed: OperandSpec, k_major: bool) -> Side:
            if feed is self.decoded or feed.sparse:
                return Side(True, step * feed.bits // (16 if feed.sparse else 8), 1)
            return Side(k_major, LINE_BYTES, layers)

        sides = side(self.a, self.a_k_major), side(self.b, self.b_k_major)
        return StageShape(step, *sides, POSITION_LINE_BYTES * self.b.sparse)

    def _layers(self, tiling: Tiling) -> int:
        """Long lines of codes stream faster, if the other operand's leave room for them."""
        if not (feed := self.decoded):
            return 1
        extent = tiling.m if self.swapped else tiling.n
        layers = SMALL_M_LAYERS if extent <= 32 and feed.bits == 4 else 2 if extent <= 128 else 1
        depth = step_elements(self.dtype)
        while layers > 1 and any(
            grid.words(layers * depth) > _MAX_SCALE_WORDS for grid in feed.grids.values()
        ):
            layers //= 2
        return layers


class Side(NamedTuple):
    """How one operand lies in a stage."""

    k_major: bool
    line_bytes: int
    layers: int

    def size_bytes(self, extent: int) -> int:
        return tile_bytes(self.k_major, extent) // LINE_BYTES * self.line_bytes * self.layers


class StageShape(NamedTuple):
    """A comes first, then B, and then B's positions if it is 2:4."""

    step: int  # how far it reaches along K
    a: Side
    b: Side
    position_bytes: int  # for each column

    def sizes_bytes(self, rows: int, cols: int) -> tuple[int, int]:
        return self.a.size_bytes(rows), self.b.size_bytes(cols) + cols * self.position_bytes


def piece_cols(tiling: Tiling) -> int:
    """How many of wgmma's columns are promoted at a time."""
    _, cols = tiling.wgmma_shape
    return next(own for own in range(MAX_PIECE_COLS, 0, -16) if cols % own == 0)
