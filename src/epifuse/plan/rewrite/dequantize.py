"""Plans the kernel that writes an operand to memory in 16 bits, for a GEMM that cannot read it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from epifuse.formats.numerics.encodings import ELEMENTS
from epifuse.formats.numerics.sparse import GROUP, KEPT, kept_count
from epifuse.plan.problem.elements import CTA_THREADS, power_of_two
from epifuse.plan.problem.layout import QuantLayout, View, ceil_div
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.tile.operand_specs import OperandSpec, operand_spec_of

VECTOR_WIDTH = 8  # the columns that a thread writes at once
BATCH = 2  # the vectors that each thread writes


class DequantizeSpec(NamedTuple):
    """Everything that decides the source of a dequantize kernel."""

    operand: OperandSpec
    dtype: torch.dtype
    batch_axes: int
    lanes: int  # the threads that share a row
    adjacent: bool  # the codes have a stride of 1
    has_global_scale: bool
    gathers: bool  # column j of the result is column `perm[j]` of the codes
    scatters: bool  # column j of the codes goes to column `perm[j]` of the result


class DequantizeKernel(NamedTuple):
    """A dequantize kernel with the views and sizes of one launch."""

    spec: DequantizeSpec
    name: str  # of the operand
    views: dict[str, View]
    sizes: tuple[int, ...]  # of the batch axes and the rows
    width: int

    @property
    def col_chunks(self) -> int:
        return ceil_div(self.width, self.spec.lanes * BATCH * VECTOR_WIDTH)

    @property
    def ctas(self) -> int:
        return self.col_chunks * ceil_div(math.prod(self.sizes), CTA_THREADS // self.spec.lanes)


class DequantizeKernels:
    """Collects a plan's dequantize kernels, so that each operand is dequantized only once."""

    def __init__(self, batch: Sequence[int], workspaces: Workspaces) -> None:
        self._batch, self._workspaces = batch, workspaces
        self._outputs: dict[object, View] = {}
        self.planned: list[DequantizeKernel] = []

    def of(self, view: View, dtype: torch.dtype, order: View | None = None) -> View:
        """Return a view of the operand's values in `dtype`, with the columns permuted by `order`.

        A 2:4 sparse operand stays sparse. A plain operand with no `order` is returned as it is.
        """
        if view.quant is None and order is None:
            return view
        key = view, dtype, order
        if key not in self._outputs:
            self._outputs[key] = self._dequantized(view, dtype, order).changed(index=view.index)
        return self._outputs[key]

    def _dequantized(self, view: View, dtype: torch.dtype, order: View | None) -> View:
        """Plan the kernel that dequantizes `view`, and return the view of its output."""
        quant = view.quant or QuantLayout(ELEMENTS[view.dtype])
        rows, cols = quant.block
        if quant.across:
            transposed = view.changed(quant=quant._replace(block=(cols, rows), across=False))
            return self._dequantized(transposed.mapped(View.transposed), dtype, order).transposed()
        if quant.positions:
            dense = quant._replace(block=(rows, cols // GROUP * KEPT), positions=None)
            kept = view.changed(cols=kept_count(view.cols), quant=dense)
            sparse = QuantLayout(ELEMENTS[dtype], positions=quant.positions)
            return self._dequantized(kept, dtype, order).changed(cols=view.cols, quant=sparse)

        views = {"codes": view, **quant.parts, **({"perm": order} if order else {})}
        axes = {len(self._batch), *(axis for part in views.values() for axis in part.axes)}
        sizes = [size if axis in axes else 1 for axis, size in enumerate((*self._batch, view.rows))]
        target = self._workspaces.take(view.name, dtype, sizes, axes, view.cols, padded=True)
        spec = DequantizeSpec(
            operand_spec_of(view),
            dtype,
            len(self._batch),
            power_of_two(view.cols / VECTOR_WIDTH / BATCH, CTA_THREADS // 4),
            view.strides[-1] == 1,
            has_global_scale=quant.global_scale is not None,
            gathers=order is not None,
            scatters=quant.perm is not None,
        )
        views["target"] = target
        self.planned.append(DequantizeKernel(spec, view.name, views, tuple(sizes), view.cols))
        return target
