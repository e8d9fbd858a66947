"""Checks and rewrites for the epilogue of a grouped matmul.

The epilogue is traced as for a single matrix, with a single slice of each `ef.per_group` tensor. A
node that reads such a slice therefore differs between rows, although its `axes` do not say so.

The groups need not cover all the rows. Rows inside a group are *live*. Rows past the last group
must be left out of reductions.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from epifuse.errors import UnsupportedEpilogue
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import (
    LOOKUP,
    REDUCTIONS,
    ROWS,
    UPSTREAM_MATMUL,
    Builder,
    Node,
    Piece,
    Program,
    Result,
    ancestors,
    descendants,
)
from epifuse.ir.joint_graph import RESULT, JointGraph
from epifuse.ir.op_table import identity

MAX_GROUPS = 1024

_NO_GRADIENT = (
    "A gradient cannot pass through a reduction over rows in an epilogue that has an ef.per_group "
    "argument. Detach that reduction, or apply it to the call's result."
)


class PerGroup:
    """A tensor argument with one slice for each group, as `ef.per_group` marks it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def is_over_rows(node: Node) -> bool:
    """Whether `node` is a reduction over leading axes, rather than over columns."""
    return node.op in REDUCTIONS and bool(node.axes)


def has_rows(result: Result, rows: int) -> bool:
    """Whether the first dimension of `result` is the matmul's M, whose size is `rows`."""
    if rows == 1 and result.dims[:1] == (1,):
        return not result.rowless
    return result.dims[:1] == (ROWS,)


def _may_have_rows(result: Result, rows: int) -> bool:
    """Whether any dimension of `result` may be M. A trace of a single row does not say which."""
    return ROWS in result.dims or (rows == 1 and not result.rowless)


def needs_rows_axis(program: Program) -> bool:
    """Whether a grouped Program that runs on one row must tell that row from a broadcast."""
    has_rowless = any(result.rowless for result in program.results)
    return has_rowless or any(map(is_over_rows, program.nodes))


def scattered_results(program: Program, rows: int) -> list[int]:
    """Return the indices of the results whose rows the call's `scatter` index places."""
    count = program.grouping.scattered if program.grouping else 0
    return [index for index, result in enumerate(program.results[:count]) if has_rows(result, rows)]


def _tail(nodes: Sequence[Node], result: Result) -> list[int]:
    """Return the nodes that `result` needs, going back no further than reductions over rows."""
    stops = {index for index, node in enumerate(nodes) if is_over_rows(node)}
    return ancestors(nodes, (piece.node for piece in result.pieces), stops)


def _reads(nodes: Sequence[Node], among: Sequence[int], sources: Collection[int]) -> bool:
    """Whether any of the nodes whose indices are in `among` reads a tensor in `sources`."""
    return any(nodes[index].op == "input" and nodes[index].source in sources for index in among)


def check_groupable(program: Program, per_group: Sequence[int], rows: int, scatters: bool) -> None:
    """Raise an error if `program` cannot be the epilogue of a grouped matmul."""
    for _, node in program.find("input"):
        if node.source in per_group and ROWS in node.axes:
            raise ValueError(
                f"The epilogue's tensor {node.source} is marked with ef.per_group, but its slices "
                "have one value for each row. Pass a per-row argument without the mark."
            )
    for index, result in enumerate(program.results):
        if scatters and ROWS in result.dims[1:]:
            raise UnsupportedEpilogue(
                f"Result {index} does not have its rows first, so `scatter` cannot place them. "
                "Transpose it after the call."
            )
        lacks_rows = not _may_have_rows(result, rows)
        if lacks_rows and _reads(program.nodes, _tail(program.nodes, result), per_group):
            raise UnsupportedEpilogue(
                f"Result {index} differs between groups, but has no rows to hold that. Compute it "
                "outside the call."
            )


def check_differentiable(joint: JointGraph) -> None:
    """Raise an error if an epilogue with per-group tensors has gradients that cannot be computed.

    Each sum of gradients over rows must come from a broadcast in the forward pass, and no call may
    be deferred to PyTorch.
    """
    if joint.deferred:
        raise NotImplementedError(
            f"PyTorch must finish this epilogue's gradient, with {joint.deferred[0].name}, "
            "and knows nothing of its ef.per_group arguments. Detach what is indexed."
        )
    program, first = joint.program, joint.first_cotangent
    backward = descendants(program.nodes, lambda node: node.op == "input" and node.source >= first)
    references = joint.gradients[: len(program.widths)]
    results = (program.results[ref[1]] for ref in references if ref and ref[0] == RESULT)
    needed = ancestors(program.nodes, (piece.node for result in results for piece in result.pieces))
    if any(index in backward and is_over_rows(program.nodes[index]) for index in needed):
        raise NotImplementedError(_NO_GRADIENT)


def with_terms_by_row(
    program: Program,
    per_group: Collection[int],
    of_per_group: Sequence[bool],
    cotangents: Collection[int],
    one_row: bool,
) -> tuple[Program, tuple[bool, ...]]:
    """Remove from a backward Program the sums over rows that must be taken group by group.

    Such sums are in the gradients of per-group tensors, which `of_per_group` flags, and in results
    that scale a sum by a per-group tensor. Those results get one term for each row instead, which
    the caller must sum. Returns the new Program, and a flag for each result that was changed.
    """
    nodes, builder = program.nodes, Builder(program.nodes)
    sources = {"acc": [UPSTREAM_MATMUL], "input": cotangents}
    backward = descendants(nodes, lambda node: node.source in sources.get(node.op, ()))
    results, changed = [], []
    for result, is_of_per_group in zip(program.results, of_per_group, strict=True):
        tail = _tail(nodes, result)
        scaled = ROWS not in result.dims and not one_row and _reads(nodes, tail, per_group)
        changed.append(is_of_per_group or scaled)
        if not changed[-1]:
            results.append(result)
            continue
        if not one_row and _reads(nodes, tail, cotangents):
            raise NotImplementedError(_NO_GRADIENT)
        moved: dict[int, int] = {}
        for index in tail:
            moved[index] = _unsummed(builder, index, moved) if index in backward else index
        pieces = tuple(Piece(moved[node], columns) for node, columns in result.pieces)
        results.append(result._replace(dims=(ROWS, *result.dims), pieces=pieces))
    return program.with_results(builder, results), tuple(changed)


def _unsummed(builder: Builder, index: int, moved: dict[int, int]) -> int:
    """Copy a node without its sum over rows. `moved` maps earlier nodes to their copies."""
    node = builder.nodes[index]
    # What remains is a reduction over single columns, which a "pick" can still read.
    if is_over_rows(node):
        return builder.add(node._replace(axes=()))
    whole = builder.nodes[node.operands[0]] if node.op == "pick" else node
    if is_over_rows(whole) and node.columns == Columns.run(whole.width):
        return whole.operands[0]
    return builder.add(node._replace(operands=tuple(moved[old] for old in node.operands)))


def over_live_rows(builder: Builder, node: Node, live: int) -> Node:
    """Return the reduction `node`, restricted to the rows where the node `live` is true."""
    (terms,) = node.operands
    return node._replace(operands=(builder.masked(live, terms, identity(node.op, node.dtype)),))


def counting_live_rows(program: Program) -> Program:
    """Replace each "size" node with a sum of ones over rows, so that only live rows count."""

    def rewrite(builder: Builder, _: int, node: Node) -> int:
        if node.op != "size":
            return builder.add(node)
        row, zero = builder.add(node._replace(op="row")), builder.constant(0, torch.int64)
        ones = builder.cast(builder.apply("ge", torch.bool, row, zero), torch.float32)
        total = builder.add(Node("sum", torch.float32, (ones,), axes=node.axes))
        return builder.cast(builder.pick(total, Columns()), node.dtype)

    return program.rewritten(rewrite) if any(program.find("size")) else program


def group_and_liveness(builder: Builder, group: int) -> tuple[int, int]:
    """Return nodes for a group index that is safe to read with, and for whether the row is live.

    The node `group` has each row's group, or -1 for a row past the last group.
    """
    zero = builder.constant(0, torch.int32)
    safe = builder.apply("maximum", torch.int32, group, zero)
    return safe, builder.apply("ge", torch.bool, group, zero)


def ungrouped(program: Program, rows: int) -> Program:
    """Return an equivalent Program with no `Grouping`, for the interpreter.

    The new Program takes one more tensor, which has each row's group, or -1. It looks up the slices
    of per-group tensors by that tensor, and stores zeros in the rows that are not live.
    """
    per_group = program.grouping.per_group if program.grouping else ()
    groups = Node("input", torch.int32, source=len(program.tensors), axes=(ROWS,))
    by_row: set[int] = set()

    def rewrite(builder: Builder, index: int, node: Node) -> int:
        old = program.nodes[index]
        varies = old.op == "acc" or ROWS in old.axes or not by_row.isdisjoint(old.operands)
        if (varies or _reads(program.nodes, [index], per_group)) and not is_over_rows(old):
            by_row.add(index)
        group, live = group_and_liveness(builder, builder.add(groups))
        if node.op == "input" and node.source in per_group:
            node = node._replace(axes=(LOOKUP, *node.axes), operands=(group, *node.operands))
        # The range check would raise an error even for a row that is not live.
        if node.op == "in_range" and index in by_row:
            lookup, size = node.operands
            node = node._replace(operands=(builder.masked(live, lookup), size))
        return builder.add(over_live_rows(builder, node, live) if is_over_rows(node) else node)

    plain = replace(program.rewritten(rewrite), grouping=None)
    builder = Builder(plain.nodes)
    _, live = group_and_liveness(builder, builder.add(groups))
    results = [
        result._replace(pieces=tuple(Piece(builder.masked(live, n), c) for n, c in result.pieces))
        if _may_have_rows(result, rows)
        else result
        for result in plain.results
    ]
    return plain.with_results(builder, results)
