"""Which ranges of B's columns a section's tile loads, and where they land in the accumulator.

An epilogue such as SwiGLU combines columns that lie far apart in B. A tile therefore loads B as a
few TMA boxes, which bring those columns into the same thread's registers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from epifuse.ir.column_map import Columns, Split
from epifuse.plan.epilogue.sections import Epilogue, Section
from epifuse.plan.problem.layout import ceil_div, round_up
from epifuse.plan.tile.operand_specs import MN_MAJOR_CODE_COLS, Phase
from epifuse.plan.tile.tile_shape import PANEL, Tiling

CELL = 8  # a cell is the 8 columns in which each of a row's four lanes holds one pair
MAX_BOXES = 4


class Box(NamedTuple):
    """One TMA load of B's columns.

    Tile `t` loads `width` columns, from `start + t * step`, to `position` in the tile.
    """

    phase: int
    source: int  # the index of the matmul whose B is loaded
    start: int
    step: int
    width: int
    position: int
    end: int  # no tile needs this column or any later one


class PositionBox(NamedTuple):
    """The box that loads the 2:4 positions that belong to a box of values."""

    values: Box


class AccPlacement(NamedTuple):
    """Which columns of which phase's accumulator hold the values of an `acc` node."""

    node: int
    phase: int
    columns: Columns


@dataclass(frozen=True)
class Cover:
    """How tiles of one width cover a section's columns."""

    units: int  # the section's units in each tile
    tiles: int  # along N
    boxes: tuple[Box, ...]
    placements: tuple[AccPlacement, ...]


class _Read(NamedTuple):
    """The columns of a matmul that one `acc` node reads."""

    node: int
    source: int
    columns: Columns
    span: int  # the columns of one unit, in the loop that reads the node

    @property
    def base(self) -> int:
        """The first column, rounded down to the start of its lane's pair if the stride is 2."""
        return self.columns.offset - self.columns.offset % 2 * (self.columns.modes[0][1] == 2)

    @property
    def unit_step(self) -> int:
        """How many of the matmul's columns lie between the starts of two consecutive units."""
        return self.columns.at(self.span) - self.columns.offset

    @property
    def pace(self) -> tuple[int, int, int]:
        """What two reads must have in common to share boxes."""
        return self.source, self.unit_step, self.base % CELL


def least_units(section: Section) -> int:
    """Return the fewest units that fill whole cells in every loop of the section."""
    spans = (loop.width // section.units for loop in section.loops if loop.lane_cols)
    return math.lcm(*(CELL // math.gcd(CELL, span) for span in spans))


def cover(
    epilogue: Epilogue, section: Section, phases: Sequence[Phase], tiling: Tiling
) -> Cover | None:
    """Return the Cover with the most units in each tile, or None if no unit fits in a tile."""
    reads = {
        _Read(
            index,
            node.source,
            node.columns._replace(modes=node.columns.modes or ((1, 1),)),
            loop.width // section.units,
        )
        for loop in section.loops
        for index in loop.nodes
        if (node := epilogue.nodes[index]).op == "acc"
    }
    read_groups = _read_groups(sorted(reads, key=lambda read: (read.source, read.base)))
    least = least_units(section)
    for units in range(tiling.n // least * least, 0, -least):
        if fitted := _cover(read_groups, units, ceil_div(section.units, units), phases, tiling):
            return fitted
    return None


def _read_groups(reads: list[_Read]) -> list[list[_Read]]:
    """Group the reads that share boxes: those whose first units lie within one `unit_step`."""
    read_groups: list[list[_Read]] = []
    for read in reads:
        reach = int(read.columns.at(np.arange(min(read.span, 4096))).max())
        for read_group in read_groups:
            first = read_group[0]
            if first.pace == read.pace and reach < first.base + first.unit_step:
                read_group.append(read)
                break
        else:
            read_groups.append([read])
    return read_groups


def _cover(
    read_groups: list[list[_Read]], units: int, tiles: int, phases: Sequence[Phase], tiling: Tiling
) -> Cover | None:
    """Return the Cover that has `units` units in each tile, or None if they do not fit."""
    boxes: list[Box] = []
    placements, filled = [], [0] * len(phases)
    for read_group in read_groups:
        first = read_group[0]
        if units * max(read.span for read in read_group) > MAX_BOXES * tiling.n:
            return None
        phase = next(
            index for index, candidate in enumerate(phases) if first.source in candidate.sources
        )
        needed = [read.columns.at(np.arange(units * read.span)) - first.base for read in read_group]
        # `np.unique` would import `numpy.ma`, which takes as long as the rest of a first plan.
        cells = np.array(sorted(set((np.concatenate(needed) // CELL).tolist())))
        step, end = units * first.unit_step, max(read.columns.last for read in read_group) + 1
        positions: list[int] = []
        for adjacent in np.split(cells, np.flatnonzero(np.diff(cells) > 1) + 1):
            # Each CTA that shares a K-major box loads whole swizzle atoms of it.
            width = round_up(len(adjacent) * CELL, CELL * tiling.cluster_m)
            position = filled[phase] if phases[phase].b_k_major else round_up(filled[phase], PANEL)
            start, filled[phase] = first.base + int(adjacent[0]) * CELL, position + width
            if filled[phase] > tiling.n or len(boxes) == MAX_BOXES or 0 < step < width:
                return None
            if phases[phase].dequantizes_mn_major and (start | step) % MN_MAJOR_CODE_COLS:
                return None
            last = min(end, start + (tiles - 1) * step + width)
            boxes.append(Box(phase, first.source, start, step, width, position, max(last, start)))
            positions += range(position, position + len(adjacent) * CELL, CELL)
        for read, columns in zip(read_group, needed, strict=True):
            local = np.array(positions)[np.searchsorted(cells, columns // CELL)] + columns % CELL
            try:
                placements.append(AccPlacement(read.node, phase, Columns.fit(local)))
            except Split:
                return None
    return Cover(units, tiles, tuple(boxes), tuple(placements))
