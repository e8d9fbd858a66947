"""Connect a call's tensors and numbers to the fields of generated kernels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from epifuse.arch import Gpu
from epifuse.codegen.groups import generate_group_check, generate_labelling
from epifuse.codegen.kernel_source import KernelSource, Need, Param, reduction_name
from epifuse.codegen.standalone.col_reduce import parts_name
from epifuse.codegen.standalone.dequantize import generate_dequantize
from epifuse.codegen.standalone.kernel import generate_standalone
from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.plan.problem.groups import LABELS_PER_CTA, Labelling, scatter_of
from epifuse.plan.problem.layout import View, ceil_div
from epifuse.plan.problem.problem import Problem, Store
from epifuse.plan.rewrite.dequantize import DequantizeKernel
from epifuse.plan.rewrite.index_checks import ROWS_PER_CHECKING_CTA, checked_group_indices
from epifuse.plan.standalone.planner import StandaloneKernel
from epifuse.plan.standalone.row_reduce import RowReduceKernel
from epifuse.routes.bind.steps import KernelStep, LaunchSpec, slots_of
from epifuse.runtime.arguments import Argument, Semaphores, Slot


def view_slot(view: View) -> Slot:
    return Slot(view.slot, view.offset * view.dtype.itemsize)


def named_views(views: Sequence[View], reductions: Mapping[int, View]) -> dict[Any, View]:
    scatter = scatter_of(views)
    return {
        **dict(enumerate(views)),
        **{reduction_name(node): view for node, view in reductions.items()},
        **({"scatter": scatter} if scatter else {}),
    }


def argument(param: Param, views: Mapping[Any, View], schedule: Mapping[str, Argument]) -> Argument:
    """For any field but a tensor map."""
    match param.need:
        case Need.NUMBER:
            return Slot(~param.key)  # the numbers end the list of values, in reverse
        case Need.ADDRESS:
            return view_slot(views[param.key])
        case Need.OFFSET:
            return views[param.key].offset
        case Need.ROWS:
            return views[param.key].rows
        case Need.COLUMNS:
            return views[param.key].cols
        case Need.STRIDES:
            return views[param.key].strides
        case Need.LOOKUP_STRIDES:
            return views[param.key].lookup_strides
        case Need.SLICES:
            return views[param.key].slices
        case Need.SCHEDULE:
            return schedule[param.name]
    return int(param.key)


def _start(
    source: KernelSource, ctas: int, views: Mapping[Any, View], schedule: Mapping[str, Argument]
) -> LaunchSpec:
    arguments = {param.name: argument(param, views, schedule) for param in source.params.params}
    return LaunchSpec(source, ctas, arguments)


def standalone_step(sweep: StandaloneKernel, gpu: Gpu) -> KernelStep:
    views = named_views(sweep.problem.views, sweep.reductions)
    schedule: dict[str, Argument] = {}
    if isinstance(sweep, RowReduceKernel):
        schedule["extents"] = (sweep.jobs, *sweep.problem.sizes)
    else:
        schedule["extents"] = (sweep.col_chunks, sweep.strips, *sweep.problem.sizes)
        schedule["counters"] = Semaphores(sweep.counters)
        for number, view in enumerate(sweep.parts):
            schedule[parts_name(number)] = view_slot(view) if view else 0
    start = _start(generate_standalone(sweep.spec, gpu), sweep.ctas, views, schedule)
    return KernelStep(_sweep_summary(sweep), [start], slots_of(sweep.written_views))


def _sweep_summary(sweep: StandaloneKernel) -> str:
    nodes, views = sweep.problem.nodes, sweep.problem.views

    def stored(stores: Sequence[Store]) -> list[str]:
        words = ("checks indices" if views[store.view].asserts else "stores" for store in stores)
        return list(dict.fromkeys(words))

    if isinstance(sweep, RowReduceKernel):
        steps = (stored(step.stores) or [nodes[step.reduction].op] for step in sweep.spec.steps)
        return f"{', then '.join(map(' and '.join, steps))}, over memory"
    spec = sweep.spec
    together = stored([store for walk in spec.walks for store in walk.stores])
    together += [nodes[index].op for walk in spec.walks for index in walk.reductions]
    afterwards = stored([store for meeting in spec.meetings for store in meeting.stores])
    pace = f", {spec.run} columns at a time" if spec.run > 1 else ""
    return f"{', then '.join([' and '.join(together), *afterwards])}, over memory{pace}"


def dequantize_step(expansion: DequantizeKernel) -> KernelStep:
    spec, sizes = expansion.spec, expansion.sizes
    schedule = {"extents": (expansion.col_chunks, math.prod(sizes), *sizes)}
    start = _start(generate_dequantize(spec), expansion.ctas, expansion.views, schedule)
    order = ", with its columns in the order of b's" if spec.gathers else ""
    summary = f"{expansion.name}, to {dtype_name(spec.dtype)}{order}"
    return KernelStep(summary, [start], slots_of([expansion.views["target"]]))


def labelling_step(labelling: Labelling, gpu: Gpu) -> KernelStep:
    table, views = labelling
    source = generate_labelling(table, views["scatter"].dtype if "scatter" in views else None, gpu)
    start = _start(source, ceil_div(views["offsets"].cols, LABELS_PER_CTA), views, schedule={})
    labels = slots_of(views[name] for name in ("groups", "places") if name in views)
    return KernelStep("each row's group, for the kernels that run over memory", [start], labels)


def group_check_steps(problem: Problem, gpu: Gpu) -> list[KernelStep]:
    """The kernel that asserts that a grouped call's offsets and indices are valid, if any."""
    views = checked_group_indices(problem)
    if not views:
        return []
    source = generate_group_check(tuple((name, view.dtype) for name, view in views.items()), gpu)
    rows = max(view.rows for view in views.values())
    start = _start(source, ceil_div(rows, ROWS_PER_CHECKING_CTA), views, schedule={})
    return [KernelStep(f"asserts that the {' and '.join(views)} are valid", [start], frozenset())]
