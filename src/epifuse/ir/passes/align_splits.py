"""Split results where other nodes split the accumulator, so that both can use one tile.

A gated activation reads the two halves of the accumulator side by side, so each tile holds columns
from both halves. If the whole accumulator is also stored, it has to be stored as those two halves,
or else be computed twice.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from epifuse.ir.column_map import Columns, Split
from epifuse.ir.graph import Builder, Piece, Result, ancestors

_ALIGNMENT = 8  # in columns. A finer cut would cost the result its fast stores


def cut_results(builder: Builder, results: Sequence[Result]) -> list[Result]:
    """Return `results` with their pieces cut wherever a read of an accumulator starts or ends.

    The nodes of the new pieces are added to `builder`.
    """
    nodes = builder.nodes
    live = ancestors(nodes, (piece.node for result in results for piece in result.pieces))
    cuts: dict[int, set[int]] = {}
    for read in (nodes[index] for index in live if nodes[index].op == "acc"):
        start, end = read.columns.offset, read.columns.last + 1
        if read.columns == Columns.run(read.width, start):
            cuts.setdefault(read.source, set()).update(
                at for at in (start, end) if at % _ALIGNMENT == 0
            )
    return [
        result._replace(
            pieces=tuple(p for piece in result.pieces for p in _cut(builder, piece, cuts))
        )
        for result in results
    ]


def _cut(builder: Builder, piece: Piece, cuts: dict[int, set[int]]) -> Iterator[Piece]:
    """Cut one piece, if possible. `cuts` has the columns to cut at, for each matmul."""
    picks = {index for index, node in enumerate(builder.nodes) if node.op == "pick"}
    needed = ancestors(builder.nodes, [piece.node], picks)
    if any(builder.nodes[index].columns.modes for index in picks.intersection(needed)):
        return iter([piece])  # the piece must stay aligned with the column groups that it reduces
    width = piece.columns.width
    inside = {
        cut - read.columns.offset
        for read in (builder.nodes[index] for index in needed)
        if read.op == "acc" and read.columns.modes == ((width, 1),)
        for cut in cuts[read.source]
    }
    parts = [piece]
    if ends := sorted(cut for cut in inside if 0 < cut < width):
        with contextlib.suppress(Split):
            parts = [
                _part(builder, piece, needed, span) for span in np.split(np.arange(width), ends)
            ]
    return iter(parts)


def _part(builder: Builder, piece: Piece, needed: list[int], span: np.ndarray) -> Piece:
    """Return the columns `span` of `piece`, by copying its `needed` nodes for those columns."""
    moved: dict[int, int] = {}
    for index in needed:
        node = builder.nodes[index]
        columns = Columns.fit(node.columns.at(span))
        operands = (
            node.operands if node.op == "pick" else tuple(moved[old] for old in node.operands)
        )
        moved[index] = builder.add(
            node._replace(operands=operands, width=columns.width, columns=columns)
        )
    return Piece(moved[piece.node], Columns.fit(piece.columns.at(span)))
