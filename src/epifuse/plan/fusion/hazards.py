"""Finds which results cannot be written in place over which arguments."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import Node
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.problem.elements import computed
from epifuse.plan.problem.layout import View
from epifuse.plan.problem.problem import Store
from epifuse.plan.standalone.planner import StandaloneKernel
from epifuse.plan.standalone.quantizer import QuantizerKernel
from epifuse.plan.standalone.row_reduce import RowReduceKernel


class Touch(NamedTuple):
    """One read or write of a view by one of a plan's kernels.

    Touches with equal `thread_mapping` give the same elements to the same threads, which go through
    the `step`s in order.
    """

    kernel: int  # the kernel's position in the order of the launches
    thread_mapping: object
    step: int
    view: View
    columns: Columns
    writes: bool = False


def _reads(
    nodes: Sequence[Node], indices: Iterable[int], views: Sequence[View]
) -> Iterator[tuple[View, Columns]]:
    inputs = (nodes[index] for index in indices if nodes[index].op == "input")
    return ((views[node.source], node.columns) for node in inputs)


def gemm_touches(kernel: int, spec: GemmSpec, views: Sequence[View]) -> Iterator[Touch]:
    """Yield the reads and writes of a GEMM kernel's epilogue."""
    for section_index, section in enumerate(spec.sections):
        nodes = section.epilogue.nodes
        for view, columns in _reads(nodes, section.hoisted, views):
            yield Touch(kernel, thread_mapping=None, step=0, view=view, columns=columns)
        for step, loop in enumerate(section.section.loops):
            # A loop that is not spread over the tiles reads the same elements in every tile.
            mapping = (section_index, loop.lane_cols) if loop.spread else None
            yield from (
                Touch(kernel, mapping, step, *read) for read in _reads(nodes, loop.nodes, views)
            )
            for store in (task.store for task in loop.tasks if task.store):
                yield Touch(
                    kernel,
                    (section_index, loop.lane_cols),
                    step,
                    views[store.view],
                    store.columns,
                    writes=True,
                )


def standalone_touches(kernel: int, standalone: StandaloneKernel) -> Iterator[Touch]:
    """Yield the reads and writes of a standalone kernel."""
    nodes, views = standalone.problem.nodes, standalone.problem.views
    work: list[tuple[int, Sequence[int], Sequence[Store]]]  # (thread mapping, roots, stores)
    if isinstance(standalone, RowReduceKernel):
        work = [
            (0, [s.node for s in step.stores] or nodes[step.reduction].operands, step.stores)
            for step in standalone.spec.steps
        ]
    elif isinstance(standalone, QuantizerKernel):
        work = [(at, [value.node], value.stores) for at, value in enumerate(standalone.spec.values)]
    else:
        walks = [
            *standalone.spec.walks,
            *(
                walk
                for cross_cta in standalone.spec.cross_cta_reductions
                for walk in cross_cta.walks
            ),
        ]
        work = [(mapping, walk.roots(nodes), walk.stores) for mapping, walk in enumerate(walks)]
    for step, (mapping, roots, stores) in enumerate(work):
        reads = _reads(nodes, computed(nodes, roots), views)
        yield from (Touch(kernel, mapping, step, *read) for read in reads)
        for store in stores:
            yield Touch(kernel, mapping, step, views[store.view], store.columns, writes=True)


def conflicts(touches: Sequence[Touch]) -> frozenset[tuple[int, int]]:
    """Return the slots of each result and argument that cannot be the same tensor."""
    return frozenset(
        (write.view.slot, read.view.slot)
        for write in touches
        for read in touches
        if write.writes and not read.writes and not _is_safe(read, write)
    )


def _is_safe(read: Touch, write: Touch) -> bool:
    """Whether `read` still sees the old values if `write` goes to the same tensor."""
    if read.kernel != write.kernel:
        return read.kernel < write.kernel
    one, other = read.view, write.view
    if one.strides != other.strides or one.lookup_strides:
        return False
    if replace(one, name=other.name, slot=other.slot, dtype=other.dtype) == other:
        return (
            read.columns == write.columns
            and read.thread_mapping == write.thread_mapping
            and read.step <= write.step
        )
    step = one.strides[-1]
    return step > 0 and (
        one.offset + one.cols * step <= other.offset
        or other.offset + other.cols * step <= one.offset
    )
