"""Facts about nodes that both the planner and the code generator need."""

import enum
import functools

import torch

from epifuse.formats.numerics.dtypes import LOW_PRECISION_FLOATS
from epifuse.ir.graph import REDUCTIONS, Node
from epifuse.ir.op_table import OPS


class _Need(enum.IntEnum):
    """The accuracy that a node's most demanding use requires, from the least to the most."""

    LOW_PRECISION = enum.auto()  # the value ends in a store of 16 bits or fewer
    SUMMED = enum.auto()  # the value ends in a sum, which ends in a wider store
    FP32 = enum.auto()  # the value ends in a wider store
    EXACT = enum.auto()  # a later op would make a small error large


def _is_tolerant(node: Node) -> bool:
    return OPS[node.op].tolerant if node.op in OPS else node.dtype.is_floating_point


def _operand_need(node: Node, position: int, need: _Need) -> _Need:
    """Return the accuracy required of the operand at `position`, given the `need` of `node`."""
    if node.op == "coarse":
        return _Need.LOW_PRECISION
    if node.op == "div" and position == 0:  # as in a mean
        return max(need, _Need.FP32)
    if not _is_tolerant(node):
        return _Need.EXACT
    return _Need.SUMMED if node.op == "sum" and need is _Need.FP32 else need


@functools.lru_cache(maxsize=1024)
def approximated_nodes(nodes: tuple[Node, ...], stored: tuple[int, ...]) -> frozenset[int]:
    """Return the nodes that may use their op's fast approximation, given the `stored` nodes.

    A node qualifies only if all its uses end in a store of 16 bits or fewer, or in `ef.quantize`,
    through ops that keep a small error small. So `floor(acc / 3)`, `log(sigmoid(acc))` and fp32
    results stay exact. A node whose own elements reach such a store may also be summed or averaged
    into a wider result, as happens for a bias's gradient.
    """
    rounded = {
        index
        for index in stored  # a quantized copy stores a "coarse" node in fp32
        if nodes[index].dtype in LOW_PRECISION_FLOATS or nodes[index].op == "coarse"
    }
    needs = [_Need.LOW_PRECISION] * len(nodes)
    for index in set(stored) - rounded:
        needs[index] = _Need.FP32
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        for position, operand in enumerate(node.operands):
            needs[operand] = max(needs[operand], _operand_need(node, position, needs[index]))
        if index in rounded and node.op not in REDUCTIONS:
            rounded.update(node.operands)
    return frozenset(
        index
        for index, node in enumerate(nodes)
        if node.op in OPS
        and OPS[node.op].fast_cuda
        and needs[index] <= (_Need.SUMMED if index in rounded else _Need.LOW_PRECISION)
    )


def issue_slots(node: Node, approximated: bool) -> int:
    """Estimate the instruction issue slots that a warp spends on one evaluation of `node`."""
    if node.op not in OPS:
        return 0 if node.op == "pick" else len(node.operands)
    op = OPS[node.op]
    return op.fast_cost if approximated else op.cost * (2 if node.dtype == torch.int64 else 1)


def state_bytes(reduction: Node) -> int:
    """Return the size of the reduction's running state, as in `kernels/common/reducers.cuh`."""
    values = 2 if reduction.op == "logsumexp" else 1 << (reduction.keep - 1).bit_length()
    return values * reduction.dtype.itemsize
