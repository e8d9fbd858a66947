"""How many neighbouring columns a sweep's thread moves with one instruction."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from epifuse.arch import MAX_ACCESS_BYTES
from epifuse.ir.column_map import Columns
from epifuse.plan.problem.elements import computed, slices_at_once
from epifuse.plan.problem.layout import View, ceil_div
from epifuse.plan.problem.problem import Problem, Store

MAX_RUN = 8
_RUNS = (MAX_RUN, 4, 2, 1)
_MAX_ROW_REGISTERS = 64  # that one row's loads may take


def is_uniform(columns: Columns, run: int) -> bool:
    """Whether all of a run's columns are the same one."""
    size, stride = columns.modes[0] if columns.modes else (run, 0)
    return run == 1 or (stride == 0 and size % run == 0)


class Traffic(NamedTuple):
    """A read or a store."""

    key: int | Store
    view: View
    columns: Columns

    def is_whole(self, run: int) -> bool:
        view, size = self.view, self.view.dtype.itemsize
        (inner, stride), *outer = self.columns.modes or ((1, 0),)
        steps = [view.offset + self.columns.offset, *view.strides[:-1], *view.slices[1:]]
        steps += [inner, *(step for _, step in outer)] * bool(outer)
        return (
            stride == view.strides[-1] == 1
            and view.base_aligned
            and size < run * size <= MAX_ACCESS_BYTES
            and all(step % run == 0 for step in steps)
        )

    def registers(self, run: int) -> int:
        if isinstance(self.key, Store):
            return 0
        count, size = 1 if is_uniform(self.columns, run) else run, self.view.dtype.itemsize
        words = ceil_div(count * size, 4) if self.is_whole(run) else count * ceil_div(size, 4)
        return words * (slices_at_once(self.view) or 1)


def traffic_of(
    roots: Iterable[int], stores: Iterable[Store], problem: Problem, results: Mapping[int, View]
) -> list[Traffic]:
    """Without lookups, whose addresses must be computed first."""
    found = []
    for index in computed(problem.nodes, roots):
        node = problem.nodes[index]
        if node.op == "pick" and node.operands[0] in results:
            found.append(Traffic(index, results[node.operands[0]], node.columns))
        elif node.op == "input" and not (node.operands or problem.views[node.source].by_value):
            found.append(Traffic(index, problem.views[node.source], node.columns))
    return found + [Traffic(store, problem.views[store.view], store.columns) for store in stores]


def longest_run(width: int, streams: Sequence[Sequence[Traffic]], most: int = MAX_RUN) -> int:
    """A run that is moved piece by piece would spoil the coalescing that single columns have."""

    def suits(run: int) -> bool:
        return (
            run < 2 * width
            and run <= most
            and all(sum(t.registers(run) for t in own) <= _MAX_ROW_REGISTERS for own in streams)
            and all(
                traffic.is_whole(run) or is_uniform(traffic.columns, run)
                for own in streams
                for traffic in own
                if traffic.columns.width == width
            )
        )

    return next(filter(suits, _RUNS), 1)
