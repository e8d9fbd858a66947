"""Pick a Hopper kernel for a problem, with no tuning run."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from epifuse.plan.addressing import MAP_BATCH_AXES, Access, access_of
from epifuse.plan.blocks import blocks_of
from epifuse.plan.boxes import Phase, cover
from epifuse.plan.config import Config
from epifuse.plan.cost import estimate_cycles
from epifuse.plan.hardware import Gpu
from epifuse.plan.kernel import Demand, GemmSpec, Staging, TiledSection
from epifuse.plan.layout import ceil_div, round_up
from epifuse.plan.partition import Graph, Reach, partition
from epifuse.plan.problem import Problem
from epifuse.plan.sections import Epilogue
from epifuse.plan.shared import SHARED_LIMIT_BYTES, SharedLayout
from epifuse.plan.tiling import CLUSTER_SIZES, MAX_TILE_N, Tiling, is_k_major
from epifuse.program.analysis import approximated_nodes

# Few enough that a model compiles only a handful, and spread so that one fills the last wave.
TILINGS = (
    Tiling(128, 192, True, 2, 1),
    Tiling(128, 192, True, 1, 2),
    Tiling(128, 176, True, 2, 1),
    Tiling(128, 160, True, 2, 1),
    Tiling(128, 128, True, 1, 2),
    Tiling(128, 224, False, 2, 1),
    Tiling(128, 128, False),
    Tiling(128, 96, False, 1, 2),
    Tiling(128, 64, False, 1, 2),
    Tiling(64, 128, False),
    Tiling(64, 64, False),
    Tiling(64, 32, False),
)
# For units, such as heads of 128 or 256 columns, that leave the wide tiles above half empty.
WIDE_UNIT_TILINGS = (
    Tiling(192, 128, True, 1, 2),
    Tiling(128, 256, False, 2, 1),
    Tiling(64, 256, True, 2, 1),
    Tiling(64, 256, False),
)
MAX_SECTIONS = 8
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_USEFUL_STAGES = 6
# In order of preference, each with the fewest stages that it is worth. A block costs some 350
# cycles whatever its width, which matters more than a fifth stage.
_STAGINGS = (
    *((Staging(cols, 2, 1), stages) for stages in (4, 3, 2) for cols in (64, 32)),
    (Staging(16, 2, 1), 2),
    (Staging(16, 1, 1), 2),
)


def plan_gemm(problem: Problem, config: Config, gpu: Gpu) -> GemmSpec:
    return min(candidates(problem, config), key=lambda spec: estimate_cycles(spec, problem, gpu))


def candidates(problem: Problem, config: Config) -> list[GemmSpec]:
    """The kernels that fuse as much as any can."""
    return _candidates(*_without_sizes(problem), config)


def _without_sizes(problem: Problem) -> tuple[Graph, tuple[Access, ...], Demand]:
    batch = problem.batch
    written = {store.view for store in problem.stores}
    accesses = tuple(
        access_of(view, batch, index in written) for index, view in enumerate(problem.views)
    )
    operands = [(access_of(a, batch), access_of(b, batch)) for a, b in problem.products]
    phases: dict[object, Phase] = {}
    for source, (a, b) in enumerate(operands):
        key = problem.products[source].a, b.order
        phase = phases.get(key, Phase((), is_k_major(a), is_k_major(b)))
        phases[key] = phase._replace(sources=(*phase.sources, source))
    widths = tuple(b.rows for _, b in problem.products)
    graph = Graph(problem.nodes, problem.stores, widths, len(batch), len(accesses))
    masks = tuple((a.batch_mask, b.batch_mask) for a, b in operands)
    dtype, axes = problem.products[0].a.dtype, min(len(batch), MAP_BATCH_AXES)
    return graph, accesses, Demand(dtype, tuple(phases.values()), masks, axes)


@functools.lru_cache(maxsize=1024)
def _candidates(
    graph: Graph, accesses: tuple[Access, ...], demand: Demand, config: Config
) -> list[GemmSpec]:
    for epilogue in _epilogues(graph, accesses):
        if len(epilogue.sections) <= MAX_SECTIONS:
            tilings = allowed_tilings(config, _tilings_for(epilogue))
            if specs := fitted(demand, epilogue, tilings, config.stages):
                return specs
    raise ValueError(
        f"{config} is impossible with these operands: its stages need more than the "
        f"{SHARED_LIMIT_BYTES:,} bytes of shared memory that a CTA has, or its accumulators more "
        "than its registers. Use a smaller tile or fewer stages."
    )


def _epilogues(graph: Graph, accesses: tuple[Access, ...]) -> Iterator[Epilogue]:
    """From the one that fuses the most to the one that only stores the products."""
    approximated = approximated_nodes(graph.nodes, tuple(store.node for store in graph.stores))
    reason = "the columns that it combines, or its buffers, do not fit in a tile"
    everything = {index: reason for index, node in enumerate(graph.nodes) if node.op == "acc"}
    for whole_rows, seeds in ((True, {}), (False, {}), (False, everything)):
        made = partition(graph, whole_rows, seeds)
        yield Epilogue(
            made, accesses + (Access(),) * len(made.spills), graph.row_axis, approximated
        )


def _tilings_for(epilogue: Epilogue) -> list[Tiling]:
    sections = epilogue.sections
    wide_units = any(each.width >= 64 * own.units > 64 for own in sections for each in own.passes)
    tilings = [*TILINGS, *(WIDE_UNIT_TILINGS if wide_units else ())]
    for section in (section for section in sections if section.tasks(Reach.ROW)):
        reads = {
            index
            for each in section.passes
            for index in each.nodes
            if epilogue.nodes[index].op == "acc"
        }
        # Reads that overlap share columns, so try both ends of what the row may take.
        for width in {
            max(each.width for each in section.passes),
            sum(epilogue.nodes[i].width for i in reads),
        }:
            # Spreading a row thinly is worth it only to spare its elements a trip through memory.
            feeds_back = any(each.spread and each.run for each in section.passes[1:])
            for across, granule in itertools.product(
                CLUSTER_SIZES if feeds_back else (1, 2), (16, 64)
            ):
                cols = round_up(ceil_div(width, across), granule)
                if cols <= MAX_TILE_N and (across == 1 or cols >= 64):
                    shapes = ((128, True), (128, False), (64, True), (64, False))
                    tilings += [
                        Tiling(rows, cols, pingpong, 1, across) for rows, pingpong in shapes
                    ]
    return tilings


def allowed_tilings(config: Config, usual: Sequence[Tiling] = TILINGS) -> list[Tiling]:
    """The usual tilings, with whatever the caller has fixed. Raises if that leaves none."""
    if config.stages == 1:
        raise ValueError(f"{config} is impossible: the ring needs at least 2 stages.")
    tilings = list(usual)
    if config.tile:
        clusters = dict.fromkeys([*_CLUSTERS, *(tiling[3:] for tiling in usual)])
        modes = itertools.product((False, True), clusters)
        tilings = [Tiling(*config.tile, pingpong, *cluster) for pingpong, cluster in modes]
    if config.consumers:
        tilings = [tiling._replace(pingpong=config.consumers == "pingpong") for tiling in tilings]
    if config.cluster:
        down, across = config.cluster
        tilings = [tiling._replace(cluster_m=down, cluster_n=across) for tiling in tilings]
    sound = [tiling for tiling in dict.fromkeys(tilings) if tiling.flaw() is None]
    if not sound:
        raise ValueError(f"{config} is impossible: {tilings[0].flaw()}.")
    return sound


def fitted(
    demand: Demand, epilogue: Epilogue, tilings: Sequence[Tiling], stages: int | None = None
) -> list[GemmSpec]:
    """A kernel for each tiling that has room. Those that would spill are a last resort."""
    specs = [spec for tiling in tilings if (spec := _fit(demand, epilogue, tiling, stages))]
    return [spec for spec in specs if not _spills(spec)] or sorted(specs, key=_excess_registers)[:1]


def _excess_registers(spec: GemmSpec) -> int:
    return spec.registers - spec.tiling.register_limit


def _spills(spec: GemmSpec) -> bool:
    return _excess_registers(spec) > 0


def _fit(demand: Demand, epilogue: Epilogue, tiling: Tiling, stages: int | None) -> GemmSpec | None:
    """Share out shared memory: the operands' stages first, then the epilogue's buffers."""
    if not tiling.has_room_for(len(demand.phases)):
        return None
    covers = []
    for section in epilogue.sections:
        found = cover(epilogue, section, demand.phases, tiling)
        whole_rows = bool(section.tasks(Reach.ROW))
        if found is None or (
            whole_rows and found.tiles > (tiling.cluster_n if tiling.cluster_m == 1 else 1)
        ):
            return None
        covers.append((section, found))

    @functools.cache
    def tiled(cols: int) -> tuple[TiledSection, ...]:
        return tuple(
            TiledSection(epilogue, *pair, blocks_of(epilogue, *pair, cols)) for pair in covers
        )

    for staging, fewest_stages in _STAGINGS:
        for count in [stages] if stages else range(_USEFUL_STAGES, fewest_stages - 1, -1):
            spec = GemmSpec(demand, tiling, count, staging, tiled(staging.block_cols))
            if (staging.block_cols == 16 or not _spills(spec)) and SharedLayout(spec).fits:
                return _with_spare_buffers(spec)
    return None


def _with_spare_buffers(spec: GemmSpec) -> GemmSpec:
    for loads, stores in ((2, 2), (3, 2), (4, 2), (4, 4), (8, 4)):
        roomier = replace(spec, staging=Staging(spec.staging.block_cols, loads, stores))
        if SharedLayout(roomier).fits:
            spec = roomier
    return spec
