"""The wrapper of one wgmma instruction, whose register list no C++ template can spell."""

import textwrap

import torch

from epifuse.codegen.text import CUDA_TYPES, braced
from epifuse.plan.boxes import Phase
from epifuse.plan.tiling import Tiling, step_elements


def mma_struct(name: str, dtype: torch.dtype, tiling: Tiling, phase: Phase) -> str:
    _, cols = tiling.wgmma_shape
    count, depth = cols // 2, step_elements(dtype) // 4
    element = "tf32" if dtype is torch.float32 else CUDA_TYPES[dtype]
    registers = textwrap.wrap(", ".join(f"%{index}" for index in range(count)), 88)
    outputs = textwrap.wrap(", ".join(f'"+f"(acc[{index}])' for index in range(count)), 88)
    k_majors = (phase.a_k_major, phase.b_k_major)[:: -1 if tiling.swapped else 1]
    transposed = "".join(f", {int(not k_major)}" for k_major in k_majors) * (dtype.itemsize == 2)
    body = [
        "asm volatile(",
        f'    "wgmma.mma_async.sync.aligned.m64n{cols}k{depth}.f32.{element}.{element} {{"',
        *(f'    "{line}"' for line in registers),
        f'    "}}, %{count}, %{count + 1}, %{count + 2}, 1, 1{transposed};"',
        f"    : {outputs[0]}",
        *(f"      {line}" for line in outputs[1:]),
        '    : "l"(a), "l"(b), "n"(int(Accumulate)));',
    ]
    head = f"template <bool Accumulate> static DEV void run(float (&acc)[{count}], u64 a, u64 b)"
    return braced(f"struct {name}", [braced(head, body)], ";")
