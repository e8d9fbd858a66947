"""The kernel that writes an operand out in 16 bits, before a product that cannot take it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from epifuse.formats.numerics.encodings import ELEMENTS
from epifuse.formats.numerics.sparse import GROUP, KEPT, kept_count
from epifuse.plan.problem.elements import CTA_THREADS, power_of_two
from epifuse.plan.problem.layout import QuantLayout, View, ceil_div
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.tile.operand_specs import OperandSpec, operand_spec_of

RUN = 8  # the columns that a thread writes at once
BATCH = 2  # and so many times


class DequantizeSpec(NamedTuple):
    feed: OperandSpec
    dtype: torch.dtype
    batch_axes: int
    lanes: int  # the threads that share a row
    adjacent: bool  # the codes have a stride of 1
    has_global_scale: bool
    gathers: bool  # column j of the result is column `perm[j]` of the codes
    scatters: bool  # the other way round


class DequantizeKernel(NamedTuple):
    spec: DequantizeSpec
    name: str  # of the operand
    views: dict[str, View]
    sizes: tuple[int, ...]  # of the batch axes and the rows
    width: int

    @property
    def col_chunks(self) -> int:
        return ceil_div(self.width, self.spec.lanes * BATCH * RUN)

    @property
    def ctas(self) -> int:
        return self.col_chunks * ceil_div(math.prod(self.sizes), CTA_THREADS // self.spec.lanes)


class DequantizeKernels:
    """Plans each one once."""

    def __init__(self, batch: Sequence[int], workspaces: Workspaces) -> None:
        self._batch, self._workspaces = batch, workspaces
        self._made: dict[object, View] = {}
        self.planned: list[DequantizeKernel] = []

    def of(self, view: View, dtype: torch.dtype, order: View | None = None) -> View:
        """The operand's values, with their columns in `order`. A 2:4 one stays so."""
        if view.coding is None and order is None:
            return view
        key = view, dtype, order
        if key not in self._made:
            self._made[key] = replace(self._expanded(view, dtype, order), index=view.index)
        return self._made[key]

    def _expanded(self, view: View, dtype: torch.dtype, order: View | None) -> View:
        coding = view.coding or QuantLayout(ELEMENTS[view.dtype])
        rows, cols = coding.block
        if coding.across:
            turned = replace(view, coding=coding._replace(block=(cols, rows), across=False))
            return self._expanded(turned.mapped(View.transposed), dtype, order).transposed()
        if coding.positions:
            dense = coding._replace(block=(rows, cols // GROUP * KEPT), positions=None)
            kept = replace(view, cols=kept_count(view.cols), coding=dense)
            sparse = QuantLayout(ELEMENTS[dtype], positions=coding.positions)
            return replace(self._expanded(kept, dtype, order), cols=view.cols, coding=sparse)

        views = {"codes": view, **coding.parts, **({"perm": order} if order else {})}
        axes = {len(self._batch), *(axis for own in views.values() for axis in own.axes)}
        sizes = [size if axis in axes else 1 for axis, size in enumerate((*self._batch, view.rows))]
        target = self._workspaces.take(view.name, dtype, sizes, axes, view.cols, padded=True)
        spec = DequantizeSpec(
            operand_spec_of(view),
            dtype,
            len(self._batch),
            power_of_two(view.cols / RUN / BATCH, CTA_THREADS // 4),
            view.strides[-1] == 1,
            has_global_scale=coding.global_scale is not None,
            gathers=order is not None,
            scatters=coding.perm is not None,
        )
        views["target"] = target
        self.planned.append(DequantizeKernel(spec, view.name, views, tuple(sizes), view.cols))
        return target
