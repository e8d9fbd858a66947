"""How long a kernel will take, well enough to rank tilings.

`tools/fit_cost_model.py` fits the rates to sustained timings, and scores the picks on each card.
They are fitted to `tools/timings/h100.json`: a poor tile costs more there than on an H200, and the
same rates pick as well on both.
"""

import statistics
from typing import NamedTuple

from epifuse.plan.grid import Grid
from epifuse.plan.hardware import Gpu
from epifuse.plan.kernel import GemmSpec, TiledSection
from epifuse.plan.layout import ceil_div
from epifuse.plan.partition import Reach
from epifuse.plan.problem import Problem
from epifuse.plan.tiling import BLOCK_ROWS, SLAB_ROWS, WARPGROUP_THREADS, tile_bytes

_L2_BYTES = 25 * 2**20  # each half of the cache keeps its own copy of a line
_OVERLAP = 16  # the norm that joins a step's limits: two that are close also hinder each other
_PRODUCTS_PER_CYCLE = 32  # of the tensor cores: elements of the tile, over one step along K


class Rates(NamedTuple):
    """In cycles, unless the name says otherwise."""

    launch: float = 3660
    cluster_launch: float = 377
    load_bytes_per_cycle: float = 69.4  # into one SM
    l2_bytes_per_cycle: float = 3680  # out of L2, to all the SMs
    memory_bytes_per_cycle: float = 2190
    coalescing: float = 0.237  # a line that r clusters read at once costs L2 r^-this for each
    load_latency: float = 1110
    cluster_latency: float = 603
    power_share: float = 0.0923  # the part of idle SMs' time that returns as a higher clock
    per_l2_byte: float = 8.35e-06  # the power that moving operands takes from the tensor cores
    per_element: float = 0.615
    per_issue_slot: float = 1.27
    per_element_byte: float = 4.79
    per_block: float = 170
    epilogue_leak: float = 0.27  # the part of a ping-pong epilogue that the main loop still feels


RATES = Rates()


def estimate_cycles(spec: GemmSpec, problem: Problem, gpu: Gpu, rates: Rates = RATES) -> float:
    tiling = spec.tiling
    grid = Grid.of(problem, spec)
    resident = gpu.resident_clusters(tiling.cluster)
    waves = ceil_div(grid.tiles, resident)
    busy = grid.tiles / (waves * resident)
    main_loop = grid.k_steps * _step_cycles(spec, problem, grid, min(grid.tiles, resident), rates)
    epilogue = statistics.fmean(
        [_epilogue_cycles(spec, section, rates) for section in spec.sections],
        [section.cover.tiles for section in spec.sections],
    )
    if tiling.pingpong:
        period = max(main_loop + rates.epilogue_leak * epilogue, (main_loop + epilogue) / 2)
    else:
        period = main_loop + epilogue
    work = (waves - 1) * period + main_loop + epilogue
    launch = rates.launch + rates.cluster_launch * (tiling.cluster > 1)
    return launch + work * (1 - rates.power_share * (1 - busy))


def _step_cycles(
    spec: GemmSpec, problem: Problem, grid: Grid, clusters: int, rates: Rates
) -> float:
    """One stage of the ring: the slowest of the parts that work on it at once."""
    tiling, phase = spec.tiling, spec.demand.phases[0]
    n, k = sum(b.rows for _, b in problem.products), max(b.cols for _, b in problem.products)
    a_bytes = tile_bytes(phase.a_k_major, min(tiling.m, problem.m))
    b_bytes = tile_bytes(phase.b_k_major, min(tiling.n, n))
    # The clusters in flight cover a patch of the grid. Those in one of its rows read the same A.
    across = min(grid.across, clusters / grid.band_height)
    down = min(grid.down, clusters / across)
    a_once, b_once = a_bytes * tiling.cluster_m, b_bytes * tiling.cluster_n
    l2_bytes = clusters * (a_once / across**rates.coalescing + b_once / down**rates.coalescing)
    fits_l2 = (problem.m + n) * k * spec.demand.dtype.itemsize < _L2_BYTES
    memory_bytes = 0 if fits_l2 else clusters * (a_once / across + b_once / down)
    limits = (
        tiling.m * tiling.n / _PRODUCTS_PER_CYCLE,
        (a_bytes + b_bytes) / rates.load_bytes_per_cycle,
        l2_bytes / rates.l2_bytes_per_cycle,
        memory_bytes / rates.memory_bytes_per_cycle,
        (rates.load_latency + rates.cluster_latency * (tiling.cluster > 1)) / (spec.stages - 1),
    )
    slowest = sum(limit**_OVERLAP for limit in limits) ** (1 / _OVERLAP)
    return float(slowest + rates.per_l2_byte * l2_bytes)


def _epilogue_cycles(spec: GemmSpec, section: TiledSection, rates: Rates) -> float:
    tiling = spec.tiling
    cols = sum(blocks.tile_cols for blocks in section.blocks)
    moved_bytes = sum(
        item.size_bytes // BLOCK_ROWS * blocks.across
        for blocks in section.blocks
        for item in (*blocks.sources, *blocks.sinks)
    )
    exchanges = (
        len(section.section.tasks(Reach.ROW)) * section.exchanges * tiling.consumer_rows / SLAB_ROWS
    )
    # Consumers that share a tile hide each other's latency, but share the issue slots.
    return (
        rates.per_block
        * sum(
            spec.block_count(blocks) for blocks in section.blocks if blocks.sources or blocks.sinks
        )
        + rates.load_latency * exchanges
        + rates.per_element * cols * tiling.consumer_rows / WARPGROUP_THREADS
        + (rates.per_issue_slot * section.slots_per_row + rates.per_element_byte * moved_bytes)
        * tiling.m
        / WARPGROUP_THREADS
    )
