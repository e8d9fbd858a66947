"""The text of the kernel that writes an operand out in 16 bits."""

import ctypes
import functools

import torch

from epifuse.arch import HOPPER
from epifuse.codegen.cuda_text import CUDA_TYPES, aliases, braced, paragraphs, template, unrolled
from epifuse.codegen.kernel_source import (
    EARLY_START,
    KernelSource,
    Need,
    ParamsStruct,
    entry_head,
    preamble,
)
from epifuse.codegen.quant_types import element_type, grid_type, part_type, tables
from epifuse.plan.problem.elements import CTA_THREADS
from epifuse.plan.rewrite.dequantize import BATCH, RUN, DequantizeSpec

_NAME = "epifuse_expand"


@functools.lru_cache(maxsize=1024)
def generate_dequantize(spec: DequantizeSpec) -> KernelSource:
    params, feed, axes = ParamsStruct(spec.batch_axes), spec.feed, spec.batch_axes
    extents = params.schedule("extents", f"DequantizeExtents<{axes}>", ctypes.c_int64, axes + 3)
    width = params.add("width", "u32", ctypes.c_uint32, Need.COLUMNS, "target")
    rows = [_row(params, "codes", feed.dtype), _row(params, "target", spec.dtype)]
    if spec.has_global_scale:
        rows.append(_row(params, "global_scale", torch.float32))
    if spec.gathers or spec.scatters:
        rows.append(_row(params, "perm", torch.int32))
    for part, grid in feed.grids.items():
        tensor = ", ".join(params.tensor(part, part_type(part, grid)))
        rows.append(f"const auto {part} = {_grid(part)}::row({tensor}, place.batch, place.row);")

    store = [f"store_run(target + first, values, {RUN});  // the rows are padded"]
    if spec.scatters:
        line = f"if (first + i < {width}) target[{_in_perm('(first + i)')}] = values[i];"
        store = unrolled("i", str(RUN), [line])
    kind = template("DequantizeKernel", CUDA_TYPES[spec.dtype], axes, spec.lanes, BATCH)
    body = paragraphs(
        [f"const {kind} expansion({extents});", "const auto& place = expansion.place;", *rows],
        EARLY_START,
        [braced("const auto value = [&](u32 col)", _value(spec), ";")],
        [braced(f"expansion.run({width}, value, [&](u32 first, const auto& values)", store, ");")],
    )
    (text,) = paragraphs(
        preamble("standalone/dequantize_kernel.cuh"),
        tables([feed.element]),
        aliases({_grid(part): grid_type(part, grid) for part, grid in feed.grids.items()}),
        [params.declaration()],
        [braced(entry_head(_NAME, CTA_THREADS), body)],
    )
    # Only the hopper route launches this kernel.
    target, early = HOPPER.nvrtc_target, HOPPER.has_dependent_launch
    return KernelSource(_NAME, target, text + "\n", params, CTA_THREADS, starts_early=early)


def _grid(part: str) -> str:
    return f"{part.capitalize()}s"


def _row(params: ParamsStruct, name: str, dtype: torch.dtype) -> str:
    data, strides = params.tensor(name, dtype)
    return f"const auto {name} = {data} + {strides}.at(place.batch, place.row, 0);"


def _in_perm(col: str) -> str:
    return f"perm[{col} * params.perm_strides.col]"


def _value(spec: DequantizeSpec) -> list[str]:
    feed, stride = spec.feed, "1" if spec.adjacent else "params.codes_strides.col"
    value = f"cast<float>(codes[col * i64({stride})])"
    if feed.bits < 8:
        code = f"code_at<{feed.bits}>(codes, {stride}, col)"
        value = f"value_of({element_type(str(feed.element))}{{}}, {code})"
    lines = [*[f"col = {_in_perm('col')};"] * spec.gathers, f"float value = {value};"]
    for part, operator in (("zero", "-="), ("scale", "*=")):
        if part in feed.grids:
            grid = _grid(part)
            offset = f"{grid}::offset(params.{part}_strides.col, {grid}::block(col))"
            lines.append(f"value {operator} cast<float>({part}[{offset}]);")
    return [*lines, f"return value{' * *global_scale' * spec.has_global_scale};"]
