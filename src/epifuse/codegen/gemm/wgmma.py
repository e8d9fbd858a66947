"""The wrapper of one wgmma instruction, whose register list no C++ template can spell."""

import textwrap

import torch

from epifuse.arch import HOPPER
from epifuse.codegen.cuda_text import CUDA_TYPES, braced
from epifuse.plan.tile.operand_specs import Phase, piece_cols
from epifuse.plan.tile.tile_shape import Tiling

_PTX_TYPES = CUDA_TYPES | {torch.float32: "tf32", torch.int8: "s8"}


def mma_struct(name: str, tiling: Tiling, phase: Phase, fed: bool = False) -> str:
    """If it is `fed`, or decoded, the left side is in four registers."""
    cols = piece_cols(tiling) if phase.promotes else tiling.wgmma_shape[1]
    count, sparse, integer = cols // 2, phase.b.sparse, phase.dtype is torch.int8
    order = slice(None, None, -1 if tiling.swapped else 1)
    dtypes = [phase.dtype if phase.decoded else feed.dtype for feed in (phase.a, phase.b)][order]
    k_majors = [phase.a_k_major, phase.b_k_major][order]

    left_type, inputs, left = "u64", ['"l"(a)'], f"%{count}"
    if fed or phase.decoded:
        left_type, inputs = "const u32*", [f'"r"(a[{index}])' for index in range(4)]
        left = f"{{{', '.join(f'%{count + index}' for index in range(4))}}}"
        k_majors = k_majors[1:]
    rest = ['"l"(b)', *['"r"(positions)', '"n"(Selector)'] * sparse, '"n"(int(Accumulate))']
    operands = [left, *(f"%{count + len(inputs) + index}" for index in range(len(rest)))]
    operands += ["1", "1"] * (not integer)  # neither side is negated
    operands += [str(int(not k_major)) for k_major in k_majors] * (phase.dtype.itemsize == 2)

    depth = HOPPER.wgmma_k_bytes // phase.dtype.itemsize * (2 if sparse else 1)
    shape = f"m{HOPPER.wgmma_m}n{cols}k{depth}"
    types = ".".join(["s32" if integer else "f32", *(_PTX_TYPES[own] for own in dtypes)])
    registers = textwrap.wrap(", ".join(f"%{index}" for index in range(count)), 88)
    constraint = "+r" if integer else "+f"
    outputs = textwrap.wrap(", ".join(f'"{constraint}"(acc[{i}])' for i in range(count)), 88)
    body = [
        "asm volatile(",
        f'    "wgmma.mma_async{".sp" * sparse}.sync.aligned.{shape}.{types} {{"',
        *(f'    "{line}"' for line in registers),
        f'    "}}, {", ".join(operands)};"',
        f"    : {outputs[0]}",
        *(f"      {line}" for line in outputs[1:]),
        f"    : {', '.join(inputs + rest)});",
    ]
    formals = f"{'i32' if integer else 'float'} (&acc)[{count}], {left_type} a, u64 b"
    head = (
        f"template <bool Accumulate{', int Selector' * sparse}> "
        f"static DEV void run({formals}{', u32 positions' * sparse})"
    )
    return braced(f"struct {name}", [braced(head, body)], ";")
