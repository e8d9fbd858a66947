"""Derives a quantized operand's `QuantLayout` from its `Layout`, and the extent of its codes."""

from collections.abc import Mapping, Sequence
from typing import Any

from epifuse.formats.numerics.encodings import ELEMENTS, ENCODINGS
from epifuse.formats.numerics.packing import row_bytes, swizzled_length
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scale_blocks import grid_shape, transposed_block, transposed_shape
from epifuse.formats.numerics.sparse import kept_count
from epifuse.plan.problem.layout import Layout, QuantLayout, View


def part_layouts(operand: Layout, layouts: Sequence[Layout]) -> dict[str, tuple[int, Layout]]:
    """Return the slot and layout of each part of a QTensor operand, such as its scales.

    Each layout is a batch of matrices, transposed if the operand is.
    """
    if operand.packing is None:
        return {}
    (_, block, swizzled, transposed), parts = operand.packing.quant_spec, {}
    for name, slot in operand.packing.parts:
        shape, strides = layouts[slot].shape, layouts[slot].strides
        if not shape:
            shape, strides = (1, 1), (0, 0)
        elif name == "perm":
            shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])
        elif name == "scale" and swizzled:
            shape = grid_shape(transposed_shape(operand.shape, transposed), block)
            strides = (*strides[:-1], swizzled_length(1, shape[-1]), swizzled_length(1, 1))
        shape, strides = (transposed_shape(dims, transposed) for dims in (shape, strides))
        parts[name] = slot, layouts[slot]._replace(shape=shape, strides=strides)
    return parts


def _quant_layout(operand: Layout, is_b: bool) -> QuantLayout:
    """Return the operand's QuantLayout without its parts.

    The block is in the View's orientation.
    """
    if operand.packing is None:
        return QuantLayout(ELEMENTS[operand.dtype])
    format, block, swizzled, transposed = operand.packing.quant_spec
    recipe, names = recipe_of(format), dict(operand.packing.parts)
    has_axis = recipe.encoding.bits < 8 or swizzled or "perm" in names
    sizes = (transposed_block(block) if transposed != is_b else block) or (0, 0)
    return QuantLayout(recipe.element, sizes, swizzled, has_axis and transposed != is_b)


def needs_own_rows(a: Layout) -> bool:
    """Whether reading a row of A needs the row's position within its own matrix.

    If so, no batch axis can be merged into the rows.
    """
    if a.packing is None:
        return False
    quant = _quant_layout(a, is_b=False)
    irregular = quant.swizzled or quant.across or "perm" in dict(a.packing.parts)
    return irregular or 1 < quant.block[0] < a.shape[-2]


def with_quant_layout(view: View, operand: Layout, parts: Mapping[str, View], is_b: bool) -> View:
    """Return `view` with the operand's QuantLayout and `parts` attached, if it is quantized."""
    if not operand.is_quantized:
        return view
    quant, rows = _quant_layout(operand, is_b), operand.shape[-1 if is_b else -2]
    if scale := parts.get("scale"):
        (block_rows, block_cols), grids = quant.block, [scale, parts.get("zero", scale)]
        if not any(grid.strides[-2] for grid in grids):
            block_rows = 0
        elif not 0 < block_rows < rows:
            block_rows = 1  # each of the View's rows is a matrix of its own
        quant = quant._replace(block=(block_rows, block_cols * (scale.cols > 1)))
    named: dict[str, Any] = dict(parts)
    return view.changed(quant=quant._replace(**named))


def codes_of(view: View) -> View:
    """Return the memory that holds an operand's codes. Any packing must be along the columns."""
    if view.quant is None:
        return view
    count = kept_count(view.cols) if view.quant.positions else view.cols
    cols = row_bytes(count, ENCODINGS[view.quant.element].bits) // view.dtype.itemsize
    return view.changed(cols=cols, quant=None)
