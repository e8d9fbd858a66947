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


def operand_tile(extent: object, k_major: bool) -> str:
    return template("OperandTile", extent, _major(k_major))


def main_loop_struct(spec: GemmSpec, shared: SharedLayout) -> str:
    tiling, phases = spec.tiling, spec.demand.phases
    types = {"PhaseSums": template("WgmmaAccumulator", *tiling.wgmma_shape)}
    types["Sums"], calls = template("Array", "PhaseSums", len(phases)), []
    for index, phase in enumerate(phases):
        a = operand_tile("Tile::M", phase.a_k_major)
        b = operand_tile("Tile::N", phase.b_k_major)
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
        [*aliases(types), "DEV MainLoop(const Params&, Tile::Thread) {}"],
        [braced(run, calls)],
        [_arranged(spec, shared)],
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
    lines = []
    for index, phase in enumerate(spec.demand.phases):
        a_bytes = tile_bytes(phase.a_k_major, spec.tiling.m)
        boxes = a_box(spec, params, index) | b_boxes(spec, params, section, index, a_bytes)
        lines += loading("Ring", f"work.k[{index}]", boxes)
    return lines


def loading(ring: str, steps: str, boxes: dict[str, str]) -> list[str]:
    """`boxes` has the declaration of each, by its name."""
    arguments = ", ".join(("position", "work", steps, *boxes))
    return [*boxes.values(), f"load_stages<Tile, {ring}>({arguments});"]


def a_box(spec: GemmSpec, params: ParamsStruct, index: int) -> dict[str, str]:
    """Its map's key is the phase's index."""
    phase, name = spec.demand.phases[index], f"a{index}"
    mask = spec.demand.batch_masks[phase.sources[0]][0]
    kind = _box_type("Tile::M", phase.a_k_major, "ACROSS", mask, 0)
    maps = _maps(params, name, index, phase.a_k_major)
    return {name: _declared(kind, name, *maps, "work.row", "work.row_end")}


def b_boxes(
    spec: GemmSpec, params: ParamsStruct, section: int, phase: int, offset: int
) -> dict[str, str]:
    """They start at `offset` in the stage. A map's key is the Box."""
    found, k_major = {}, spec.demand.phases[phase].b_k_major
    for number, box in enumerate(spec.sections[section].cover.boxes):
        if box.phase != phase:
            continue
        name, mask = f"b{section}_{number}", spec.demand.batch_masks[box.source][1]
        span = [f"work.col * {box.step}", params.integer(f"{name}_end", box.end - box.start)]
        if block_lines := spec.demand.block_lines[box.source]:
            span.append(params.integer(f"{name}_block_lines", block_lines))
        kind = _box_type(box.width, k_major, "DOWN", mask, offset + box.position * LINE_BYTES)
        found[name] = _declared(kind, name, *_maps(params, name, box, k_major), *span)
    return found


def _box_type(extent: object, k_major: bool, sharers: str, mask: int, offset: int) -> str:
    sharing = f"Team::{sharers}"
    return template("OperandBox", "Tile", extent, _major(k_major), sharing, bin(mask), offset)


def _maps(params: ParamsStruct, name: str, key: object, k_major: bool) -> tuple[str, str]:
    whole = params.tensor_map(name, Need.OPERAND_MAP, key)
    return whole, params.tensor_map(f"{name}_edge", Need.EDGE_MAP, key) if k_major else whole


def _declared(kind: str, name: str, *fields: str) -> str:
    return f"const {kind} {name}{{\n    {', '.join(fields)}}};"
