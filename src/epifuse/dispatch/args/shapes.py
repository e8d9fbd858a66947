"""The shapes of a Program's accumulators and results, given the tensors of a call.

Here `tensors` always means the operands, then the epilogue's tensors, then any index tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.dispatch.args.operands import sizes_under
from epifuse.formats.numerics.packing import swizzled_length
from epifuse.formats.numerics.scale_blocks import grid_shape, transposed_shape
from epifuse.frontend.recorder import Sizes
from epifuse.ir.graph import COPY_BLOCK, Program, Result
from epifuse.ir.passes.grouping import scattered_results
from epifuse.plan.problem.layout import Layout, dense_strides
from epifuse.routes.torch_matmul import indices_of

Shape = tuple[Any, ...]


def call_sizes(program: Program, tensors: Sequence[torch.Tensor]) -> Sizes:
    """The accumulators' leading sizes and each one's N, for any kind of Program."""
    operands, grouping = tensors[: 2 * len(program.widths)], program.grouping
    if grouping is None:
        return sizes_under(program.conv_params)(operands)
    indices, widths = indices_of(program, tensors), tuple(b.shape[-1] for b in operands[1::2])
    if grouping.along_k:
        return (indices[0].shape[0], operands[0].shape[0]), widths
    return (indices[grouping.gathers[0]] if grouping.gathers[0] else operands[0]).shape[:1], widths


def tensor_shapes(program: Program, tensors: Sequence[torch.Tensor]) -> list[Shape]:
    """The shapes of the epilogue's tensors, without the group axis of per-group tensors."""
    per_group = program.grouping.per_group if program.grouping else ()
    epilogue_tensors = enumerate(tensors[2 * len(program.widths) :])
    return [tuple(tensor.shape[source in per_group :]) for source, tensor in epilogue_tensors]


def result_shapes(program: Program, tensors: Sequence[torch.Tensor], sizes: Sizes) -> list[Shape]:
    """The logical shape of each result. That is before any swizzle, and a copy's is its value's."""
    shapes = [program.shape(result.dims, *sizes) for result in program.results]
    for index in scattered_results(program, sizes[0][-1]):
        assert program.grouping
        extent = indices_of(program, tensors)[program.grouping.scatter + 1]
        shapes[index] = extent.shape[0], *shapes[index][1:]
    return shapes


def _flat(shape: Shape) -> Shape:
    """The shape in which swizzled scales are stored, with each matrix as one axis."""
    return *shape[:-2], swizzled_length(*shape[-2:])


def _copy_shape(result: Result, shape: Shape) -> Shape:
    """The shape in which the codes or the scales of a quantized copy are stored."""
    assert result.copy
    block_rows, transposed, _ = result.copy
    stored = transposed_shape(shape, transposed)
    grid = grid_shape(stored, (block_rows, COPY_BLOCK))
    if result.holds_scales:
        return grid
    return (*stored[:-1], grid[-1] * COPY_BLOCK) if transposed else stored


def new_layouts(result: Result, shape: Shape) -> tuple[Layout, Layout]:
    """The Layouts of a result that the call allocates: as the plan sees it, and as PyTorch does.

    The two are the same object unless the result is swizzled, or is part of a quantized copy.
    """
    if result.copy:
        stored = _copy_shape(result, shape)
        memory = Layout(result.dtype, stored, dense_strides(stored))
        strides = transposed_shape(memory.strides, result.copy.transposed)
        return Layout(result.dtype, shape, strides), memory
    if result.swizzled:
        memory = Layout(result.dtype, _flat(shape), dense_strides(_flat(shape)))
        strides = *memory.strides[:-1], swizzled_length(1, shape[-1]), swizzled_length(1, 1)
        return Layout(result.dtype, shape, strides, swizzled=True), memory
    order = result.memory_order
    steps = dense_strides([shape[dim] for dim in order]) if result.pieces else [0] * len(shape)
    layout = Layout(
        result.dtype, shape, tuple(steps[order.index(dim)] for dim in range(len(shape)))
    )
    return layout, layout


def empty_results(program: Program, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Allocate the results with the layouts of `new_layouts`. The sizes may be symbols."""
    device = tensors[0].device

    def empty(result: Result, shape: Shape) -> torch.Tensor:
        if result.swizzled:
            return torch.empty(_flat(shape), dtype=result.dtype, device=device)
        if result.copy:
            return torch.empty(_copy_shape(result, shape), dtype=result.dtype, device=device)
        if not result.pieces:
            return torch.empty_strided(shape, [0] * len(shape), dtype=result.dtype, device=device)
        return torch.empty_permuted(shape, result.memory_order, dtype=result.dtype, device=device)

    shapes = result_shapes(program, tensors, call_sizes(program, tensors))
    return [*map(empty, program.results, shapes)]
