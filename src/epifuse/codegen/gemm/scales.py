"""Generates the structs through which a kernel reads its operands' scales and zero points."""

import ctypes
from collections.abc import Iterator

from epifuse.codegen.cuda_text import aliases, braced, named, paragraphs, template
from epifuse.codegen.epilogue.struct import by_section
from epifuse.codegen.groups import gather_index
from epifuse.codegen.kernel_source import Need, ParamsStruct, part_name
from epifuse.codegen.quant_types import grid_type, part_type
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.tile.operand_specs import BlockGrid


def scale_structs(spec: GemmSpec, shared: SharedLayout, params: ParamsStruct) -> list[str]:
    """Return the types that find the scales and zero points, in global memory and in a stage."""
    definitions = []
    for index, phase in enumerate(spec.traits.phases):
        sources = spec.traits.terms(phase.sources[0])
        terms = [term for term, source in enumerate(sources) if source not in spec.traits.tails]
        definitions += [
            _GridStruct(spec, params, index, side, part, term).text()
            for side in "ab"
            for part in getattr(phase, side).grids
            for term in terms
        ]
        offset, types = shared.scales, {}
        for (side, part), scales in spec.stage_scales[index].items():
            counts = named("Count", scales.length), named("Granule", scales.granule)
            kind, place = f"ScalesOf::{scales.kind.upper()}", (offset, spec.stage_scale_bytes)
            types[_staged_name(index, side, part)] = template("StageScales", kind, *counts, *place)
            offset += scales.size_bytes
        definitions += paragraphs(aliases(types)) if types else []
    return definitions


def scale_source(spec: GemmSpec, phase: int, side: str, part: str, term: int = 0) -> str:
    """Return the object from which a main loop reads one operand's scales or zero points."""
    if (side, part) in spec.stage_scales[phase]:
        return f"{_staged_name(phase, side, part)}{{}}"
    has_part = part in getattr(spec.traits.phases[phase], side).grids
    return (
        f"{_grid_name(phase, side, part, term)}{{{{}}, params, work}}" if has_part else "Absent{}"
    )


def scale_copies(spec: GemmSpec, phase: int, term: int) -> list[str]:
    """Return the objects that copy the scales of one term of a phase's sum to the stages."""
    return [
        template("ScaleCopy", _grid_name(phase, side, part, term), _staged_name(phase, side, part))
        + "{{{}, params, work}}"
        for side, part in spec.stage_scales[phase]
    ]


def _grid_name(phase: int, side: str, part: str, term: int = 0) -> str:
    return f"{side.upper()}{part.capitalize()}s{phase}" + (f"Term{term}" if term else "")


def _staged_name(phase: int, side: str, part: str) -> str:
    return f"{side.upper()}Stage{part.capitalize()}s{phase}"


class _GridStruct:
    """Writes the struct that maps a position in the tile to a row of scales or zero points.

    `side` is "a" or "b", and `part` is "scale" or "zero". `term` counts the matmuls of a sum.
    """

    def __init__(
        self, spec: GemmSpec, params: ParamsStruct, phase: int, side: str, part: str, term: int
    ) -> None:
        self.spec, self.params, self.phase, self.side, self.part = spec, params, phase, side, part
        self.grid: BlockGrid = getattr(spec.traits.phases[phase], side).grids[part]
        self.term, self.kind = term, part_type(part, self.grid)
        self.first_source = spec.traits.terms(spec.traits.phases[phase].sources[0])[term]
        self.name = _grid_name(phase, side, part, term)

    def text(self) -> str:
        grid, view_name = self.grid, part_name(self.side, self.first_source, self.part)
        rows = self._a_rows() if self.side == "a" else self._b_rows()
        blocks = self.params.add(
            f"{view_name}_blocks", "u32", ctypes.c_uint32, Need.COLUMNS, view_name
        )
        _, strides = self._tensor(self.first_source)
        stride = "1" if grid.vector_width > 1 and not grid.swizzled else f"{strides}.col"
        members = [
            f"static constexpr int VECTOR_WIDTH = {grid.vector_width}, "
            f"GRANULE = {self.spec.granule(self.phase, self.side)};",
            "const Params& params;",
            "const Tile::Work& work;",
        ]
        methods = [
            f"DEV i64 stride() const {{ return {stride}; }}",
            f"DEV u32 blocks() const {{ return {blocks}; }}",
        ]
        body = paragraphs(members, methods, *([text] for text in rows))
        return braced(f"struct {self.name} : {grid_type(self.part, grid)}", body, ";")

    def _tensor(self, source: int) -> tuple[str, str]:
        return self.params.tensor(part_name(self.side, source, self.part), self.kind)

    def _returned(self, source: int, row: str) -> str:
        """Return the statement that returns a pointer to `row` of matmul `source`'s part."""
        return f"return BlockGrid::row({', '.join(self._tensor(source))}, work.batch,\n    {row});"

    def _head(self, section: object = "", more_parameters: str = "") -> str:
        return f"DEV const {self.kind}* row{section}(int position{more_parameters}) const"

    def _a_rows(self) -> list[str]:
        """Return A's `row` method, which clamps the row and applies any gather."""
        row = "min(work.row + position, int(params.grid.rows) - 1)"
        if dtype := self.spec.traits.phases[self.phase].a.index_dtype:
            row = f"max({gather_index(self.params, self.phase, dtype)}.at({row}), 0)"
        return [braced(self._head(), [self._returned(self.first_source, row)])]

    def _b_rows(self) -> list[str]:
        """Return B's `row` methods: one for each section, and one that dispatches."""
        section_methods = [
            braced(self._head(section, ", const Tile::Work& work"), self._in_boxes(section))
            for section in range(len(self.spec.sections))
        ]
        *tests, last = by_section(self.spec, self.params, "row{}(position, {})".format)
        return [*section_methods, braced(self._head(), [*tests, f"return {last}"])]

    def _in_boxes(self, section: int) -> Iterator[str]:
        """Yield the statements that find a position's box and return its row.

        A position that no box fills gets some valid row.
        """
        numbered = enumerate(self.spec.sections[section].cover.boxes)
        boxes = [
            (f"b{section}_{number}", box) for number, box in numbered if box.phase == self.phase
        ]
        for name, box in reversed(boxes):
            start = self.params.integer(f"{name}_start", box.start)
            last = self.params.integer(f"{name}_last", box.end - 1 if box.end > box.start else 0)
            row = f"min({start} + work.col * {box.step} + position - {box.position}, {last})"
            test = f"if (position >= {box.position}) " if box.position > 0 else ""
            yield test + self._returned(self.spec.traits.terms(box.source)[self.term], row)
        if not boxes:
            yield self._returned(self.first_source, "0")
