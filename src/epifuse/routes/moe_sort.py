"""Sorts tokens' choices of experts, with generated kernels on a GPU and with PyTorch elsewhere."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.arch import Gpu
from epifuse.codegen.standalone.moe_sort import RESULTS, generate_sort
from epifuse.plan.problem.layout import Layout, round_up
from epifuse.plan.standalone.moe_sort import plan_sort, sorted_rows
from epifuse.routes.async_compile import foresee
from epifuse.routes.moe_rows import compiled_gpu
from epifuse.routes.other_lengths import Layer
from epifuse.runtime.arguments import Argument, Slot
from epifuse.torch_compat import assert_async

Sorter = Callable[[Tensor], list[Tensor]]
_BINS_STEP = 256  # so that a few kernels serve every number of experts


def result_shapes(
    tokens: int, choices: int, expert_count: int, row_multiple: int
) -> list[tuple[int, ...]]:
    """Return the shapes of the offsets, the gather index, the slots and the order."""
    rows = sorted_rows(tokens * choices, expert_count, row_multiple)
    return [(expert_count,), (rows,), (tokens, choices), (rows,)]


def bind_sort(layout: Layout, expert_count: int, row_multiple: int, device: torch.device) -> Sorter:
    """Return a function that sorts choices of experts that have the given layout."""
    gpu = compiled_gpu(device)
    if gpu and 0 not in layout.shape:
        return _kernels(layout, expert_count, row_multiple, device, gpu)
    return partial(_in_pytorch, expert_count, row_multiple)


def _kernels(
    layout: Layout, expert_count: int, row_multiple: int, device: torch.device, gpu: Gpu
) -> Sorter:
    from epifuse.runtime.launch import Launch  # cuda-bindings is absent where CUDA is

    tokens, choices = layout.shape
    plan = plan_sort(tokens, choices, expert_count, row_multiple)
    shapes = result_shapes(tokens, choices, expert_count, row_multiple)
    arguments: dict[str, Argument] = {"extents": tuple(plan), "experts_strides": layout.strides}
    arguments |= {
        name: Slot(position) for position, name in enumerate(("experts", *RESULTS, "cta_counts"))
    }
    if plan.ctas > 1:  # a first kernel must count each CTA's choices
        shapes.append((plan.ctas, plan.bins))
    else:
        arguments["cta_counts"] = 0
    counting, placing = (
        generate_sort(places, layout.dtype, round_up(plan.bins, _BINS_STEP), gpu)
        for places in (False, True)
    )
    foresee(Layer(placing, tokens, is_likely_to_vary=True, list_sources=lambda: [counting]), device)
    sources = (counting, placing) if plan.ctas > 1 else (placing,)
    launches = [Launch(source, device.index, plan.ctas, 0, arguments) for source in sources]
    allocate = partial(torch.empty, dtype=torch.int32, device=device)

    def run(experts: Tensor) -> list[Tensor]:
        buffers = [*map(allocate, shapes)]
        addresses = [experts.data_ptr(), *map(Tensor.data_ptr, buffers)]
        for launch in launches:
            launch.run(addresses)
        return buffers[: len(RESULTS)]

    return run


def _in_pytorch(expert_count: int, row_multiple: int, experts: Tensor) -> list[Tensor]:
    valid = (experts >= -1) & (experts <= expert_count)
    if not experts.is_cpu:
        assert_async(valid.all(), "epifuse: a choice is outside -1 to `num_experts`")
    elif not valid.all():
        raise IndexError(
            f"`experts` holds {experts[~valid][0].item()}, but there are {expert_count:,} experts. "
            f"Each must be from 0 to {expert_count - 1:,}, or be -1 or {expert_count:,}, which "
            "drop the choice."
        )
    kept = (experts >= 0) & (experts < expert_count)
    bins, order = experts.where(kept, expert_count).flatten().sort(stable=True)
    each_expert = torch.arange(expert_count, dtype=bins.dtype, device=bins.device)
    ends = torch.searchsorted(bins, each_expert, right=True)
    padding = (-ends.diff(prepend=ends.new_zeros(1)) % row_multiple).cumsum(0)
    offsets, padding_before = ends + padding, F.pad(padding, (1, 0))
    rows = torch.arange(len(bins), device=bins.device) + padding_before[bins]
    slots = rows[order.argsort()].view(experts.shape).where(kept, -1)
    blank = order.new_full([sorted_rows(len(bins), expert_count, row_multiple)], -1)
    order = blank.scatter(0, rows, order.where(bins < expert_count, -1))
    results = offsets, order // max(experts.shape[1], 1), slots, order
    return [result.int().contiguous() for result in results]
