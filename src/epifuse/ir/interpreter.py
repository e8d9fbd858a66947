"""Run a Program with PyTorch. This interpreter defines what every kernel must compute.

Each node's value is a tensor with all the leading axes (of size 1 where the value is broadcast),
followed by one dimension for the columns.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from epifuse.formats.numerics.dtypes import FP8, RAW_BITS
from epifuse.ir.bit_ops import in_range_unchecked
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import COLUMNS, LOOKUP, REDUCTIONS, Node, Program, Result, is_axis
from epifuse.ir.op_table import OPS, identity


def interpret(
    program: Program,
    accumulators: Sequence[Tensor],
    tensors: Sequence[Tensor],
    scalars: Sequence[float],
    outputs: Sequence[Tensor],
    by_row: bool = False,
    checked: bool = True,
) -> None:
    """Evaluate `program` on its three kinds of source, and write the results into `outputs`.

    `by_row` makes each row's bits independent of the other rows, and is much slower. With
    `checked=False`, an index that is out of range becomes -1, as in a kernel, instead of failing.
    """
    rows, device = accumulators[0].shape[:-1], accumulators[0].device
    stored = {piece.node for result in program.results for piece in result.pieces}
    last_use = {old: index for index, node in enumerate(program.nodes) for old in node.operands}
    values: dict[int, Tensor] = {}
    for index, node in enumerate(program.nodes):
        operands = [values[operand] for operand in node.operands]
        if node.op == "acc":
            value = _picked(accumulators[node.source], node.columns)
        elif node.op == "input":
            value = _read(tensors[node.source].to(device), node, operands, len(rows))
            # An argument that is returned as it is might be overwritten by an earlier result.
            value = value.clone() if index in stored else value
        elif node.op == "in_range" and not checked:
            value = in_range_unchecked(*operands)
        elif by_row and node.dtype.is_floating_point and node.op in OPS:
            value = _row_by_row(OPS[node.op].evaluate, operands)
        elif by_row and node.op in REDUCTIONS and not node.axes:
            value = _row_by_row(partial(_reduced, node=node, rows=torch.Size()), operands)
        elif node.op in REDUCTIONS:
            value = _reduced(operands[0], node, rows)
        elif operands:
            value = _computed(node, operands)
        else:
            value = _generated(node, scalars, rows, device)
        values[index] = value[(None,) * (len(rows) + 1 - value.dim())]
        for operand in set(node.operands) - stored:
            if last_use[operand] == index:
                del values[operand]
    for result, output in zip(program.results, outputs, strict=True):
        if result.pieces:
            _store(result, values, output, rows)


def _row_by_row(function: Callable[..., Tensor], operands: list[Tensor]) -> Tensor:
    """Apply `function` to each row separately, so that no row's bits depend on the others.

    On a whole tensor, PyTorch computes the last elements with different code from the vectorized
    body, and chooses how to split a sum by the number of sums.
    """
    leading = torch.broadcast_shapes(*(operand.shape[:-1] for operand in operands))
    matrices = [operand.expand(*leading, -1).flatten(0, -2).contiguous() for operand in operands]
    rows = [function(*row) for row in zip(*matrices, strict=True)]
    return torch.stack(rows).view(*leading, len(rows[0]))


def _computed(node: Node, operands: list[Tensor]) -> Tensor:
    """Evaluate a node that has operands, and is neither an input nor a reduction."""
    if node.op == "pick":
        return _picked(operands[0], node.columns)
    if node.op == "cast":
        return _cast(operands[0], node.dtype)
    if node.op == "saturate":
        return _saturate(operands[0], node.dtype)
    return OPS[node.op].evaluate(*operands)


def _generated(
    node: Node, scalars: Sequence[float], rows: torch.Size, device: torch.device
) -> Tensor:
    """Evaluate a node that reads no tensor: "column", "row", "size", "number" or "constant"."""
    if node.op == "column":
        return _positions(node.columns, device).to(node.dtype)
    sizes = [rows[axis + 1] for axis in node.axes if axis]
    if node.op == "row":
        return _aligned(
            torch.arange(math.prod(sizes), device=device).view(sizes), node.axes, len(rows)
        )
    value = (
        math.prod(sizes)
        if node.op == "size"
        else scalars[node.source]
        if node.op == "number"
        else node.value
    )
    # Rounding on the host turns a float beyond fp32 into infinity, where `full` would refuse it.
    rounded = torch.tensor(value, dtype=node.dtype, device="cpu").item()
    return torch.full((), rounded, dtype=node.dtype, device=device)


def _positions(columns: Columns, device: torch.device) -> Tensor:
    return columns.at(torch.arange(columns.width, device=device))


def _picked(value: Tensor, columns: Columns) -> Tensor:
    """Select `columns` from the last dimension of `value`, as a view if they are adjacent."""
    if columns == Columns.run(columns.width, columns.offset):
        return value.narrow(-1, columns.offset, columns.width)
    bits = value.view(RAW_BITS[value.element_size()])
    return bits[..., _positions(columns, value.device)].view(value.dtype)


def _aligned(tensor: Tensor, axes: Sequence[int | None], rank: int) -> Tensor:
    """Reshape `tensor` to `rank` leading axes and one last dimension that flattens the rest.

    Within that last dimension, the `LOOKUP` dimensions are outermost.
    """
    order = sorted(
        range(len(axes)),
        key=lambda dim: {LOOKUP: -1, COLUMNS: 0, None: 0}.get(axes[dim], axes[dim] or 0),
    )
    sizes = dict(zip(axes, tensor.shape, strict=True))
    rest = math.prod(
        size for axis, size in zip(axes, tensor.shape, strict=True) if not is_axis(axis)
    )
    return tensor.permute(order).reshape(
        *(sizes.get(axis, 1) for axis in range(-rank - 1, -1)), rest
    )


def _read(tensor: Tensor, node: Node, indices: list[Tensor], rank: int) -> Tensor:
    """Evaluate an "input" node. `indices` has a value for each of its `LOOKUP` dimensions."""
    table = _aligned(tensor, node.axes, rank)
    if not indices:
        return _picked(table, node.columns)
    sizes = [size for axis, size in zip(node.axes, tensor.shape, strict=True) if axis == LOOKUP]
    flat = indices[0].long()
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + index
    flat = flat * (table.size(-1) // math.prod(sizes)) + _positions(node.columns, table.device)
    return table.view(RAW_BITS[table.element_size()]).take_along_dim(flat, -1).view(table.dtype)


def _reduced(value: Tensor, node: Node, rows: torch.Size) -> Tensor:
    """Evaluate the reduction `node` of `value`. `rows` has the sizes of the leading axes."""
    dims = [axis + len(rows) + 1 for axis in node.axes if axis]
    leading = (rows[dim] if dim in dims else -1 for dim in range(len(rows)))
    value = value.expand(*leading, node.groups * node.group).unflatten(
        -1, (node.groups, node.group)
    )
    if node.op == "top":
        return value.topk(node.keep).values.flatten(-2)
    if value.numel() == 0:
        sizes = [1 if dim in dims else size for dim, size in enumerate(value.shape[:-1])]
        return value.new_full(sizes, identity(node.op, node.dtype))
    for dim in dims or [-1]:
        value = getattr(torch, node.op)(value, dim, keepdim=True)
    return value.squeeze(-1).to(node.dtype)


def _store(result: Result, values: dict[int, Tensor], output: Tensor, rows: torch.Size) -> None:
    """Assemble the pieces of `result` from the nodes' `values`, and copy them into `output`."""
    axes = [dim if dim < 0 else COLUMNS for dim in result.dims]
    order = sorted(range(len(axes)), key=axes.__getitem__)
    target = output.permute(order)
    leading = [rows[axis + 1] if axis in axes else 1 for axis in range(-len(rows) - 1, -1)]
    if len(result.pieces) == 1:
        whole = values[result.pieces[0].node].expand(*leading, result.pieces[0].columns.width)
    else:
        whole = output.new_empty((*leading, math.prod(dim for dim in result.dims if dim >= 0)))
        bits = RAW_BITS[output.element_size()]
        for node, columns in result.pieces:
            whole.view(bits)[..., _positions(columns, output.device)] = values[node].view(bits)
    target.copy_(whole.reshape(target.shape))


def _cast(value: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in FP8:
        value = value.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return value.to(dtype)


def _saturate(value: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    if not value.is_floating_point():
        return value.clamp(limits.min, limits.max).to(dtype)
    # fp32 cannot hold the largest int32 or int64, so the top is set after the conversion.
    rounded = value.nan_to_num(0.0).round().clamp(min=limits.min)
    return rounded.to(dtype).masked_fill(rounded >= float(limits.max), limits.max)
