"""The `MainLoop` struct of a Hopper kernel.

Products with different A's, or different kinds of B, take turns in the ring. Each is a phase, with
its own accumulator and its own kind of loop.
"""

import torch

from epifuse.codegen.cuda_text import CUDA_TYPES, aliases, braced, named, paragraphs, template
from epifuse.codegen.gemm.conv_isolation import isolating_statements, tile_columns_struct
from epifuse.codegen.gemm.producer import operand_tile
from epifuse.codegen.gemm.scales import PartSource
from epifuse.codegen.kernel_source import ParamsStruct
from epifuse.codegen.quant_types import element_type, part_type
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.tile.operand_specs import Phase, piece_cols
from epifuse.plan.tile.tile_shape import MMA_TILE_ROWS


def loop_headers(spec: GemmSpec) -> list[str]:
    """Those that the kernel needs besides `sm90/kernel.cuh`."""
    phases = spec.traits.phases
    reordered = [spec.reorders(index) for index, phase in enumerate(phases) if phase.decoded]
    needed = {
        "sm90/mainloop_mixed_input.cuh": not all(reordered),
        "sm90/mainloop_small_m.cuh": any(reordered),
        "sm90/mainloop_promoted.cuh": any(phase.promotes for phase in phases),
        "sm90/mainloop_sparse.cuh": any(phase.b.sparse for phase in phases),
        "sm90/im2col.cuh": phases[0].a.unfolded,
        "sm90/conv_isolation.cuh": spec.traits.mixes_groups,
    }
    return [f'#include "{header}"' for header, wanted in needed.items() if wanted]


def main_loop_structs(spec: GemmSpec, shared: SharedLayout, params: ParamsStruct) -> list[str]:
    phases = spec.traits.phases
    types = {"PhaseSums": template("WgmmaAccumulator", *spec.tiling.wgmma_shape)}
    each_phase, by_columns = template("Array", "PhaseSums", len(phases)), spec.tiling.by_columns
    types["Sums"], sums = ("Accumulators", "own") if by_columns else (each_phase, "sums")
    calls, structs = [f"{each_phase} own;"] * by_columns, []
    for index, phase in enumerate(phases):
        types |= _loop_types(spec, index)
        callback = "on_issued" if phase is phases[-1] else "[] {}"
        arguments = [f"{sums}[{index}]", "position", f"work.k[{index}]", "thread", callback]
        for side, part in _parts_taken(phase, spec.tiling.swapped):
            if part in getattr(phase, side).grids:
                source = PartSource(spec, params, index, side, part)
                structs.append(source.struct())
                arguments.append(f"{source.name}{{{{}}, params, work}}")
            else:
                arguments.append("Absent{}")
        arguments += ["work.row_end - work.row"] * spec.reorders(index)
        call = f"Phase{index}::run({', '.join(arguments)});"
        if spec.skips_mma_tile:
            short = call.replace(arguments[0], f"{arguments[0]}.without_last_slab()", 1)
            rows = (spec.tiling.mma_tiles - 1) * MMA_TILE_ROWS
            test = f"if (work.row_end - work.row - thread.first_row() <= {rows})"
            call = f"{test}\n  {short}\nelse\n  {call}"
        calls.append(call)
    if spec.traits.mixes_groups:
        structs.append(tile_columns_struct(spec, params))
        calls += isolating_statements(spec, params, f"{sums}[0]")
    if by_columns:  # a join deals with each consumer's rows apart, so they must have them by then
        calls += _transposed(spec, shared, "own", "sums")
    run = (
        "template <class Callback>\n"
        "DEV void run(Sums& sums, Pipeline::Position& position, const Tile::Work& work,\n"
        "             Tile::Thread thread, Callback on_issued) const"
    )
    members = paragraphs(
        [*aliases(types), "const Params& params;"],
        ["DEV MainLoop(const Params& params, Tile::Thread) : params(params) {}"],
        [braced(run, calls)],
        [_arranged(spec, shared)],
    )
    return [*structs, braced("struct MainLoop", members, ";")]


def _parts_taken(phase: Phase, swapped: bool) -> list[tuple[str, str]]:
    """The last arguments of its loop, each a part of A or of B."""
    left, right = ("b", "a") if swapped else ("a", "b")
    if phase.decoded:
        return [(left, "scale"), (left, "zero")]
    return [(left, "scale"), (right, "scale")] * phase.promotes


def _loop_types(spec: GemmSpec, index: int) -> dict[str, str]:
    tiling, phase = spec.tiling, spec.traits.phases[index]
    shape, swapped = spec.shapes[index], named("Swapped", tiling.swapped)
    sides = operand_tile("Tile::M", shape.a), operand_tile("Tile::N", shape.b)
    mma, stage, loop = f"Mma{index}", f"Stage{index}", f"Phase{index}"
    if feed := phase.decoded:
        parts = (
            part_type(part, feed.grids[part]) if part in feed.grids else "Absent"
            for part in ("scale", "zero")
        )
        element, decode = element_type(str(feed.element)), f"Decode{index}"
        types = {decode: template("Dequantizer", element, CUDA_TYPES[phase.dtype], *parts)}
        if spec.reorders(index):
            return types | {loop: template("SmallMMainLoop", "Pipeline", *sides, decode)}
        return types | {
            loop: template("MixedInputMainLoop", "Pipeline", *sides, decode, mma, swapped)
        }

    integer = phase.dtype is torch.int8
    if phase.b.sparse:
        types = {stage: template("SparseStage", *sides, mma, "PhaseSums::MMA_TILES", phase.b.bits)}
        types[loop] = template("SparseMainLoop", "Pipeline", stage)
    else:
        types = {stage: template("DenseStage", *sides, mma, swapped)}
        types[loop] = template("WgmmaMainLoop", "Tile", "Pipeline", stage)
    if phase.promotes:
        piece = template("WgmmaAccumulator", 1, piece_cols(tiling), "i32" if integer else "float")
        types[loop] = template("PromotedMainLoop", "Pipeline", stage, piece, swapped)
    elif integer:
        types[loop] = template("IntegerMainLoop", types[loop], named("Whole", phase.whole))
    return types


def _arranged(spec: GemmSpec, shared: SharedLayout) -> str:
    head = "arranged(const Sums& sums, Tile::Thread thread) const"
    if spec.tiling.by_columns or not spec.tiling.swapped:
        return braced(f"DEV const Accumulators& {head}", ["return sums;"])
    turns = _transposed(spec, shared, "sums", "acc")
    return braced(f"DEV Accumulators {head}", ["Accumulators acc;", *turns, "return acc;"])


def _transposed(spec: GemmSpec, shared: SharedLayout, source: str, target: str) -> list[str]:
    return [
        f"Transposer<Tile, {shared.transposer}>::run({source}[{index}], {target}[{index}], thread);"
        for index in range(len(spec.traits.phases))
    ]
