"""Generates the code that keeps a NaN in one group of a convolution out of the other groups.

`kernels/sm90/conv_isolation.cuh` explains why that can happen, and recomputes the affected sums.
"""

import ctypes
from collections.abc import Iterator

from epifuse.codegen.cuda_text import CUDA_TYPES, braced, named, paragraphs, template
from epifuse.codegen.epilogue.struct import by_section
from epifuse.codegen.gemm.producer import im2col_field
from epifuse.codegen.kernel_source import Need, ParamsStruct, operand_name
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.tile.im2col import GROUPED_LAYOUT_WORDS


def tile_columns_struct(spec: GemmSpec, params: ParamsStruct) -> str:
    """Return the functor that maps a position in the tile to the matmul's column, or to -1."""
    sections = (
        braced(
            f"DEV int in_section{section}(int position, const Tile::Work& work) const",
            _column_in_boxes(spec, params, section),
        )
        for section in range(len(spec.sections))
    )
    *tests, last = by_section(spec, params, "in_section{}(position, {})".format)
    members = paragraphs(
        ["const Params& params;", "const Tile::Work& work;"],
        *([method] for method in sections),
        [braced("DEV int operator()(int position) const", [*tests, f"return {last}"])],
    )
    return braced("struct TileColumns", members, ";")


def _column_in_boxes(spec: GemmSpec, params: ParamsStruct, section: int) -> Iterator[str]:
    for number, box in enumerate(spec.sections[section].cover.boxes):
        start = params.integer(f"b{section}_{number}_start", box.start)
        count = params.integer(f"b{section}_{number}_end", box.end - box.start)
        yield braced(
            f"if (u32(position - {box.position}) < {box.width})",
            [
                f"const int offset = work.col * {box.step} + position - {box.position};",
                f"return offset < {count} ? {start} + offset : -1;",
            ],
        )
    yield "return -1;"


def isolating_statements(spec: GemmSpec, params: ParamsStruct, sums: str) -> list[str]:
    """Return the statements that follow the main loop and recompute each NaN in `sums`."""
    element = CUDA_TYPES[spec.traits.dtype]
    names = (operand_name(side, 0) for side in "ab")
    fields = [
        *(params.add(name, f"{element}*", ctypes.c_uint64, Need.ADDRESS, name) for name in names),
        params.schedule("grouped_layout", "GroupedLayout", ctypes.c_int64, GROUPED_LAYOUT_WORDS),
        im2col_field(params),
    ]
    kind = template("GroupIsolation", "Tile", element, named("Swapped", spec.tiling.swapped))
    return [
        f"const {kind} isolation{{\n    {', '.join(fields)},\n    int(params.grid.rows)}};",
        f"isolation.recompute_nans({sums}, work, thread, TileColumns{{params, work}});",
    ]
