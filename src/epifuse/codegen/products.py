"""The `Loader` and `MainLoop` structs of a Hopper kernel.

Products with different A's take turns in the ring, each as a phase with its own accumulator.
"""

from epifuse.codegen.epilogue import by_section
from epifuse.codegen.source import Need, ParamsStruct
from epifuse.codegen.text import aliases, braced, named, paragraphs, template
from epifuse.plan.kernel import GemmSpec
from epifuse.plan.shared import SharedLayout
from epifuse.plan.tiling import LINE_BYTES, tile_bytes


def _major(k_major: bool) -> str:
    return "Major::K" if k_major else "Major::MN"


def main_loop_struct(spec: GemmSpec, shared: SharedLayout) -> str:
    tiling, phases = spec.tiling, spec.demand.phases
    types = {"PhaseSums": template("WgmmaAccumulator", *tiling.wgmma_shape)}
    types["Sums"], calls = template("Array", "PhaseSums", len(phases)), []
    for index, phase in enumerate(phases):
        a = template("OperandTile", "Tile::M", _major(phase.a_k_major))
        b = template("OperandTile", "Tile::N", _major(phase.b_k_major))
        parts = "Tile", "Ring", "PhaseSums", a, b, f"Mma{index}", named("Swapped", tiling.swapped)
        types[f"Phase{index}"] = template("WgmmaMainLoop", *parts)
        callback = "on_issued" if phase is phases[-1] else "[] {}"
        steps = f"work.k[{index}].count()"
        calls.append(f"Phase{index}::run(sums[{index}], position, {steps}, thread, {callback});")
    run = (
        "template <class Callback>\n"
        "DEV void run(Sums& sums, Ring::Position& position, const Tile::Work& work,\n"
        "             Tile::Thread thread, Callback on_issued) const"
    )
    members = paragraphs(
        [*aliases(types), "const Params& params;"], [braced(run, calls)], [_arranged(spec, shared)]
    )
    return braced("struct MainLoop", members, ";")


def _arranged(spec: GemmSpec, shared: SharedLayout) -> str:
    head = "arranged(const Sums& sums, Tile::Thread thread) const"
    if not spec.tiling.swapped:
        return braced(f"DEV const Accumulators& {head}", ["return sums;"])
    turns = (
        f"Transposer<Tile, {shared.transposer}>::run(sums[{index}], acc[{index}], thread);"
        for index in range(len(spec.demand.phases))
    )
    return braced(f"DEV Accumulators {head}", ["Accumulators acc;", *turns, "return acc;"])


def loader_struct(spec: GemmSpec, params: ParamsStruct) -> str:
    head = "DEV void load{}(Ring::Position& position, const Tile::Work& work) const"
    loads = [
        braced(head.format(index), _section_loads(spec, params, index))
        for index in range(len(spec.sections))
    ]
    maps = (
        f"prefetch_map({name});"
        for need in (Need.OPERAND_MAP, Need.EDGE_MAP)
        for name in params.maps(need)
    )
    dispatch = by_section(spec, params, lambda index, work: f"load{index}(position, {work})")
    methods = [
        braced("DEV void prefetch_maps() const", maps),
        *loads,
        braced(head.format(""), dispatch),
    ]
    return braced(
        "struct Loader", paragraphs(["const Params& params;"], *([text] for text in methods)), ";"
    )


def _section_loads(spec: GemmSpec, params: ParamsStruct, section: int) -> list[str]:
    """A map's key is a phase's index for A, and the Box for B."""

    def operand(
        name: str,
        key: object,
        k_major: bool,
        extent: object,
        sharers: str,
        mask: int,
        offset: int,
        *span: str,
    ) -> str:
        whole = params.tensor_map(name, Need.OPERAND_MAP, key)
        edge = params.tensor_map(f"{name}_edge", Need.EDGE_MAP, key) if k_major else whole
        kind = template(
            "OperandBox", "Tile", extent, _major(k_major), f"Team::{sharers}", bin(mask), offset
        )
        return f"const {kind} {name}{{\n    {', '.join((whole, edge, *span))}}};"

    lines = []
    for index, phase in enumerate(spec.demand.phases):
        names, a_mask = [f"a{index}"], spec.demand.batch_masks[phase.sources[0]][0]
        lines.append(
            operand(
                names[0],
                index,
                phase.a_k_major,
                "Tile::M",
                "ACROSS",
                a_mask,
                0,
                "work.row",
                "work.row_end",
            )
        )
        for number, box in enumerate(spec.sections[section].cover.boxes):
            if box.phase != index:
                continue
            names.append(name := f"b{section}_{number}")
            offset = tile_bytes(phase.a_k_major, spec.tiling.m) + box.position * LINE_BYTES
            span = [f"work.col * {box.step}", params.integer(f"{name}_end", box.end - box.start)]
            if block_lines := spec.demand.block_lines[box.source]:
                span.append(params.integer(f"{name}_block_lines", block_lines))
            b_mask = spec.demand.batch_masks[box.source][1]
            lines.append(
                operand(name, box, phase.b_k_major, box.width, "DOWN", b_mask, offset, *span)
            )
        arguments = ", ".join(("position", "work", f"work.k[{index}]", *names))
        lines.append(f"load_stages<Tile, Ring>({arguments});")
    return lines
