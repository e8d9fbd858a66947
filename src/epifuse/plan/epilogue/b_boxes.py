"""Which ranges of B share a section's tile, and where each column of the product lands in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from epifuse.ir.column_map import Columns, Split
from epifuse.plan.epilogue.sections import Epilogue, Section
from epifuse.plan.problem.layout import ceil_div, round_up
from epifuse.plan.tile.operand_specs import Phase
from epifuse.plan.tile.tile_shape import PANEL, Tiling

CELL = 8  # the columns in which the four lanes of a row have one pair each
MAX_BOXES = 4


class Box(NamedTuple):
    """Tile `t` loads `width` columns of a B, from `start + t * step`, to `position` in the tile."""

    phase: int
    source: int
    start: int
    step: int
    width: int
    position: int
    end: int  # no tile needs a column from here on


class PositionBox(NamedTuple):
    """The positions of a 2:4 box."""

    values: Box


class Held(NamedTuple):
    """Where an `acc` node is in the registers."""

    node: int
    phase: int
    columns: Columns


@dataclass(frozen=True)
class Cover:
    units: int  # in each tile
    tiles: int
    boxes: tuple[Box, ...]
    held: tuple[Held, ...]


class _Read(NamedTuple):
    node: int
    source: int
    columns: Columns
    span: int  # of one unit, in the pass that reads it

    @property
    def base(self) -> int:
        """An odd column is the second of its lane's pair."""
        return self.columns.offset - self.columns.offset % 2 * (self.columns.modes[0][1] == 2)

    @property
    def unit_step(self) -> int:
        return self.columns.at(self.span) - self.columns.offset

    @property
    def pace(self) -> tuple[int, int, int]:
        return self.source, self.unit_step, self.base % CELL


def least_units(section: Section) -> int:
    """The fewest units that fill whole cells in every pass."""
    spans = (each.width // section.units for each in section.passes if each.run)
    return math.lcm(*(CELL // math.gcd(CELL, span) for span in spans))


def cover(
    epilogue: Epilogue, section: Section, phases: Sequence[Phase], tiling: Tiling
) -> Cover | None:
    """With as many units in a tile as fit, if one does."""
    reads = {
        _Read(
            index,
            node.source,
            node.columns._replace(modes=node.columns.modes or ((1, 1),)),
            each.width // section.units,
        )
        for each in section.passes
        for index in each.nodes
        if (node := epilogue.nodes[index]).op == "acc"
    }
    windows = _windows(sorted(reads, key=lambda read: (read.source, read.base)))
    least = least_units(section)
    for units in range(tiling.n // least * least, 0, -least):
        if found := _cover(windows, units, ceil_div(section.units, units), phases, tiling):
            return found
    return None


def _windows(reads: list[_Read]) -> list[list[_Read]]:
    """Reads share boxes if the columns of their first units lie within one step."""
    windows: list[list[_Read]] = []
    for read in reads:
        reach = int(read.columns.at(np.arange(min(read.span, 4096))).max())
        for window in windows:
            first = window[0]
            if first.pace == read.pace and reach < first.base + first.unit_step:
                window.append(read)
                break
        else:
            windows.append([read])
    return windows


def _cover(
    windows: list[list[_Read]], units: int, tiles: int, phases: Sequence[Phase], tiling: Tiling
) -> Cover | None:
    boxes: list[Box] = []
    held, filled = [], [0] * len(phases)
    for window in windows:
        first = window[0]
        if units * max(read.span for read in window) > MAX_BOXES * tiling.n:
            return None
        phase = next(index for index, own in enumerate(phases) if first.source in own.sources)
        needed = [read.columns.at(np.arange(units * read.span)) - first.base for read in window]
        # `np.unique` would import `numpy.ma`, which takes as long as the rest of a first plan.
        cells = np.array(sorted(set((np.concatenate(needed) // CELL).tolist())))
        step, end = units * first.unit_step, max(read.columns.last for read in window) + 1
        positions: list[int] = []
        for run in np.split(cells, np.flatnonzero(np.diff(cells) > 1) + 1):
            # Each CTA that shares a K-major box loads whole swizzle atoms of it.
            width = round_up(len(run) * CELL, CELL * tiling.cluster_m)
            position = filled[phase] if phases[phase].b_k_major else round_up(filled[phase], PANEL)
            start, filled[phase] = first.base + int(run[0]) * CELL, position + width
            if filled[phase] > tiling.n or len(boxes) == MAX_BOXES or 0 < step < width:
                return None
            last = min(end, start + (tiles - 1) * step + width)
            boxes.append(Box(phase, first.source, start, step, width, position, max(last, start)))
            positions += range(position, position + len(run) * CELL, CELL)
        for read, columns in zip(window, needed, strict=True):
            local = np.array(positions)[np.searchsorted(cells, columns // CELL)] + columns % CELL
            try:
                held.append(Held(read.node, phase, Columns.fit(local)))
            except Split:
                return None
    return Cover(units, tiles, tuple(boxes), tuple(held))
