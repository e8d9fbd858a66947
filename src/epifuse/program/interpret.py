"""Run a Program with PyTorch. This defines what every kernel must compute."""

from collections.abc import Sequence

import torch

from epifuse.program.dtypes import FP8
from epifuse.program.graph import Axes, Program
from epifuse.program.table import OPS


def interpret(
    program: Program, acc: torch.Tensor, tensors: Sequence[torch.Tensor], numbers: Sequence[float]
) -> list[torch.Tensor]:
    """Return the results, which broadcast to `acc` and may be views of the inputs."""
    last_use = {
        operand: index for index, node in enumerate(program.nodes) for operand in node.operands
    }
    values: dict[int, torch.Tensor] = {}
    for index, node in enumerate(program.nodes):
        operands = [values[operand] for operand in node.operands]
        match node.op:
            case "acc":
                value = acc
            case "input":
                value = _align(tensors[node.source], node.axes, acc.dim()).to(acc.device)
            case "number":
                value = _scalar(numbers[node.source], node.dtype, acc.device)
            case "constant":
                value = _scalar(node.value, node.dtype, acc.device)
            case "cast":
                value = _cast(operands[0], node.dtype)
            case "saturate":
                value = _saturate(operands[0], node.dtype)
            case _:
                value = OPS[node.op].evaluate(*operands)
        values[index] = value
        for operand in set(node.operands).difference(program.results):
            if last_use[operand] == index:
                del values[operand]
    return [values[result] for result in program.results]


def _align(tensor: torch.Tensor, axes: Axes, rank: int) -> torch.Tensor:
    """Put each dimension of `tensor` at the accumulator's axis that it runs along."""
    bound = [axis for axis in axes if axis is not None]
    tensor = tensor.squeeze(tuple(dim for dim, axis in enumerate(axes) if axis is None))
    return tensor[(None,) * (rank - len(bound))].movedim(list(range(-len(bound), 0)), bound)


def _scalar(value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    # Rounding on the host turns a float beyond fp32 into infinity, where `full` would refuse it.
    held = torch.tensor(value, dtype=dtype, device="cpu").item()
    return torch.full((), held, dtype=dtype, device=device)


def _cast(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype in FP8:
        value = value.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return value.to(dtype)


def _saturate(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limits = torch.iinfo(dtype)
    if not value.is_floating_point():
        return value.clamp(limits.min, limits.max).to(dtype)
    # fp32 cannot hold the largest int32 or int64, so the top is set after the conversion.
    rounded = value.nan_to_num(0.0).round().clamp(min=limits.min)
    return rounded.to(dtype).masked_fill(rounded >= float(limits.max), limits.max)
