"""Chooses the vector width: the adjacent columns that a thread moves with one instruction."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from epifuse.arch import MAX_ACCESS_BYTES
from epifuse.ir.column_map import Columns
from epifuse.plan.problem.elements import computed, slices_at_once
from epifuse.plan.problem.layout import View, ceil_div
from epifuse.plan.problem.problem import Problem, Store

MAX_VECTOR_WIDTH = 8
_VECTOR_WIDTHS = (MAX_VECTOR_WIDTH, 4, 2, 1)
_MAX_ROW_REGISTERS = 64  # the most registers that one row's loads may take


def is_uniform(columns: Columns, vector_width: int) -> bool:
    """Whether all the elements of one vector come from the same column, as in a broadcast."""
    size, stride = columns.modes[0] if columns.modes else (vector_width, 0)
    return vector_width == 1 or (stride == 0 and size % vector_width == 0)


class Traffic(NamedTuple):
    """One read or store of global memory."""

    key: int | Store  # the node that reads, or the store
    view: View
    columns: Columns

    def is_vectorized(self, vector_width: int) -> bool:
        """Whether one aligned instruction can move a whole vector of this width."""
        view, size = self.view, self.view.dtype.itemsize
        (inner, stride), *outer = self.columns.modes or ((1, 0),)
        steps = [view.offset + self.columns.offset, *view.strides[:-1], *view.slices[1:]]
        steps += view.lookup_strides
        if outer:
            steps += [inner, *(step for _, step in outer)]
        return (
            stride == view.strides[-1] == 1
            and view.base_aligned
            and size < vector_width * size <= MAX_ACCESS_BYTES
            and all(step % vector_width == 0 for step in steps)
        )

    def registers(self, vector_width: int) -> int:
        """Return the registers that hold one vector of this read, or 0 for a store."""
        if isinstance(self.key, Store):
            return 0
        count, size = (
            1 if is_uniform(self.columns, vector_width) else vector_width,
            self.view.dtype.itemsize,
        )
        words = (
            ceil_div(count * size, 4)
            if self.is_vectorized(vector_width)
            else count * ceil_div(size, 4)
        )
        return words * (slices_at_once(self.view) or 1)


def traffic_of(
    roots: Iterable[int], stores: Iterable[Store], problem: Problem, results: Mapping[int, View]
) -> list[Traffic]:
    """Return the reads behind `roots`, and then `stores`.

    Lookups are left out, because their addresses must be computed first.
    """
    reads = []
    for index in computed(problem.nodes, roots):
        node = problem.nodes[index]
        if node.op == "pick" and node.operands[0] in results:
            reads.append(Traffic(index, results[node.operands[0]], node.columns))
        elif node.op == "input" and not (node.operands or problem.views[node.source].by_value):
            reads.append(Traffic(index, problem.views[node.source], node.columns))
    return reads + [Traffic(store, problem.views[store.view], store.columns) for store in stores]


def widest_vector(
    width: int, streams: Sequence[Sequence[Traffic]], most: int = MAX_VECTOR_WIDTH
) -> int:
    """Return the widest vector, up to `most`, that suits all the traffic of `streams`.

    Every full-width access must move a vector at once. A vector that was moved piece by piece would
    spoil the coalescing that single columns have.
    """

    def suits(vector_width: int) -> bool:
        return (
            vector_width < 2 * width
            and vector_width <= most
            and all(
                sum(t.registers(vector_width) for t in stream) <= _MAX_ROW_REGISTERS
                for stream in streams
            )
            and all(
                traffic.is_vectorized(vector_width) or is_uniform(traffic.columns, vector_width)
                for stream in streams
                for traffic in stream
                if traffic.columns.width == width
            )
        )

    return next(filter(suits, _VECTOR_WIDTHS), 1)
