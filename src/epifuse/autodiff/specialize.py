"""The Programs that one backward pass runs, once it is known which cotangents have come."""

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
    first: int  # their place among the Program's tensors
    dtypes: tuple[torch.dtype | None, ...]  # None for one that has not come
    fed_width: int | None = None  # if a product of this width is added to the first
    fed_is_scaled: bool = False  # that product has a scale, which follows the Program's tensors


class Grouped(NamedTuple):
    """What a grouped stage's backward Program depends on besides."""

    per_group: tuple[int, ...]  # the tensors
    owned: tuple[bool, ...]  # for each result, whether it is the gradient of one of those
    of_products: tuple[bool, ...]  # and whether it is a product's
    one_row: bool


class Step(NamedTuple):
    """A Program that reads only the `products` and `tensors` that it needs, if one is needed."""

    program: Program | None
    products: tuple[int, ...]
    tensors: tuple[int, ...]
    # For each gradient, its place among those tensors followed by the results, if it is wanted.
    places: tuple[int | None, ...]
    by_row: tuple[bool, ...]  # for each gradient, whether its rows are still to be summed


def can_be_fed(program: Program, source: int, rank: int) -> bool:
    """Whether a product can take the place of that tensor."""
    whole = (*range(-rank - 1, -1), COLUMNS)
    return all(
        len(node.axes) == len(whole)
        and all(axis in (own, None) for axis, own in zip(node.axes, whole, strict=True))
        for _, node in program.find("input")
        if node.source == source
    )


@functools.lru_cache(maxsize=1024)
def backward_step(
    program: Program,
    cotangents: Cotangents,
    dtypes: tuple[torch.dtype | None, ...],
    shares: bool,
    grouped: Grouped | None = None,
    scaled: tuple[int, ...] = (),
) -> Step:
    """`dtypes` has one for each result that is wanted.

    If it `shares`, a gradient may be a cotangent or another gradient. The results that are `scaled`
    are each divided by a power of two, and those scales follow the gradients.
    """
    program = _with_cotangents(program, cotangents)
    by_row, copies = (False,) * len(dtypes), [shares] * len(dtypes)
    if grouped:
        program, by_row, dtypes = _for_groups(program, cotangents, dtypes, grouped)
        # A cotangent's rows past the last group are not zeros, so it serves only unread there.
        unread = zip(grouped.of_products, by_row, strict=True)
        copies = [shares and any(flags) for flags in unread]
    if scaled:
        # Terms that are still to be summed have no scale, so they need fp32's range.
        pairs = zip(dtypes, by_row, strict=True)
        dtypes = tuple(torch.float32 if dtype and unsummed else dtype for dtype, unsummed in pairs)
        program = _with_scales(program, scaled)
        dtypes += (torch.float32,) * len(scaled)
        by_row += (False,) * len(scaled)
        copies += [False] * len(scaled)
    program = program.stored_as([own or torch.float32 for own in dtypes])
    sources: list[int | Result | None] = []
    for result, dtype, may_copy in zip(program.results, dtypes, copies, strict=True):
        if not dtype:
            sources.append(None)
        else:
            copied = _copied_tensor(program, result) if may_copy else None
            sources.append(result if copied is None else copied)
    results = [own for own in sources if isinstance(own, Result)]
    results = list(dict.fromkeys(results)) if shares else results

    builder = Builder(program.nodes)
    program = program.holding(builder, cut_results(builder, results))
    products = sorted({node.source for _, node in program.find("acc")})
    read = {node.source for _, node in program.find("input")}
    tensors = sorted(read.union(own for own in sources if isinstance(own, int)))
    fresh = iter(range(len(results)))
    places = (
        tensors.index(own)
        if isinstance(own, int)
        else own and len(tensors) + (results.index(own) if shares else next(fresh))
        for own in sources
    )
    compact = _renumbered(program, products, tensors, cotangents.fed_width) if results else None
    return Step(compact, tuple(products), tuple(tensors), tuple(places), by_row)


def _with_scales(program: Program, scaled: Sequence[int]) -> Program:
    builder, results = Builder(program.nodes), list(program.results)
    for place in scaled:
        results[place], scale = scaled_as_a_whole(builder, results[place])
        results.append(scale)
    return program.holding(builder, results)


def _times_scale(builder: Builder, product: int, source: int) -> int:
    """The product times the fp32 tensor `source`, which has no dimensions."""
    scale = builder.add(Node("input", torch.float32, source=source))
    return builder.apply("mul", torch.float32, product, scale)


def _for_groups(
    program: Program,
    cotangents: Cotangents,
    dtypes: tuple[torch.dtype | None, ...],
    grouped: Grouped,
) -> tuple[Program, tuple[bool, ...], tuple[torch.dtype | None, ...]]:
    """Wide terms are rounded as their sum is, so that a bias's are the product's own gradient."""
    sources = range(cotangents.first, cotangents.first + len(cotangents.dtypes))
    program, by_row = with_terms_by_row(
        program, grouped.per_group, grouped.owned, sources, grouped.one_row
    )
    narrow = (
        flag and max(own.dims) <= 1 for own, flag in zip(program.results, by_row, strict=True)
    )
    pairs = zip(dtypes, narrow, strict=True)
    return program, by_row, tuple(torch.float32 if own and flag else own for own, flag in pairs)


def _with_cotangents(program: Program, cotangents: Cotangents) -> Program:
    first, dtypes, fed_width, fed_is_scaled = cotangents
    sources = range(first, first + len(dtypes))
    present = {source for source, dtype in zip(sources, dtypes, strict=True) if dtype}
    present |= set() if fed_width is None else {first}
    # A backward pass is linear in its cotangents. Multiplying by a zero could make NaN instead.
    zeros = descendants(program.nodes, lambda node: node.op == "input" and node.source in sources)
    zeros -= descendants(program.nodes, lambda node: node.op == "input" and node.source in present)

    def rewrite(builder: Builder, index: int, node: Node) -> int:
        if index in zeros:
            wide = torch.float32 if node.dtype.is_floating_point else node.dtype
            return builder.cast(builder.constant(0, wide), node.dtype)
        if node.op == "input" and node.source in sources:
            terms = []
            if node.source == first and fed_width is not None:
                fed = builder.add(
                    Node.reading("acc", node.dtype, node.columns, source=UPSTREAM_MATMUL)
                )
                terms.append(
                    _times_scale(builder, fed, len(program.tensors)) if fed_is_scaled else fed
                )
            if dtype := dtypes[node.source - first]:
                terms.append(builder.cast(builder.add(node._replace(dtype=dtype)), node.dtype))
            return terms[0] if len(terms) == 1 else builder.apply("add", node.dtype, *terms)
        if node.op == "add":
            terms = [old for old in node.operands if not builder.nodes[old].is_zero]
            if len(terms) < 2:
                return (terms or node.operands)[0]
        return builder.add(node)

    tensors = (*program.tensors, ()) if fed_is_scaled else program.tensors
    return replace(program.rewritten(rewrite), tensors=tensors)


def _uncast(program: Program, index: int) -> Node:
    """The node, without casts that change nothing."""
    node = program.nodes[index]
    inner = node
    while inner.op == "cast" and inner.dtype in (node.dtype, torch.float32):
        inner = program.nodes[inner.operands[0]]
    return inner if inner.dtype == node.dtype else node


def _copied_tensor(program: Program, result: Result) -> int | None:
    """The tensor that the result only copies, if any."""
    if len(result.pieces) != 1:
        return None
    (piece,) = result.pieces
    node = _uncast(program, piece.node)
    if node.op != "input" or node.columns != piece.columns:
        return None
    axes = tuple(None if size == 1 else min(size, COLUMNS) for size in result.dims)
    return node.source if (node.axes, program.tensors[node.source]) == (axes, result.dims) else None


def _renumbered(
    program: Program, products: Sequence[int], tensors: Sequence[int], fed_width: int | None
) -> Program:
    def rewrite(builder: Builder, index: int, node: Node) -> int:
        kept = {"acc": products, "input": tensors}.get(node.op)
        return builder.add(node._replace(source=kept.index(node.source)) if kept else node)

    # A call needs a product for its rows, even if nothing reads it.
    widths = [(*program.widths, fed_width or 0)[source] for source in products] or [1]
    dims = tuple(program.tensors[source] for source in tensors)
    return replace(program.rewritten(rewrite), widths=tuple(widths), tensors=dims)


@functools.lru_cache(maxsize=1024)
def product_program(
    rank: int, width: int, dtype: torch.dtype, adds: bool, scales: bool = False
) -> Program:
    """A product with `rank` leading axes, which perhaps `adds` an fp32 tensor of its shape.

    If it `scales`, the product is first multiplied by its last tensor, an fp32 scalar.
    """
    builder, whole, axes = Builder(), Columns.run(width), tuple(range(-rank - 1, -1))
    node = builder.add(Node.reading("acc", torch.float32, whole, source=0))
    if scales:
        node = _times_scale(builder, node, source=int(adds))
    if adds:
        addend = Node.reading("input", torch.float32, whole, source=0, axes=(*axes, COLUMNS))
        node = builder.apply("add", torch.float32, node, builder.add(addend))
    result = Result((*axes, width), dtype, (Piece(builder.cast(node, dtype), whole),) * (width > 0))
    tensors = ([result.dims] if adds else []) + ([()] if scales else [])
    return Program((), (), (width,), tuple(tensors)).holding(builder, [result])
