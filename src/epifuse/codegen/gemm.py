"""The text of a fused Hopper kernel."""

import ctypes
import functools

from epifuse.codegen.epilogue import epilogue_structs
from epifuse.codegen.products import loader_struct, main_loop_struct
from epifuse.codegen.source import KernelSource, ParamsStruct
from epifuse.codegen.text import aliases, braced, paragraphs, template
from epifuse.codegen.wgmma import mma_struct
from epifuse.plan.grid import Grid
from epifuse.plan.kernel import GemmSpec
from epifuse.plan.shared import SharedLayout


@functools.lru_cache(maxsize=1024)
def generate_gemm(spec: GemmSpec) -> KernelSource:
    tiling, demand, shared = spec.tiling, spec.demand, SharedLayout(spec)
    params = ParamsStruct(demand.batch_axes)
    params.schedule("grid", "BandedGrid<Tile>", ctypes.c_uint32, Grid.word_count(demand.batch_axes))
    structs = [
        loader_struct(spec, params),
        main_loop_struct(spec, params),
        *epilogue_structs(spec, shared, params),
    ]
    name = f"epifuse_{'pingpong' if tiling.pingpong else 'cooperative'}_{tiling.m}x{tiling.n}"
    (text,) = paragraphs(
        ['#include "gemm.cuh"'],
        *(
            [mma_struct(f"Mma{index}", demand.dtype, tiling.n, phase)]
            for index, phase in enumerate(demand.phases)
        ),
        _types(spec, shared),
        [params.declaration()],
        *([struct] for struct in structs),
        [_entry(spec, shared, name)],
    )
    launch = tiling.threads, shared.total_bytes, tiling.cluster
    return KernelSource(
        name, "sm_90a", text + "\n", params, *launch, persistent=True, starts_early=True
    )


def _types(spec: GemmSpec, shared: SharedLayout) -> list[str]:
    tiling = spec.tiling
    tile = template(
        "TileShape",
        tiling.m,
        tiling.n,
        f"/*Consumers=*/{tiling.consumers}",
        f"/*Pingpong=*/{str(tiling.pingpong).lower()}",
        f"/*Cluster=*/{tiling.cluster_m}, {tiling.cluster_n}",
        f"/*BatchAxes=*/{spec.demand.batch_axes}",
    )
    ring = template(
        "StageRing", "Tile", f"/*Stages=*/{spec.stages}", spec.stage_bytes, shared.ring_barriers
    )
    accumulators = template("Array", "Accumulator", len(spec.demand.phases))
    return aliases(
        {
            "Tile": tile,
            "Ring": ring,
            "Accumulator": "WgmmaAccumulator<Tile>",
            "Accumulators": accumulators,
        }
    )


def _entry(spec: GemmSpec, shared: SharedLayout, name: str) -> str:
    tiling = spec.tiling
    cluster = f" __cluster_dims__({tiling.cluster}, 1, 1)" if tiling.cluster > 1 else ""
    # With one consumer, every thread can have all the registers it needs from the start.
    registers = f"/*ConsumerRegisters=*/{tiling.register_limit if tiling.consumers > 1 else 0}"
    turns = template("Turns", shared.turn_barriers)
    return braced(
        f'extern "C" __global__ __launch_bounds__({tiling.threads}, 1){cluster}\n'
        f"void {name}(const __grid_constant__ Params params)",
        [
            template("run_gemm", "Tile", "Ring", turns, "MainLoop", "Epilogue", registers) + "(",
            "    params, StaticPersistentScheduler<Tile>{params.grid}, Loader{params});",
        ],
    )
