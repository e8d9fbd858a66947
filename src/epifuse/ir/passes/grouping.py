"""What groups mean for a Program. It is traced for one matrix, and for one slice of each per-group
tensor, so the nodes that read such a slice differ between rows without saying so.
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
    """An argument with one slice for each group."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def is_over_rows(node: Node) -> bool:
    return node.op in REDUCTIONS and bool(node.axes)


def has_rows(result: Result, rows: int) -> bool:
    """Whether the result's first dimension is the product's rows, of which there are `rows`."""
    if rows == 1 and result.dims[:1] == (1,):
        return not result.rowless
    return result.dims[:1] == (ROWS,)


def _may_have_rows(result: Result, rows: int) -> bool:
    """In any dimension. A trace of a single row does not say which."""
    return ROWS in result.dims or (rows == 1 and not result.rowless)


def needs_rows_axis(program: Program) -> bool:
    """Of a grouped Program that runs on one row: whether it tells that row from a broadcast."""
    return any(own.rowless for own in program.results) or any(map(is_over_rows, program.nodes))


def scattered_results(program: Program, rows: int) -> list[int]:
    count = program.grouping.scattered if program.grouping else 0
    return [index for index, own in enumerate(program.results[:count]) if has_rows(own, rows)]


def _tail(nodes: Sequence[Node], result: Result) -> list[int]:
    """What a result needs, as far back as the reductions over rows."""
    stops = {index for index, node in enumerate(nodes) if is_over_rows(node)}
    return ancestors(nodes, (piece.node for piece in result.pieces), stops)


def _reads(nodes: Sequence[Node], among: Sequence[int], sources: Collection[int]) -> bool:
    return any(nodes[index].op == "input" and nodes[index].source in sources for index in among)


def check_groupable(program: Program, per_group: Sequence[int], rows: int, scatters: bool) -> None:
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
        lone = not _may_have_rows(result, rows)
        if lone and _reads(program.nodes, _tail(program.nodes, result), per_group):
            raise UnsupportedEpilogue(
                f"Result {index} differs between groups, but has no rows to hold that. Compute it "
                "outside the call."
            )


def check_differentiable(derivative: JointGraph) -> None:
    """With per-group tensors, each sum of gradients over rows must come from a broadcast."""
    if derivative.deferred:
        raise NotImplementedError(
            f"PyTorch must finish this epilogue's gradient, with {derivative.deferred[0].name}, "
            "and knows nothing of its ef.per_group arguments. Detach what is indexed."
        )
    program, first = derivative.program, derivative.first_cotangent
    backward = descendants(program.nodes, lambda node: node.op == "input" and node.source >= first)
    references = derivative.gradients[: len(program.widths)]
    results = (program.results[own[1]] for own in references if own and own[0] == RESULT)
    needed = ancestors(program.nodes, (piece.node for own in results for piece in own.pieces))
    if any(index in backward and is_over_rows(program.nodes[index]) for index in needed):
        raise NotImplementedError(_NO_GRADIENT)


def with_terms_by_row(
    program: Program,
    per_group: Collection[int],
    owned: Sequence[bool],
    cotangents: Collection[int],
    one_row: bool,
) -> tuple[Program, tuple[bool, ...]]:
    """A backward Program that leaves to its caller the sums over rows that must go group by group.

    Those are in the results that a per-group tensor has `owned`, and in those that scale a sum by
    such a tensor. It also returns which results now have one term for each row.
    """
    nodes, builder = program.nodes, Builder(program.nodes)
    sources = {"acc": [UPSTREAM_MATMUL], "input": cotangents}
    backward = descendants(nodes, lambda node: node.source in sources.get(node.op, ()))
    results, changed = [], []
    for result, is_owned in zip(program.results, owned, strict=True):
        tail = _tail(nodes, result)
        scaled = ROWS not in result.dims and not one_row and _reads(nodes, tail, per_group)
        changed.append(is_owned or scaled)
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
    return program.holding(builder, results), tuple(changed)


def _unsummed(builder: Builder, index: int, moved: dict[int, int]) -> int:
    node = builder.nodes[index]
    if is_over_rows(node):  # what is left is a sum of one column each, which can be picked from
        return builder.add(node._replace(axes=()))
    whole = builder.nodes[node.operands[0]] if node.op == "pick" else node
    if is_over_rows(whole) and node.columns == Columns.run(whole.width):
        return whole.operands[0]
    return builder.add(node._replace(operands=tuple(moved[old] for old in node.operands)))


def over_live_rows(builder: Builder, node: Node, live: int) -> Node:
    """A reduction that leaves out the rows past the last group."""
    (terms,) = node.operands
    return node._replace(operands=(builder.masked(live, terms, identity(node.op, node.dtype)),))


def counting_live_rows(program: Program) -> Program:
    """With the number of rows as a sum over them, which leaves out those past the last group."""

    def rewrite(builder: Builder, _: int, node: Node) -> int:
        if node.op != "size":
            return builder.add(node)
        row, zero = builder.add(node._replace(op="row")), builder.constant(0, torch.int64)
        ones = builder.cast(builder.apply("ge", torch.bool, row, zero), torch.float32)
        total = builder.add(Node("sum", torch.float32, (ones,), axes=node.axes))
        return builder.cast(builder.pick(total, Columns()), node.dtype)

    return program.rewritten(rewrite) if any(program.find("size")) else program


def group_and_liveness(builder: Builder, group: int) -> tuple[int, int]:
    """From a row's group, or -1: some group that can be read, and whether the row has one."""
    zero = builder.constant(0, torch.int32)
    safe = builder.apply("maximum", torch.int32, group, zero)
    return safe, builder.apply("ge", torch.bool, group, zero)


def ungrouped(program: Program, rows: int) -> Program:
    """The same results from one more tensor, which has each row's group or -1."""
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
        if node.op == "in_range" and index in by_row:  # which raises, even for a spare row
            given, size = node.operands
            node = node._replace(operands=(builder.masked(live, given), size))
        return builder.add(over_live_rows(builder, node, live) if is_over_rows(node) else node)

    plain = replace(program.rewritten(rewrite), grouping=None)
    builder = Builder(plain.nodes)
    _, live = group_and_liveness(builder, builder.add(groups))
    results = [
        own._replace(pieces=tuple(Piece(builder.masked(live, n), c) for n, c in own.pieces))
        if _may_have_rows(own, rows)
        else own
        for own in plain.results
    ]
    return plain.holding(builder, results)
