"""The struct through which a main loop finds an operand's scales or zero points."""

import ctypes
from collections.abc import Iterator

from epifuse.codegen.cuda_text import braced, paragraphs
from epifuse.codegen.epilogue.struct import by_section
from epifuse.codegen.groups import gather_index
from epifuse.codegen.kernel_source import Need, ParamsStruct, part_name
from epifuse.codegen.quant_types import grid_type, part_type
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.tile.operand_specs import BlockGrid


class PartSource:
    """It finds a part's rows by their position in the tile. `side` is "a" or "b"."""

    def __init__(
        self, spec: GemmSpec, params: ParamsStruct, phase: int, side: str, part: str
    ) -> None:
        self.spec, self.params, self.phase, self.side, self.part = spec, params, phase, side, part
        self.grid: BlockGrid = getattr(spec.traits.phases[phase], side).grids[part]
        self.first_source = spec.traits.phases[phase].sources[0]
        self.name, self.kind = (
            f"{side.upper()}{part.capitalize()}s{phase}",
            part_type(part, self.grid),
        )

    def struct(self) -> str:
        grid, own = self.grid, part_name(self.side, self.first_source, self.part)
        rows = self._a_rows() if self.side == "a" else self._b_rows()
        blocks = self.params.add(f"{own}_blocks", "u32", ctypes.c_uint32, Need.COLUMNS, own)
        _, strides = self._tensor(self.first_source)
        stride = "1" if grid.run > 1 and not grid.swizzled else f"{strides}.col"
        members = [
            f"static constexpr int RUN = {grid.run}, GRANULE = {self.spec.granule(self.phase)};",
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
        return f"return BlockGrid::row({', '.join(self._tensor(source))}, work.batch,\n    {row});"

    def _head(self, section: object = "", more: str = "") -> str:
        return f"DEV const {self.kind}* row{section}(int position{more}) const"

    def _a_rows(self) -> list[str]:
        row = "min(work.row + position, int(params.grid.rows) - 1)"
        if dtype := self.spec.traits.phases[self.phase].a.index_dtype:
            row = f"max({gather_index(self.params, self.phase, dtype)}.at({row}), 0)"
        return [braced(self._head(), [self._returned(self.first_source, row)])]

    def _b_rows(self) -> list[str]:
        each = [
            braced(self._head(section, ", const Tile::Work& work"), self._in_boxes(section))
            for section in range(len(self.spec.sections))
        ]
        *tests, last = by_section(self.spec, self.params, "row{}(position, {})".format)
        return [*each, braced(self._head(), [*tests, f"return {last}"])]

    def _in_boxes(self, section: int) -> Iterator[str]:
        """A position that no box fills gets some valid row."""
        every = enumerate(self.spec.sections[section].cover.boxes)
        boxes = [(f"b{section}_{number}", box) for number, box in every if box.phase == self.phase]
        for name, box in reversed(boxes):
            start = self.params.integer(f"{name}_start", box.start)
            last = self.params.integer(f"{name}_last", box.end - 1 if box.end > box.start else 0)
            row = f"min({start} + work.col * {box.step} + position - {box.position}, {last})"
            test = f"if (position >= {box.position}) " * (box.position > 0)
            yield test + self._returned(box.source, row)
        if not boxes:
            yield self._returned(self.first_source, "0")
