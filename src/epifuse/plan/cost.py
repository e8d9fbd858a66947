"""How long a launch will take, well enough to rank them.

`tools/fit_cost_model.py` fits the rates to the sustained timings in `tools/timings/`, and scores
the picks on each card. `estimate_cycles` is plain arithmetic, so that it takes arrays too.
"""

import math
import statistics
from typing import Any, NamedTuple

from epifuse.plan.grid import LEAVING_STEPS, Grid
from epifuse.plan.hardware import Gpu
from epifuse.plan.kernel import GemmSpec, TiledSection
from epifuse.plan.layout import ceil_div
from epifuse.plan.partition import Reach
from epifuse.plan.problem import Extent
from epifuse.plan.tiling import BLOCK_ROWS, LINE_BYTES, SLAB_ROWS, WARPGROUP_THREADS, tile_bytes

_L2_BYTES = 25 * 2**20  # each half of the cache keeps its own copy of a line
_BALANCED_ROWS = 256
_ENERGY_WEIGHT = (
    0.03  # where memory decides the time, prefer the kernel that multiplies less padding
)


class Rates(NamedTuple):
    """In cycles, unless the name says otherwise."""

    launch: float = 4040
    overlap_norm: float = 14.3
    feed_norm: float = 6.17
    step_floor: float = 189
    load_bytes_per_cycle: float = 81.3  # into one SM
    l2_bytes_per_cycle: float = 6030  # out of L2, to all the SMs
    coalescing: float = 0.139  # a line that r clusters read at once costs L2 r^-this for each
    memory_cycles_per_ns: float = 1.88
    clock_droop: float = 0.169  # under the tensor cores' full load
    per_pair_byte: float = 0.00201  # two neighbouring SMs share one queue of requests
    per_pair_miss_byte: float = 0.0172
    followers: float = 0.647  # of r clusters that read a line at once, r^this wait for memory
    load_latency: float = 1680
    memory_latency: float = 75.3
    per_l2_byte: float = 2.32e-07  # the power that moving operands takes from the tensor cores
    per_memory_byte: float = 1.85e-05
    per_element: float = 0.522
    per_issue_slot: float = 0.69
    per_element_byte: float = 3.84
    per_block: float = 138
    per_loaded_block: float = 177
    epilogue_leak: float = 0.107  # the part of a ping-pong epilogue that the main loop still feels
    load_leak: float = 0.565  # the part of a cooperative one for which loading stops
    per_patch: float = 223
    cluster_join: float = 1110
    per_cluster_byte: float = 0.0556
    meeting: float = 1230
    per_meeting_byte: float = 0.0327
    per_partial_byte: float = 0.000363
    second_kernel: float = 1960
    per_summed_element: float = 0.00199


RATES = Rates()


class Wave(NamedTuple):
    """Units that run side by side. The bytes are those of one step."""

    repeats: float
    steps: float
    idle_share: float  # of the SMs
    a_bytes: float  # that all the clusters ask of L2
    a_readers: float  # of one line at once
    a_memory_bytes: float
    b_bytes: float
    b_readers: float
    b_memory_bytes: float
    written_bytes: float
    pair_share: float  # the most of those that one pair of SMs asks for


class Load(NamedTuple):
    """What a launch asks of the GPU."""

    early: Wave
    last: Wave
    memory_bytes_per_ns: float
    intensity: float  # from 0 where memory bounds the product, to 1 where the tensor cores do
    tensor_cycles: float  # of one step
    stage_bytes: float
    stages: float
    pingpong: float
    blocks: float  # of one tile's epilogue, as are the next six
    loaded_blocks: float
    exchanges: float
    elements: float
    issue_slots: float
    element_bytes: float
    patches: float  # that it transposes
    cluster_bytes: float  # of sums that one CTA receives
    meetings: float  # that the last unit goes to
    meeting_bytes: float
    partial_bytes: float  # that all the CTAs write to global memory
    summed_elements: float  # by a second kernel


def estimate_cycles(load: Load, rates: Rates = RATES) -> Any:
    # Consumers that share a tile hide each other's latency, but share the issue slots.
    epilogue = (
        rates.per_block * load.blocks
        + rates.per_loaded_block * load.loaded_blocks
        + rates.load_latency * load.exchanges
        + rates.per_element * load.elements
        + rates.per_issue_slot * load.issue_slots
        + rates.per_element_byte * load.element_bytes
        + rates.per_patch * load.patches
        + rates.cluster_join * (load.cluster_bytes > 0)
        + rates.per_cluster_byte * load.cluster_bytes
    )
    compute, feed = _main_loop_cycles(load, load.early, rates)
    cooperative = 1 - load.pingpong
    period = _slowest(
        rates.overlap_norm,
        compute + cooperative * epilogue + load.pingpong * rates.epilogue_leak * epilogue,
        feed + epilogue * cooperative * rates.load_leak,
        (compute + epilogue) / 2,
    )
    return (
        rates.launch
        + load.early.repeats * period
        + _slowest(rates.overlap_norm, *_main_loop_cycles(load, load.last, rates))
        + epilogue
        + load.meetings * (rates.meeting + rates.per_meeting_byte * load.meeting_bytes)
        + rates.per_partial_byte * load.partial_bytes
        + rates.second_kernel * (load.summed_elements > 0)
        + rates.per_summed_element * load.summed_elements
    )


def _slowest(norm: float, *limits: Any) -> Any:
    """Two limits that are close also hinder each other, the more so under a low norm."""
    return sum(limit**norm for limit in limits) ** (1 / norm)


def _main_loop_cycles(load: Load, wave: Wave, rates: Rates) -> tuple[Any, Any]:
    """What one unit would take if only its products, or only its loads, held it up."""
    l2_bytes = (
        wave.a_bytes / wave.a_readers**rates.coalescing
        + wave.b_bytes / wave.b_readers**rates.coalescing
    )
    memory_bytes = wave.a_memory_bytes + wave.b_memory_bytes + wave.written_bytes
    missed_bytes = (
        wave.a_memory_bytes * wave.a_readers**rates.followers
        + wave.b_memory_bytes * wave.b_readers**rates.followers
    )
    compute = (
        _slowest(rates.overlap_norm, load.tensor_cycles, rates.step_floor)
        + rates.per_l2_byte * l2_bytes
        + rates.per_memory_byte * memory_bytes
    )
    latency = rates.load_latency + rates.memory_latency * missed_bytes / (
        wave.a_bytes + wave.b_bytes
    )
    clock = 1 / (1 + rates.clock_droop * load.intensity)
    queued = rates.per_pair_byte * (wave.a_bytes + wave.b_bytes)
    queued += rates.per_pair_miss_byte * missed_bytes * clock
    feed = _slowest(
        rates.feed_norm,
        load.stage_bytes / rates.load_bytes_per_cycle,
        l2_bytes / rates.l2_bytes_per_cycle,
        memory_bytes / load.memory_bytes_per_ns * rates.memory_cycles_per_ns * clock,
        queued * wave.pair_share,
        latency / (load.stages - 1),
    )
    drag = _ENERGY_WEIGHT * load.tensor_cycles * (1 - wave.idle_share)
    return wave.steps * compute, wave.steps * (feed + drag)


def load_of(extent: Extent, spec: GemmSpec, grid: Grid, gpu: Gpu) -> Load:
    tiling, split, phase = spec.tiling, spec.schedule.split, spec.demand.phases[0]
    n = extent.n
    a_bytes = tile_bytes(phase.a_k_major, min(tiling.m, extent.m))
    b_bytes = tile_bytes(phase.b_k_major, min(tiling.n, n))
    slice_steps = ceil_div(grid.k_steps, grid.slices)

    def wave(count: int, clusters: int, steps: float, slices_apart: int = 1) -> Wave:
        teams = clusters * grid.teams_per_cluster
        down, across = _patch(grid, clusters / slices_apart)
        # Teams at the edge may be half empty.
        a_all = teams * a_bytes * min(tiling.cluster_m, ceil_div(extent.m, tiling.m))
        b_all = teams * b_bytes * min(tiling.cluster_n, ceil_div(n, tiling.n))
        # An operand that fits in L2 is read from memory once, and a small A is there already.
        a_cached, b_cached = (
            rows * grid.k_steps * LINE_BYTES < _L2_BYTES for rows in (extent.m, n)
        )
        from_a = a_all / (grid.across if a_cached else across)
        from_b = b_all / (grid.down if b_cached else down)
        is_small = extent.rows * grid.k_steps * LINE_BYTES < _L2_BYTES / 2
        ctas = teams * tiling.cluster
        idle_share, pair_share = 1 - ctas / gpu.sm_count, ceil_div(2 * ctas, gpu.sm_count) / ctas
        written = (
            ctas
            * min(tiling.m, extent.m)
            * tiling.n
            * 2
            / steps
            * (2 * extent.elements > _L2_BYTES)
        )
        a, b = (a_all, across, 0 if is_small else from_a), (b_all, down, from_b)
        return Wave(count, steps, idle_share, *a, *b, written, pair_share)

    if grid.tail_tiles:
        early = wave((grid.tiles - grid.tail_tiles) // grid.room, grid.room, grid.k_steps)
        units = grid.tail_tiles * grid.slices
        last = wave(1, min(units, grid.room), _tail_steps(grid), grid.slices)
    else:
        waves, rest = divmod(grid.units - 1, grid.room)
        early, last = wave(waves, grid.room, slice_steps), wave(1, rest + 1, slice_steps)

    # wgmma waits for shared memory unless the right side is wide.
    slabs, cols = tiling.wgmma_shape
    sums = grid.slices > 1 and split == "global"
    consumer_bytes = spec.sum_bytes * tiling.consumers_per_tile
    received = ceil_div(tiling.consumers, grid.slices) * (grid.teams_per_cluster - 1)
    return Load(
        early,
        last,
        gpu.memory_bytes_per_ns,
        min(extent.m * n / (extent.m + n) / _BALANCED_ROWS, 1),
        tiling.consumers_per_tile * slabs * max(2 * cols, SLAB_ROWS + cols),
        a_bytes + b_bytes,
        spec.stages,
        tiling.pingpong and spec.schedule.scheduler != "per_tile",
        *_epilogue_load(spec),
        slabs * ceil_div(cols, 32) * tiling.swapped,
        received * spec.sum_bytes,
        math.ceil(math.log2(grid.slices)) if grid.tail_tiles else 0,
        consumer_bytes,
        (grid.units if sums else grid.meetings) * tiling.cluster * consumer_bytes,
        extent.elements * sums,
    )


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


def _epilogue_load(spec: GemmSpec) -> list[float]:
    loads = [_section_load(spec, section) for section in spec.sections]
    weights = [section.cover.tiles for section in spec.sections]
    return [statistics.fmean(values, weights) for values in zip(*loads, strict=True)]


def _section_load(spec: GemmSpec, section: TiledSection) -> tuple[float, ...]:
    tiling = spec.tiling
    moved_bytes = sum(
        item.size_bytes // BLOCK_ROWS * blocks.across
        for blocks in section.blocks
        for item in (*blocks.sources, *blocks.sinks)
    )
    own_rows = tiling.slabs * SLAB_ROWS / WARPGROUP_THREADS
    all_rows = own_rows * tiling.consumers_per_tile
    return (
        sum(spec.block_count(own) for own in section.blocks if own.sources or own.sinks),
        sum(spec.block_count(own) for own in section.blocks if own.sources),
        len(section.section.tasks(Reach.ROW)) * section.exchanges * tiling.slabs,
        sum(blocks.tile_cols for blocks in section.blocks) * own_rows,
        section.slots_per_row * all_rows,
        moved_bytes * all_rows,
    )
