"""The text of the two kernels that sort tokens' choices of experts."""

import ctypes
import functools

import torch

from epifuse.arch import Gpu
from epifuse.codegen.cuda_text import CUDA_TYPES, braced, named, paragraphs, template
from epifuse.codegen.kernel_source import (
    EARLY_START,
    KernelSource,
    ParamsStruct,
    entry_head,
    preamble,
)
from epifuse.codegen.standalone.moe_rows import matrix, pointer
from epifuse.plan.standalone.moe_sort import MOST_CTAS, THREADS, WARPS, SortPlan

RESULTS = ("offsets", "gather", "slots", "order")


@functools.lru_cache(maxsize=256)
def generate_sort(places: bool, dtype: torch.dtype, bins: int, gpu: Gpu) -> KernelSource:
    """The kernel that `places` the choices, or the one that counts them for it."""
    name = "epifuse_place_choices" if places else "epifuse_count_choices"
    params = ParamsStruct(0)
    early = gpu.architecture.has_dependent_launch
    extents = params.schedule("extents", "SortExtents", ctypes.c_int64, len(SortPlan._fields))
    counts = named("Warps", WARPS), named("MostCtas", MOST_CTAS)
    shared_rows = WARPS + 2 if places else 1
    shared_bytes = 4 * (shared_rows * bins + WARPS)
    start = [
        matrix(params, "experts", dtype),
        f"const {template('ExpertSort', *counts, CUDA_TYPES[dtype])} sort"
        f"{{{extents}, experts, {pointer(params, 'cta_counts', 'u32')}}};",
        f"sort.clear({named('rows', shared_rows)});",
    ]
    work = "sort.count();"
    if places:
        work = f"sort.place({{{', '.join(pointer(params, own, 'i32') for own in RESULTS)}}});"
    (text,) = paragraphs(
        # A loaded kernel is known by its text, and keeps its limit on shared memory.
        [f"// With {shared_bytes} bytes of shared memory.", *preamble("standalone/moe_sort.cuh")],
        [params.declaration()],
        [braced(entry_head(name, THREADS), paragraphs(start, EARLY_START * early, [work]))],
    )
    return KernelSource(
        name, gpu.arch, text + "\n", params, THREADS, shared_bytes, starts_early=early
    )
