"""Specialize a backward Program for one call: the cotangents that came, and the gradients wanted.

In a chain, a stage's first cotangent comes from the next stage's dgrad matmul, here called the
*upstream* matmul. The backward Program can be fused into that matmul as its epilogue, so that the
cotangent never goes to memory.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from epifuse.autodiff.fp16_range import scaled_as_a_whole
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import (
    COLUMNS,
    UPSTREAM_MATMUL,
    Builder,
    Node,
    Piece,
    Program,
    Result,
    descendants,
)
from epifuse.ir.passes.align_splits import cut_results
from epifuse.ir.passes.grouping import with_terms_by_row


class Cotangents(NamedTuple):
    """Which cotangents one backward call received, and in what form."""

    first: int  # the index of the first cotangent among the Program's tensors
    dtypes: tuple[torch.dtype | None, ...]  # for each cotangent. None if it did not arrive
    # N of the upstream matmul, if that is added to the first cotangent.
    upstream_width: int | None = None
    # That matmul has a scale, which is passed after the Program's tensors.
    upstream_is_scaled: bool = False


class GroupedBackwardSpec(NamedTuple):
    """What else the backward Program of a grouped matmul depends on."""

    per_group: tuple[int, ...]  # the indices of the per-group tensors
    of_per_group: tuple[bool, ...]  # for each result, whether it is a per-group tensor's gradient
    of_matmuls: tuple[bool, ...]  # for each result, whether it is an accumulator's gradient
    one_row: bool  # there is a single row, which the Program need not tell from a broadcast


class SpecializedBackward(NamedTuple):
    """A specialized backward Program, with the inputs to pass it and where its gradients end up."""

    program: Program | None  # None if there is nothing to compute
    matmul_sources: tuple[int, ...]  # for each of its matmuls, the source in the original Program
    tensors: tuple[int, ...]  # and likewise for each of its tensors
    # For each gradient, its index in the list of `tensors` followed by the results, or None if the
    # gradient is not wanted.
    places: tuple[int | None, ...]
    by_row: tuple[bool, ...]  # for each gradient, whether its rows are still to be summed


def can_fuse_upstream(program: Program, source: int, rank: int) -> bool:
    """Whether an accumulator with `rank` leading axes can replace the tensor `source`."""
    whole = (*range(-rank - 1, -1), COLUMNS)
    return all(
        len(node.axes) == len(whole)
        and all(axis in (expected, None) for axis, expected in zip(node.axes, whole, strict=True))
        for _, node in program.find("input")
        if node.source == source
    )


@functools.lru_cache(maxsize=1024)
def specialize_backward(
    program: Program,
    cotangents: Cotangents,
    dtypes: tuple[torch.dtype | None, ...],
    may_alias: bool,
    grouped: GroupedBackwardSpec | None = None,
    scaled: tuple[int, ...] = (),
) -> SpecializedBackward:
    """Specialize the backward `program` for `cotangents`, and drop the inputs that it does not
    read.

    `dtypes` has the dtype of each result, or None if the result is not wanted. With `may_alias`, a
    gradient may be the same tensor as a cotangent or another gradient, which saves a copy. The
    results whose indices are in `scaled` are each divided by a power of two, and those scales
    follow the gradients.
    """
    program = _with_cotangents(program, cotangents)
    by_row, copies = (False,) * len(dtypes), [may_alias] * len(dtypes)
    if grouped:
        program, by_row, dtypes = _for_groups(program, cotangents, dtypes, grouped)
        # A cotangent's rows past the last group are not zeros. It can therefore serve as a gradient
        # only if those rows will not be read.
        unread = zip(grouped.of_matmuls, by_row, strict=True)
        copies = [may_alias and any(flags) for flags in unread]
    if scaled:
        # Terms that are still to be summed have no scale, so they need fp32's range.
        pairs = zip(dtypes, by_row, strict=True)
        dtypes = tuple(torch.float32 if dtype and unsummed else dtype for dtype, unsummed in pairs)
        program = _with_scales(program, scaled)
        dtypes += (torch.float32,) * len(scaled)
        by_row += (False,) * len(scaled)
        copies += [False] * len(scaled)
    program = program.stored_as([dtype or torch.float32 for dtype in dtypes])
    origins: list[int | Result | None] = []
    for result, dtype, may_copy in zip(program.results, dtypes, copies, strict=True):
        if not dtype:
            origins.append(None)
        else:
            copied = _copied_tensor(program, result) if may_copy else None
            origins.append(result if copied is None else copied)
    results = [origin for origin in origins if isinstance(origin, Result)]
    results = list(dict.fromkeys(results)) if may_alias else results

    builder = Builder(program.nodes)
    program = program.with_results(builder, cut_results(builder, results))
    matmul_sources = sorted({node.source for _, node in program.find("acc")})
    read = {node.source for _, node in program.find("input")}
    tensors = sorted(read.union(origin for origin in origins if isinstance(origin, int)))
    result_indices = iter(range(len(results)))
    places = (
        tensors.index(origin)
        if isinstance(origin, int)
        else origin
        and len(tensors) + (results.index(origin) if may_alias else next(result_indices))
        for origin in origins
    )
    compact = (
        _renumbered(program, matmul_sources, tensors, cotangents.upstream_width)
        if results
        else None
    )
    return SpecializedBackward(
        compact, tuple(matmul_sources), tuple(tensors), tuple(places), by_row
    )


def _with_scales(program: Program, scaled: Sequence[int]) -> Program:
    """Divide each result in `scaled` by a power of two, and append those scales as results."""
    builder, results = Builder(program.nodes), list(program.results)
    for place in scaled:
        results[place], scale = scaled_as_a_whole(builder, results[place])
        results.append(scale)
    return program.with_results(builder, results)


def _times_scale(builder: Builder, accumulator: int, source: int) -> int:
    """Add `accumulator` times the 0-d fp32 tensor `source`."""
    scale = builder.add(Node("input", torch.float32, source=source))
    return builder.apply("mul", torch.float32, accumulator, scale)


def _for_groups(
    program: Program,
    cotangents: Cotangents,
    dtypes: tuple[torch.dtype | None, ...],
    grouped: GroupedBackwardSpec,
) -> tuple[Program, tuple[bool, ...], tuple[torch.dtype | None, ...]]:
    """Apply `with_terms_by_row`, and choose the dtypes of the per-row terms.

    Terms of a single column are kept in fp32. Wider terms are rounded to the dtype of their sum, so
    that the terms of a bias's gradient are the same tensor as the accumulator's gradient.
    """
    sources = range(cotangents.first, cotangents.first + len(cotangents.dtypes))
    program, by_row = with_terms_by_row(
        program, grouped.per_group, grouped.of_per_group, sources, grouped.one_row
    )
    one_column = (
        flag and max(result.dims) <= 1 for result, flag in zip(program.results, by_row, strict=True)
    )
    pairs = zip(dtypes, one_column, strict=True)
    return (
        program,
        by_row,
        tuple(torch.float32 if dtype and flag else dtype for dtype, flag in pairs),
    )


def _with_cotangents(program: Program, cotangents: Cotangents) -> Program:
    """Read each cotangent in its actual dtype, or as 0 if absent, and add the upstream matmul."""
    first, dtypes, upstream_width, upstream_is_scaled = cotangents
    sources = range(first, first + len(dtypes))
    present = {source for source, dtype in zip(sources, dtypes, strict=True) if dtype}
    present |= set() if upstream_width is None else {first}
    # A backward pass is linear in its cotangents, so a node that depends only on absent cotangents
    # is zero. Multiplying by a zero cotangent could give NaN instead.
    zeros = descendants(program.nodes, lambda node: node.op == "input" and node.source in sources)
    zeros -= descendants(program.nodes, lambda node: node.op == "input" and node.source in present)

    def rewrite(builder: Builder, index: int, node: Node) -> int:
        if index in zeros:
            wide = torch.float32 if node.dtype.is_floating_point else node.dtype
            return builder.cast(builder.constant(0, wide), node.dtype)
        if node.op == "input" and node.source in sources:
            terms = []
            if node.source == first and upstream_width is not None:
                upstream = builder.add(
                    Node.reading("acc", node.dtype, node.columns, source=UPSTREAM_MATMUL)
                )
                terms.append(
                    _times_scale(builder, upstream, len(program.tensors))
                    if upstream_is_scaled
                    else upstream
                )
            if dtype := dtypes[node.source - first]:
                terms.append(builder.cast(builder.add(node._replace(dtype=dtype)), node.dtype))
            return terms[0] if len(terms) == 1 else builder.apply("add", node.dtype, *terms)
        if node.op == "add":
            terms = [old for old in node.operands if not builder.nodes[old].is_zero]
            if len(terms) < 2:
                return (terms or node.operands)[0]
        return builder.add(node)

    tensors = (*program.tensors, ()) if upstream_is_scaled else program.tensors
    return replace(program.rewritten(rewrite), tensors=tensors)


def _uncast(program: Program, index: int) -> Node:
    """Return node `index`, looking through casts that together change nothing."""
    node = program.nodes[index]
    inner = node
    while inner.op == "cast" and inner.dtype in (node.dtype, torch.float32):
        inner = program.nodes[inner.operands[0]]
    return inner if inner.dtype == node.dtype else node


def _copied_tensor(program: Program, result: Result) -> int | None:
    """Return the source of the tensor that `result` merely copies, if there is one."""
    if len(result.pieces) != 1:
        return None
    (piece,) = result.pieces
    node = _uncast(program, piece.node)
    if node.op != "input" or node.columns != piece.columns:
        return None
    axes = tuple(None if size == 1 else min(size, COLUMNS) for size in result.dims)
    return node.source if (node.axes, program.tensors[node.source]) == (axes, result.dims) else None


def _renumbered(
    program: Program, matmuls: Sequence[int], tensors: Sequence[int], upstream_width: int | None
) -> Program:
    """Return `program` with only the listed `matmuls` and `tensors`, numbered in that order."""

    def rewrite(builder: Builder, index: int, node: Node) -> int:
        kept = {"acc": matmuls, "input": tensors}.get(node.op)
        return builder.add(node._replace(source=kept.index(node.source)) if kept else node)

    # A call needs a matmul to give it its rows, even if nothing reads the accumulator.
    widths = [(*program.widths, upstream_width or 0)[source] for source in matmuls] or [1]
    dims = tuple(program.tensors[source] for source in tensors)
    return replace(program.rewritten(rewrite), widths=tuple(widths), tensors=dims)


@functools.lru_cache(maxsize=1024)
def matmul_program(
    rank: int,
    width: int,
    dtype: torch.dtype,
    adds: bool,
    scales: bool = False,
    addend_dtype: torch.dtype = torch.float32,
) -> Program:
    """Return the Program of a plain matmul with `rank` leading axes and N = `width`.

    With `scales`, the accumulator is first multiplied by the last tensor, a 0-d fp32 scale. With
    `adds`, the first tensor, which has `addend_dtype` and the output's shape, is then added.
    """
    builder, whole, axes = Builder(), Columns.run(width), tuple(range(-rank - 1, -1))
    node = builder.add(Node.reading("acc", torch.float32, whole, source=0))
    if scales:
        node = _times_scale(builder, node, source=int(adds))
    if adds:
        addend = Node.reading("input", addend_dtype, whole, source=0, axes=(*axes, COLUMNS))
        widened = builder.cast(builder.add(addend), torch.float32)
        node = builder.apply("add", torch.float32, node, widened)
    pieces = (Piece(builder.cast(node, dtype), whole),) if width > 0 else ()
    result = Result((*axes, width), dtype, pieces)
    tensors = ([result.dims] if adds else []) + ([()] if scales else [])
    return Program((), (), (width,), tuple(tensors)).with_results(builder, [result])
