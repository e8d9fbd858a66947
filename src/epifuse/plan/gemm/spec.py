"""Everything that decides a Hopper kernel's text, and the resources that follow from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from epifuse.arch import Architecture
from epifuse.ir.graph import ancestors
from epifuse.plan.epilogue.b_boxes import Cover
from epifuse.plan.epilogue.partition import ROW_LANES, Reach
from epifuse.plan.epilogue.sections import Epilogue, EpilogueLoop, Section, Varies
from epifuse.plan.epilogue.subtiles import Blocks
from epifuse.plan.problem.groups import Table
from epifuse.plan.problem.layout import ceil_div, round_up
from epifuse.plan.tile.operand_specs import SMALL_M_LAYERS, Phase, StageShape
from epifuse.plan.tile.scheduler import Schedule
from epifuse.plan.tile.tile_shape import (
    MAX_TILE_N,
    MMA_TILE_ROWS,
    SWIZZLE_REPEAT_BYTES,
    Tiling,
)

# Past this many issue slots an element, unrolling over the whole tile costs seconds to compile
# and overflows the instruction cache.
MAX_UNROLLED_COST = 26
# What a loader needs beyond its usual 24: to find groups, or to gather, besides the addresses.
_GROUPING_REGISTERS, _GATHERING_REGISTERS = 16, 10
_SMALL_M = 16  # with more, `mma` loses more to wgmma than whole words save


@dataclass(frozen=True)
class GemmTraits:
    """What a problem asks of a kernel, whatever its leading sizes and the tiling."""

    architecture: Architecture
    phases: tuple[Phase, ...]
    batch_masks: tuple[tuple[int, int, int], ...]  # of each product's A, B, and B's positions
    batch_axes: int
    block_lines: tuple[int, ...]  # of each product's B: its columns if it is K-blocked, or else 0
    batch_invariant: bool
    groups: Table | None = None
    merged_cols: int = 0  # a tile's columns must lie within one run of so many, which share an A
    mixes_groups: bool = False  # of a convolution, so that a NaN may be another group's

    @property
    def groups_rows(self) -> bool:
        return self.groups is not None and not self.groups.along_k

    @property
    def gathers(self) -> bool:
        return any(phase.a.index_dtype for phase in self.phases)

    @property
    def unfolds(self) -> bool:
        return self.phases[0].a.unfolded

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
    def passes(self) -> Iterator[tuple[EpilogueLoop, Blocks]]:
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
    traits: GemmTraits
    tiling: Tiling
    schedule: Schedule
    stages: int
    staging: Staging
    sections: tuple[TiledSection, ...]

    @property
    def epilogue(self) -> Epilogue:
        return self.sections[0].epilogue

    @cached_property
    def shapes(self) -> tuple[StageShape, ...]:
        """Of each phase's stages."""
        return tuple(phase.stage(self.tiling) for phase in self.traits.phases)

    @cached_property
    def stage_bytes(self) -> int:
        sizes = (sum(own.sizes_bytes(self.tiling.m, self.tiling.n)) for own in self.shapes)
        return round_up(max(sizes), SWIZZLE_REPEAT_BYTES)

    @cached_property
    def resident(self) -> int:
        """CTAs in one SM. A lone consumer that decodes for a few rows leaves most of it idle."""
        tiling = self.tiling
        decodes = tiling.swapped and any(phase.decoded for phase in self.traits.phases)
        return 1 + (decodes and tiling.consumers == 1 and tiling.n <= 2 * MMA_TILE_ROWS)

    def reorders(self, index: int) -> bool:
        """Whether a phase decodes whole words, for which it takes K in an order of its own."""
        phase, a = self.traits.phases[index], self.shapes[index].a
        suits = phase.b.bits == 4 and a.k_major and a.layers == SMALL_M_LAYERS
        return suits and self.tiling.m <= _SMALL_M and not self.traits.batch_invariant

    @property
    def register_limit(self) -> int:
        architecture, consumers = self.traits.architecture, self.tiling.consumers
        limit = architecture.consumer_registers(consumers, self.resident)
        if self.traits.groups and consumers * self.resident > 1:
            lines_at_once = self.gather_warps * 4
            addresses = ceil_div(self.tiling.m, lines_at_once) if lines_at_once else 0
            given = max(_GROUPING_REGISTERS, _GATHERING_REGISTERS + 2 * addresses)
            return limit - round_up(ceil_div(given, consumers), architecture.register_granule)
        return limit

    @property
    def gather_warps(self) -> int:
        """All that the loader's warpgroup has to spare."""
        return self.traits.gathers * (2 if self.schedule.host == "own_warp" else 3)

    @property
    def skips_mma_tile(self) -> bool:
        """Whether a consumer leaves out its last slab, if its group ends before that."""
        return self.traits.groups_rows and self.tiling.mma_tiles > 1 and not self.tiling.swapped

    @property
    def row_granule(self) -> int:
        """The rows by which the time of a group's last tiles goes up, roughly."""
        tiling = self.tiling
        spared = tiling.m // 2 if self.skips_mma_tile else tiling.m // 4 * (tiling.consumers > 1)
        return tiling.m * tiling.cluster_m - spared * (not tiling.swapped)

    def granule(self, phase: int) -> int:
        """How many of wgmma's neighbouring columns surely share a scale, as a power of two."""
        own, tiling = self.traits.phases[phase], self.tiling
        grid = (own.a if tiling.swapped else own.b).scale
        if grid is None or (grid.rows == 0 and (tiling.swapped or len(own.sources) == 1)):
            return MAX_TILE_N
        if tiling.swapped:
            if self.traits.groups:  # a tile may start at any row
                return 1
            return math.gcd(MAX_TILE_N, grid.rows, tiling.wgmma_shape[1])
        boxes = (box for each in self.sections for box in each.cover.boxes if box.phase == phase)
        bounds = (edge for box in boxes for edge in (box.start, box.step, box.position))
        return math.gcd(MAX_TILE_N, grid.rows, *bounds)

    @cached_property
    def sum_bytes(self) -> int:
        """Of what one consumer's main loop hands on."""
        tiling = self.tiling
        shape = (tiling.mma_tiles, tiling.n) if tiling.by_columns else tiling.wgmma_shape
        return 4 * MMA_TILE_ROWS * math.prod(shape) * len(self.traits.phases)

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
        return self.tiling.mma_tiles * blocks.across

    def load_slots(self, blocks: Blocks) -> int:
        return min(self.staging.load_slots, self.block_count(blocks)) if blocks.sources else 0
