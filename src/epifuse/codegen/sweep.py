"""The text of a kernel that runs an epilogue over tensors in memory."""

import ctypes
import functools
from collections.abc import Iterable

from epifuse.codegen.expression import Expressions, Where, column_at, reducer_type
from epifuse.codegen.source import KernelSource, ParamsStruct, preamble, reduction_name
from epifuse.codegen.text import braced, paragraphs, template
from epifuse.plan.hardware import HOPPER, Gpu
from epifuse.plan.sweeps import Step, SweepSpec
from epifuse.program.graph import ancestors

_NAME = "epifuse_sweep"
_HERE = Where("place.batch", "place.row", lambda columns: column_at(columns, "col"))
_PLACE = "const auto& place, int col"
_EARLY_START = ["wait_for_previous_kernel();", "let_next_kernel_start();"]


@functools.lru_cache(maxsize=1024)
def generate_sweep(spec: SweepSpec, gpu: Gpu) -> KernelSource:
    batch_axes, early = spec.axis_count - 1, gpu.capability == HOPPER
    params = ParamsStruct(batch_axes)
    extents = params.schedule("extents", f"Extents<{batch_axes}>", ctypes.c_int64, batch_axes + 3)
    team = template("Team", batch_axes, _mask(spec.outer), spec.team, spec.slab_cols)
    writer = _StepWriter(Expressions(spec.nodes, spec.approximated, spec.accesses, params))
    body = paragraphs(
        [f"const {team} team({extents});", *_EARLY_START * early],
        *(writer.step(number, step) for number, step in enumerate(spec.steps)),
    )
    head = (
        f'extern "C" __global__ __launch_bounds__({spec.threads})\n'
        f"void {_NAME}(const __grid_constant__ Params params)"
    )
    (text,) = paragraphs(
        preamble("sweep.cuh", spec.batch_invariant), [params.declaration()], [braced(head, body)]
    )
    return KernelSource(
        _NAME, gpu.arch, text + "\n", params, spec.threads, spec.shared_bytes, starts_early=early
    )


def _mask(axes: Iterable[int | None]) -> str:
    return bin(sum(1 << (axis or 0) for axis in axes))


class _StepWriter:
    def __init__(self, expressions: Expressions) -> None:
        self.expressions, self.nodes, self.params = (
            expressions,
            expressions.nodes,
            expressions.params,
        )

    def step(self, number: int, step: Step) -> list[str]:
        return self._stores(number, step) if step.stores else self._reduction(number, step)

    def _computed(self, roots: Iterable[int]) -> list[str]:
        picks = {index for index, node in enumerate(self.nodes) if node.op == "pick"}
        needed, given = ancestors(self.nodes, roots, picks), {}
        for index in picks.intersection(needed):
            node = self.nodes[index]
            data, strides = self.params.tensor(reduction_name(node.operands[0]), node.dtype)
            given[index] = (
                f"{data}[{strides}.at(place.batch, place.row, {column_at(node.columns, 'col')})]"
            )
        return self.expressions.statements(needed, _HERE, given)

    def _reduction(self, number: int, step: Step) -> list[str]:
        node, reducer = self.nodes[step.reduction], reducer_type(self.nodes[step.reduction])
        sizes = [self.params.integer(f"groups{number}", node.groups)]
        if node.axes:
            call = template("reduce_rows", reducer, _mask(node.axes))
        else:
            call = template("reduce_columns", reducer, step.lanes)
            sizes.append(self.params.integer(f"group_cols{number}", node.group))
        arguments = ", ".join(
            [*sizes, *self.params.tensor(reduction_name(step.reduction), node.dtype)]
        )
        body = [
            *self._computed(node.operands),
            f"return {self.expressions.name(node.operands[0])};",
        ]
        return [f"team.{call}(", braced(f"    {arguments},\n    [&]({_PLACE})", body, ");")]

    def _stores(self, number: int, step: Step) -> list[str]:
        fields, writes = [], []
        for index, store in enumerate(step.stores):
            data, strides = self.params.tensor(store.view, self.nodes[store.node].dtype)
            offset = self.expressions.offset(store.view, strides, _HERE, store.columns)
            fields.append(f"{self.expressions.type(store.node)} result{index};")
            writes.append(f"{data}[{offset}] = results.result{index};")
        values = ", ".join(self.expressions.name(store.node) for store in step.stores)
        compute = [
            *self._computed(store.node for store in step.stores),
            f"return Results{number}{{{values}}};",
        ]
        return [
            braced(f"struct Results{number}", fields, ";"),
            braced(f"const auto compute{number} = [&]({_PLACE})", compute, ";"),
            braced(
                f"team.map({self.params.integer(f'width{number}', step.width)}, compute{number}, "
                f"[&]({_PLACE}, const auto& results)",
                writes,
                ");",
            ),
        ]
