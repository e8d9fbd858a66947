"""Connect a call's tensors and numbers to the fields of generated kernels, and run those."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from epifuse.codegen.expansion import generate_expansion
from epifuse.codegen.groups import generate_labelling
from epifuse.codegen.source import KernelSource, Need, Param, reduction_name
from epifuse.codegen.strips import parts_name
from epifuse.codegen.sweep import generate_sweep
from epifuse.formats.dtypes import dtype_name
from epifuse.plan.expansion import Expansion
from epifuse.plan.groups import LABELS_PER_CTA, Labelling, scatter_of
from epifuse.plan.hardware import Gpu
from epifuse.plan.layout import View, ceil_div
from epifuse.plan.sweeps import Sweep
from epifuse.plan.teams import TeamSweep
from epifuse.plan.workspace import Copy, Workspaces
from epifuse.routes.plan import Kernel, Runner
from epifuse.runtime.arguments import Argument, Counters, Slot


class Start(NamedTuple):
    """One launch of a kernel."""

    source: KernelSource
    clusters: int
    arguments: Mapping[str, Argument]
    cluster_ctas: int = 0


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


def sweep_start(sweep: Sweep, gpu: Gpu) -> Start:
    source = generate_sweep(sweep.spec, gpu)
    views = named_views(sweep.problem.views, sweep.reductions)
    schedule: dict[str, Argument] = {}
    if isinstance(sweep, TeamSweep):
        schedule["extents"] = (sweep.jobs, *sweep.problem.sizes)
    else:
        schedule["extents"] = (sweep.slabs, sweep.strips, *sweep.problem.sizes)
        schedule["counters"] = Counters(sweep.counters)
        for number, view in enumerate(sweep.parts):
            schedule[parts_name(number)] = view_slot(view) if view else 0
    return Start(
        source, sweep.ctas, {p.name: argument(p, views, schedule) for p in source.params.params}
    )


def expansion_start(expansion: Expansion) -> Start:
    source, sizes = generate_expansion(expansion.spec), expansion.sizes
    schedule = {"extents": (expansion.slabs, math.prod(sizes), *sizes)}
    arguments = {p.name: argument(p, expansion.views, schedule) for p in source.params.params}
    return Start(source, expansion.ctas, arguments)


def expansion_kernel(expansion: Expansion) -> Kernel:
    source, spec = generate_expansion(expansion.spec), expansion.spec
    order = ", with its columns in the order of b's" * spec.gathers
    return Kernel(source.name, f"{expansion.name}, to {dtype_name(spec.dtype)}{order}", source.text)


def labelling_start(labelling: Labelling, gpu: Gpu) -> Start:
    table, views = labelling
    source = generate_labelling(table, views["scatter"].dtype if "scatter" in views else None, gpu)
    arguments = {p.name: argument(p, views, {}) for p in source.params.params}
    return Start(source, ceil_div(views["offsets"].cols, LABELS_PER_CTA), arguments)


def labelling_kernel(labelling: Labelling, gpu: Gpu) -> Kernel:
    source = labelling_start(labelling, gpu).source
    return Kernel(
        source.name, "each row's group, for the kernels that run over memory", source.text
    )


def fill_kernels(views: Sequence[View]) -> list[Kernel]:
    names = dict.fromkeys(view.name for view in views if view.cleared)
    return [Kernel("fill", f"{name}, with zeros for what no row writes") for name in names]


def sweep_kernel(sweep: Sweep, gpu: Gpu) -> Kernel:
    source, nodes = generate_sweep(sweep.spec, gpu), sweep.problem.nodes
    if isinstance(sweep, TeamSweep):
        work = ["stores" if own.stores else nodes[own.reduction].op for own in sweep.spec.steps]
        return Kernel(source.name, f"{', then '.join(work)}, over memory", source.text)
    spec = sweep.spec
    together = ["stores"] * any(walk.stores for walk in spec.walks)
    together += [nodes[index].op for walk in spec.walks for index in walk.reductions]
    work = [" and ".join(together), *["stores"] * any(own.stores for own in spec.meetings)]
    pace = f", {spec.run} columns at a time" * (spec.run > 1)
    return Kernel(source.name, f"{', then '.join(work)}, over memory{pace}", source.text)


def runner(
    starts: Sequence[Start],
    workspaces: Workspaces,
    views: Sequence[View],
    device: torch.device,
    before_copies: int = 0,
) -> Runner:
    """So many of the `starts` go `before_copies`, which may read what they write."""
    from epifuse.runtime.launch import Launch  # cuda-bindings is absent where CUDA is

    launches = [
        Launch(start.source, device.index, start.clusters, start.cluster_ctas, start.arguments)
        for start in starts
    ]
    early, late = launches[:before_copies], launches[before_copies:]
    scalars = {view.slot for view in views if view.by_value}
    cleared = {view.slot for view in views if view.cleared}
    makers = [
        partial(torch.empty_strided, own.shape, own.strides, dtype=own.dtype, device=device)
        for own, _ in workspaces.taken
    ]
    slots = enumerate(workspaces.taken, workspaces.first_slot)
    copies = [(slot, own.copy) for slot, own in slots if own.copy]

    def run(tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
        for make in makers:
            tensors.append(make())
        values: list[Any] = [*map(torch.Tensor.data_ptr, tensors)]
        for slot in scalars:
            values[slot] = tensors[slot].item()
        if numbers:
            values += reversed(numbers)
        for launch in early:
            launch(values)
        for slot, copy in copies:
            _fill(tensors[slot], tensors[copy.source.slot], copy)
        for slot in cleared:
            tensors[slot].zero_()
        for launch in late:
            launch(values)

    return run


def _fill(workspace: torch.Tensor, tensor: torch.Tensor, copy: Copy) -> None:
    if 0 in copy.shape:
        workspace.zero_()
        return
    offset = tensor.storage_offset() + copy.source.offset
    source = tensor.as_strided(copy.shape, copy.source.strides, offset)
    workspace.as_strided(copy.shape, workspace.stride()).copy_(source)
