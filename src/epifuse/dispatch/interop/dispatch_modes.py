"""Tell PyTorch's FLOP counter and its selective checkpointing which matmuls an operator holds.

Both know only ATen's operators. Each of epifuse's operators therefore describes its work as a list
of `Matmul`s. Everything that depends on how selective checkpointing works is in this file.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from epifuse.dispatch.args.shapes import call_sizes
from epifuse.dispatch.interop.after_import import after_import
from epifuse.ir.graph import ConvParams, Program
from epifuse.ir.passes.conv import POINTWISE, result_pixels
from epifuse.torch_compat import SELECTIVE_CHECKPOINT_MODES, OpOverload, aten_grouped_mm

aten = torch.ops.aten

_RECOMPUTE = (None, False, CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


class Matmul(NamedTuple):
    """One matmul of an operator, with M = `rows`, K = `depth` and N = `width`."""

    a: Tensor
    b: Tensor
    rows: Any  # of all batches, groups or pixels together
    depth: Any
    width: Any
    adds: bool = False  # something is added straight to the accumulator, as a bias is
    offsets: Tensor | None = None  # of a grouped matmul
    conv_params: ConvParams | None = None  # of a convolution
    # Unfused code runs this matmul in the backward pass, so no checkpoint policy would see it.
    is_gradient: bool = False


Describe = Callable[..., Sequence[Matmul]]  # takes an operator's arguments


def program_matmuls(program: Program, tensors: Sequence[Tensor]) -> list[Matmul]:
    """The matmuls of a Program, given its operands followed by its other tensors."""
    grouping, conv_params, count = program.grouping, program.conv_params, len(program.widths)
    rows, widths = call_sizes(program, tensors)
    if grouping and grouping.along_k:  # the groups divide K, so they do not multiply the work
        rows = rows[1:]
    elif (
        conv_params and conv_params.flipped
    ):  # PyTorch counts an input's gradient by the result's pixels
        rows = tensors[0].shape[:-1]
    offsets = tensors[2 * count + len(program.tensors)] if grouping else None
    summands = [program.nodes[index] for _, node in program.find("add") for index in node.operands]
    matmuls = []
    for source, width in enumerate(widths):
        a, b = tensors[2 * source : 2 * source + 2]
        depth = math.prod(b.shape[:-1]) if conv_params else b.shape[-2]
        adds = any(node.op == "acc" and node.source == source for node in summands)
        matmuls.append(Matmul(a, b, math.prod(rows), depth, width, adds, offsets, conv_params))
    return matmuls


def register_matmuls(op: OpOverload, describe: Describe) -> None:
    """Have `op` counted, and saved by a checkpoint, as the matmuls that `describe` lists."""

    def count_flops(*args: Any, out_val: Any = None) -> Any:
        return sum(2 * matmul.rows * matmul.depth * matmul.width for matmul in describe(*args))

    def register_formula(flop_counter: ModuleType) -> None:
        flop_counter.register_flop_formula(op.overloadpacket, get_raw=True)(count_flops)

    # That module imports Triton, which is slow, and a counter copies the formulas when it is made.
    after_import("torch.utils.flop_counter", register_formula)
    for mode in SELECTIVE_CHECKPOINT_MODES:
        torch.library.register_torch_dispatch(op, mode, functools.partial(_checkpointed, describe))


def _checkpointed(describe: Describe, mode: Any, *call: Any) -> Any:
    """Let a mode of selective checkpointing handle one call, with its policy extended."""
    policy = getattr(mode, "policy_fn", None)
    if policy is None:  # after PyTorch 2.11, recomputation repeats the forward pass's decisions
        return mode.__torch_dispatch__(*call)
    mode.policy_fn = functools.partial(_extended_policy, policy, describe)
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        mode.policy_fn = policy


def _extended_policy(
    policy: Callable[..., Any], describe: Describe, context: Any, op: Any, *args: Any
) -> Any:
    """Save `op` if `policy` saves either it or the ATen counterpart of any of its matmuls.

    A policy may count its calls, to save every second matmul, so it is asked about each of them.
    """
    decisions = [policy(context, op, *args)]
    for matmul in describe(*args):
        for counterpart, arguments, result_shape in _counterparts(matmul):
            aten_context = copy.copy(context)
            if getattr(context, "op_output", None) is not None:  # PyTorch 2.11 has none
                aten_context.op_output = _placeholder(matmul.a, *result_shape)
            decisions.append(policy(aten_context, counterpart, *arguments))
            if decisions[-1] not in _RECOMPUTE:
                break
    return next((decision for decision in decisions if decision not in _RECOMPUTE), decisions[0])


def _placeholder(like: Tensor, *shape: Any) -> Tensor:
    """A tensor with a shape but no values, for a policy that chooses by size."""
    return torch.empty((), dtype=like.dtype, device=like.device).expand(shape)


def _counterparts(matmul: Matmul) -> Iterator[tuple[Any, tuple[Any, ...], tuple[Any, ...]]]:
    """The ATen calls that unfused code might make: each operator, arguments and result shape."""
    a, b, rows, depth, width, adds, offsets, conv_params, is_gradient = matmul
    runs_epilogue_alone = isinstance(depth, int) and depth == 0
    if is_gradient or runs_epilogue_alone:
        return
    placeholder = functools.partial(_placeholder, a)

    # A Program holds a 1 x 1 convolution as a plain matmul with these shapes.
    if conv_params or (a.dim() == b.dim() == 4 and b.shape[:2] == (1, 1)):
        conv = conv_params or POINTWISE
        images, *pixels = result_pixels(conv, a.shape)
        image = placeholder(images, a.shape[3], *a.shape[1:3])
        weight = placeholder(width, a.shape[3] // conv.groups, *conv.size)
        options = conv.stride, conv.before, conv.dilation, False, (0, 0), conv.groups
        yield aten.convolution.default, (image, weight, None, *options), (images, width, *pixels)
        if conv_params:
            return
    if offsets is None and b.dim() > 2:
        batch = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
        left, right = placeholder(batch, a.shape[-2], depth), placeholder(batch, depth, width)
        yield aten.bmm.default, (left, right), (batch, a.shape[-2], width)
        return
    left, right = placeholder(rows, depth), placeholder(depth, width)
    if offsets is not None:
        yield aten_grouped_mm, (left, placeholder(*b.shape), offsets), (rows, width)
    yield aten.mm.default, (left, right), (rows, width)
    if adds:
        yield aten.addmm.default, (placeholder(width), left, right), (rows, width)
