"""Generates the kernels before and after the matmul that stores a cross-entropy's exponentials."""

import ctypes
import functools

import torch

from epifuse.arch import WARP_THREADS, Gpu
from epifuse.codegen.cuda_text import CUDA_TYPES, braced, named, paragraphs, template
from epifuse.codegen.kernel_source import (
    EARLY_START,
    KernelSource,
    Need,
    ParamsStruct,
    entry_head,
    preamble,
)
from epifuse.codegen.standalone.moe_rows import matrix, pointer

WARPS = 8
_THREADS = WARPS * WARP_THREADS
_CTAS_PER_SM = 4  # left to itself, ptxas would spill registers to fit 8
_EXTENT_COUNT = 8  # the fields of `LossExtents`
_BUFFERS = {  # the fields of `LossBuffers`
    "shifts": "float",
    "columns": "i32",
    "divisor": "float",
    "sums": "float",
    "factors": "float",
    "scaled_x": "bf16",
    "losses": "float",
    "logsumexp": "float",
}


@functools.lru_cache(maxsize=256)
def generate_loss_rows(
    step: str, vector_width: int, bias: torch.dtype, class_weight: torch.dtype, gpu: Gpu
) -> KernelSource:
    """Generate the kernel that runs `step`, which is "start" or "finish", of `LossRows`."""
    name, params = f"epifuse_{step}_loss", ParamsStruct(batch_axes=0)
    early = gpu.architecture.has_dependent_launch
    extents = params.schedule("extents", "LossExtents", ctypes.c_int64, _EXTENT_COUNT)
    softcap = params.add("softcap", "float", ctypes.c_float, Need.SCHEDULE)
    matrices = {
        "x": torch.bfloat16,
        "weight": torch.bfloat16,
        "bias": bias,
        "target": torch.int64,
        "class_weight": class_weight,
        "incoming": torch.float32,
        "exponentials": torch.bfloat16,
    }
    counts = named("Threads", _THREADS), named("VectorWidth", vector_width)
    kind = template("LossRows", *counts, CUDA_TYPES[bias], CUDA_TYPES[class_weight])
    buffers = ", ".join(pointer(params, *item) for item in _BUFFERS.items())
    start = [
        *(matrix(params, *item) for item in matrices.items()),
        f"const LossBuffers out{{{buffers}}};",
        f"const {kind} rows{{{extents}, {softcap}, {', '.join(matrices)}, out}};",
    ]
    body = paragraphs(start, EARLY_START if early else [], [f"rows.{step}();"])
    (text,) = paragraphs(
        preamble("standalone/loss_rows.cuh"),
        [params.declaration()],
        [braced(entry_head(name, _THREADS, _CTAS_PER_SM), body)],
    )
    return KernelSource(
        name, gpu.arch, text + "\n", params, _THREADS, 4 * WARPS, starts_early=early
    )
