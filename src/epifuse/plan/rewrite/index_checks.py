"""Device-side assertions that a call's offsets and indices are in range.

An assertion is a function call, and ptxas serializes the wgmma instructions of any kernel that
makes one. So the GEMM kernel only keeps a bad index from reaching memory, and another kernel
makes the assertion.
"""

from dataclasses import replace

import torch

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import Node, descendants
from epifuse.plan.config import Config
from epifuse.plan.problem.groups import scatter_of
from epifuse.plan.problem.layout import NO_MEMORY, View
from epifuse.plan.problem.problem import Problem, Rewriter, Store

ROWS_PER_CHECKING_CTA = 1024


def with_index_checks(problem: Problem, config: Config) -> Problem:
    """Return the problem with an assertion for each index that is not known to be in range.

    An assertion on one of the epilogue's indices is a store of "is out of range" to a view that
    `asserts`, so that it is planned like any other result.
    """
    if config.checked is False:
        return problem
    if problem.groups and not problem.groups.along_k:
        problem = replace(problem, groups=problem.groups._replace(checked=True))
    doubtful = [
        index
        for index, node in enumerate(problem.nodes)
        if node.op == "in_range" and not _is_surely_in_range(problem, *node.operands)
    ]
    if not doubtful:
        return problem
    rewriter = Rewriter(problem.views)
    for index, node in enumerate(problem.nodes):
        rewriter.moved[index] = rewriter.copy(node)
    stores = [store._replace(node=rewriter.moved[store.node]) for store in problem.stores]
    from_accumulator = descendants(problem.nodes, lambda node: node.op == "acc")
    for index in doubtful:
        position, width = rewriter.moved[index], problem.nodes[index].width
        if index in from_accumulator and width > 1:
            # A bad position is -1, so only each row's lowest has to leave the GEMM kernel.
            lowest = rewriter.add(Node("amin", torch.int32, (position,), group=width))
            position, width = rewriter.pick(lowest, Columns()), 1
        is_bad = rewriter.apply("lt", torch.bool, position, rewriter.constant(0, torch.int32))
        axes = problem.spans[index] & problem.stepped_axes
        strides = (*(int(axis in axes) for axis in range(len(problem.sizes))), 1)
        view = View("an index", NO_MEMORY, torch.bool, problem.m, width, strides, asserts=True)
        stores.append(Store(is_bad, *rewriter.placed(view, Columns.run(width))))
    return rewriter.problem(stores, problem.sizes, problem.matmuls, problem.groups)


def checked_group_indices(problem: Problem) -> dict[str, View]:
    """Return a grouped call's offsets, gather and scatter by name, if they are checked."""
    if problem.groups is None or not problem.groups.checked:
        return {}
    views = {"offsets": problem.groups.offsets}
    if gathers := [a.index for a, _ in problem.matmuls if a.index]:
        # The matmuls share one index, which must suit the A with the fewest rows.
        views["gather"] = min(gathers, key=lambda index: index.cols)
    if scatter := scatter_of(problem.views):
        views["scatter"] = scatter
    return views


def _is_surely_in_range(problem: Problem, position: int, size: int) -> bool:
    positions, sizes = _values(problem, position), _values(problem, size)
    return bool(positions and sizes and positions.start >= 0 and positions.stop <= sizes.start)


def _values(problem: Problem, index: int) -> range | None:
    """Return the values that an integer node can take, or None if they are unknown.

    They are known for an `arange`, an argmax and a constant.
    """
    nodes = problem.nodes
    node, operands = nodes[index], nodes[index].operands
    match node.op:
        case "constant" if not node.dtype.is_floating_point:
            return range(int(node.value), int(node.value) + 1)
        case "column":
            return range(node.columns.first, node.columns.last + 1)
        case "row":
            view = problem.views[node.source]
            steps = zip(problem.sizes, view.strides, strict=False)
            return range(view.offset, view.offset + sum((n - 1) * step for n, step in steps) + 1)
        case "cast" if node.dtype in (torch.int32, torch.int64):
            values = _values(problem, operands[0])
            return values if values and -(2**31) <= values.start < values.stop <= 2**31 else None
        case "in_range":  # this node has an assertion of its own
            sizes = _values(problem, operands[1])
            return sizes and range(sizes.stop - 1)
        case "where" if nodes[operands[0]].op == "lt":  # wraps a negative index around
            tested, bound = nodes[operands[0]].operands
            values = _values(problem, tested)
            never_wraps = nodes[bound].is_zero and values and values.start >= 0
            return values if never_wraps and tested == operands[2] else None
        case "bitwise_not":  # extracts the position from the key that an argmax or top-k chose
            for ops in (("cast",), ("pick",), ("top", "amax"), ("key",)):
                node = nodes[node.operands[0]]
                if node.op not in ops or (node.op == "cast" and node.dtype is not torch.int32):
                    return None
            return _values(problem, node.operands[1])
    return None
