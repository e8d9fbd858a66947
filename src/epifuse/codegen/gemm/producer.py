"""The `Loader` struct of a Hopper kernel."""

import ctypes

from epifuse.codegen.cuda_text import CUDA_TYPES, braced, paragraphs, template
from epifuse.codegen.epilogue.struct import by_section
from epifuse.codegen.groups import gather_index
from epifuse.codegen.kernel_source import Need, ParamsStruct, gathered_name
from epifuse.plan.epilogue.b_boxes import PositionBox
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.tile.im2col import IM2COL_WORDS
from epifuse.plan.tile.operand_specs import POSITION_LINE_BYTES, Side
from epifuse.plan.tile.tile_shape import LINE_BYTES

_HEAD = "DEV void {}(Pipeline::Position& position, const Tile::Work& work) const"


def operand_tile(extent: object, side: Side) -> str:
    major = "Major::K" if side.k_major else "Major::MN"
    unusual = side.line_bytes != LINE_BYTES or side.layers > 1
    return template("OperandTile", extent, major, *(side.line_bytes, side.layers) * unusual)


def producer_struct(spec: GemmSpec, params: ParamsStruct) -> str:
    loads = [
        braced(_HEAD.format(f"load{index}"), _section_loads(spec, params, index))
        for index in range(len(spec.sections))
    ]
    dispatch = by_section(spec, params, lambda index, work: f"load{index}(position, {work})")
    methods = [
        braced("DEV void prefetch_maps() const", map_prefetches(params)),
        *loads,
        braced(_HEAD.format("load"), dispatch),
        *([_gather(spec, params)] if spec.traits.gathers else []),
    ]
    return braced(
        "struct Loader", paragraphs(["const Params& params;"], *([text] for text in methods)), ";"
    )


def map_prefetches(params: ParamsStruct) -> list[str]:
    return [
        f"prefetch_map({name});"
        for need in (Need.OPERAND_MAP, Need.EDGE_MAP)
        for name in params.maps(need)
    ]


def _section_loads(spec: GemmSpec, params: ParamsStruct, section: int) -> list[str]:
    lines = []
    for index, shape in enumerate(spec.shapes):
        a_bytes = shape.a.size_bytes(spec.tiling.m)
        boxes = a_box(spec, params, index, section) | b_boxes(spec, params, section, index, a_bytes)
        lines += loading("Pipeline", f"work.k[{index}]", boxes)
    return lines


def _gather(spec: GemmSpec, params: ParamsStruct) -> str:
    lines = []
    for index, (phase, shape) in enumerate(zip(spec.traits.phases, spec.shapes, strict=True)):
        arguments, dtype = ["position", f"work.k[{index}]"], phase.a.index_dtype
        if dtype:
            name, size = gathered_name(index), phase.a.dtype.itemsize
            kinds = operand_tile("Tile::M", shape.a), CUDA_TYPES[dtype], size
            kind = template("GatheredBox", "Tile", *kinds)
            (data, strides), width = params.tensor(name, "u8"), params.extent(name, Need.COLUMNS)
            rows = gather_index(params, index, dtype)
            lines.append(
                f"{kind} {name}{{\n    {data}, {strides}.row,\n    {rows},\n"
                f"    {width}, work, work.k[{index}].begin}};"
            )
            arguments.append(name)
        lines.append(f"gather_stages<Pipeline>({', '.join(arguments)});")
    return braced(_HEAD.format("gather"), lines)


def loading(ring: str, steps: str, boxes: dict[str, str]) -> list[str]:
    """`boxes` has the declaration of each, by its name."""
    arguments = ", ".join(("position", "work", steps, *boxes))
    return [*boxes.values(), f"load_stages<Tile, {ring}>({arguments});"]


def a_box(spec: GemmSpec, params: ParamsStruct, index: int, section: int = 0) -> dict[str, str]:
    """Its map's key is the phase's index."""
    phase, name = spec.traits.phases[index], f"a{index}"
    mask = spec.traits.batch_masks[phase.sources[0]][0]
    side, end = spec.shapes[index].a, "work.row_end"
    if phase.a.index_dtype:
        return {name: f"const NoBox {name};"}
    if phase.a.unfolded:
        return {name: _image_box(spec, params, name, section)}
    kind = _box_type("Tile::M", side, phase.a.dtype.itemsize, "ACROSS", mask, 0)
    if spec.traits.groups_rows:
        end = f"decltype({name})::with_whole_shares(work.row, {end})"
    maps = _maps(params, name, index, phase.a_k_major and not spec.traits.groups_rows)
    return {name: _declared(_layered(kind, "Tile::M", side), name, *maps, "work.row", end)}


def im2col_field(params: ParamsStruct) -> str:
    return params.schedule("unfolding", "Im2colParams", ctypes.c_uint32, IM2COL_WORDS)


def _image_box(spec: GemmSpec, params: ParamsStruct, name: str, section: int) -> str:
    kind = template("ImageBox", "Tile", operand_tile("Tile::M", spec.shapes[0].a), "Team::ACROSS")
    image, unfolding, channel = (
        params.tensor_map(name, Need.OPERAND_MAP, 0),
        im2col_field(params),
        "0",
    )
    if spec.traits.merged_cols:
        (box,) = spec.sections[section].cover.boxes
        start = params.integer(f"b{section}_start", box.start)
        channel = f"{unfolding}.first_channel({start} + work.col * {box.step})"
    return _declared(kind, name, image, unfolding, "work", channel)


def b_boxes(
    spec: GemmSpec, params: ParamsStruct, section: int, phase: int, offset: int
) -> dict[str, str]:
    """They start at `offset` in the stage. A map's key is the Box."""
    found, own = {}, spec.traits.phases[phase]
    shape, cols = spec.shapes[phase], spec.tiling.n
    for number, box in enumerate(spec.sections[section].cover.boxes):
        if box.phase != phase:
            continue
        name, (_, mask, position_mask) = f"b{section}_{number}", spec.traits.batch_masks[box.source]
        span = [f"work.col * {box.step}", params.integer(f"{name}_end", box.end - box.start)]
        if block_lines := spec.traits.block_lines[box.source]:
            span.append(params.integer(f"{name}_block_lines", block_lines))
        place = offset + box.position * shape.b.line_bytes
        kind = _box_type(box.width, shape.b, own.b.dtype.itemsize, "DOWN", mask, place)
        maps = _maps(params, name, box, own.b_k_major)
        if own.b.unfolded:
            kind = _box_type(box.width, shape.b, own.b.dtype.itemsize, "DOWN", 0b11, place, "Taps")
            fields = f"{{{', '.join((*maps, *span))}}}", im2col_field(params)
            found[name] = _declared(template("TapBox", kind), name, *fields)
        else:
            found[name] = _declared(_layered(kind, cols, shape.b), name, *maps, *span)
        if own.b.sparse:
            name, side = f"{name}_positions", Side(True, POSITION_LINE_BYTES, 1)
            place = offset + shape.b.size_bytes(cols) + box.position * side.line_bytes
            kind = _box_type(box.width, side, 1, "DOWN", position_mask, place)
            kind = template("Twice", kind) if own.b.bits == 16 else kind
            found[name] = _declared(kind, name, *_maps(params, name, PositionBox(box), True), *span)
    return found


def _box_type(
    extent: object,
    side: Side,
    element_bytes: int,
    sharers: str,
    mask: int,
    offset: int,
    batch: str = "Tile",
) -> str:
    layout, depth = operand_tile(extent, side._replace(layers=1)), side.line_bytes // element_bytes
    return template("OperandBox", batch, layout, depth, f"Team::{sharers}", bin(mask), offset)


def _layered(box: str, tile_extent: object, side: Side) -> str:
    return template("Layered", box, operand_tile(tile_extent, side)) if side.layers > 1 else box


def _maps(params: ParamsStruct, name: str, key: object, has_edge: bool) -> tuple[str, str]:
    whole = params.tensor_map(name, Need.OPERAND_MAP, key)
    return whole, params.tensor_map(f"{name}_edge", Need.EDGE_MAP, key) if has_edge else whole


def _declared(kind: str, name: str, *fields: str) -> str:
    return f"const {kind} {name}{{\n    {', '.join(fields)}}};"
