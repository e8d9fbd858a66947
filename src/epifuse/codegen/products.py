"""The `Loader` and `MainLoop` structs of a Hopper kernel.

Products with different A's take turns in the ring, each as a phase with its own accumulator.
"""

import ctypes

from epifuse.codegen.epilogue import by_section
from epifuse.codegen.source import Need, ParamsStruct
from epifuse.codegen.text import aliases, braced, paragraphs, template
from epifuse.plan.kernel import GemmSpec
from epifuse.plan.tiling import LINE_BYTES, tile_bytes


def _major(k_major: bool) -> str:
    return "Major::K" if k_major else "Major::MN"


def _k_range(spec: GemmSpec, params: ParamsStruct, phase: int) -> tuple[str, str]:
    count = len(spec.demand.phases)
    if count == 1:
        return "work.k_begin", "work.k_end"
    return (
        "0",
        f"{params.schedule('phase_steps', f'Array<int, {count}>', ctypes.c_int32, count)}[{phase}]",
    )


def main_loop_struct(spec: GemmSpec, params: ParamsStruct) -> str:
    types, calls = {"Accumulators": "::Accumulators"}, []
    for index, phase in enumerate(spec.demand.phases):
        a = template("OperandTile", "Tile::M", _major(phase.a_k_major))
        b = template("OperandTile", "Tile::N", _major(phase.b_k_major))
        types[f"Phase{index}"] = template("WgmmaMainLoop", "Tile", "Ring", a, b, f"Mma{index}")
        begin, end = _k_range(spec, params, index)
        callback = "on_issued" if phase is spec.demand.phases[-1] else "[] {}"
        calls.append(
            f"Phase{index}::run(acc[{index}], position, {end} - {begin}, thread, {callback});"
        )
    head = (
        "template <class Callback>\n"
        "DEV void run(Accumulators& acc, Ring::Position& position, const Tile::Work& work,\n"
        "             Tile::Thread thread, Callback on_issued) const"
    )
    return braced(
        "struct MainLoop",
        paragraphs([*aliases(types), "const Params& params;"], [braced(head, calls)]),
        ";",
    )


def loader_struct(spec: GemmSpec, params: ParamsStruct) -> str:
    context = "(Ring::Position& position, const Tile::Work& work) const"
    loads = [
        braced(f"DEV void load{index}{context}", _section_loads(spec, params, index))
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
        braced(f"DEV void load{context}", dispatch),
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
            "OperandBox", extent, _major(k_major), f"Tile::{sharers}", bin(mask), offset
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
                "CLUSTER_N",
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
            span = f"work.col * {box.step}", params.integer(f"{name}_end", box.end - box.start)
            b_mask = spec.demand.batch_masks[box.source][1]
            lines.append(
                operand(name, box, phase.b_k_major, box.width, "CLUSTER_M", b_mask, offset, *span)
            )
        arguments = ", ".join(("position", "work", *_k_range(spec, params, index), *names))
        lines.append(f"load_stages<Tile, Ring>({arguments});")
    return lines
