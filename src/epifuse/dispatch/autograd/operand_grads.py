"""The matmuls that give the gradients of the operands.

With `g` for the gradient of the accumulator, A's gradient (dgrad) is `g @ b.mT`, and B's gradient
(wgrad) is `a.mT @ g`. Functions described as a Launcher run as one step of `launch_replay`, so they
may also use PyTorch's operations.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from epifuse.autodiff.specialize import matmul_program
from epifuse.dispatch.args.group_indices import Indices, grouped
from epifuse.dispatch.args.operands import working_dtype
from epifuse.dispatch.args.stage import GradQuant
from epifuse.dispatch.autograd.conv_grads import input_gradient, weight_gradient
from epifuse.dispatch.run.launch_replay import launched
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.dispatch.run.moe_rows import summed_by_index, summed_rows, taken_rows
from epifuse.dispatch.run.standalone_quantize import quantize_eagerly
from epifuse.formats.k_blocked import KBlocked
from epifuse.formats.numerics.parts import QuantSpec
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scale_blocks import transposed_shape
from epifuse.formats.qtensor import QTensor
from epifuse.ir.graph import ConvParams
from epifuse.plan.config import Config

Factors = tuple[torch.Tensor, torch.Tensor]  # the two operands of a backward matmul
PART_COLS = 1024  # enough columns to hide the cost of reading the other factor again for each part


class GradLayout(NamedTuple):
    """The shape, memory order and dtype that spare autograd a copy of a gradient."""

    shape: tuple[Any, ...]
    by_columns: bool  # column-major
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "GradLayout":
        if isinstance(tensor, QTensor):
            return cls(tuple(tensor.shape), tensor.axis == -2, tensor.dtype)
        by_columns = bool(tensor.stride(-1) != 1 and tensor.stride(-2) == 1)
        return cls(tuple(tensor.shape), by_columns, tensor.dtype)


class ScaledGradient(NamedTuple):
    """An accumulator's gradient, which is `values * scale`. Only fp16 values may have a scale."""

    values: torch.Tensor
    scale: torch.Tensor | None


class Term(NamedTuple):
    """One backward matmul, and the scale of the ScaledGradient that is one of its factors."""

    factors: Factors
    scale: torch.Tensor | None

    @property
    def scales(self) -> list[torch.Tensor]:
        """The scale as the last tensors of a `matmul_program`."""
        return [] if self.scale is None else [self.scale]


class DgradTerms(NamedTuple):
    """The matmuls, not yet launched, whose sum is the gradient of one A."""

    terms: list[Term]
    indices: Indices | None = None  # of a grouped stage
    keeps_groups: bool = False  # see `TracedStage.keeps_groups`
    conv_params: ConvParams | None = None  # of a convolution that is not a plain matmul
    partial_dtype: torch.dtype = torch.float32  # of a dense stage's sum, between its matmuls

    def total(self, grad_layout: GradLayout, config: Config) -> torch.Tensor:
        """Launch the matmuls, and return their sum."""
        if self.conv_params:
            factors, scale = self.terms[0]
            if scale is None:
                return input_gradient(
                    *factors, self.conv_params, grad_layout.shape, grad_layout.dtype, config
                )
            launcher = functools.partial(
                _scaled_input_gradient, self.conv_params, grad_layout, config
            )
            gradient: torch.Tensor = launched(launcher, [*factors, scale], [])[0]
            return gradient
        if self.indices is None:
            return summed_matmuls(self.terms, grad_layout, config, partial_dtype=self.partial_dtype)
        offsets, gather, inverse, *_ = self.indices
        wide = (
            grad_layout.dtype if gather is None or grad_layout.dtype.itemsize > 1 else torch.float32
        )
        total: list[torch.Tensor] = []
        for position, term in enumerate(self.terms, 1):
            stored = wide if position == len(self.terms) else torch.float32
            program = matmul_program(
                1, int(grad_layout.shape[-1]), stored, adds=bool(total), scales=bool(term.scales)
            )
            program, tensors = grouped(program, total + term.scales, offsets)
            total = run_program(program, [*term.factors], tensors, [], config)
        if inverse is not None:
            total = [summed_rows(total[0], inverse)]
        elif gather is not None:
            total = [summed_by_index(total[0], gather, grad_layout.shape[0])]
        return total[0] if wide is grad_layout.dtype else total[0].to(grad_layout.dtype)


def _scaled_input_gradient(
    conv_params: ConvParams,
    grad_layout: GradLayout,
    config: Config,
    tensors: list[torch.Tensor],
    *_: Any,
) -> list[torch.Tensor]:
    """A Launcher for `input_gradient`, if the ScaledGradient has a scale."""
    values, taps, scale = tensors
    total = input_gradient(values, taps, conv_params, grad_layout.shape, torch.float32, config)
    return [total.mul_(scale).to(grad_layout.dtype)]


def scaled_weight_gradient(
    conv_params: ConvParams,
    config: Config,
    tensors: list[torch.Tensor],
    _scalars: Sequence[Any],
    into: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """A Launcher for `weight_gradient`, if the ScaledGradient has a scale."""
    a, values, scale = tensors
    shape = values.shape[-1], *conv_params.size, a.shape[-1] // conv_params.groups
    zeros = scale.new_zeros(shape).permute(1, 2, 3, 0)  # a channels-last weight
    total = weight_gradient(a, values, conv_params, config, zeros).mul_(scale)
    return [into[0].add_(total) if into else total.to(a.dtype)]


def group_sums(
    term: Term,
    offsets: torch.Tensor,
    grad_layout: GradLayout,
    config: Config,
    out: torch.Tensor | None,
    adds: bool,
) -> torch.Tensor:
    """The grouped wgrad: `left[rows].T @ right[rows]` for the rows of each group.

    The result goes to `out` if that is given. With `adds`, it is added to `out`.
    """
    left, right = term.factors[::-1] if grad_layout.by_columns else term.factors
    outs = [] if out is None else [out.mT if grad_layout.by_columns else out]
    program = matmul_program(
        2, int(right.shape[-1]), grad_layout.dtype, adds, scales=bool(term.scales)
    )
    addends = outs if adds else []
    program, tensors = grouped(program, addends + term.scales, offsets, along_k=True)
    (total,) = run_program(program, [left.mT, right], tensors, [], config, outs)
    return total.mT if grad_layout.by_columns else total


def group_sums_in_parts(
    grad_layout: GradLayout,
    config: Config,
    tensors: list[torch.Tensor],
    _scalars: Sequence[Any],
    into: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """A Launcher for `group_sums` of a gathered A, which copies `PART_COLS` columns at a time."""
    a, gather, gradient, offsets, *scales = tensors
    scale = scales[0] if scales else None
    if into:
        total = into[0]
    elif grad_layout.by_columns:
        total = gradient.new_empty(transposed_shape(grad_layout.shape), dtype=grad_layout.dtype).mT
    else:
        total = gradient.new_empty(grad_layout.shape, dtype=grad_layout.dtype)
    for start in range(0, a.shape[1], PART_COLS):
        part = slice(start, start + PART_COLS)
        rows = taken_rows(a[:, part], gather)
        group_sums(
            Term((rows, gradient), scale), offsets, grad_layout, config, total[:, part], bool(into)
        )
        del rows  # before the next part is copied
    return [total]


def transposed(operand: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Transpose a forward operand, in a form that can be multiplied with a gradient of `dtype`."""
    if isinstance(operand, KBlocked):
        return operand.unblocked().mT
    if not isinstance(operand, QTensor):
        return (operand.to(dtype) if operand.dtype is torch.int8 else operand).mT
    if operand._positions is not None:  # 2:4 holds only along K
        return operand.dequantize(dtype).mT
    # A block format such as mxfp8 promises blocks along K, which is now the other axis. The format
    # of its elements describes the same values without that promise.
    format, block, swizzled, was_transposed = operand._quant_spec
    quant_spec = QuantSpec(recipe_of(format).element, block, swizzled, not was_transposed)
    return QTensor(operand._raw_parts, quant_spec, transposed_shape(operand.shape), operand.dtype)


def quantized_factors(
    term: Factors, grad_layout: GradLayout, grad_quant: GradQuant | None
) -> Factors:
    """Quantize both factors along the axis that their matmul sums over, as `grad_quant` says."""
    if grad_quant is None:
        return term
    left, right = _folded(*term, grad_layout.shape)

    def quantized(factor: torch.Tensor) -> torch.Tensor:
        wide = factor.bfloat16() if factor.dtype.itemsize == 1 else factor
        return quantize_eagerly(wide, *grad_quant)

    return quantized(left), quantized(right.mT).mT


def summed_matmuls(
    terms: Sequence[Term],
    grad_layout: GradLayout,
    config: Config,
    into: torch.Tensor | None = None,
    partial_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Launch `terms`, and sum them in fp32, also over the batch axes that the gradient lacks.

    Between two launches, the sum is stored in `partial_dtype`. With `into`, the sum is added to
    that tensor in place.
    """
    if grad_layout.by_columns:
        swapped = [Term((right.mT, left.mT), scale) for (left, right), scale in terms]
        row_major = GradLayout(
            transposed_shape(grad_layout.shape), by_columns=False, dtype=grad_layout.dtype
        )
        into = None if into is None else into.mT
        return summed_matmuls(swapped, row_major, config, into, partial_dtype).mT
    total = into
    for position, term in enumerate(terms, 1):
        left, right = _folded(*term.factors, grad_layout.shape)
        rank, stored = max(left.dim(), right.dim()) - 1, grad_layout.dtype
        if position < len(terms):
            stored = partial_dtype
        program = matmul_program(
            rank,
            int(grad_layout.shape[-1]),
            stored,
            adds=total is not None,
            scales=bool(term.scales),
            addend_dtype=partial_dtype,
        )
        addends = [] if total is None else [_with_rank(total, rank + 1)]
        outs = addends if into is not None else []
        (total,) = run_program(program, [left, right], addends + term.scales, [], config, outs)
    assert total is not None
    return _with_rank(total, len(grad_layout.shape))


def _with_rank(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    """View `tensor` with `rank` axes, by adding or dropping leading axes of size 1."""
    extra = tensor.dim() - rank
    return tensor[(0,) * extra + (None,) * -extra] if extra else tensor


def _folded(left: torch.Tensor, right: torch.Tensor, shape: Sequence[Any]) -> Factors:
    """Fold into K the batch axes that a gradient of `shape` is summed over."""
    rank = max(left.dim(), right.dim())
    if rank == 2:
        return left, right
    batches = ([*[1] * (rank - factor.dim()), *factor.shape[:-2]] for factor in (left, right))
    batch = [y if x == 1 else x for x, y in zip(*batches, strict=True)]
    kept = [*[1] * (rank - len(shape)), *shape[:-2]]
    summed = [axis for axis in range(rank - 2) if kept[axis] == 1 and batch[axis] != 1]
    if not summed:
        return left, right

    depth = math.prod(batch[axis] for axis in summed) * left.size(-1)

    dtype = working_dtype([left, right])

    def fold(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.dequantize(dtype) if isinstance(tensor, QTensor) else tensor
        last = [*range(rank - 2 - len(summed), rank - 2)]
        moved = tensor.expand(*batch, -1, -1).movedim(summed, last)
        return moved.reshape(*kept, depth, tensor.size(-1))

    return fold(left.mT).mT, fold(right)
