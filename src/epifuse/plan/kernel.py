"""Everything that decides a Hopper kernel's text, and the resources that follow from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from epifuse.plan.blocks import Blocks
from epifuse.plan.boxes import Cover
from epifuse.plan.feeds import Phase, piece_cols
from epifuse.plan.layout import ceil_div, round_up
from epifuse.plan.partition import ROW_LANES, Reach
from epifuse.plan.schedule import Schedule
from epifuse.plan.sections import Epilogue, Pass, Section, Varies
from epifuse.plan.tiling import (
    MAX_TILE_N,
    SLAB_ROWS,
    SWIZZLE_REPEAT_BYTES,
    WARPGROUP_THREADS,
    Tiling,
)
from epifuse.program.analysis import state_bytes
from epifuse.program.graph import Node, ancestors

# Past this many issue slots an element, unrolling over the whole tile costs seconds to compile
# and overflows the instruction cache.
MAX_UNROLLED_COST = 26
_SHARING_REGISTERS = 232  # what a consumer has, and leaves its loader 24, with half an SM


@dataclass(frozen=True)
class Demand:
    """What a problem asks of a kernel, whatever its leading sizes and the tiling."""

    phases: tuple[Phase, ...]
    batch_masks: tuple[tuple[int, int, int], ...]  # of each product's A, B, and B's positions
    batch_axes: int
    block_lines: tuple[int, ...]  # of each product's B: its columns if it is K-blocked, or else 0
    batch_invariant: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.phases[0].dtype

    @property
    def swapped(self) -> bool | None:
        return next((own.swapped for own in self.phases if own.swapped is not None), None)


@dataclass(frozen=True)
class TiledSection:
    epilogue: Epilogue
    section: Section
    cover: Cover
    blocks: tuple[Blocks, ...]

    @property
    def passes(self) -> Iterator[tuple[Pass, Blocks]]:
        return zip(self.section.passes, self.blocks, strict=True)

    @property
    def exchanges(self) -> bool:
        """Whether the CTAs of a cluster each hold a part of a row that is reduced."""
        return self.cover.tiles > 1 and bool(self.section.tasks(Reach.ROW))

    @cached_property
    def slots_per_row(self) -> int:
        """Issue slots for one row of a tile, summed over the lanes that hold it."""
        return sum(
            each.cost * blocks.tile_cols * (1 if each.run else ROW_LANES)
            for each, blocks in self.passes
        )

    @cached_property
    def fed_cols(self) -> int:
        """How many columns each tile gives to a second product."""
        feeds = self.epilogue.feeds
        return sum(blocks.tile_cols for each, blocks in self.passes if any(map(feeds, each.tasks)))

    @property
    def cheap(self) -> bool:
        return self.slots_per_row <= MAX_UNROLLED_COST * sum(box.width for box in self.cover.boxes)

    @property
    def unrolled(self) -> bool:
        """It must be if it fills registers, which have no run-time index."""
        return self.cheap or self.fed_cols > 0

    @cached_property
    def hoisted(self) -> list[int]:
        """The nodes that are computed once a tile, a row or a column."""
        return ancestors(
            self.epilogue.nodes, (i for each in self.section.passes for i in each.hoisted)
        )

    @cached_property
    def vectors(self) -> list[int]:
        """Those of them that the passes read through shared memory."""
        read = {index for each in self.section.passes for index in each.hoisted}
        return sorted(index for index in read if self.epilogue.variation[index] is not Varies.NEVER)

    def vector_length(self, index: int, tiling: Tiling) -> int:
        """How many different values a hoisted node has in a consumer's part of a tile."""
        if self.epilogue.variation[index] is Varies.BY_COLUMN:
            return self.cover.units * self.epilogue.nodes[index].width // self.section.units
        return tiling.consumer_rows if self.epilogue.variation[index] is Varies.BY_ROW else 1

    @cached_property
    def fetched(self) -> list[int]:
        """The hoisted inputs that each thread requests for itself before the main loop."""
        nodes, accesses = self.epilogue.nodes, self.epilogue.accesses
        inputs = (index for index in self.hoisted if nodes[index].op == "input")
        return [
            i for i in inputs if not nodes[i].operands and not accesses[nodes[i].source].by_value
        ]


class Staging(NamedTuple):
    block_cols: int  # at most
    load_slots: int  # blocks of each full-size argument that a warp has in flight
    store_slots: int


@dataclass(frozen=True)
class GemmSpec:
    demand: Demand
    tiling: Tiling
    schedule: Schedule
    stages: int
    staging: Staging
    sections: tuple[TiledSection, ...]

    @property
    def epilogue(self) -> Epilogue:
        return self.sections[0].epilogue

    @cached_property
    def stage_bytes(self) -> int:
        tiling, phases = self.tiling, self.demand.phases
        sizes = (sum(own.stage(tiling).sizes_bytes(tiling.m, tiling.n)) for own in phases)
        return round_up(max(sizes), SWIZZLE_REPEAT_BYTES)

    @cached_property
    def resident(self) -> int:
        """CTAs in one SM. A lone consumer that decodes for a few rows leaves most of it idle."""
        tiling = self.tiling
        decodes = tiling.swapped and any(phase.decoded for phase in self.demand.phases)
        return 1 + (decodes and tiling.consumers == 1 and tiling.n <= 2 * SLAB_ROWS)

    @property
    def register_limit(self) -> int:
        return _SHARING_REGISTERS if self.resident > 1 else self.tiling.register_limit

    def granule(self, phase: int) -> int:
        """How many of wgmma's neighbouring columns surely share a scale, as a power of two."""
        own, tiling = self.demand.phases[phase], self.tiling
        grid = (own.a if tiling.swapped else own.b).scale
        if grid is None or (grid.rows == 0 and (tiling.swapped or len(own.sources) == 1)):
            return MAX_TILE_N
        if tiling.swapped:
            return math.gcd(MAX_TILE_N, grid.rows, tiling.wgmma_shape[1])
        boxes = (box for each in self.sections for box in each.cover.boxes if box.phase == phase)
        bounds = (edge for box in boxes for edge in (box.start, box.step, box.position))
        return math.gcd(MAX_TILE_N, grid.rows, *bounds)

    @cached_property
    def sum_bytes(self) -> int:
        """Of what one consumer's main loop hands on."""
        tiling = self.tiling
        shape = (tiling.slabs, tiling.n) if tiling.by_columns else tiling.wgmma_shape
        return 4 * SLAB_ROWS * math.prod(shape) * len(self.demand.phases)

    def received_bytes(self, slices: int) -> int:
        """The most that one CTA is sent, if a cluster splits K into so many slices."""
        return ceil_div(self.tiling.consumers, slices) * (slices - 1) * self.sum_bytes

    @property
    def exchanges(self) -> bool:
        return any(section.exchanges for section in self.sections)

    @property
    def fed_cols(self) -> int:
        return sum(section.fed_cols for section in self.sections)

    @property
    def feeds(self) -> bool:
        return self.fed_cols > 0

    @cached_property
    def section_ends(self) -> tuple[int, ...]:
        """In tiles along N. CTAs that exchange reductions must be in one section."""
        ends = [0]
        for section in self.sections:
            ends.append(
                round_up(
                    ends[-1] + section.cover.tiles, self.tiling.cluster_n if self.exchanges else 1
                )
            )
        return tuple(ends[1:])

    def block_count(self, blocks: Blocks) -> int:
        """How many a warp has in each tile."""
        return self.tiling.slabs * blocks.across

    def load_slots(self, blocks: Blocks) -> int:
        return min(self.staging.load_slots, self.block_count(blocks)) if blocks.sources else 0

    @cached_property
    def registers(self) -> int:
        """An estimate of what a consumer needs. The build tests hold it against ptxas."""
        held = sum(
            ceil_div(section.vector_length(index, self.tiling), WARPGROUP_THREADS)
            for section in self.sections
            for index in section.fetched
        )
        working = max(_working_registers(s, *pair) for s in self.sections for pair in s.passes)
        addressing = 16 + 2 * self.demand.batch_axes + 2 * len(self.sections)
        if self.schedule.split in ("cluster", "stream"):
            # ptxas overlaps a rolled loop's long chains until no register is left for a join.
            rolled = (each for own in self.sections if not own.unrolled for each in own.blocks)
            addressing += 4 + max((each.cols**2 // 24 for each in rolled), default=0)
        phases = range(len(self.demand.phases))
        in_epilogue = self.tiling.accumulator_registers * len(phases) + working
        sums = math.prod(self.tiling.wgmma_shape) // 2 * len(phases)
        in_main_loop = sums + max(map(self._loop_registers, phases))
        return max(in_epilogue, in_main_loop) + addressing + held

    def _loop_registers(self, index: int) -> int:
        """What a main loop holds besides its sums."""
        phase, (slabs, cols) = self.demand.phases[index], self.tiling.wgmma_shape
        left, right = (phase.b, phase.a) if self.tiling.swapped else (phase.a, phase.b)
        step = phase.stage(self.tiling).step
        # Each row has an address, and its words: in use, held and ahead.
        by_row = 2 * slabs * sum(2 + 3 * grid.words(step) for grid in left.grids.values())
        if phase.decoded:
            return by_row + 26 * max(slabs, 1 + (step > SLAB_ROWS))
        if not phase.promotes:
            return 0
        granules = ceil_div(cols, self.granule(index)) if right.scale else 0
        held = ceil_div(granules, 8 if granules <= 32 else 32)
        return piece_cols(self.tiling) // 2 + by_row + 4 * held + min(granules, 8)


def _is_position(node: Node) -> bool:
    """Whether it differs in every block, unlike a column's place within its byte."""
    return node.op == "column" and node.columns.last >= node.width - 1


def _working_registers(section: TiledSection, each: Pass, blocks: Blocks) -> int:
    """Beside the accumulator, whose registers come free as an unrolled loop reads them."""
    nodes, variation = section.epilogue.nodes, section.epilogue.variation
    values = blocks.cols // 2 if each.run else 2 * blocks.cols
    columns = sum(variation[index] is Varies.BY_COLUMN for index in each.hoisted)
    rows = sum(variation[index] is Varies.BY_ROW for index in each.hoisted)
    # A result takes the place of a fragment of the accumulator.
    freed = max(sum(nodes[index].op == "acc" for index in each.nodes), 1) if each.run == 2 else 1
    # Bytes are not packed until they are stored, so they take more room than their size.
    staged = (
        item.dtype.itemsize for item in (*blocks.sources, *blocks.sinks[freed:]) for _ in item.nodes
    )
    in_staging = {index for item in blocks.sources for index in item.nodes}
    direct = [nodes[i] for i in each.nodes if nodes[i].op == "input" and i not in in_staging]
    # The first value that is carried takes the place of the accumulator, if the loop is unrolled.
    carried = sum(max(nodes[index].dtype.itemsize // 4, 1) for index in each.carried)
    carried -= section.unrolled and all(nodes[index].op != "acc" for index in each.nodes)
    states = sum(
        state_bytes(nodes[task.reduction])
        // 2
        * (own.chunk_cols // nodes[task.reduction].group or 1)
        for other, own in section.passes
        for task in other.tasks
        if task.reach and task.reach is not Reach.COLUMN_PART
    )
    terms = [nodes[task.node].dtype.itemsize // 4 for task in each.tasks if task.reach]
    return sum(
        [
            values * sum(2 if size == 2 else max(size, 4) for size in staged) // 4,
            sum(2 * values if node.operands else values // 2 + 12 for node in direct),
            max(columns - 1, 0) * (values // 2 + 4),
            2 * rows,
            max(carried, 0) * blocks.chunk_cols // 2,
            2 * states,
            values * max(sum(terms) - 1, 0),
            max(values, 24) * any(_is_position(nodes[index]) for index in each.nodes),
            values * (1 - freed if section.unrolled else 1),
            16 * (each.run != 2 or section.exchanges or any(not s.order for s in blocks.sinks)),
        ]
    )
