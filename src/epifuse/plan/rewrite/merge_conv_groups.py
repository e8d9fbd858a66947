"""Plans the extra kernels of a convolution whose groups are narrower than a tile.

Several groups are merged, and multiplied as one block-diagonal matrix. A kernel therefore first
spreads their weights along the diagonal of a matrix of zeros. For a weight gradient, a later kernel
keeps only the diagonal blocks.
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
from epifuse.plan.problem.problem import MatmulOperands, Problem, Rewriter, Store
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.tile.im2col import in_memory, merged_channels
from epifuse.plan.tile.tile_shape import PANEL


class MergedGroups(NamedTuple):
    """The GEMM, and the work for standalone kernels before and after it."""

    gemm: Problem
    before: tuple[Problem, ...] = ()
    after: tuple[Problem, ...] = ()

    def notes(self) -> Iterator[str]:
        """Yield the sentences with which `explain` accounts for the extra kernels."""
        image = self.gemm.matmuls[0].a.im2col_params
        if image is None:
            return
        if image.merged_groups > 1:
            work = "keeps the diagonal blocks" if self.after else "first pads their weights"
            yield f"Each {image.merged_groups} groups are multiplied as one, so a kernel {work}."
        elif self.after:
            yield "A later kernel runs the epilogue, since the taps do not lie as the tiles do."


def with_merged_groups(problem: Problem, workspaces: Workspaces) -> MergedGroups:
    """Split off the work that merged groups need. Any other problem is returned as the GEMM."""
    image = problem.matmuls[0].a.im2col_params
    if image is None:
        return MergedGroups(problem)
    if not image.conv_params.along_k:
        return (
            _with_spread_weights(problem, workspaces)
            if image.merged_groups > 1
            else MergedGroups(problem)
        )
    sizes = (1, math.prod(image.conv_params.size) * round_up(merged_channels(image), PANEL))
    # The GEMM's rows are the padded channels of every tap. If the epilogue has the same rows, it
    # can stay in the GEMM kernel.
    if problem.sizes == sizes:
        return MergedGroups(problem)
    return _with_kept_diagonal(problem, sizes, workspaces)


def _index_in_merged_groups(rewriter: Rewriter, col: int, a: View) -> int:
    """Add a node for which of its merged groups the matmul's column `col` belongs to."""
    assert a.im2col_params
    cols = a.im2col_params.width // a.im2col_params.conv_params.groups
    group = rewriter.apply("floor_divide", torch.int32, col, rewriter.constant(cols, torch.int32))
    return rewriter.apply(
        "remainder",
        torch.int32,
        group,
        rewriter.constant(a.im2col_params.merged_groups, torch.int32),
    )


def _with_spread_weights(problem: Problem, workspaces: Workspaces) -> MergedGroups:
    """Add a kernel that writes the block-diagonal weights, and make the GEMM read those."""
    ((a, b),) = problem.matmuls
    assert a.im2col_params
    assert b.im2col_params
    filters, sizes, channels = (
        in_memory(b),
        b.im2col_params.shape[:3],
        merged_channels(a.im2col_params),
    )
    spread = workspaces.take("the spread weights", b.dtype, sizes, range(3), channels, padded=True)

    rewriter = Rewriter()
    col = rewriter.read(View("", NO_MEMORY, torch.int64, b.rows, 1, (0, 0, 1, 0)), Columns())
    places, group_channels = map(Columns.fit, np.divmod(np.arange(channels), filters.cols))
    kept = rewriter.apply(
        *("eq", torch.bool, rewriter.add(Node.reading("column", torch.int32, places))),
        _index_in_merged_groups(rewriter, rewriter.cast(col, torch.int32), a),
    )
    value = rewriter.masked(kept, rewriter.read(filters, group_channels))
    spreading = rewriter.problem(
        [Store(value, *rewriter.placed(spread, Columns.run(channels)))], sizes
    )

    im2col_params = b.im2col_params._replace(shape=(*sizes, channels), strides=spread.strides)
    b = b.changed(slot=spread.slot, base_aligned=True, im2col_params=im2col_params)
    return MergedGroups(replace(problem, matmuls=(MatmulOperands(a, b),)), before=(spreading,))


def _with_kept_diagonal(
    problem: Problem, sizes: tuple[int, int], workspaces: Workspaces
) -> MergedGroups:
    """Make the GEMM store every sum, and run the epilogue afterwards on the diagonal blocks."""
    ((a, b),) = problem.matmuls
    assert a.im2col_params
    whole, channels = (
        Columns.run(b.rows),
        a.im2col_params.shape[-1] // a.im2col_params.conv_params.groups,
    )
    sums = workspaces.take("the bundles' sums", torch.float32, sizes, range(2), b.rows, padded=True)
    gemm = Problem(
        (Node.reading("acc", torch.float32, whole, source=0),),
        (Store(0, 0, whole),),
        (sums,),
        sizes,
        (
            MatmulOperands(
                a.changed(rows=sizes[1], strides=(0, 1, 0)),
                b.changed(strides=(0, *b.strides[-2:])),
            ),
        ),
    )

    pitch, rewriter = sums.strides[-2], Rewriter(problem.views)
    strides = (*(step * pitch for step in a.strides[:-1]), sums.strides[-1])
    block = sums.changed(rows=problem.m, strides=strides, lookup_strides=(channels * pitch,))
    for index, node in enumerate(problem.nodes):
        if node.op == "acc":
            col = rewriter.add(Node.reading("column", torch.int32, node.columns))
            rewriter.moved[index] = rewriter.read(
                block, node.columns, [_index_in_merged_groups(rewriter, col, a)]
            )
        else:
            rewriter.moved[index] = rewriter.copy(node)
    stores = [store._replace(node=rewriter.moved[store.node]) for store in problem.stores]
    return MergedGroups(gemm, after=(rewriter.problem(stores, problem.sizes),))
