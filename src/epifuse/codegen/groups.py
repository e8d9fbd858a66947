"""Generates a grouped GEMM's table of groups, and the kernels that label and check its rows."""

import ctypes
import functools

import torch

from epifuse.arch import Gpu
from epifuse.codegen.cuda_text import CUDA_TYPES, aliases, braced, named, paragraphs, template
from epifuse.codegen.kernel_source import (
    EARLY_START,
    KernelSource,
    Need,
    ParamsStruct,
    entry_head,
    gathered_name,
    preamble,
)
from epifuse.plan.problem.elements import CTA_THREADS
from epifuse.plan.problem.groups import LABELS_PER_CTA, Table
from epifuse.plan.rewrite.index_checks import ROWS_PER_CHECKING_CTA

_NAME = "epifuse_label_rows"
_CHECK_NAME = "epifuse_check_groups"


def table_type(table: Table, tile_rows: int, offset: int) -> str:
    """Return the type of the table of groups, which is at byte `offset` of shared memory."""
    axis = "STEPS" if table.in_whole_steps else "DEPTH" if table.along_k else "ROWS"
    sizes = named("Capacity", table.capacity), named("TileRows", tile_rows)
    return template(
        "GroupTable", f"Divided::{axis}", CUDA_TYPES[table.offsets_dtype], *sizes, offset
    )


def table_value(table: Table, params: ParamsStruct) -> str:
    """Return the expression that constructs the kernel's `Groups`.

    The view of the offsets has a row for each group, and a column for each row that they divide.
    """
    data, strides = params.tensor("offsets", table.offsets_dtype)
    sizes = (params.extent("offsets", need) for need in (Need.ROWS, Need.COLUMNS))
    return f"Groups{{{data}, {strides}.row, {', '.join(sizes)}}}"


def gather_index(params: ParamsStruct, phase: int, dtype: torch.dtype) -> str:
    """Return the object that maps each row of a phase's gathered A to its row in memory."""
    return params.row_index(f"{gathered_name(phase)}_index", dtype)


@functools.lru_cache(maxsize=256)
def generate_labelling(table: Table, scatter_dtype: torch.dtype | None, gpu: Gpu) -> KernelSource:
    """Generate the kernel that writes each row's group, for standalone kernels to read.

    With a `scatter_dtype`, the kernel also writes each row's destination. A row that belongs to no
    group gets -1 for both.
    """
    params = ParamsStruct(batch_axes=1)
    early = gpu.architecture.has_dependent_launch

    def labels(name: str) -> str:
        return params.add(name, "i32*", ctypes.c_uint64, Need.ADDRESS, name)

    label = [f"{labels('groups')}[row] = group;"]
    if scatter_dtype:
        destination = f"{params.row_index('scatter', scatter_dtype)}.at(row)"
        label.append(f"{labels('places')}[row] = group < 0 ? -1 : {destination};")
    call = f"label_rows<{LABELS_PER_CTA}>({table_value(table, params)}, [&](int row, int group)"
    (text,) = paragraphs(
        preamble("gemm/groups.cuh"),
        aliases({"Groups": table_type(table, 1, 0)}),
        [params.declaration()],
        [braced(entry_head(_NAME, CTA_THREADS), [braced(call, label, ");")])],
    )
    launch = CTA_THREADS, table.size_bytes
    return KernelSource(_NAME, gpu.arch, text + "\n", params, *launch, starts_early=early)


@functools.lru_cache(maxsize=256)
def generate_group_check(dtypes: tuple[tuple[str, torch.dtype], ...], gpu: Gpu) -> KernelSource:
    """Generate the kernel that asserts that the offsets, and any gather or scatter, are in range.

    `dtypes` has the name and dtype of each index tensor, starting with the offsets.
    """
    params = ParamsStruct(batch_axes=1)
    early = gpu.architecture.has_dependent_launch
    (_, offsets_dtype), *indices = dtypes
    data, strides = params.tensor("offsets", offsets_dtype)
    sizes = (params.extent("offsets", need) for need in (Need.ROWS, Need.COLUMNS))
    checker = template("GroupCheck", CUDA_TYPES[offsets_dtype], ROWS_PER_CHECKING_CTA, CTA_THREADS)
    checks = [
        f"const {checker} check{{\n    {data}, {strides}.row, {', '.join(sizes)}}};",
        *(f"check.{name}({params.row_index(name, dtype)});" for name, dtype in indices),
        "check.offsets();",
    ]
    body = paragraphs(EARLY_START if early else [], checks)
    (text,) = paragraphs(
        preamble("standalone/group_check.cuh"),
        [params.declaration()],
        [braced(entry_head(_CHECK_NAME, CTA_THREADS), body)],
    )
    return KernelSource(_CHECK_NAME, gpu.arch, text + "\n", params, CTA_THREADS, starts_early=early)
