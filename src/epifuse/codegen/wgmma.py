"""The wrapper of one wgmma instruction, whose register list no C++ template can spell."""

import textwrap

import torch

from epifuse.codegen.text import CUDA_TYPES, braced
from epifuse.plan.boxes import Phase


def mma_struct(name: str, dtype: torch.dtype, cols: int, phase: Phase) -> str:
    count, element = cols // 2, CUDA_TYPES[dtype]
    registers = textwrap.wrap(", ".join(f"%{index}" for index in range(count)), 88)
    outputs = textwrap.wrap(", ".join(f'"+f"(acc[{index}])' for index in range(count)), 88)
    transposed = ", ".join(str(int(not k_major)) for k_major in (phase.a_k_major, phase.b_k_major))
    body = [
        "asm volatile(",
        f'    "wgmma.mma_async.sync.aligned.m64n{cols}k16.f32.{element}.{element} {{"',
        *(f'    "{line}"' for line in registers),
        f'    "}}, %{count}, %{count + 1}, %{count + 2}, 1, 1, {transposed};"',
        f"    : {outputs[0]}",
        *(f"      {line}" for line in outputs[1:]),
        '    : "l"(a), "l"(b), "n"(int(Accumulate)));',
    ]
    head = f"template <bool Accumulate> static DEV void run(float (&acc)[{count}], u64 a, u64 b)"
    return braced(f"struct {name}", [braced(head, body)], ";")
