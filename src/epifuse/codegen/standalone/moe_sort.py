"""Generates the two kernels of a counting sort of tokens' choices of experts."""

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
    """Generate the kernel that `places` the choices in order, or else the one that counts them."""
    name = "epifuse_place_choices" if places else "epifuse_count_choices"
    params = ParamsStruct(batch_axes=0)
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
        work = f"sort.place({{{', '.join(pointer(params, result, 'i32') for result in RESULTS)}}});"
    body = paragraphs(start, EARLY_START if early else [], [work])
    (text,) = paragraphs(
        # Loaded kernels are cached by their text, and each keeps its limit on shared memory. So
        # kernels that need different limits must differ in text.
        [f"// With {shared_bytes} bytes of shared memory.", *preamble("standalone/moe_sort.cuh")],
        [params.declaration()],
        [braced(entry_head(name, THREADS), body)],
    )
    return KernelSource(
        name, gpu.arch, text + "\n", params, THREADS, shared_bytes, starts_early=early
    )
