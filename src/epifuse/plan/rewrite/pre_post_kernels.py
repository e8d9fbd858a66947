"""The work before and after the GEMM kernel, and the workspaces that connect them to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import REDUCTIONS, Node, ancestors
from epifuse.plan.epilogue.partition import Reach, Task, leaves
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES, View, ceil_div, round_up
from epifuse.plan.problem.problem import Problem, Product, Rewriter, Store
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.tile.tile_shape import WARPGROUP_WARPS


def ahead_of_product(problem: Problem, workspaces: Workspaces) -> tuple[Problem, Problem]:
    """Split off the reductions of arguments alone, so that the GEMM kernel can read them."""
    before, after = Rewriter(problem.views), Rewriter(problem.views)
    stores: dict[int, tuple[Store, View]] = {}
    from_product: set[int] = set()
    for index, node in enumerate(problem.nodes):
        if node.op == "acc" or not from_product.isdisjoint(node.operands):
            from_product.add(index)
        before.moved[index] = before.copy(node)
        if node.op != "pick" or index in from_product:
            after.moved[index] = after.copy(node)
            continue
        (reduction,) = node.operands
        if reduction not in stores:
            whole = Columns.run(problem.nodes[reduction].width)
            view = workspaces.take(
                "a reduction", node.dtype, problem.sizes, problem.spans[index], whole.width
            )
            store = Store(before.pick(before.moved[reduction], whole), *before.placed(view, whole))
            stores[reduction] = store, view
        after.moved[index] = after.read(stores[reduction][1], node.columns)
    rest = [store._replace(node=after.moved[store.node]) for store in problem.stores]
    return (
        before.problem([store for store, _ in stores.values()], problem.sizes),
        after.problem(rest, problem.sizes, problem.products, problem.groups),
    )


def after_products(problem: Problem, products: Mapping[int, View]) -> Problem:
    """The whole epilogue, over products that are in memory."""
    made = Rewriter(problem.views)
    for index, node in enumerate(problem.nodes):
        made.moved[index] = (
            made.read(products[node.source], node.columns) if node.op == "acc" else made.copy(node)
        )
    return made.problem(
        [s._replace(node=made.moved[s.node]) for s in problem.stores], problem.sizes
    )


def partial_products(problem: Problem, slices: int, workspaces: Workspaces) -> Problem:
    """A GEMM whose last batch axis is the slices of K."""
    sizes = (*problem.batch, slices, problem.m)
    nodes, views = [], []
    for source in sorted({node.source for node in problem.nodes if node.op == "acc"}):
        whole = Columns.run(problem.products[source].b.rows)
        nodes.append(Node.reading("acc", torch.float32, whole, source=source))
        views.append(_spill_view("partial sums", nodes[-1], sizes, range(len(sizes)), workspaces))

    def broadcast(view: View) -> View:
        return replace(view, strides=(*view.batch_strides, 0, *view.strides[-2:]))

    stores = tuple(Store(index, index, node.columns) for index, node in enumerate(nodes))
    products = tuple(Product(a.mapped(broadcast), b.mapped(broadcast)) for a, b in problem.products)
    return Problem(tuple(nodes), stores, tuple(views), sizes, products)


def after_partial_products(problem: Problem, partial: Problem) -> Problem:
    """The whole epilogue, over the sums of the slices."""

    def summed(view: View) -> View:
        *batch_strides, slice_stride = view.batch_strides
        strides = (*batch_strides, *view.strides[-2:])
        return replace(view, strides=strides, slices=(partial.batch[-1], slice_stride))

    pairs = zip(partial.nodes, partial.views, strict=True)
    return after_products(problem, {node.source: summed(view) for node, view in pairs})


def _spill_view(
    name: str, node: Node, sizes: tuple[int, ...], axes: range, workspaces: Workspaces
) -> View:
    view = workspaces.take(name, node.dtype, sizes, axes, node.width, padded=True)
    # TMA writes whole 16-byte units, and here the padding may take the rest.
    return replace(view, cols=round_up(view.cols, TMA_ALIGNMENT_BYTES))


@dataclass(frozen=True)
class PrePostKernels:
    views: tuple[View, ...]  # the problem's, and then the spills'
    partials: dict[int, View]  # by reduction
    rest: Problem


def hand_over(problem: Problem, spec: GemmSpec, workspaces: Workspaces) -> PrePostKernels:
    partition = spec.epilogue.partition
    nodes, every_axis = partition.nodes, problem.stored_axes
    spilled = {
        index: _spill_view("a spill", nodes[index], problem.sizes, every_axis, workspaces)
        for index in partition.spills
    }

    made, sizes = Rewriter(problem.views), list(problem.sizes)
    partials: dict[int, View] = {}
    row_axis = len(problem.batch)

    def parts_of(task: Task, tiles: int) -> int:
        """Make the node that finishes a reduction, or for a total, the one that feeds that."""
        node = nodes[task.reduction]
        if task.reach is Reach.ROW_PART:
            width = tiles * node.keep
            view = partials[task.reduction] = workspaces.take(
                "parts", node.dtype, problem.sizes, every_axis, width
            )
            return made.add(
                node._replace(operands=(made.read(view, Columns.run(width)),), group=width)
            )
        # The parts lie along an axis of their own, which takes the place of the rows.
        strips = ceil_div(problem.m, spec.tiling.consumer_rows)
        cols = task.width if task.reach is Reach.COLUMN_PART else tiles * WARPGROUP_WARPS
        view = partials[task.reduction] = workspaces.take(
            "parts", node.dtype, (*problem.batch, strips), every_axis, cols
        )
        width, count = (cols, strips) if task.reach is Reach.COLUMN_PART else (1, strips * cols)
        strides = (*view.batch_strides, *[0] * (len(sizes) - row_axis), width, 1)
        sizes.append(count)
        new_axis[task.reduction] = len(sizes) - 1
        read = made.read(replace(view, cols=width, strides=strides), Columns.run(width))
        return (
            read
            if task.reach is Reach.TOTAL_PART
            else over_parts(task.reduction, read, task.reduction)
        )

    def over_parts(index: int, read: int, partial: int) -> int:
        axes = tuple(new_axis[partial] if axis == row_axis else axis for axis in nodes[index].axes)
        return made.add(nodes[index]._replace(operands=(read,), axes=axes))

    new_axis: dict[int, int] = {}
    tasks = {
        task.reduction: (task, section.cover.tiles)
        for section in spec.sections
        for task in section.section.tasks(*Reach)
    }
    totals = {index for index, (task, _) in tasks.items() if task.reach is Reach.TOTAL_PART}
    by_node = {nodes[index]: view for index, view in spilled.items()}

    def from_whole(node: Node, width: int) -> int:
        return made.read(
            by_node[node._replace(width=width, columns=Columns.run(width))], node.columns
        )

    in_memory = {i for i in spilled if i not in partition.late and leaves(nodes, i, "acc")} | set(
        tasks
    )
    for index in ancestors(nodes, (store.node for store in partition.late_stores), in_memory):
        node = nodes[index]
        if index in tasks:
            task, tiles = tasks[index]
            if task.reach and task.reach.partial:
                made.moved[index] = parts_of(task, tiles)
        elif index in in_memory:
            made.moved[index] = made.read(spilled[index], Columns.run(node.width))
        elif node.op == "acc":
            made.moved[index] = from_whole(node, problem.products[node.source].b.rows)
        elif node.op == "pick" and node.operands[0] in totals:
            made.moved[index] = made.moved[node.operands[0]]
        elif node.op == "pick" and node.operands[0] not in made.moved:
            made.moved[index] = from_whole(node, nodes[node.operands[0]].width)
        elif node.op in REDUCTIONS and (
            behind := totals.intersection(nodes[node.operands[0]].operands)
        ):
            made.moved[index] = over_parts(index, made.moved[node.operands[0]], behind.pop())
        else:
            made.moved[index] = made.copy(node)
    stores = [store._replace(node=made.moved[store.node]) for store in partition.late_stores]
    return PrePostKernels(
        (*problem.views, *spilled.values()), partials, made.problem(stores, tuple(sizes))
    )
