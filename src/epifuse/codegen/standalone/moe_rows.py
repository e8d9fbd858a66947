"""Generates the mixture-of-experts kernels that take sums or dot products of indexed rows."""

import ctypes
import functools

import torch

from epifuse.arch import Gpu
from epifuse.codegen.cuda_text import CUDA_TYPES, braced, named, paragraphs, template
from epifuse.codegen.kernel_source import (
    EARLY_START,
    KernelSource,
    Need,
    ParamsStruct,
    entry_head,
    preamble,
)
from epifuse.plan.standalone.moe_rows import BAD_SLOT, THREADS, RowSpec, Work

_EXTENT_COUNT = 7  # the fields of `RowExtents`


@functools.lru_cache(maxsize=1024)
def generate_rows(spec: RowSpec, gpu: Gpu) -> KernelSource:
    name, params = f"epifuse_{spec.work.value}", ParamsStruct(batch_axes=0)
    early = gpu.architecture.has_dependent_launch
    extents = params.schedule("extents", "RowExtents", ctypes.c_int64, _EXTENT_COUNT)
    dtypes = {"source": spec.source, "index": spec.index_dtype, "factor": spec.factor}
    if spec.work is Work.INDEXED:
        dtypes |= {"index": torch.int64, "ends": torch.int64}
    start = [f"const RowExtents& extents = {extents};"]
    start += [matrix(params, tensor, dtype) for tensor, dtype in dtypes.items() if dtype]
    out = pointer(params, "out", CUDA_TYPES[spec.out])

    setup, work = _dots(spec, out) if spec.work is Work.DOTS else _sums(spec, out, params)
    body = paragraphs(start, setup, EARLY_START if early else [], work)
    (text,) = paragraphs(
        preamble("standalone/moe_rows.cuh"),
        [params.declaration()],
        [braced(entry_head(name, THREADS), body)],
    )
    shared_bytes = THREADS * spec.totals_bytes if spec.down > 1 else 0
    return KernelSource(
        name, gpu.arch, text + "\n", params, THREADS, shared_bytes, starts_early=early
    )


def pointer(params: ParamsStruct, name: str, cuda_type: str) -> str:
    """Add a pointer field, and return the expression that reads it."""
    return params.add(name, f"{cuda_type}*", ctypes.c_uint64, Need.ADDRESS, name)


def matrix(params: ParamsStruct, name: str, dtype: torch.dtype) -> str:
    """Add a matrix's pointer and strides, and return the line that declares the matrix."""
    data = pointer(params, name, CUDA_TYPES[dtype])
    strides = params.add(f"{name}_strides", "MatrixStrides", ctypes.c_int64 * 2, Need.STRIDES, name)
    return f"const Matrix<{CUDA_TYPES[dtype]}> {name}{{{data}, {strides}}};"


def _counts(spec: RowSpec, *fields: str) -> list[str]:
    """Return the given fields of `spec` as named template arguments."""
    return [named(field.capitalize(), getattr(spec, field)) for field in fields]


def _dots(spec: RowSpec, out: str) -> tuple[list[str], list[str]]:
    """Return the lines before and after the wait for the previous kernel, for dot products."""
    function = template("dot_rows", *_counts(spec, "run", "batch", "lanes"))
    return [], [f"{function}(extents, source, factor, index, {out});"]


def _sums(spec: RowSpec, out: str, params: ParamsStruct) -> tuple[list[str], list[str]]:
    """Return the lines before and after the wait for the previous kernel, for sums of rows.

    `span_of` gives the range of positions that an output row sums, and `term_at` gives the source
    row and the weight at one position.
    """

    def term(source_row: str, weight_at: str) -> str:
        weight = f", widen(factor({weight_at}))" if spec.factor else ""
        return f"return Term{{{source_row}{weight}}};"

    if spec.work is Work.LISTED:
        span = "TermSpan{0, u32(extents.choices)}"
        term_at = [term("index(sum.row, position)", "sum.row, position")]
    elif spec.work is Work.COMBINED:
        span = "TermSpan{0, u32(extents.choices)}"
        term_at = [
            "const i64 slot = index(sum.row, position);",
            "valid &= extents.has(slot) | (slot == -1);",
            term("slot", "sum.row, position"),
        ]
    elif spec.work is Work.SEGMENTS:
        span = "TermSpan::segment(index, sum.row, extents.positions)"
        term_at = ["return Term{position};"]
    else:
        span = "TermSpan::segment(ends, sum.row, extents.positions)"
        term_at = [
            "const u32 slot = index(position), choices = extents.choices;",
            term("slot / choices", "slot / choices, slot % choices"),
        ]
    kind = template("RowSum", *_counts(spec, "run", "runs", "batch", "lanes", "down"))
    setup = [
        f"const {kind} sum{{extents}};",
        f"const auto span_of = [&] {{ return {span}; }};",
        braced("const auto term_at = [&](u32 position)", term_at, ";"),
    ]
    parts, semaphores = pointer(params, "parts", "void"), pointer(params, "semaphores", "u32")
    work = [f"sum.run(source, {out}, span_of, term_at, {parts}, {semaphores});"]
    if spec.work is Work.COMBINED:  # the assert goes last, so that no branch separates the loads
        return ["bool valid = true;", *setup], [*work, f'assert(valid && "{BAD_SLOT}");']
    return setup, work
