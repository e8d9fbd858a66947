"""Facts about a Program that both the planner and the code generator need."""

import functools

import torch

from epifuse.program.dtypes import NARROW_FLOATS
from epifuse.program.graph import Program
from epifuse.program.table import OPS


@functools.lru_cache(maxsize=1024)
def approximated_nodes(program: Program) -> frozenset[int]:
    """The nodes that take their op's fast form.

    A node does only if all its uses end in a store of 16 bits or fewer, through ops that keep a
    small error small. So `floor(acc / 3)`, `log(sigmoid(acc))` and fp32 results stay exact.
    """
    exact = {
        result for result in program.results if program.nodes[result].dtype not in NARROW_FLOATS
    }
    for index in reversed(range(len(program.nodes))):
        node = program.nodes[index]
        tolerant = OPS[node.op].tolerant if node.op in OPS else node.dtype.is_floating_point
        if index in exact or not tolerant:
            exact.update(node.operands)
    return frozenset(
        index
        for index, node in enumerate(program.nodes)
        if node.op in OPS and OPS[node.op].fast_cuda and index not in exact
    )


def issue_slots(program: Program, index: int) -> int:
    """Roughly what one evaluation of a node costs a warp."""
    node = program.nodes[index]
    if node.op not in OPS:
        return len(node.operands)
    op = OPS[node.op]
    if index in approximated_nodes(program):
        return op.fast_cost
    return op.cost * (2 if node.dtype == torch.int64 else 1)
