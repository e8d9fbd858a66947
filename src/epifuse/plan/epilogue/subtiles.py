"""How a warp steps through its share of a tile, and what passes through shared memory on the way.

A chunk is the few units that go through all the passes together. Within it, a pass takes one block
of 16 rows at a time.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from epifuse.ir.column_map import Columns
from epifuse.plan.epilogue.b_boxes import CELL, Cover, least_units
from epifuse.plan.epilogue.partition import Reach
from epifuse.plan.epilogue.sections import Epilogue, EpilogueLoop, Section, Varies
from epifuse.plan.problem.addressing import Order
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES
from epifuse.plan.tile.tile_shape import BLOCK_ROWS, LINE_BYTES

BLOCK_WIDTHS = (64, 32, 16, 8)


class Staged(NamedTuple):
    """A block of a view in shared memory."""

    view: int
    dtype: torch.dtype
    columns: Columns
    order: Order | None  # None for a sink that TMA cannot write
    nodes: tuple[int, ...]  # two for even and odd columns, with -1 for one that is not read
    cols: int

    @property
    def size_bytes(self) -> int:
        return BLOCK_ROWS * self.cols * self.dtype.itemsize


@dataclass(frozen=True)
class Blocks:
    """Of one pass."""

    tile_cols: int
    chunk_cols: int
    cols: int
    sources: tuple[Staged, ...] = ()
    sinks: tuple[Staged, ...] = ()

    @property
    def across(self) -> int:
        return self.tile_cols // self.cols


def blocks_of(
    epilogue: Epilogue, section: Section, cover: Cover, widest: int
) -> tuple[Blocks, ...]:
    spans = [each.width // section.units for each in section.passes]
    wanted = [
        _block_cols(epilogue, each, cover.units * span, widest) if each.run else 1
        for each, span in zip(section.passes, spans, strict=True)
    ]
    least = cover.units if section.tasks(Reach.ROW) else least_units(section)
    chunk = next(
        units
        for units in range(least, cover.units + 1, least)
        if cover.units % units == 0
        and all(units * span % cols == 0 for span, cols in zip(spans, wanted, strict=True))
    )
    found = []
    for each, span, cols in zip(section.passes, spans, wanted, strict=True):
        if each.run:
            # An argument that TMA cannot bring is read where it is used.
            sources = tuple(filter(_suits_tma, _sources(epilogue, each, cols)))
            found.append(
                Blocks(
                    cover.units * span, chunk * span, cols, sources, _sinks(epilogue, each, cols)
                )
            )
        elif each.spread:
            found.append(Blocks(cover.units * span, chunk * span, chunk * span))
        else:
            found.append(Blocks(each.width, each.width, each.width))
    return tuple(found)


def _block_cols(epilogue: Epilogue, each: EpilogueLoop, tile_cols: int, widest: int) -> int:
    staged = (*_sources(epilogue, each, CELL), *_sinks(epilogue, each, CELL))
    groups = [
        epilogue.nodes[task.reduction].group for task in each.tasks if task.reach is Reach.GROUPS
    ]
    return next(
        cols
        for cols in BLOCK_WIDTHS
        if cols == CELL
        or (
            cols <= widest
            and tile_cols % cols == 0
            and all(group % cols == 0 or cols % group == 0 for group in groups)
            and all(_holds(item, cols * len(item.nodes)) for item in staged)
        )
    )


def _holds(item: Staged, cols: int) -> bool:
    """Whether a block of this width has short enough lines, and is not broken by a gap."""
    (size, stride), *outer = item.columns.modes or ((1, 1),)
    gaps = size if outer and stride == 1 else 0
    return cols * item.dtype.itemsize <= LINE_BYTES and (gaps % CELL != 0 or gaps % cols == 0)


def _dense(columns: Columns, run: int) -> tuple[Columns, int] | None:
    """For every other column: all the columns, and which of each pair these are."""
    if run != 1 or not columns.modes or columns.modes[0][1] != 2 or columns.offset > 1:
        return None
    return Columns(0, ((2 * columns.modes[0][0], 1), *columns.modes[1:])), columns.offset


def _suits_tma(item: Staged) -> bool:
    (size, stride), *outer = item.columns.modes or ((1, 1),)
    steps = (item.cols, item.columns.offset, *(step for _, step in outer))
    aligned = item.order is Order.COLUMN_MAJOR or all(
        step * item.dtype.itemsize % TMA_ALIGNMENT_BYTES == 0 for step in steps
    )
    return bool(item.order) and stride == 1 and aligned and (not outer or size % item.cols == 0)


def _sources(epilogue: Epilogue, each: EpilogueLoop, cols: int) -> tuple[Staged, ...]:
    found: dict[tuple[int, Columns], Staged] = {}
    for index in each.nodes:
        node = epilogue.nodes[index]
        if (
            node.op != "input"
            or node.operands
            or epilogue.variation[index] is not Varies.BY_ELEMENT
        ):
            continue
        order = epilogue.accesses[node.source].order
        item = Staged(node.source, node.dtype, node.columns, order, (index,), cols)
        if dense := _dense(node.columns, each.run):
            pair = found.get((node.source, dense[0]), item._replace(nodes=(-1, -1))).nodes
            nodes = (index, pair[1]) if dense[1] == 0 else (pair[0], index)
            item = item._replace(columns=dense[0], nodes=nodes, cols=2 * cols)
        found[node.source, item.columns] = item
    return tuple(found.values())


def _sinks(epilogue: Epilogue, each: EpilogueLoop, cols: int) -> tuple[Staged, ...]:
    tasks = (task for task in each.tasks if not epilogue.feeds(task))
    stores = {(task.store.view, task.store.columns): task for task in tasks if task.store}
    sinks = []
    for (view, columns), task in stores.items():
        order, dtype = epilogue.accesses[view].order, epilogue.nodes[task.node].dtype
        item = Staged(view, dtype, columns, order, (epilogue.value_of(task),), cols)
        dense = _dense(columns, each.run)
        partner = dense and stores.get((view, columns._replace(offset=1 - dense[1])))
        if dense and partner:
            if dense[1] == 1:
                continue
            values = (*item.nodes, epilogue.value_of(partner))
            item = item._replace(columns=dense[0], nodes=values, cols=2 * cols)
        sinks.append(item if _suits_tma(item) else item._replace(order=None))
    return tuple(sinks)
