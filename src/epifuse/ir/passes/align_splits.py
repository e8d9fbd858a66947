"""Cut results where other work cuts the product, so that both can share one tile.

A gated activation reads the two halves of the product side by side. If the whole product is also
stored, it has to be stored as those two halves, or else be computed twice.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from epifuse.ir.column_map import Columns, Split
from epifuse.ir.graph import Builder, Piece, Result, ancestors

_ALIGNMENT = 8  # a finer cut would cost the result its fast stores


def cut_results(builder: Builder, results: Sequence[Result]) -> list[Result]:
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
    picks = {index for index, node in enumerate(builder.nodes) if node.op == "pick"}
    needed = ancestors(builder.nodes, [piece.node], picks)
    if any(builder.nodes[index].columns.modes for index in picks.intersection(needed)):
        return iter([piece])  # it must stay in step with the groups that it reduces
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
