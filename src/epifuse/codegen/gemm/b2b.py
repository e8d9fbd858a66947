"""Generates a back-to-back (b2b) kernel, which runs two GEMMs with no store between them.

Each GEMM has a namespace, `first` or `second`, for its wgmma wrapper and its epilogue.
"""

import functools
from typing import NamedTuple

from epifuse.codegen.cuda_text import CUDA_TYPES, aliases, braced, named, paragraphs, template
from epifuse.codegen.epilogue.struct import by_section, epilogue_structs
from epifuse.codegen.gemm.kernel import (
    accumulator_types,
    entry,
    grid_params,
    grid_types,
    kernel_source,
)
from epifuse.codegen.gemm.mainloop import loop_headers
from epifuse.codegen.gemm.producer import a_box, b_boxes, loading, map_prefetches, operand_tile
from epifuse.codegen.gemm.wgmma import mma_struct
from epifuse.codegen.kernel_source import KernelSource, ParamsStruct, preamble
from epifuse.plan.fusion.b2b import B2bSpec
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.gemm.spec import GemmSpec

_LOAD = "DEV void load_{}({}::Position& position, const Tile::Work& work, StepRange steps) const"


class B2bSource(NamedTuple):
    """A b2b kernel, and its parameters divided between the two GEMMs."""

    source: KernelSource
    params: tuple[ParamsStruct, ParamsStruct]  # the fields that each GEMM fills


@functools.lru_cache(maxsize=1024)
def generate_b2b(spec: B2bSpec) -> B2bSource:
    tiling, traits, shared = spec.second.tiling, spec.first.traits, spec.shared
    first, second = ParamsStruct(traits.batch_axes, "first_"), grid_params(spec.second)
    name = f"epifuse_back_to_back_{tiling.m}x{tiling.n}"
    definitions = [
        _gemm_namespace("first", spec.first, shared.first, first),
        _gemm_namespace("second", spec.second, shared.second, second),
        _boxes(spec, first, second),
        "\n".join(aliases(_role_types(spec))),
        entry(spec.second, shared.second, second, name),
    ]
    params = ParamsStruct(traits.batch_axes)
    params.include(first)
    params.include(second)
    (text,) = paragraphs(
        [*preamble("sm90/b2b.cuh", traits.batch_invariant), *loop_headers(spec.first)],
        aliases(grid_types(spec.second) | _types(spec)),
        [params.declaration()],
        *([definition] for definition in definitions),
    )
    source = kernel_source(spec.second, name, text, params, shared.total_bytes)
    return B2bSource(source, (first, second))


def _types(spec: B2bSpec) -> dict[str, str]:
    """Return the aliases of the pipelines of A and of both weights, and of the kernel's shape."""
    shared, traits = spec.shared, spec.first.traits
    a, *weights = (
        template("StagePipeline", "Tile", named("Stages", stages), size, barriers, offset)
        for (stages, size), barriers, offset in zip(
            spec.pipelines, shared.pipeline_barriers, shared.pipeline_offsets, strict=True
        )
    )
    residency = "Resident" if spec.resident else "Streamed"
    shape = {
        "Steps": spec.steps,
        "Tiles": spec.first.section_ends[-1],
        "FirstHiddenTile": spec.first_hidden_tile,
        "HiddenTileCols": spec.hidden_tile_cols,
        "Hidden": spec.hidden,
    }
    return {
        "APipeline": a,
        "FirstPipeline": template(residency, weights[0]),
        "SecondPipeline": template(residency, weights[1]),
        "Pipeline": template(
            "B2bPipelines",
            "APipeline",
            "FirstPipeline",
            "SecondPipeline",
            named("HoldsA", spec.holds_a),
        ),
        "Shape": template("B2bShape", *(named(*item) for item in shape.items())),
        "Hidden": template("Intermediate", CUDA_TYPES[traits.dtype], spec.hidden_tile_cols),
    }


def _gemm_namespace(name: str, spec: GemmSpec, shared: SharedLayout, params: ParamsStruct) -> str:
    """Return the namespace of one GEMM, with its accumulator types, wgmma wrapper and epilogue."""
    (phase,) = spec.traits.phases
    members = {"Sums": "Accumulators", "B": operand_tile(spec.tiling.n, spec.shapes[0].b)}
    mma = mma_struct("Mma", spec.tiling, phase, a_in_registers=not spec.makes_intermediate)
    (body,) = paragraphs(
        aliases(accumulator_types(spec)),
        [braced("struct Gemm", paragraphs(aliases(members), [mma]), ";")],
        epilogue_structs(spec, shared, params),
    )
    return f"namespace {name} {{\n\n{body}\n\n}}  // namespace {name}"


def _boxes(spec: B2bSpec, first: ParamsStruct, second: ParamsStruct) -> str:
    """Return the `Boxes` struct, through which the producer loads A and both weights."""
    methods = [
        braced(
            _LOAD.format("a", "Pipeline::A"),
            loading("Pipeline::A", "steps", a_box(spec.first, first, 0)),
        ),
        *_weight_loads("first", spec.first, first),
        *_weight_loads("second", spec.second, second),
    ]
    prefetches = map_prefetches(first) + map_prefetches(second)
    prefetch = braced(
        "DEV void prefetch_maps() const", [*prefetches, "first::Epilogue::prefetch_maps(params);"]
    )
    members = paragraphs(["const Params& params;"], *([text] for text in (prefetch, *methods)))
    return braced("struct Boxes", members, ";")


def _weight_loads(name: str, spec: GemmSpec, params: ParamsStruct) -> list[str]:
    """Return the methods that load one GEMM's weight: one per section, and one that dispatches."""
    pipeline = f"Pipeline::{name.capitalize()}"
    sections = [
        braced(
            _LOAD.format(f"{name}{index}", pipeline),
            loading(pipeline, "steps", b_boxes(spec, params, index, 0, 0)),
        )
        for index in range(len(spec.sections))
    ]
    calls = by_section(spec, params, lambda i, work: f"load_{name}{i}(position, {work}, steps)")
    return [*sections, braced(_LOAD.format(name, pipeline), calls)]


def _role_types(spec: B2bSpec) -> dict[str, str]:
    """Return the aliases of the producer, main loop and epilogue that `entry` refers to."""
    a = operand_tile("Tile::M", spec.first.shapes[0].a)
    gemm_types = "first::Gemm", "second::Gemm", "Hidden", "first::Epilogue"
    return {
        "Producer": template("B2bProducer", "Tile", "Pipeline", "Shape", "Boxes"),
        "MainLoop": template("B2bMainLoop", "Tile", "Pipeline", "Shape", a, *gemm_types),
        "Epilogue": "second::Epilogue",
    }
