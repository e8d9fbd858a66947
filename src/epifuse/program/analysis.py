"""Facts about nodes that both the planner and the code generator need."""

import functools

import torch

from epifuse.program.dtypes import NARROW_FLOATS
from epifuse.program.graph import Node
from epifuse.program.table import OPS


@functools.lru_cache(maxsize=1024)
def approximated_nodes(nodes: tuple[Node, ...], stored: tuple[int, ...]) -> frozenset[int]:
    """The nodes that take their op's fast form.

    A node does only if all its uses end in a store of 16 bits or fewer, through ops that keep a
    small error small. So `floor(acc / 3)`, `log(sigmoid(acc))` and fp32 results stay exact.
    """
    exact = {index for index in stored if nodes[index].dtype not in NARROW_FLOATS}
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        tolerant = OPS[node.op].tolerant if node.op in OPS else node.dtype.is_floating_point
        if index in exact or not tolerant:
            exact.update(node.operands)
    return frozenset(
        index
        for index, node in enumerate(nodes)
        if node.op in OPS and OPS[node.op].fast_cuda and index not in exact
    )


def issue_slots(node: Node, approximated: bool) -> int:
    """Roughly what one evaluation of a node costs a warp."""
    if node.op not in OPS:
        return 0 if node.op == "pick" else len(node.operands)
    op = OPS[node.op]
    return op.fast_cost if approximated else op.cost * (2 if node.dtype == torch.int64 else 1)


def state_bytes(reduction: Node) -> int:
    """The size of a reducer in `kernels/reducers.cuh`."""
    values = 2 if reduction.op == "logsumexp" else 1 << (reduction.keep - 1).bit_length()
    return values * reduction.dtype.itemsize
