"""Which results may be written over which arguments."""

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
from epifuse.plan.standalone.row_reduce import RowReduceKernel


class Touch(NamedTuple):
    """Within one `strand`, the same threads take the same elements through each `step` in turn."""

    kernel: int
    strand: object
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
    for strand, section in enumerate(spec.sections):
        nodes = section.epilogue.nodes
        yield from (Touch(kernel, None, 0, *read) for read in _reads(nodes, section.hoisted, views))
        for step, each in enumerate(section.section.passes):
            # Every tile reads what is not spread over them.
            own = (strand, each.run) if each.spread else None
            yield from (
                Touch(kernel, own, step, *read) for read in _reads(nodes, each.nodes, views)
            )
            for store in (task.store for task in each.tasks if task.store):
                yield Touch(
                    kernel, (strand, each.run), step, views[store.view], store.columns, True
                )


def standalone_touches(kernel: int, sweep: StandaloneKernel) -> Iterator[Touch]:
    nodes, views = sweep.problem.nodes, sweep.problem.views
    work: list[tuple[int, Sequence[int], Sequence[Store]]]  # each with its strand
    if isinstance(sweep, RowReduceKernel):
        work = [
            (0, [s.node for s in step.stores] or nodes[step.reduction].operands, step.stores)
            for step in sweep.spec.steps
        ]
    else:
        walks = [*sweep.spec.walks, *(walk for own in sweep.spec.meetings for walk in own.walks)]
        work = [(strand, walk.roots(nodes), walk.stores) for strand, walk in enumerate(walks)]
    for step, (strand, roots, stores) in enumerate(work):
        reads = _reads(nodes, computed(nodes, roots), views)
        yield from (Touch(kernel, strand, step, *read) for read in reads)
        yield from (Touch(kernel, strand, step, views[s.view], s.columns, True) for s in stores)


def conflicts(touches: Sequence[Touch]) -> frozenset[tuple[int, int]]:
    """The slots of each result and argument that cannot be one tensor."""
    return frozenset(
        (write.view.slot, read.view.slot)
        for write in touches
        for read in touches
        if write.writes and not read.writes and not _is_safe(read, write)
    )


def _is_safe(read: Touch, write: Touch) -> bool:
    if read.kernel != write.kernel:
        return read.kernel < write.kernel
    one, other = read.view, write.view
    if one.strides != other.strides or one.lookup_strides:
        return False
    if replace(one, name=other.name, slot=other.slot, dtype=other.dtype) == other:
        return (
            read.columns == write.columns
            and read.strand == write.strand
            and read.step <= write.step
        )
    step = one.strides[-1]
    return step > 0 and (
        one.offset + one.cols * step <= other.offset
        or other.offset + other.cols * step <= one.offset
    )
