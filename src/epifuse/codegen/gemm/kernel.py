"""The text of a fused Hopper kernel."""

import ctypes
import functools

from epifuse.codegen.cuda_text import aliases, braced, named, paragraphs, template
from epifuse.codegen.epilogue.struct import epilogue_structs
from epifuse.codegen.gemm.mainloop import loop_headers, main_loop_structs
from epifuse.codegen.gemm.producer import producer_struct
from epifuse.codegen.gemm.wgmma import mma_struct
from epifuse.codegen.groups import table_type, table_value
from epifuse.codegen.kernel_source import KernelSource, Need, ParamsStruct, entry_head, preamble
from epifuse.codegen.quant_types import tables
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.tile.grid import Grid


@functools.lru_cache(maxsize=1024)
def generate_gemm(spec: GemmSpec) -> KernelSource:
    tiling, traits, shared = spec.tiling, spec.traits, SharedLayout(spec)
    params = grid_params(spec)
    consumers = "pingpong" if tiling.pingpong else "cooperative"
    name = f"epifuse_{'swapped_' * tiling.swapped}{consumers}_{tiling.m}x{tiling.n}"
    name += "_grouped" * bool(traits.groups) + "_convolution" * traits.unfolds
    if ranks := spec.schedule.ranks:
        name += f"_{'two' if ranks.two_shot else 'one'}_shot"
    headers = loop_headers(spec) + ['#include "sm90/producer_gather.cuh"'] * traits.gathers
    headers += ['#include "gemm/allreduce.cuh"'] * bool(ranks)
    by_wgmma = (pair for pair in enumerate(traits.phases) if not spec.reorders(pair[0]))
    definitions = [
        producer_struct(spec, params),
        *main_loop_structs(spec, shared, params),
        *epilogue_structs(spec, shared, params),
        entry(spec, shared, params, name),
    ]
    (text,) = paragraphs(
        [*preamble("sm90/kernel.cuh", traits.batch_invariant), *headers],
        tables(feed.element for phase in traits.phases for feed in (phase.a, phase.b)),
        *([mma_struct(f"Mma{index}", tiling, phase)] for index, phase in by_wgmma),
        _types(spec, shared),
        [params.declaration()],
        *([definition] for definition in definitions),
    )
    return kernel_source(spec, name, text, params, shared.total_bytes)


def grid_params(spec: GemmSpec) -> ParamsStruct:
    params = ParamsStruct(spec.traits.batch_axes)
    words = Grid.word_count(spec.traits.batch_axes, len(spec.traits.phases))
    params.schedule("grid", "Grid", ctypes.c_uint32, words)
    return params


def kernel_source(
    spec: GemmSpec, name: str, text: str, params: ParamsStruct, shared_bytes: int
) -> KernelSource:
    tiling = spec.tiling
    clustered = tiling.cluster > 1 or spec.schedule.split == "cluster"
    launch = tiling.threads, shared_bytes, tiling.cluster * clustered
    persistent = spec.schedule.scheduler != "per_tile"
    architecture = spec.traits.architecture
    target, early = architecture.nvrtc_target, architecture.has_dependent_launch
    return KernelSource(name, target, text + "\n", params, *launch, persistent, starts_early=early)


def _types(spec: GemmSpec, shared: SharedLayout) -> list[str]:
    ring = named("Stages", spec.stages), spec.stage_bytes, shared.pipeline_barriers
    types = grid_types(spec) | {"Pipeline": template("StagePipeline", "Tile", *ring)}
    if table := spec.traits.groups:
        granule = spec.shapes[0].step if table.along_k else spec.tiling.m * spec.tiling.cluster_m
        types = {"Groups": table_type(table, granule, shared.groups)} | types
    return aliases(types | accumulator_types(spec))


def grid_types(spec: GemmSpec) -> dict[str, str]:
    tiling, traits, schedule = spec.tiling, spec.traits, spec.schedule
    tile = (
        *(tiling.m, tiling.n),
        *(named("Consumers", tiling.consumers), named("Pingpong", tiling.pingpong), "Team"),
        *(named("BatchAxes", traits.batch_axes), named("Phases", len(traits.phases))),
        *[named("ByColumns", tiling.by_columns)] * bool(tiling.by_columns or traits.groups),
        *["Groups"] * bool(traits.groups),
        *[named("GatherWarps", spec.gather_warps)] * traits.gathers,
    )
    raster = template(
        "Raster", named("AlongM", schedule.along_m), named("Width", schedule.band_width)
    )
    splits = named("Splits", schedule.split == "cluster")
    return {
        "Team": template("TeamShape", *tiling.team, splits),
        "Tile": template("TileShape", *tile),
        "Grid": template("TileGrid", "Tile", raster, f"Split::{str(schedule.split).upper()}"),
    }


def accumulator_types(spec: GemmSpec) -> dict[str, str]:
    return {
        "Accumulator": template("WgmmaAccumulator", spec.tiling.mma_tiles, spec.tiling.n),
        "Accumulators": template("Array", "Accumulator", len(spec.traits.phases)),
    }


def _counters(params: ParamsStruct) -> str:
    """The first is the scheduler's, and the meetings' follow."""
    return params.add("counters", "u32*", ctypes.c_uint64, Need.SCHEDULE)


def _scheduler(spec: GemmSpec, shared: SharedLayout, params: ParamsStruct) -> str:
    if spec.schedule.host:
        host = f"Role::{spec.schedule.host.upper()}"
        kind = template("DynamicScheduler", "Grid", host, shared.mailbox)
        return f"{kind} scheduler{{params.grid, {_counters(params)}}};"
    persistent = named("Persistent", spec.schedule.scheduler == "static")
    return f"{template('StaticScheduler', 'Grid', persistent)} scheduler{{params.grid}};"


def _join(spec: GemmSpec, shared: SharedLayout, params: ParamsStruct) -> str:
    if spec.schedule.split == "stream":
        partials = params.add("partials", "float4*", ctypes.c_uint64, Need.SCHEDULE)
        return f"StreamK<Tile> join{{params.grid.slices, {partials}, {_counters(params)} + 1}};"
    local = "NoSplitK"
    if spec.schedule.split == "cluster":
        local = template("ClusterSplitK", "Tile", shared.join_barriers)
    if (ranks := spec.schedule.ranks) is None:
        return f"{local} join;"
    peers = params.schedule("peers", f"Peers<{ranks.size}>", ctypes.c_uint64, ranks.size + 3)
    transposed = named("Transposed", spec.tiling.swapped and not spec.tiling.by_columns)
    options = named("Ranks", ranks.size), named("TwoShot", ranks.two_shot), transposed
    return f"{template('AllReduce', 'Tile', local, *options)} join{{{peers}}};"


def entry(spec: GemmSpec, shared: SharedLayout, params: ParamsStruct, name: str) -> str:
    tiling = spec.tiling
    # An SM's only consumer can have all the registers it needs from the start.
    trades = tiling.consumers * spec.resident > 1
    registers = named("ConsumerRegisters", spec.register_limit * trades)
    sharing = named("Resident", spec.resident), named("Limited", spec.schedule.limited)
    turns = template("PingPongBarrier", shared.pingpong_barriers)
    parts = "Tile", "Pipeline", turns, "Loader", "MainLoop", "Epilogue"
    run = template("run_gemm", *parts, registers, *sharing)
    groups = f",\n    {table_value(table, params)}" if (table := spec.traits.groups) else ""
    return braced(
        entry_head(name, tiling.threads, spec.resident),
        [
            _scheduler(spec, shared, params),
            _join(spec, shared, params),
            f"{run}(\n    params, scheduler, join{groups});",
        ],
    )
