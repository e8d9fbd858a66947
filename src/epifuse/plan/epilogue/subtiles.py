"""How a warp steps through its share of a tile, and what it stages in shared memory on the way.

A *chunk* is the few units that go through all of a section's loops together. Within a chunk, a loop
takes one *subtile* of 16 rows at a time.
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
from epifuse.plan.tile.tile_shape import LINE_BYTES, SUBTILE_ROWS

SUBTILE_WIDTHS = (64, 32, 16, 8)


class Staged(NamedTuple):
    """One subtile of an argument or a result, staged in shared memory."""

    view: int
    dtype: torch.dtype
    columns: Columns
    order: Order | None  # None for a result that TMA cannot write
    # One node, or two for the even and odd columns, with -1 if one is not read.
    nodes: tuple[int, ...]
    cols: int

    @property
    def size_bytes(self) -> int:
        return SUBTILE_ROWS * self.cols * self.dtype.itemsize


@dataclass(frozen=True)
class Subtiles:
    """How one epilogue loop divides a tile's columns into subtiles, and what each one stages."""

    tile_cols: int
    chunk_cols: int
    cols: int  # of one subtile
    staged_loads: tuple[Staged, ...] = ()
    staged_stores: tuple[Staged, ...] = ()

    @property
    def has_loads(self) -> bool:
        return bool(self.staged_loads)

    @property
    def across(self) -> int:
        """The number of subtiles across the tile."""
        return self.tile_cols // self.cols


def subtiles_of(
    epilogue: Epilogue, section: Section, cover: Cover, widest: int
) -> tuple[Subtiles, ...]:
    """Return the Subtiles of each of the section's loops, at most `widest` columns wide."""
    spans = [loop.width // section.units for loop in section.loops]
    wanted = [
        _subtile_cols(epilogue, loop, cover.units * span, widest) if loop.lane_cols else 1
        for loop, span in zip(section.loops, spans, strict=True)
    ]
    least = cover.units if section.tasks(Reach.ROW) else least_units(section)
    chunk = next(
        units
        for units in range(least, cover.units + 1, least)
        if cover.units % units == 0
        and all(units * span % cols == 0 for span, cols in zip(spans, wanted, strict=True))
    )
    per_loop = []
    for loop, span, cols in zip(section.loops, spans, wanted, strict=True):
        if loop.lane_cols:
            # An argument that TMA cannot load is read from global memory where it is used.
            staged_loads = tuple(filter(_suits_tma, _staged_loads(epilogue, loop, cols)))
            per_loop.append(
                Subtiles(
                    cover.units * span,
                    chunk * span,
                    cols,
                    staged_loads,
                    _staged_stores(epilogue, loop, cols),
                )
            )
        elif loop.spread:
            per_loop.append(Subtiles(cover.units * span, chunk * span, chunk * span))
        else:
            per_loop.append(Subtiles(loop.width, loop.width, loop.width))
    return tuple(per_loop)


def _subtile_cols(epilogue: Epilogue, loop: EpilogueLoop, tile_cols: int, widest: int) -> int:
    """Return the widest subtile that suits the tile, the reductions and the staged views."""
    staged = (*_staged_loads(epilogue, loop, CELL), *_staged_stores(epilogue, loop, CELL))
    groups = [
        epilogue.nodes[task.reduction].group for task in loop.tasks if task.reach is Reach.GROUPS
    ]
    return next(
        cols
        for cols in SUBTILE_WIDTHS
        if cols == CELL
        or (
            cols <= widest
            and tile_cols % cols == 0
            and all(group % cols == 0 or cols % group == 0 for group in groups)
            and all(_holds(item, cols * len(item.nodes)) for item in staged)
        )
    )


def _holds(item: Staged, cols: int) -> bool:
    """Whether a subtile of `cols` columns has short enough lines, and spans no gap in the view."""
    (size, stride), *outer = item.columns.modes or ((1, 1),)
    gaps = size if outer and stride == 1 else 0
    return cols * item.dtype.itemsize <= LINE_BYTES and (gaps % CELL != 0 or gaps % cols == 0)


def _dense(columns: Columns, lane_cols: int) -> tuple[Columns, int] | None:
    """If `columns` takes every other column, return all the columns and which half it takes.

    The half is 0 for the even columns and 1 for the odd ones.
    """
    if lane_cols != 1 or not columns.modes or columns.modes[0][1] != 2 or columns.offset > 1:
        return None
    return Columns(0, ((2 * columns.modes[0][0], 1), *columns.modes[1:])), columns.offset


def _suits_tma(item: Staged) -> bool:
    (size, stride), *outer = item.columns.modes or ((1, 1),)
    steps = (item.cols, item.columns.offset, *(step for _, step in outer))
    aligned = item.order is Order.COLUMN_MAJOR or all(
        step * item.dtype.itemsize % TMA_ALIGNMENT_BYTES == 0 for step in steps
    )
    return bool(item.order) and stride == 1 and aligned and (not outer or size % item.cols == 0)


def _staged_loads(epilogue: Epilogue, loop: EpilogueLoop, cols: int) -> tuple[Staged, ...]:
    """Return the loop's full-size arguments. A view's even and odd columns share one entry."""
    staged: dict[tuple[int, Columns], Staged] = {}
    for index in loop.nodes:
        node = epilogue.nodes[index]
        if (
            node.op != "input"
            or node.operands
            or epilogue.variation[index] is not Varies.BY_ELEMENT
        ):
            continue
        order = epilogue.accesses[node.source].order
        item = Staged(node.source, node.dtype, node.columns, order, (index,), cols)
        if dense := _dense(node.columns, loop.lane_cols):
            pair = staged.get((node.source, dense[0]), item._replace(nodes=(-1, -1))).nodes
            nodes = (index, pair[1]) if dense[1] == 0 else (pair[0], index)
            item = item._replace(columns=dense[0], nodes=nodes, cols=2 * cols)
        staged[node.source, item.columns] = item
    return tuple(staged.values())


def _staged_stores(epilogue: Epilogue, loop: EpilogueLoop, cols: int) -> tuple[Staged, ...]:
    """Return the loop's results that go to memory.

    A view's even and odd columns share one entry.
    """
    tasks = (t for t in loop.tasks if not (epilogue.makes_intermediate(t) or epilogue.copy_of(t)))
    stores = {(task.store.view, task.store.columns): task for task in tasks if task.store}
    staged_stores = []
    for (view, columns), task in stores.items():
        order, dtype = epilogue.accesses[view].order, epilogue.nodes[task.node].dtype
        item = Staged(view, dtype, columns, order, (epilogue.value_of(task),), cols)
        dense = _dense(columns, loop.lane_cols)
        partner = dense and stores.get((view, columns._replace(offset=1 - dense[1])))
        if dense and partner:
            if dense[1] == 1:
                continue
            values = (*item.nodes, epilogue.value_of(partner))
            item = item._replace(columns=dense[0], nodes=values, cols=2 * cols)
        staged_stores.append(item if _suits_tma(item) else item._replace(order=None))
    return tuple(staged_stores)
