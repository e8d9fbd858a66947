"""Moves epilogue work before or after the GEMM kernel, and plans the workspaces that carry it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import REDUCTIONS, Node, ancestors, descendants
from epifuse.plan.epilogue.partition import Reach, Task, leaves
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES, View, ceil_div, round_up
from epifuse.plan.problem.problem import MatmulOperands, Problem, Rewriter, Store
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.tile.tile_shape import WARPGROUP_WARPS


def split_off_pre_kernels(problem: Problem, workspaces: Workspaces) -> tuple[Problem, Problem]:
    """Split off the reductions that read only arguments, so that they can run before the GEMM.

    Returns the Problem that stores them to workspaces, and the Problem that reads them from there.
    """
    from_accumulator = descendants(problem.nodes, lambda node: node.op == "acc")
    if all(node.op != "pick" or at in from_accumulator for at, node in enumerate(problem.nodes)):
        return Problem((), (), problem.views, problem.sizes), problem
    before, after = Rewriter(problem.views), Rewriter(problem.views)
    stores: dict[int, tuple[Store, View]] = {}
    for index, node in enumerate(problem.nodes):
        before.moved[index] = before.copy(node)
        if node.op != "pick" or index in from_accumulator:
            after.moved[index] = after.copy(node)
            continue
        (reduction,) = node.operands
        if reduction not in stores:
            whole = Columns.run(problem.nodes[reduction].width)
            shape = problem.sizes, problem.spans[index], whole.width
            view = workspaces.take("a reduction", node.dtype, *shape, kept_axes=problem.kept_axes)
            store = Store(before.pick(before.moved[reduction], whole), *before.placed(view, whole))
            stores[reduction] = store, view
        after.moved[index] = after.read(stores[reduction][1], node.columns)
    rest = [store._replace(node=after.moved[store.node]) for store in problem.stores]
    return (
        before.problem([store for store, _ in stores.values()], problem.sizes),
        after.problem(rest, problem.sizes, problem.matmuls, problem.groups),
    )


def epilogue_from_memory(problem: Problem, matmuls: Mapping[int, View]) -> Problem:
    """Return the whole epilogue as a Problem that reads each matmul's output from memory."""
    rewriter = Rewriter(problem.views)
    for index, node in enumerate(problem.nodes):
        rewriter.moved[index] = (
            rewriter.read(matmuls[node.source], node.columns)
            if node.op == "acc"
            else rewriter.copy(node)
        )
    return rewriter.problem(
        [s._replace(node=rewriter.moved[s.node]) for s in problem.stores], problem.sizes
    )


def split_k_gemm(problem: Problem, slices: int, workspaces: Workspaces) -> Problem:
    """Return the GEMM of a "global" split, which only stores fp32 partial sums.

    Its last batch axis counts the slices of K.
    """
    sizes = (*problem.batch, slices, problem.m)
    nodes, views = [], []
    for source in sorted({node.source for node in problem.nodes if node.op == "acc"}):
        whole = Columns.run(problem.matmuls[source].b.rows)
        nodes.append(Node.reading("acc", torch.float32, whole, source=source))
        views.append(_spill_view("partial sums", nodes[-1], sizes, range(len(sizes)), workspaces))

    def broadcast(view: View) -> View:
        return view.changed(strides=(*view.batch_strides, 0, *view.strides[-2:]))

    stores = tuple(Store(index, index, node.columns) for index, node in enumerate(nodes))
    matmuls = tuple(
        MatmulOperands(a.mapped(broadcast), b.mapped(broadcast)) for a, b in problem.matmuls
    )
    return Problem(tuple(nodes), stores, tuple(views), sizes, matmuls, sums=problem.sums)


def split_k_epilogue(problem: Problem, partial: Problem) -> Problem:
    """Return the whole epilogue, over the sum of the slices that the GEMM `partial` stores."""

    def summed(view: View) -> View:
        *batch_strides, slice_stride = view.batch_strides
        strides = (*batch_strides, *view.strides[-2:])
        return view.changed(strides=strides, slices=(partial.batch[-1], slice_stride))

    pairs = zip(partial.nodes, partial.views, strict=True)
    return epilogue_from_memory(problem, {node.source: summed(view) for node, view in pairs})


def _spill_view(
    name: str,
    node: Node,
    sizes: tuple[int, ...],
    axes: range,
    workspaces: Workspaces,
    kept_axes: Collection[int] = (),
) -> View:
    """Return the view of a new workspace to which the GEMM kernel stores `node` by TMA."""
    view = workspaces.take(
        name, node.dtype, sizes, axes, node.width, padded=True, kept_axes=kept_axes
    )
    # TMA writes whole 16-byte units. Here the excess can go to the workspace's padding.
    return view.changed(cols=round_up(view.cols, TMA_ALIGNMENT_BYTES))


@dataclass(frozen=True)
class PrePostKernels:
    """What the GEMM kernel writes for later kernels, and the work that is left for them."""

    views: tuple[View, ...]  # the problem's views, and then the spills'
    partials: dict[int, View]  # the workspace of each partial reduction, by node
    rest: Problem  # the work for standalone kernels after the GEMM


def plan_post_kernels(problem: Problem, spec: GemmSpec, workspaces: Workspaces) -> PrePostKernels:
    """Take workspaces for the spills and partial reductions of `spec`, and build the later work."""
    partition = spec.epilogue.partition
    nodes, every_axis = partition.nodes, problem.stored_axes
    spilled = {
        index: _spill_view(
            "a spill", nodes[index], problem.sizes, every_axis, workspaces, problem.kept_axes
        )
        for index in partition.spills
    }

    rewriter, sizes = Rewriter(problem.views), list(problem.sizes)
    partials: dict[int, View] = {}
    row_axis = len(problem.batch)

    def parts_of(task: Task, tiles: int) -> int:
        """Add the node that finishes a partial reduction.

        For a total, add only the read of the parts, which the reduction over rows finishes.
        """
        node = nodes[task.reduction]
        if task.reach is Reach.ROW_PART:
            width = tiles * node.keep
            view = partials[task.reduction] = workspaces.take(
                "parts", node.dtype, problem.sizes, every_axis, width, kept_axes=problem.kept_axes
            )
            return rewriter.add(
                node._replace(operands=(rewriter.read(view, Columns.run(width)),), group=width)
            )
        # The parts lie along an axis of their own, which takes the place of the rows.
        row_chunks = ceil_div(problem.m, spec.tiling.consumer_rows)
        cols = task.width if task.reach is Reach.COLUMN_PART else tiles * WARPGROUP_WARPS
        view = partials[task.reduction] = workspaces.take(
            "parts", node.dtype, (*problem.batch, row_chunks), every_axis, cols
        )
        width, count = (
            (cols, row_chunks) if task.reach is Reach.COLUMN_PART else (1, row_chunks * cols)
        )
        strides = (*view.batch_strides, *[0] * (len(sizes) - row_axis), width, 1)
        sizes.append(count)
        new_axis[task.reduction] = len(sizes) - 1
        read = rewriter.read(view.changed(cols=width, strides=strides), Columns.run(width))
        return (
            read
            if task.reach is Reach.TOTAL_PART
            else over_parts(task.reduction, read, task.reduction)
        )

    def over_parts(index: int, read: int, partial: int) -> int:
        """Add reduction `index` of `read`, over `partial`'s parts instead of over the rows."""
        axes = tuple(new_axis[partial] if axis == row_axis else axis for axis in nodes[index].axes)
        return rewriter.add(nodes[index]._replace(operands=(read,), axes=axes))

    new_axis: dict[int, int] = {}
    tasks = {
        task.reduction: (task, section.cover.tiles)
        for section in spec.sections
        for task in section.section.tasks(*Reach)
    }
    totals = {index for index, (task, _) in tasks.items() if task.reach is Reach.TOTAL_PART}
    by_node = {nodes[index]: view for index, view in spilled.items()}

    def from_whole(node: Node, width: int) -> int:
        """Add a read of the node's columns from the spill that holds all `width` columns."""
        return rewriter.read(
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
                rewriter.moved[index] = parts_of(task, tiles)
        elif index in in_memory:
            rewriter.moved[index] = rewriter.read(spilled[index], Columns.run(node.width))
        elif node.op == "acc":
            rewriter.moved[index] = from_whole(node, problem.matmuls[node.source].b.rows)
        elif node.op == "pick" and node.operands[0] in totals:
            rewriter.moved[index] = rewriter.moved[node.operands[0]]
        elif node.op == "pick" and node.operands[0] not in rewriter.moved:
            rewriter.moved[index] = from_whole(node, nodes[node.operands[0]].width)
        elif node.op in REDUCTIONS and (
            behind := totals.intersection(nodes[node.operands[0]].operands)
        ):
            rewriter.moved[index] = over_parts(
                index, rewriter.moved[node.operands[0]], behind.pop()
            )
        else:
            rewriter.moved[index] = rewriter.copy(node)
    stores = [store._replace(node=rewriter.moved[store.node]) for store in partition.late_stores]
    return PrePostKernels(
        (*problem.views, *spilled.values()), partials, rewriter.problem(stores, tuple(sizes))
    )
