"""The `MainLoop` struct of a Hopper kernel.

Products with different A's, or different kinds of B, take turns in the ring. Each is a phase, with
its own accumulator and its own kind of loop.
"""

import ctypes
from collections.abc import Iterator

import torch

from epifuse.codegen.codes import element_type, grid_type, part_type
from epifuse.codegen.epilogue import by_section
from epifuse.codegen.loader import operand_tile
from epifuse.codegen.source import Need, ParamsStruct, part_name
from epifuse.codegen.text import CUDA_TYPES, aliases, braced, named, paragraphs, template
from epifuse.plan.feeds import BlockGrid, Phase, piece_cols
from epifuse.plan.kernel import GemmSpec
from epifuse.plan.shared import SharedLayout


def loop_headers(phases: tuple[Phase, ...]) -> list[str]:
    """Those that the kernel needs besides `gemm.cuh`."""
    needed = {
        "decoding.cuh": any(phase.decoded for phase in phases),
        "promoting.cuh": any(phase.promotes for phase in phases),
        "sparse.cuh": any(phase.b.sparse for phase in phases),
    }
    return [f'#include "{header}"' for header, wanted in needed.items() if wanted]


def main_loop_structs(spec: GemmSpec, shared: SharedLayout, params: ParamsStruct) -> list[str]:
    phases = spec.demand.phases
    types = {"PhaseSums": template("WgmmaAccumulator", *spec.tiling.wgmma_shape)}
    each_phase, by_columns = template("Array", "PhaseSums", len(phases)), spec.tiling.by_columns
    types["Sums"], sums = ("Accumulators", "own") if by_columns else (each_phase, "sums")
    calls, structs = [f"{each_phase} own;"] * by_columns, []
    for index, phase in enumerate(phases):
        types |= _loop_types(spec, index)
        callback = "on_issued" if phase is phases[-1] else "[] {}"
        arguments = [f"{sums}[{index}]", "position", f"work.k[{index}]", "thread", callback]
        for side, part in _parts_taken(phase, spec.tiling.swapped):
            grid = getattr(phase, side).grids.get(part)
            name = f"{side.upper()}{part.capitalize()}s{index}"
            arguments.append(f"{name}{{{{}}, params, work}}" if grid else "Absent{}")
            structs += [_source_struct(name, spec, params, index, side, part, grid)] if grid else []
        calls.append(f"Phase{index}::run({', '.join(arguments)});")
    if by_columns:  # a join deals with each consumer's rows apart, so they must have them by then
        calls += _transposed(spec, shared, "own", "sums")
    run = (
        "template <class Callback>\n"
        "DEV void run(Sums& sums, Ring::Position& position, const Tile::Work& work,\n"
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
    tiling, phase = spec.tiling, spec.demand.phases[index]
    shape, swapped = phase.stage(tiling), named("Swapped", tiling.swapped)
    sides = operand_tile("Tile::M", shape.a), operand_tile("Tile::N", shape.b)
    mma, stage, loop = f"Mma{index}", f"Stage{index}", f"Phase{index}"
    if feed := phase.decoded:
        parts = (
            part_type(part, feed.grids[part]) if part in feed.grids else "Absent"
            for part in ("scale", "zero")
        )
        element = element_type(str(feed.element))
        return {
            f"Decode{index}": template("Decoder", element, CUDA_TYPES[phase.dtype], *parts),
            loop: template("DecodingMainLoop", "Ring", *sides, f"Decode{index}", mma, swapped),
        }

    integer = phase.dtype is torch.int8
    if phase.b.sparse:
        types = {stage: template("SparseStage", *sides, mma, "PhaseSums::SLABS", phase.b.bits)}
        types[loop] = template("SparseMainLoop", "Ring", stage)
    else:
        types = {stage: template("DenseStage", *sides, mma, swapped)}
        types[loop] = template("WgmmaMainLoop", "Tile", "Ring", stage)
    if phase.promotes:
        piece = template("WgmmaAccumulator", 1, piece_cols(tiling), "i32" if integer else "float")
        types[loop] = template("PromotingMainLoop", "Ring", stage, piece, swapped)
    elif integer:
        types[loop] = template("IntegerMainLoop", types[loop], named("Whole", phase.whole))
    return types


def _source_struct(
    name: str,
    spec: GemmSpec,
    params: ParamsStruct,
    phase: int,
    side: str,
    part: str,
    grid: BlockGrid,
) -> str:
    """What finds a part's rows, by their position in the tile."""
    sources, kind = spec.demand.phases[phase].sources, part_type(part, grid)

    def tensor(source: int) -> tuple[str, str]:
        return params.tensor(part_name(side, source, part), kind)

    def row(source: int, index: str) -> str:
        return f"BlockGrid::row({', '.join(tensor(source))}, work.batch,\n    {index});"

    def in_boxes(section: int) -> Iterator[str]:
        boxes = [
            (f"b{section}_{number}", box)
            for number, box in enumerate(spec.sections[section].cover.boxes)
            if box.phase == phase
        ]
        for box_name, box in reversed(boxes):
            start = params.integer(f"{box_name}_start", box.start)
            last = params.integer(f"{box_name}_last", box.end - 1 if box.end > box.start else 0)
            index = f"min({start} + work.col * {box.step} + position - {box.position}, {last})"
            test = f"if (position >= {box.position}) " * (box.position > 0)
            yield f"{test}return {row(box.source, index)}"
        if not boxes:
            yield f"return {row(sources[0], '0')}"

    head = f"DEV const {kind}* row{{}}(int position{{}}) const"
    if side == "a":
        index = "min(work.row + position, int(params.grid.rows) - 1)"
        rows = [braced(head.format("", ""), [f"return {row(sources[0], index)}"])]
    else:
        rows = [
            braced(head.format(section, ", const Tile::Work& work"), in_boxes(section))
            for section in range(len(spec.sections))
        ]
        *tests, last = by_section(spec, params, lambda i, work: f"row{i}(position, {work})")
        rows.append(braced(head.format("", ""), [*tests, f"return {last}"]))
    own = part_name(side, sources[0], part)
    blocks = params.add(f"{own}_blocks", "u32", ctypes.c_uint32, Need.COLUMNS, own)
    members = [
        f"static constexpr int RUN = {grid.run}, GRANULE = {spec.granule(phase)};",
        "const Params& params;",
        "const Tile::Work& work;",
    ]
    stride = "1" if grid.run > 1 and not grid.swizzled else f"{tensor(sources[0])[1]}.col"
    methods = [
        f"DEV i64 stride() const {{ return {stride}; }}",
        f"DEV u32 blocks() const {{ return {blocks}; }}",
    ]
    body = paragraphs(members, methods, *([text] for text in rows))
    return braced(f"struct {name} : {grid_type(part, grid)}", body, ";")


def _arranged(spec: GemmSpec, shared: SharedLayout) -> str:
    head = "arranged(const Sums& sums, Tile::Thread thread) const"
    if spec.tiling.by_columns or not spec.tiling.swapped:
        return braced(f"DEV const Accumulators& {head}", ["return sums;"])
    turns = _transposed(spec, shared, "sums", "acc")
    return braced(f"DEV Accumulators {head}", ["Accumulators acc;", *turns, "return acc;"])


def _transposed(spec: GemmSpec, shared: SharedLayout, source: str, target: str) -> list[str]:
    return [
        f"Transposer<Tile, {shared.transposer}>::run({source}[{index}], {target}[{index}], thread);"
        for index in range(len(spec.demand.phases))
    ]
