"""Plans the standalone kernel that stores quantized copies, one tile of 128 x 128 for each CTA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import COPY_BLOCK
from epifuse.ir.passes.quantized_copies import is_in_whole_blocks
from epifuse.plan.config import Config
from epifuse.plan.problem.elements import CTA_THREADS, Elements, computed
from epifuse.plan.problem.layout import View, ceil_div
from epifuse.plan.problem.problem import Problem, Rewriter, Store
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.standalone.vectorize import Traffic, traffic_of, widest_vector

_SQUARE_SIDE = 8  # a thread holds this many rows and columns


class QuantizedValue(NamedTuple):
    """A node that the kernel computes once, and the stores of its copies."""

    node: int
    width: int
    stores: tuple[Store, ...]
    vector_width: int
    reads: tuple[int, ...]  # the nodes that are loaded a vector at a time, or once for a vector


@dataclass(frozen=True)
class QuantizerSpec:
    """Everything that decides the source of a quantizer kernel."""

    elements: Elements
    values: tuple[QuantizedValue, ...]
    vectorized: frozenset[int | Store]  # the reads and stores that move a whole vector at once

    threads = CTA_THREADS
    # `Quantizer::Shared`: the transposed codes, each warp's maxima and the columns' factors.
    shared_bytes = COPY_BLOCK**2 + 4 * (8 * (COPY_BLOCK + 1) + COPY_BLOCK)

    @property
    def resident(self) -> int:
        """The CTAs that share an SM's registers, so that some load while others compute."""
        if any(value.vector_width == 1 for value in self.values):
            return 1  # each of a thread's 64 loads has an address of its own
        nodes, roots = self.elements.nodes, [value.node for value in self.values]
        is_bare = all(nodes[i].op in ("input", "cast", "coarse") for i in computed(nodes, roots))
        return 3 if is_bare and all(len(value.stores) == 1 for value in self.values) else 2


class QuantizerKernel(NamedTuple):
    """A quantizer kernel with the sizes of one launch."""

    spec: QuantizerSpec
    problem: Problem
    reductions: dict[int, View]  # the workspace of each reduction that is saved, by node

    @property
    def depends_on_rows(self) -> bool:
        """Whether another number of rows may need another kernel. One tile serves them all."""
        return False

    @property
    def col_tiles(self) -> int:
        return ceil_div(max(value.width for value in self.spec.values), COPY_BLOCK)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.problem.m, COPY_BLOCK)

    @property
    def ctas(self) -> int:
        tiles = math.prod(self.problem.batch) * self.row_tiles * self.col_tiles
        return tiles * len(self.spec.values)

    @property
    def written_views(self) -> list[View]:
        stores = (store for value in self.spec.values for store in value.stores)
        return [part for store in stores for part in self.problem.views[store.view].with_scales]


def split_off_ragged_copies(problem: Problem, workspaces: Workspaces) -> list[Problem]:
    """Return the Problems that run in turn, if some block has columns from several stores.

    The first then stores those values to workspaces, and the second quantizes the workspaces.
    """
    ragged = {
        store.view
        for store in problem.stores
        if (view := problem.views[store.view]).copy
        and not is_in_whole_blocks(store.columns, view.cols)
    }
    if not ragged:
        return [problem]
    first, second = Rewriter(problem.views), Rewriter(problem.views)
    for index, node in enumerate(problem.nodes):
        first.moved[index] = first.copy(node)
    stores = [store for store in problem.stores if store.view not in ragged]
    stores = [store._replace(node=first.moved[store.node]) for store in stores]
    copies: list[Store] = []
    values: dict[tuple[tuple[int, Columns], ...], View] = {}
    for index in sorted(ragged):
        pieces = tuple((s.node, s.columns) for s in problem.stores if s.view == index)
        width, axes = problem.views[index].cols, problem.views[index].axes
        if pieces not in values:
            view = values[pieces] = workspaces.take(
                "a value", torch.float32, problem.sizes, axes, width, kept_axes=axes
            )
            stores += [Store(first.moved[n], *first.placed(view, cols)) for n, cols in pieces]
        whole = Columns.run(width)
        copies.append(Store(second.read(values[pieces], whole), index, whole))
    return [first.problem(stores, problem.sizes), second.problem(copies, problem.sizes)]


def quantizer_kernel(
    stores: Sequence[Store], problem: Problem, results: dict[int, View], config: Config
) -> QuantizerKernel:
    """Plan the kernel for the `stores` of copies. `results` has the reductions' workspaces."""
    problem, results = _over_own_axes(problem.views[stores[0].view], problem, results)
    values, vectorized = [], set[int | Store]()
    for node, width in dict.fromkeys((store.node, store.columns.width) for store in stores):
        own = tuple(store for store in stores if (store.node, store.columns.width) == (node, width))
        reads = [*traffic_of([node], (), problem, results), *_row_lookups(node, problem)]
        vector_width = widest_vector(width, [reads])
        vectorized.update(read.key for read in reads if read.is_vectorized(vector_width))
        vectorized.update(s for s in own if problem.views[s.view].cols % _SQUARE_SIDE == 0)
        keys = tuple(read.key for read in reads if isinstance(read.key, int))
        values.append(QuantizedValue(node, width, own, vector_width, keys))
    spec = QuantizerSpec(Elements.of(problem, config), tuple(values), frozenset(vectorized))
    return QuantizerKernel(spec, problem, results)


def _over_own_axes(
    codes: View, problem: Problem, results: dict[int, View]
) -> tuple[Problem, dict[int, View]]:
    """Drop the axes after the rows, along which lie the parts of a GEMM kernel's reductions.

    No quantized value varies along those axes. The view of a copy's scales never gets them.
    """
    assert codes.copy_scales
    count = len(codes.copy_scales.strides) - 1

    def shortened(view: View) -> View:
        return view.changed(strides=(*view.strides[:count], view.strides[-1]))

    views = tuple(map(shortened, problem.views))
    own = replace(problem, views=views, sizes=problem.sizes[:count])
    return own, {index: shortened(view) for index, view in results.items()}


def _row_lookups(root: int, problem: Problem) -> list[Traffic]:
    """Return the lookups behind `root` whose indices are the same for a whole row."""
    nodes = problem.nodes
    return [
        Traffic(index, problem.views[node.source], node.columns)
        for index in computed(nodes, [root])
        if (node := nodes[index]).op == "input"
        and node.operands
        and all(nodes[operand].width == 1 for operand in node.operands)
    ]
