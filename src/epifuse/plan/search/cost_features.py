"""What a launch asks of each part of the GPU. `cost.py` turns that into time."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from epifuse.arch import Architecture, Gpu
from epifuse.plan.epilogue.partition import Reach
from epifuse.plan.gemm.spec import GemmSpec, TiledSection
from epifuse.plan.problem.layout import ceil_div
from epifuse.plan.problem.problem import Extent
from epifuse.plan.tile.grid import LEAVING_STEPS, Grid
from epifuse.plan.tile.operand_specs import piece_cols
from epifuse.plan.tile.tile_shape import (
    BLOCK_ROWS,
    LINE_BYTES,
    MMA_TILE_ROWS,
    PATCH_ROWS,
    WARPGROUP_THREADS,
)

_BALANCED_ROWS = 256  # from which the tensor cores bound a product, not memory
_RESULT_BYTES = 2
_GATHERED_LINE_CYCLES = 0.2, 1.0  # that wgmma loses, without and with an epilogue beside it
_UNFOLDING_LOSS = 1.5  # what TMA takes longer for a line of an image, in other lines


class _Decoding(NamedTuple):
    """What a main loop takes for 64 by 64 four-bit codes."""

    cycles: float
    column_cycles: float  # more, for each row of the other operand
    wait_cycles: float  # more, for a lone warp
    one_slab_loss: float  # of a grouped kernel that decodes one slab at a time, not two


_BY_PAIRS, _BY_WORDS = _Decoding(145, 1.55, 75, 1.09), _Decoding(65, 3.8, 45, 1.25)


class TileLoad(NamedTuple):
    """What follows from the kernel alone."""

    tensor_cycles: float  # of one step
    serial_cycles: float  # of one step, for a consumer that waits for its own instructions
    stages: float
    pingpong: float
    streams: float
    patches: float  # that one tile's epilogue transposes. The rest is that epilogue's too
    blocks: float
    loaded_blocks: float
    exchanges: float
    elements: float
    issue_slots: float
    element_bytes: float


class Wave(NamedTuple):
    """Units that run side by side. The bytes are those of all of them, over one step."""

    repeats: float
    steps: float
    busy_share: float  # of the SMs, which is over 1 if CTAs share them
    pair_share: float  # the most of the bytes that one pair of SMs asks for
    a_bytes: float  # asked of L2
    a_readers: float  # of one line at once
    a_memory_bytes: float
    b_bytes: float
    b_readers: float
    b_memory_bytes: float
    written_bytes: float


class LaunchLoad(NamedTuple):
    memory_bytes_per_ns: float
    intensity: float  # from 0 where memory bounds the product, to 1 where the tensor cores do
    stage_bytes: float
    cluster_bytes: float  # of sums that one CTA receives
    meetings: float  # that the last unit goes to
    meeting_bytes: float
    partial_bytes: float  # that all the CTAs write to global memory
    summed_elements: float  # by a second kernel


class Load(NamedTuple):
    tile: TileLoad
    early: Wave
    last: Wave
    launch: LaunchLoad


def stacked(loads: Sequence[Load]) -> Load:
    """One Load, with an array in each field."""
    parts = zip(*loads, strict=True)
    return Load(*(type(own[0])(*np.array(own, dtype=float).T) for own in parts))


def loads_of(spec: GemmSpec, launches: Sequence[tuple[Extent, Grid]], gpu: Gpu) -> list[Load]:
    tile = _tile_load(spec)
    return [Load(tile, *_launch_load(spec, extent, grid, gpu)) for extent, grid in launches]


def _tile_load(spec: GemmSpec) -> TileLoad:
    tiling, (mma_tiles, cols) = spec.tiling, spec.tiling.wgmma_shape
    sections = zip(*(_section_load(spec, section) for section in spec.sections), strict=True)
    weights = [section.cover.tiles for section in spec.sections]
    tensor_cycles, serial_cycles = _step_cycles(spec)
    gather_cycles = spec.traits.gathers * tiling.m * _GATHERED_LINE_CYCLES[tiling.pingpong]
    return TileLoad(
        tensor_cycles + gather_cycles,
        serial_cycles,
        spec.stages,
        tiling.pingpong and spec.schedule.scheduler != "per_tile",
        spec.schedule.split == "stream",
        mma_tiles * ceil_div(cols, PATCH_ROWS) * tiling.swapped,
        *(statistics.fmean(values, weights) for values in sections),
    )


def wgmma_step_cycles(cols: int, architecture: Architecture) -> float:
    """Return the tensor cores' time for one step along K of an MMA tile with `cols` columns.

    A step has the same bytes in every type, and takes as long as it does for 16-bit operands.
    """
    return 2 * MMA_TILE_ROWS * cols * (LINE_BYTES // 2) / architecture.tensor_flops_per_cycle


def _step_cycles(spec: GemmSpec) -> tuple[float, float]:
    """Of the SM's busiest unit, and of one consumer alone."""
    phase, tiling = spec.traits.phases[0], spec.tiling
    (mma_tiles, cols), consumers = tiling.wgmma_shape, tiling.consumers_per_tile
    if feed := phase.decoded:
        layers = spec.shapes[0].step / MMA_TILE_ROWS
        loop = _BY_WORDS if spec.reorders(0) else _BY_PAIRS
        each = loop.cycles * (1 if feed.bits == 4 else 1.4) + loop.column_cycles * cols
        loss = loop.one_slab_loss if spec.traits.groups_rows and tiling.n == MMA_TILE_ROWS else 1
        return layers * consumers * mma_tiles * each * loss, layers * mma_tiles * (
            each + loop.wait_cycles
        )
    piece = piece_cols(tiling) if phase.promotes else cols
    pieces = mma_tiles * cols // piece
    architecture = spec.traits.architecture
    drain_cycles = architecture.wgmma_drain_cycles
    line_cycles = LINE_BYTES / architecture.smem_bytes_per_cycle
    # wgmma waits for shared memory unless its right side is wide.
    if phase.b.sparse:
        each = (piece + MMA_TILE_ROWS / 2) * line_cycles
    else:
        each = max(wgmma_step_cycles(piece, architecture), (MMA_TILE_ROWS + piece) * line_cycles)
    if phase.promotes:
        return consumers * pieces * each, pieces * (each + drain_cycles + piece * 3 / 4)
    return consumers * pieces * each, (pieces * each + drain_cycles) * phase.b.sparse


def _section_load(spec: GemmSpec, section: TiledSection) -> tuple[float, ...]:
    tiling = spec.tiling
    moved_bytes = sum(
        item.size_bytes // BLOCK_ROWS * blocks.across
        for blocks in section.blocks
        for item in (*blocks.sources, *blocks.sinks)
    )
    # Consumers that share a tile hide each other's latency, but share the issue slots.
    own_rows = tiling.mma_tiles * MMA_TILE_ROWS / WARPGROUP_THREADS
    all_rows = own_rows * tiling.consumers_per_tile
    return (
        sum(spec.block_count(own) for own in section.blocks if own.sources or own.sinks),
        sum(spec.block_count(own) for own in section.blocks if own.sources),
        len(section.section.tasks(Reach.ROW)) * section.exchanges * tiling.mma_tiles,
        sum(blocks.tile_cols for blocks in section.blocks) * own_rows,
        section.slots_per_row * all_rows,
        moved_bytes * all_rows,
    )


def _launch_load(
    spec: GemmSpec, extent: Extent, grid: Grid, gpu: Gpu
) -> tuple[Wave, Wave, LaunchLoad]:
    tiling, stage, (_, m, n, *_) = spec.tiling, spec.shapes[0], extent
    loaded_rows = tiling.m if extent.grouped_rows else min(tiling.m, m)
    a_bytes, b_bytes = stage.sizes_bytes(loaded_rows, min(tiling.n, n))
    # A team at the edge may be half empty.
    team_a_bytes = a_bytes * min(tiling.cluster_m, ceil_div(m, tiling.m))
    team_b_bytes = b_bytes * min(tiling.cluster_n, ceil_div(n, tiling.n))
    team_a_bytes *= tiling.cluster_n if spec.traits.gathers else 1  # which is not multicast
    k_steps, multicast_groups_per_cluster = grid.k_steps, grid.multicast_groups_per_cluster
    l2_bytes = gpu.architecture.effective_l2_bytes
    l2_lines, l2_columns = (  # how many of A's rows, or of B's columns, it holds
        l2_bytes / (k_steps * side.line_bytes * side.layers) for side in (stage.a, stage.b)
    )
    l2_lines *= extent.overlap
    band_rows = grid.schedule.band_width * tiling.m * tiling.cluster_m
    a_stays = (m if grid.schedule.along_m else min(m, band_rows)) < l2_lines
    a_is_there = extent.rows < l2_lines / 2  # from the kernel before
    tile_result_bytes = min(tiling.m, m) * tiling.n * _RESULT_BYTES
    tile_result_bytes *= extent.elements * _RESULT_BYTES > l2_bytes

    def wave(repeats: int, clusters: int, steps: float, slices_apart: int = 1) -> Wave:
        teams = clusters * multicast_groups_per_cluster
        ctas, a_all, b_all = teams * tiling.cluster, teams * team_a_bytes, teams * team_b_bytes
        down, across = _patch(grid, clusters / slices_apart)
        a_readers = (grid.across if a_stays else across) * extent.overlap
        return Wave(
            *(repeats, steps, ctas / gpu.sm_count, ceil_div(2 * ctas, gpu.sm_count) / ctas),
            *(a_all, across, 0 if a_is_there else a_all / a_readers),
            *(b_all, down, b_all / (grid.down if n < l2_columns else down)),
            ctas * tile_result_bytes / steps,
        )

    if grid.tail_tiles:
        early = wave((grid.tiles - grid.tail_tiles) // grid.room, grid.room, k_steps)
        clusters = min(grid.tail_tiles * grid.slices, grid.room)
        last = wave(1, clusters, _tail_steps(grid), grid.slices)
    else:
        (waves, rest), steps = divmod(grid.units - 1, grid.room), ceil_div(k_steps, grid.slices)
        early, last = wave(waves, grid.room, steps), wave(1, rest + 1, steps)

    summed = grid.schedule.split == "global"
    cta_bytes = spec.sum_bytes * tiling.consumers_per_tile
    launch = LaunchLoad(
        gpu.memory_bytes_per_ns,
        min(m * n / (m + n) / _BALANCED_ROWS, 1),
        a_bytes * (1 + _UNFOLDING_LOSS * spec.traits.unfolds / tiling.cluster_n) + b_bytes,
        spec.received_bytes(multicast_groups_per_cluster),
        (grid.slices - 1).bit_length() if grid.tail_tiles else 0,
        cta_bytes,
        (grid.units if summed else grid.meetings) * tiling.cluster * cta_bytes,
        extent.elements * summed,
    )
    return early, last, launch


def _patch(grid: Grid, clusters: float) -> tuple[float, float]:
    """How far down and across one matrix so many clusters reach."""
    length, breadth = grid.band
    along = min(length, max(clusters / min(grid.schedule.band_width, breadth), 1))
    sideways = min(breadth, max(clusters / along, 1))
    return (along, sideways) if grid.schedule.along_m else (sideways, along)


def _tail_steps(grid: Grid) -> float:
    share = grid.k_steps / (grid.slices + grid.lead)
    if not grid.lead:
        return ceil_div(grid.tail_tiles * grid.slices, grid.room) * math.ceil(share)
    ends = ceil_div(grid.tail_tiles, grid.room - grid.tail_tiles)
    return max(share * (grid.lead + 1), (share + LEAVING_STEPS) * ends - LEAVING_STEPS)
