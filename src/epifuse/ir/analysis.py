"""Facts about nodes that both the planner and the code generator need."""

import enum
import functools

import torch

from epifuse.formats.numerics.dtypes import NARROW_FLOATS
from epifuse.ir.graph import REDUCTIONS, Node
from epifuse.ir.op_table import OPS


class _Need(enum.IntEnum):
    """The most that any use of a node asks of its accuracy."""

    NARROW = enum.auto()  # it ends in a store of 16 bits or fewer
    SUMMED = enum.auto()  # it ends in a sum, which ends in a wider store
    WIDE = enum.auto()
    EXACT = enum.auto()  # an op would make a small error large


def _is_tolerant(node: Node) -> bool:
    return OPS[node.op].tolerant if node.op in OPS else node.dtype.is_floating_point


def _operand_need(node: Node, place: int, need: _Need) -> _Need:
    if node.op == "coarse":
        return _Need.NARROW
    if node.op == "div" and place == 0:  # as in a mean
        return max(need, _Need.WIDE)
    if not _is_tolerant(node):
        return _Need.EXACT
    return _Need.SUMMED if node.op == "sum" and need is _Need.WIDE else need


@functools.lru_cache(maxsize=1024)
def approximated_nodes(nodes: tuple[Node, ...], stored: tuple[int, ...]) -> frozenset[int]:
    """The nodes that take their op's fast form.

    A node does only if all its uses end in a store of 16 bits or fewer, or in `ef.quantize`,
    through ops that keep a small error small. So `floor(acc / 3)`, `log(sigmoid(acc))` and fp32
    results stay exact. If its own elements reach such a store, it may also feed a sum or a mean, as
    a bias's gradient is.
    """
    rounded = {index for index in stored if nodes[index].dtype in NARROW_FLOATS}
    needs = [_Need.NARROW] * len(nodes)
    for index in set(stored) - rounded:
        needs[index] = _Need.WIDE
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        for place, operand in enumerate(node.operands):
            needs[operand] = max(needs[operand], _operand_need(node, place, needs[index]))
        if index in rounded and node.op not in REDUCTIONS:
            rounded.update(node.operands)
    return frozenset(
        index
        for index, node in enumerate(nodes)
        if node.op in OPS
        and OPS[node.op].fast_cuda
        and needs[index] <= (_Need.SUMMED if index in rounded else _Need.NARROW)
    )


def issue_slots(node: Node, approximated: bool) -> int:
    """Roughly what one evaluation of a node costs a warp."""
    if node.op not in OPS:
        return 0 if node.op == "pick" else len(node.operands)
    op = OPS[node.op]
    return op.fast_cost if approximated else op.cost * (2 if node.dtype == torch.int64 else 1)


def state_bytes(reduction: Node) -> int:
    """The size of a reducer in `kernels/common/reducers.cuh`."""
    values = 2 if reduction.op == "logsumexp" else 1 << (reduction.keep - 1).bit_length()
    return values * reduction.dtype.itemsize
