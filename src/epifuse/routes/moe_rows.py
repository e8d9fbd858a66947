"""Sums or dot products of indexed rows, with a generated kernel on a GPU and PyTorch elsewhere."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from epifuse.arch import Gpu, gpu_of
from epifuse.codegen.standalone.moe_rows import generate_rows
from epifuse.plan.problem.layout import Layout
from epifuse.plan.standalone.moe_rows import BAD_SLOT, Work, plan_rows
from epifuse.routes.async_compile import foresee
from epifuse.routes.other_lengths import segment_sum_layer
from epifuse.runtime.arguments import Argument, Semaphores, Slot
from epifuse.torch_compat import assert_async

# Takes the source, the index, and the factor if there is one.
RowRunner = Callable[..., Tensor]


def compiled_gpu(device: torch.device) -> Gpu | None:
    """Return the device's GPU, or None if generated kernels do not run on the device."""
    gpu = gpu_of(device)
    return gpu if gpu and gpu.runs_kernels else None


def bind_rows(
    work: Work, layouts: Sequence[Layout], out: Layout, device: torch.device
) -> RowRunner:
    """Return a function that computes `work` from tensors with these `layouts`."""
    empty = device.type == "meta" or any(0 in layout.shape for layout in (*layouts, out))
    if not empty and (gpu := compiled_gpu(device)):
        return _kernel(work, layouts, out, device, gpu)

    def run(*tensors: Tensor) -> Tensor:
        if work is Work.COMBINED and device.type != "meta" and tensors[1].numel():
            _check_slots(tensors[1], len(tensors[0]))
        if empty:
            return torch.zeros(out.shape, dtype=out.dtype, device=device)
        with torch.no_grad():
            return _IN_PYTORCH[work](out.shape[0], *tensors).to(out.dtype).contiguous()

    return run


def _check_slots(slots: Tensor, rows: int) -> None:
    valid = (slots >= -1) & (slots < rows)
    if not slots.is_cpu:
        assert_async(valid.all(), BAD_SLOT)
    elif not valid.all():
        raise IndexError(
            f"`slots` holds {slots[~valid][0].item()}, but `y` has {rows:,} rows. Use -1 for a "
            "choice that is to be dropped."
        )


def _kernel(
    work: Work, layouts: Sequence[Layout], out: Layout, device: torch.device, gpu: Gpu
) -> RowRunner:
    from epifuse.runtime.launch import Launch  # cuda-bindings is absent where CUDA is

    source, index, *factor = layouts
    plan = plan_rows(work, source, index, factor[0] if factor else None, out, gpu)
    roles = zip(("source", "index", "factor"), layouts, strict=False)
    strides = {name: layout.strides for name, layout in roles}
    if work is Work.INDEXED:
        strides |= {"index": (1,), "ends": (1,)}
    arguments: dict[str, Argument] = {
        "extents": plan.extents,
        "semaphores": Semaphores(plan.semaphores),
        "parts": 0,
        **{f"{name}_strides": (*steps, 0)[:2] for name, steps in strides.items()},
    }
    names = [*strides, "out", "parts"] if plan.parts_bytes else [*strides, "out"]
    arguments |= {name: Slot(position) for position, name in enumerate(names)}
    if work is Work.SEGMENTS:
        foresee(segment_sum_layer(source, index, out, gpu), device)
    launch = Launch(generate_rows(plan.spec, gpu), device.index, plan.ctas, 0, arguments)

    make_out = partial(torch.empty_strided, out.shape, out.strides, dtype=out.dtype, device=device)
    make_parts = partial(torch.empty, plan.parts_bytes, dtype=torch.uint8, device=device)
    has_parts = bool(plan.parts_bytes)

    def run(*tensors: Tensor) -> Tensor:
        result = make_out()
        everything = (*tensors, result, make_parts()) if has_parts else (*tensors, result)
        launch.run([*map(Tensor.data_ptr, everything)])
        return result

    def run_sorted(y: Tensor, slots: Tensor, *weights: Tensor) -> Tensor:
        order, ends = _grouped_by_value(slots, out.shape[0])
        return run(y, order, *weights, ends)

    return run_sorted if work is Work.INDEXED else run


def _grouped_by_value(slots: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the flat positions of `slots` sorted by value, and the end of each value's range."""
    # Negative slots go last too, since the positions of value 0 must start at 0.
    keys = slots.clamp(-1, count).remainder_(count + 1).flatten()
    dtype = torch.int16 if count < 2**15 else torch.int32  # a radix sort takes a pass for each byte
    keys, order = keys.to(dtype).sort(stable=True)
    values = torch.arange(count, dtype=dtype, device=slots.device)
    return order, torch.searchsorted(keys, values, right=True)


def _chosen(y: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of `y` that `slots` names, in fp32, and a mask of the slots in range."""
    slots = slots.reshape(len(slots), -1)
    exists = (slots >= 0) & (slots < len(y))
    return y[slots.where(exists, 0)].float(), exists


def _listed(_: int, y: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    terms, exists = _chosen(y, slots)
    if weights is not None:
        terms = terms * weights.reshape(*exists.shape, 1)
    terms = terms.where(exists[..., None], 0)
    return terms[:, 0] if terms.shape[1] == 1 else terms.sum(1)


def _segments(_: int, y: Tensor, ends: Tensor) -> Tensor:
    bounds = [0, *ends.long().clamp(0, len(y)).tolist()]
    spans = map(slice, bounds, bounds[1:])
    return torch.stack([y[span].sum(0, dtype=torch.float32) for span in spans])


def _indexed(count: int, y: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    slots = slots.reshape(len(y), -1)
    terms = y.float()[:, None].expand(*slots.shape, -1)
    if weights is not None:
        terms = terms * weights.reshape(*slots.shape, 1)
    exists = (slots >= 0) & (slots < count)
    return terms.new_zeros(count, y.shape[1]).index_add_(0, slots[exists], terms[exists])


def _dots(_: int, y: Tensor, slots: Tensor, x: Tensor) -> Tensor:
    terms, exists = _chosen(y, slots)
    return (terms * x[:, None]).sum(-1).where(exists, 0)


_IN_PYTORCH: dict[Work, RowRunner] = {
    Work.LISTED: _listed,
    Work.COMBINED: _listed,
    Work.SEGMENTS: _segments,
    Work.INDEXED: _indexed,
    Work.DOTS: _dots,
}
