"""Describes a Program's outputs and inputs: its `Result`s, and the dimensions of its tensors."""

from typing import Any

import torch

from epifuse.errors import refuse
from epifuse.ir.graph import Dims, Piece, Program, Result, is_axis
from epifuse.lowering.aten import Lowering
from epifuse.lowering.steps import Script, step_name
from epifuse.lowering.subclass_results import ToBeCopied, to_be_swizzled, unstored
from epifuse.lowering.values.value import Value, inferred_roles, pieces


def result_of(value: Value, script: Script) -> Result:
    """Build the nodes for all of `value`, and return the Result that stores them."""
    roles = inferred_roles(value, script.rows)
    parts = tuple(Piece(*piece) for piece in pieces(value, roles))
    return Result(_dims(roles, value.shape), value.dtype, parts)


def returned(lowering: Lowering, step: int) -> Result:
    """Return the Result for the value of `step`, in the layout that the step asks for."""
    outcome, script = lowering.outcomes[step], lowering.script
    if not isinstance(outcome, torch.Tensor):
        raise refuse("it returns something other than a tensor")
    if script.steps[step][0] is unstored:
        value = lowering.value(outcome)
        return Result(_dims(inferred_roles(value, script.rows), value.shape), value.dtype, ())
    contiguous = step_name(script.steps[step]) == "contiguous"
    channels_last = contiguous and ("memory_format", torch.channels_last) in script.steps[step][2]
    swizzled = script.steps[step][0] is to_be_swizzled
    result = result_of(lowering.value(outcome), script)
    if isinstance(part := script.steps[step][0], ToBeCopied):
        return result._replace(dtype=part.dtype, contiguous=True, copy=part.copy)
    return result._replace(contiguous=contiguous, swizzled=swizzled, channels_last=channels_last)


def tensor_dims(program: Program, script: Script) -> tuple[Dims, ...]:
    """Return the dimensions of each of the script's tensors, with their leading axes named."""
    # No node reads a tensor that only lends its shape, as to `zeros_like`. Assume that each of its
    # dimensions follows the leading axis of the same size.
    axis_by_size = {
        size: axis - len(script.rows) - 1 for axis, size in enumerate(script.rows) if size > 1
    }
    all_dims = []
    for source, (shape, _) in enumerate(script.tensors):
        reads = [node.axes for _, node in program.find("input") if node.source == source]
        all_dims.append(_dims(reads[0] if reads else tuple(map(axis_by_size.get, shape)), shape))
    return tuple(all_dims)


def _dims(roles: tuple[Any, ...], shape: tuple[int, ...]) -> Dims:
    return tuple(role if is_axis(role) else size for role, size in zip(roles, shape, strict=True))
