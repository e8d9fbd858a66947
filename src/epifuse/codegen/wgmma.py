"""The wrapper of one wgmma instruction, whose register list no C++ template can spell."""

import textwrap

import torch

from epifuse.codegen.text import CUDA_TYPES, braced
from epifuse.plan.boxes import Phase
from epifuse.plan.tiling import Tiling, step_elements


def mma_struct(
    name: str, dtype: torch.dtype, tiling: Tiling, phase: Phase, fed: bool = False
) -> str:
    """If it is `fed`, A is in four registers."""
    _, cols = tiling.wgmma_shape
    count, depth = cols // 2, step_elements(dtype) // 4
    element = "tf32" if dtype is torch.float32 else CUDA_TYPES[dtype]
    registers = textwrap.wrap(", ".join(f"%{index}" for index in range(count)), 88)
    outputs = textwrap.wrap(", ".join(f'"+f"(acc[{index}])' for index in range(count)), 88)
    k_majors = (phase.a_k_major, phase.b_k_major)[:: -1 if tiling.swapped else 1]
    a_type, a_operands, a_text = "u64", ['"l"(a)'], f"%{count}"
    if fed:
        a_type, a_operands = "const u32*", [f'"r"(a[{index}])' for index in range(4)]
        a_text = f"{{{', '.join(f'%{count + index}' for index in range(4))}}}"
        k_majors = k_majors[1:]
    b_index = count + len(a_operands)
    transposed = "".join(f", {int(not k_major)}" for k_major in k_majors) * (dtype.itemsize == 2)
    body = [
        "asm volatile(",
        f'    "wgmma.mma_async.sync.aligned.m64n{cols}k{depth}.f32.{element}.{element} {{"',
        *(f'    "{line}"' for line in registers),
        f'    "}}, {a_text}, %{b_index}, %{b_index + 1}, 1, 1{transposed};"',
        f"    : {outputs[0]}",
        *(f"      {line}" for line in outputs[1:]),
        f'    : {", ".join(a_operands)}, "l"(b), "n"(int(Accumulate)));',
    ]
    operands = f"float (&acc)[{count}], {a_type} a, u64 b"
    head = f"template <bool Accumulate> static DEV void run({operands})"
    return braced(f"struct {name}", [braced(head, body)], ";")
