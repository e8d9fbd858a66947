"""The text of a fused Hopper kernel."""

import ctypes
import functools

from epifuse.codegen.epilogue import EpilogueWriter
from epifuse.codegen.source import KernelSource, Param, ParamsStruct, map_param
from epifuse.codegen.text import braced, paragraphs, template
from epifuse.codegen.wgmma import mma_struct
from epifuse.plan.grid import Grid
from epifuse.plan.kernel import GemmSpec, Operand


@functools.lru_cache(maxsize=1024)
def generate_gemm(spec: GemmSpec) -> KernelSource:
    tiling, product = spec.tiling, spec.product
    epilogue = EpilogueWriter(spec)
    grid = Param("grid", "BandedGrid<Tile>", ctypes.c_uint32 * Grid.word_count(product.batch_axes))
    params = ParamsStruct(
        [*map(map_param, ("a", "a_edge", "b", "b_edge")), grid, *epilogue.params()]
    )
    name = f"epifuse_{'pingpong' if tiling.pingpong else 'cooperative'}_{tiling.m}x{tiling.n}"
    (text,) = paragraphs(
        ['#include "gemm.cuh"'],
        [mma_struct(spec)],
        _types(spec),
        [params.declaration()],
        [epilogue.struct()],
        [_entry(spec, name)],
    )
    return KernelSource(
        name,
        "sm_90a",
        text + "\n",
        params,
        tiling.threads,
        spec.shared.total_bytes,
        tiling.cluster,
        persistent=True,
    )


def _types(spec: GemmSpec) -> list[str]:
    tiling, product, shared = spec.tiling, spec.product, spec.shared

    def operand(extent: str, layout: Operand, sharers: str) -> str:
        order = "Major::K" if layout.k_major else "Major::MN"
        return template("OperandTile", extent, order, sharers, bin(layout.batch_mask))

    types = {
        "Tile": template(
            "TileShape",
            tiling.m,
            tiling.n,
            f"/*Consumers=*/{tiling.consumers}",
            f"/*Pingpong=*/{str(tiling.pingpong).lower()}",
            f"/*Cluster=*/{tiling.cluster_m}, {tiling.cluster_n}",
            f"/*BatchAxes=*/{product.batch_axes}",
        ),
        "A": operand("Tile::M", product.a, "Tile::CLUSTER_N"),
        "B": operand("Tile::N", product.b, "Tile::CLUSTER_M"),
        "Ring": template(
            "StageRing",
            "Tile",
            f"/*Stages=*/{spec.stages}",
            "A::BYTES + B::BYTES",
            shared.ring_barriers,
        ),
        "MainLoop": template("WgmmaMainLoop", "Tile", "Ring", "A", "B", "Mma"),
    }
    lines = [f"using {name} = {meaning};" for name, meaning in types.items()]
    return [*lines, f"static_assert(A::BYTES + B::BYTES == {spec.stage_bytes});"]


def _entry(spec: GemmSpec, name: str) -> str:
    tiling = spec.tiling
    cluster = f" __cluster_dims__({tiling.cluster}, 1, 1)" if tiling.cluster > 1 else ""
    # With one consumer, every thread can have all the registers it needs from the start.
    registers = tiling.register_limit if tiling.consumers > 1 else 0
    turns = template("Turns", spec.shared.turn_barriers)
    return braced(
        f'extern "C" __global__ __launch_bounds__({tiling.threads}, 1){cluster}\n'
        f"void {name}(const __grid_constant__ Params params)",
        [
            template(
                "run_gemm",
                "Tile",
                "Ring",
                turns,
                "MainLoop",
                "Epilogue",
                f"/*ConsumerRegisters=*/{registers}",
            )
            + "(",
            "    params, StaticPersistentScheduler<Tile>{params.grid},",
            "    TmaLoader<Tile, A, B>{{params.a, params.a_edge}, {params.b, params.b_edge}});",
        ],
    )
