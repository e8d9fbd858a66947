"""Which results may be written over which arguments."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from epifuse.plan.kernel import GemmSpec
from epifuse.plan.layout import View
from epifuse.plan.sweeps import Sweep
from epifuse.program.columns import Columns
from epifuse.program.graph import Node, ancestors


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


def sweep_touches(kernel: int, sweep: Sweep) -> Iterator[Touch]:
    nodes, views = sweep.problem.nodes, sweep.problem.views
    picks = {index for index, node in enumerate(nodes) if node.op == "pick"}
    for number, step in enumerate(sweep.spec.steps):
        roots = [store.node for store in step.stores] or nodes[step.reduction].operands
        for view, columns in _reads(nodes, ancestors(nodes, roots, picks), views):
            # The slabs of a row all read a column that is broadcast.
            shared = sweep.slabs > 1 and columns.width != step.width
            yield Touch(kernel, None if shared else 0, number, view, columns)
        yield from (Touch(kernel, 0, number, views[s.view], s.columns, True) for s in step.stores)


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
