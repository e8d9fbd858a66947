"""The work around the kernel of a convolution whose groups are narrower than a tile.

A *bundle* of groups is multiplied as one. So its weights are first spread along the diagonal of a
matrix of zeros, and of a weight's gradient only the diagonal blocks are kept.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import Node
from epifuse.plan.problem.layout import NO_MEMORY, View, round_up
from epifuse.plan.problem.problem import Problem, Product, Rewriter, Store
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.tile.im2col import in_memory, merged_channels
from epifuse.plan.tile.tile_shape import PANEL


class MergedGroups(NamedTuple):
    gemm: Problem
    before: tuple[Problem, ...] = ()
    after: tuple[Problem, ...] = ()

    def notes(self) -> Iterator[str]:
        image = self.gemm.products[0].a.unfolding
        if image is None:
            return
        if image.bundle > 1:
            work = "keeps the diagonal blocks" if self.after else "first pads their weights"
            yield f"Each {image.bundle} groups are multiplied as one, so a kernel {work}."
        elif self.after:
            yield "A later kernel runs the epilogue, since the taps do not lie as the tiles do."


def bundled(problem: Problem, workspaces: Workspaces) -> MergedGroups:
    image = problem.products[0].a.unfolding
    if image is None:
        return MergedGroups(problem)
    if not image.window.along_k:
        return (
            _with_spread_weights(problem, workspaces) if image.bundle > 1 else MergedGroups(problem)
        )
    sizes = (1, math.prod(image.window.size) * round_up(merged_channels(image), PANEL))
    # The kernel's rows are all the taps' padded channels, which the epilogue's may be too.
    if problem.sizes == sizes:
        return MergedGroups(problem)
    return _with_kept_diagonal(problem, sizes, workspaces)


def _place_in_bundle(made: Rewriter, col: int, a: View) -> int:
    """Of the group that has that column of the product."""
    assert a.unfolding
    cols = a.unfolding.width // a.unfolding.window.groups
    group = made.apply("floor_divide", torch.int32, col, made.constant(cols, torch.int32))
    return made.apply(
        "remainder", torch.int32, group, made.constant(a.unfolding.bundle, torch.int32)
    )


def _with_spread_weights(problem: Problem, workspaces: Workspaces) -> MergedGroups:
    ((a, b),) = problem.products
    assert a.unfolding
    assert b.unfolding
    filters, sizes, channels = in_memory(b), b.unfolding.shape[:3], merged_channels(a.unfolding)
    spread = workspaces.take("the spread weights", b.dtype, sizes, range(3), channels, padded=True)

    made = Rewriter()
    col = made.read(View("", NO_MEMORY, torch.int64, b.rows, 1, (0, 0, 1, 0)), Columns())
    places, own = map(Columns.fit, np.divmod(np.arange(channels), filters.cols))
    kept = made.apply(
        *("eq", torch.bool, made.add(Node.reading("column", torch.int32, places))),
        _place_in_bundle(made, made.cast(col, torch.int32), a),
    )
    value = made.masked(kept, made.read(filters, own))
    spreading = made.problem([Store(value, *made.placed(spread, Columns.run(channels)))], sizes)

    unfolding = b.unfolding._replace(shape=(*sizes, channels), strides=spread.strides)
    b = replace(b, slot=spread.slot, base_aligned=True, unfolding=unfolding)
    return MergedGroups(replace(problem, products=(Product(a, b),)), before=(spreading,))


def _with_kept_diagonal(
    problem: Problem, sizes: tuple[int, int], workspaces: Workspaces
) -> MergedGroups:
    ((a, b),) = problem.products
    assert a.unfolding
    whole, channels = Columns.run(b.rows), a.unfolding.shape[-1] // a.unfolding.window.groups
    sums = workspaces.take("the bundles' sums", torch.float32, sizes, range(2), b.rows, padded=True)
    gemm = Problem(
        (Node.reading("acc", torch.float32, whole, source=0),),
        (Store(0, 0, whole),),
        (sums,),
        sizes,
        (
            Product(
                replace(a, rows=sizes[1], strides=(0, 1, 0)),
                replace(b, strides=(0, *b.strides[-2:])),
            ),
        ),
    )

    pitch, made = sums.strides[-2], Rewriter(problem.views)
    strides = (*(step * pitch for step in a.strides[:-1]), sums.strides[-1])
    block = replace(sums, rows=problem.m, strides=strides, lookup_strides=(channels * pitch,))
    for index, node in enumerate(problem.nodes):
        if node.op == "acc":
            col = made.add(Node.reading("column", torch.int32, node.columns))
            made.moved[index] = made.read(block, node.columns, [_place_in_bundle(made, col, a)])
        else:
            made.moved[index] = made.copy(node)
    stores = [store._replace(node=made.moved[store.node]) for store in problem.stores]
    return MergedGroups(gemm, after=(made.problem(stores, problem.sizes),))
