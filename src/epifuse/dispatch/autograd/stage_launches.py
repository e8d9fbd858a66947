"""The launches of one stage's backward pass, which differ with the form of its product."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse.autodiff.specialize import Grouped, Step
from epifuse.dispatch.args.group_indices import Indices, grouped
from epifuse.dispatch.args.operands import is_narrow, product_sizes
from epifuse.dispatch.autograd.conv_grads import turned_taps, weight_gradient
from epifuse.dispatch.autograd.operand_grads import (
    PART_COLS,
    Factors,
    Form,
    Gradient,
    Products,
    Term,
    group_sums,
    group_sums_in_parts,
    narrowed,
    scaled_weight_gradient,
    summed_products,
    transposed,
)
from epifuse.dispatch.run.launch_replay import launched
from epifuse.dispatch.run.matmul_op import is_traced, run_program
from epifuse.dispatch.run.moe_rows import summed_segments, taken_rows
from epifuse.dispatch.run.standalone_quantize import empty_operands
from epifuse.dispatch.run.traced_stage import TracedStage
from epifuse.formats.qtensor import QTensor
from epifuse.ir.graph import UPSTREAM_MATMUL, ConvParams, Program
from epifuse.ir.joint_graph import RESULT
from epifuse.ir.passes.conv import POINTWISE, lattices, windowed
from epifuse.ir.passes.grouping import has_rows, needs_rows_axis
from epifuse.plan.config import Config

_LARGE_COPY_BYTES = 64 * 2**20


@dataclass
class StageBackward:
    link: TracedStage
    rows: tuple[Any, ...]
    first_result: Form
    dtype: torch.dtype  # of the products' gradients
    device: torch.device
    config: Config

    def products(self) -> Products:
        """None yet, of those that give an A's gradient."""
        return Products([])

    def can_take(self, upstream: Products, recomputes: bool) -> bool:
        """The last product must have this stage's rows, and pair with any it computes again."""
        fed = upstream.terms[-1].factors
        same_rows = self.first_result.shape[:-1] == self.rows == fed[0].shape[:-1]
        return not upstream.indices and self._pairs_with(fed) and same_rows

    def _pairs_with(self, fed: Factors) -> bool:
        return not (self.dtype is torch.float32 and any(map(is_narrow, fed)))

    def grouped(self, outputs: Sequence[int]) -> Grouped | None:
        return None

    def run(
        self, step: Step, operands: list[Any], values: list[Any], numbers: Sequence[Any]
    ) -> list[Any]:
        """The gradients that the step has places for."""
        if step.program:
            operands = operands or empty_operands(self.rows, 1, self.device)
            if product_sizes(operands)[0] != self.rows:  # a product that is not read had the batch
                operands[0] = _with_batch(operands[0], self.rows[:-1])
            values = values + run_program(step.program, operands, values, numbers, self.config)
        return [None if place is None else values[place] for place in step.places]

    def finished(self, gradients: list[Any], dtypes: Sequence[torch.dtype]) -> list[Any]:
        return [
            own if own is None or own.dtype == dtype else own.to(dtype)
            for own, dtype in zip(gradients, dtypes, strict=False)
        ]

    def right_gradient(self, a: Tensor, gradient: Gradient, form: Form, into: Any) -> Tensor:
        factors = narrowed((transposed(a, self.dtype), gradient.values), form, self.link.narrowing)
        term = Term(factors, gradient.scale)
        return summed_products([term], form, _without_invariance(self.config), into)

    def left_factors(self, gradient: Tensor, b: Tensor, form: Form) -> Factors:
        return narrowed((gradient, transposed(b, self.dtype)), form, self.link.narrowing)


@dataclass
class GroupedStageBackward(StageBackward):
    indices: Indices
    # An A, and its rows in the product's order, of which each B's gradient sums a run.
    _taken: tuple[Tensor, Tensor] | None = None

    def products(self) -> Products:
        return Products([], self.indices, self.link.keeps_groups)

    def can_take(self, upstream: Products, recomputes: bool) -> bool:
        return upstream.keeps_groups and self._pairs_with(upstream.terms[-1].factors)

    def grouped(self, outputs: Sequence[int]) -> Grouped:
        derivative, count = self.link.derivative, len(self.link.a_places)
        assert derivative
        owned = [derivative.gradients[count + source] for source in self.link.per_group]
        flags = (
            tuple((RESULT, index) in references for index in outputs)
            for references in (owned, derivative.gradients[:count])
        )
        one_row = bool(self.rows[0] == 1) and not needs_rows_axis(self.link.program)
        return Grouped(self.link.per_group, next(flags), next(flags), one_row)

    def run(
        self, step: Step, operands: list[Tensor], values: list[Any], numbers: Sequence[Any]
    ) -> list[Any]:
        offsets, gather, _, scatter, *_ = self.indices
        for place, source in enumerate(step.tensors):
            if self._is_scattered(source):
                values[place] = _taken(values[place], scatter)
        if step.program:
            program, tensors = grouped(
                *(step.program, values, offsets, gather),
                [own != UPSTREAM_MATMUL for own in step.products] or [False],
                per_group=tuple(
                    i for i, own in enumerate(step.tensors) if own in self.link.per_group
                ),
            )
            operands = operands or empty_operands(self.rows, 1, self.device)
            values = values + run_program(program, operands, tensors, numbers, self.config)
        return [
            None if place is None else _ByRow(values[place]) if by_row else values[place]
            for place, by_row in zip(step.places, step.by_row, strict=True)
        ]

    def _is_scattered(self, source: int) -> bool:
        """Whether that tensor of the Derivative is the cotangent of a scattered result."""
        assert self.link.derivative
        results, number = self.link.program.results, source - self.link.derivative.first_cotangent
        count = len(results) if self.indices.scatter_inverse is None else 1
        scattered = self.indices.scatter is not None and 0 <= number < count
        return scattered and has_rows(results[number], self.rows[0])

    def finished(self, gradients: list[Any], dtypes: Sequence[torch.dtype]) -> list[Any]:
        count, offsets = len(self.link.a_places), self.indices.offsets
        for place, (own, dtype) in enumerate(zip(gradients, dtypes, strict=False)):
            if isinstance(own, _ByRow):
                per_group = place - count in self.link.per_group
                wide = dtype if dtype.itemsize > 1 else torch.float32
                ends = offsets if per_group else offsets[-1:]
                sums = summed_segments(_as_matrix(own.terms), ends, wide)
                gradients[place] = sums.view((*sums.shape[: int(per_group)], *own.terms.shape[1:]))
        return super().finished(gradients, dtypes)

    def right_gradient(self, a: Tensor, gradient: Gradient, form: Form, into: Any) -> Tensor:
        offsets, gather, config = *self.indices[:2], _without_invariance(self.config)
        values, scale = gradient
        if gather is not None and self._copies_in_parts(a, values):
            launcher = functools.partial(group_sums_in_parts, form, config)
            tensors, outs = [a, gather, values, offsets], [] if into is None else [into]
            tensors += [] if scale is None else [scale]
            total: Tensor = launched(launcher, tensors, [], outs)[0]
            return total
        if self._taken is None or self._taken[0] is not a:
            # A narrow one's scales lie along the rows, which a group may cut anywhere.
            rows = a.dequantize(self.dtype) if isinstance(a, QTensor) else a
            rows = rows.to(self.dtype) if is_narrow(rows) else rows
            self._taken = a, rows if gather is None else taken_rows(rows, gather)
        term = Term((self._taken[1], values), scale)
        return group_sums(term, offsets, form, config, into, adds=into is not None)

    def _copies_in_parts(self, a: Tensor, gradient: Tensor) -> bool:
        """Whether the copy of A's rows is large enough to make in parts, to save memory.

        Several products share one copy instead, and a graph would copy each part's result.
        """
        if len(self.link.a_places) > 1 or is_narrow(a) or is_traced([a, gradient]):
            return False
        copy_bytes = len(gradient) * a.shape[1] * a.itemsize
        return copy_bytes >= _LARGE_COPY_BYTES and a.shape[1] >= 2 * PART_COLS


@dataclass
class ConvStageBackward(StageBackward):
    window: ConvParams
    later: ConvParams | None  # of the stage whose products give the first cotangent

    def products(self) -> Products:
        return Products([], window=None if self.window.is_pointwise else self.window)

    def can_take(self, upstream: Products, recomputes: bool) -> bool:
        """A Program has one window for all its products, and a stride would need several."""
        later = self.later
        if self.first_result.shape[:-1] != self.rows or (later and later.stride != (1, 1)):
            return False
        return not recomputes or (later is None and self.window.is_pointwise)

    def run(
        self, step: Step, operands: list[Any], values: list[Any], numbers: Sequence[Any]
    ) -> list[Any]:
        if step.program:
            assert self.link.derivative
            window = (
                self.window if any(own != UPSTREAM_MATMUL for own in step.products) else POINTWISE
            )
            if self.later and UPSTREAM_MATMUL in step.products:
                window = lattices(self.later, self.first_result.shape)[0].window
            # Only what PyTorch goes on to view must be contiguous.
            program = step.program if self.link.derivative.deferred else _in_any_order(step.program)
            program = windowed(program, window._replace(channels_last=self.window.channels_last))
            operands = operands or empty_operands(self.rows, 1, self.device)
            values = values + run_program(program, operands, values, numbers, self.config)
        return [None if place is None else values[place] for place in step.places]

    def right_gradient(self, a: Tensor, gradient: Gradient, form: Form, into: Any) -> Tensor:
        if self.window.is_pointwise:
            return super().right_gradient(a, gradient, form, into)
        (values, scale), config = gradient, _without_invariance(self.config)
        if scale is None:
            return weight_gradient(a, values, self.window, config, into)
        launcher = functools.partial(scaled_weight_gradient, self.window, config)
        total: Tensor = launched(launcher, [a, values, scale], [], [] if into is None else [into])[
            0
        ]
        return total

    def left_factors(self, gradient: Tensor, b: Tensor, form: Form) -> Factors:
        return gradient, turned_taps(b, self.window.groups)


@functools.lru_cache(maxsize=1024)
def _in_any_order(program: Program) -> Program:
    return replace(
        program, results=tuple(own._replace(contiguous=False) for own in program.results)
    )


class _ByRow(NamedTuple):
    """A gradient's terms, which are still to be summed."""

    terms: Tensor


def _as_matrix(tensor: Tensor) -> Tensor:
    """In a dtype whose rows can be taken and summed."""
    matrix = tensor[:, None] if tensor.dim() == 1 else tensor.flatten(1)
    return matrix.float() if matrix.dtype.itemsize == 1 else matrix


def _taken(tensor: Tensor, index: Tensor) -> Tensor:
    rows = taken_rows(_as_matrix(tensor), index)
    return rows.view(rows.shape[0], *tensor.shape[1:]).to(tensor.dtype)


def _with_batch(a: Tensor, batch: Sequence[Any]) -> Tensor:
    def expanded(part: Tensor) -> Tensor:
        return part.expand(*batch, *part.shape[a.dim() - 2 :]) if part.dim() else part

    return a._mapped(expanded) if isinstance(a, QTensor) else expanded(a)


@functools.lru_cache(maxsize=64)
def _without_invariance(config: Config) -> Config:
    """A sum over the batch has no rows to keep apart, and is too slow unless K is split."""
    return Config(route=config.route, max_sms=config.max_sms)
