"""The sizes of a Program's products and results, given a call's operands and other tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.dispatch.args.operands import sizes_under
from epifuse.formats.numerics.packing import swizzled_length
from epifuse.frontend.recorder import Sizes
from epifuse.ir.graph import Program, Result
from epifuse.ir.passes.grouping import scattered_results
from epifuse.plan.problem.layout import Layout, dense_strides
from epifuse.routes.torch_matmul import indices_of

Shape = tuple[Any, ...]


def call_sizes(program: Program, tensors: Sequence[torch.Tensor]) -> Sizes:
    operands, grouping = tensors[: 2 * len(program.widths)], program.grouping
    if grouping is None:
        return sizes_under(program.window)(operands)
    indices, widths = indices_of(program, tensors), tuple(b.shape[-1] for b in operands[1::2])
    if grouping.along_k:
        return (indices[0].shape[0], operands[0].shape[0]), widths
    return (indices[grouping.gathers[0]] if grouping.gathers[0] else operands[0]).shape[:1], widths


def tensor_shapes(program: Program, tensors: Sequence[torch.Tensor]) -> list[Shape]:
    """Of the epilogue's, as it sees them."""
    per_group = program.grouping.per_group if program.grouping else ()
    own = enumerate(tensors[2 * len(program.widths) :])
    return [tuple(tensor.shape[source in per_group :]) for source, tensor in own]


def result_shapes(program: Program, tensors: Sequence[torch.Tensor], sizes: Sizes) -> list[Shape]:
    """A swizzled one's is that of its matrices."""
    shapes = [program.shape(result.dims, *sizes) for result in program.results]
    for number in scattered_results(program, sizes[0][-1]):
        assert program.grouping
        extent = indices_of(program, tensors)[program.grouping.scatter + 1]
        shapes[number] = extent.shape[0], *shapes[number][1:]
    return shapes


def _flat(shape: Shape) -> Shape:
    return *shape[:-2], swizzled_length(*shape[-2:])


def new_layouts(result: Result, shape: Shape) -> tuple[Layout, Layout]:
    """Of a result that the call makes: as a plan sees it, and as PyTorch does."""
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
    """Laid out as `new_layouts` says, for sizes that may be symbols."""
    device = tensors[0].device

    def empty(result: Result, shape: Shape) -> torch.Tensor:
        if result.swizzled:
            return torch.empty(_flat(shape), dtype=result.dtype, device=device)
        if not result.pieces:
            return torch.empty_strided(shape, [0] * len(shape), dtype=result.dtype, device=device)
        return torch.empty_permuted(shape, result.memory_order, dtype=result.dtype, device=device)

    shapes = result_shapes(program, tensors, call_sizes(program, tensors))
    return [*map(empty, program.results, shapes)]
