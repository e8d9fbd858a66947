"""Generates the wrapper of one wgmma instruction, whose register list no C++ template can spell."""

import textwrap

import torch

from epifuse.arch import HOPPER
from epifuse.codegen.cuda_text import CUDA_TYPES, braced
from epifuse.plan.tile.operand_specs import Phase, piece_cols
from epifuse.plan.tile.tile_shape import Tiling

_PTX_TYPES = CUDA_TYPES | {torch.float32: "tf32", torch.int8: "s8"}


def mma_struct(name: str, tiling: Tiling, phase: Phase, a_in_registers: bool = False) -> str:
    """Return the struct `name`, whose `run` issues one wgmma for `phase`.

    The left operand is normally a shared-memory descriptor. It is four registers instead if
    `a_in_registers` is set, or if the main loop dequantizes that operand.
    """
    cols = piece_cols(tiling, phase) if phase.promotes else tiling.wgmma_shape[1]
    count, sparse, integer = cols // 2, phase.b.sparse, phase.dtype is torch.int8
    order = slice(None, None, -1 if tiling.swapped else 1)
    dtypes = [
        phase.dtype if phase.dequantized else operand.dtype for operand in (phase.a, phase.b)
    ][order]
    k_majors = [phase.a_k_major, phase.b_k_major][order]

    left_type, inputs, left = "u64", ['"l"(a)'], f"%{count}"
    if a_in_registers or phase.dequantized:
        left_type, inputs = "const u32*", [f'"r"(a[{index}])' for index in range(4)]
        left = f"{{{', '.join(f'%{count + index}' for index in range(4))}}}"
        k_majors = k_majors[1:]
    sparse_inputs = ['"r"(positions)', '"n"(Selector)'] if sparse else []
    rest = ['"l"(b)', *sparse_inputs, '"n"(int(Accumulate))']
    operands = [left, *(f"%{count + len(inputs) + index}" for index in range(len(rest)))]
    if not integer:
        operands += ["1", "1"]  # neither operand is negated
    if phase.dtype.itemsize == 2:  # only 16-bit operands can be transposed
        operands += [str(int(not k_major)) for k_major in k_majors]

    depth = HOPPER.wgmma_k_bytes // phase.dtype.itemsize * (2 if sparse else 1)
    shape = f"m{HOPPER.wgmma_m}n{cols}k{depth}"
    types = ".".join(["s32" if integer else "f32", *(_PTX_TYPES[dtype] for dtype in dtypes)])
    registers = textwrap.wrap(", ".join(f"%{index}" for index in range(count)), 88)
    constraint = "+r" if integer else "+f"
    outputs = textwrap.wrap(", ".join(f'"{constraint}"(acc[{i}])' for i in range(count)), 88)
    opcode = "wgmma.mma_async.sp" if sparse else "wgmma.mma_async"
    body = [
        "asm volatile(",
        f'    "{opcode}.sync.aligned.{shape}.{types} {{"',
        *(f'    "{line}"' for line in registers),
        f'    "}}, {", ".join(operands)};"',
        f"    : {outputs[0]}",
        *(f"      {line}" for line in outputs[1:]),
        f"    : {', '.join(inputs + rest)});",
    ]
    formals = f"{'i32' if integer else 'float'} (&acc)[{count}], {left_type} a, u64 b"
    template_formals = "bool Accumulate"
    if sparse:
        template_formals += ", int Selector"
        formals += ", u32 positions"
    head = f"template <{template_formals}> static DEV void run({formals})"
    return braced(f"struct {name}", [braced(head, body)], ";")
