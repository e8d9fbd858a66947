"""The "reference" route, which runs the matmul and the Program with PyTorch, on any device."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F

from epifuse.codegen.kernel_source import KernelSource
from epifuse.formats.numerics.encodings import ELEMENTS
from epifuse.formats.numerics.packing import swizzled
from epifuse.formats.numerics.scale_blocks import block_maxima
from epifuse.formats.numerics.scaling import Scaling, quantized
from epifuse.ir.graph import COPY_BLOCK, Program, QuantizedCopy
from epifuse.ir.interpreter import interpret
from epifuse.ir.passes.grouping import scattered_results, ungrouped
from epifuse.ir.passes.int32_accumulate import int32_sources
from epifuse.plan.config import Config
from epifuse.plan.problem.layout import Layout
from epifuse.routes.bind.report import Kernel, Plan, Runner
from epifuse.routes.torch_conv import convolved
from epifuse.routes.torch_matmul import (
    clamped_ends,
    group_by_group,
    in_row_blocks,
    indices_of,
    int32_matmul,
    plain_operands,
)

_FP8_NAN = 0x7F  # in both e4m3 and e5m2


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which autocast is off, if the device has autocast at all."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@dataclass(frozen=True)
class ReferenceRoute:
    """Computes the accumulators with PyTorch, and then interprets the epilogue node by node."""

    program: Program
    rows: tuple[int, ...]
    layouts: Sequence[Layout]
    config: Config
    notes: tuple[str, ...]
    conflicts: frozenset[tuple[int, int]] = frozenset()  # all reads precede all writes
    sources: tuple[KernelSource, ...] = ()

    def plan(self) -> Plan:
        kernels = (
            Kernel(
                "F.conv2d" if self.program.conv_params else "torch.matmul", "the matmul, in fp32"
            ),
            Kernel("epilogue", f"{len(self.program.nodes)} nodes, each run by PyTorch"),
        )
        return Plan("reference", kernels, self.config, notes=self.notes)

    def bind(self, device: torch.device) -> Runner:
        return self._run

    def _run(self, tensors: list[torch.Tensor], scalars: Sequence[Any]) -> None:
        program, operand_count = self.program, 2 * len(self.program.widths)
        arguments = tensors[operand_count:][: len(program.tensors)]
        outs = tensors[-len(program.results) :]
        destinations, scattered = None, scattered_results(program, self.rows[-1])
        if program.grouping and not program.grouping.along_k:
            groups, destinations = self._labels(indices_of(program, tensors))
            program, arguments = self._ungrouped, [*arguments, groups]
        # A swizzled, scattered or quantized result is computed in a plain buffer first.
        buffers = [
            out.new_empty(
                program.shape(result.dims, self.rows, program.widths),
                dtype=torch.float32 if result.copy else None,
            )
            if result.pieces and (result.swizzled or result.copy or index in scattered)
            else out
            for index, (result, out) in enumerate(zip(program.results, outs, strict=True))
        ]
        with without_autocast(tensors[0].device):
            accumulators = [
                self._accumulator(tensors, source) for source in range(operand_count // 2)
            ]
            checked = self.config.checked is not False
            interpret(program, accumulators, arguments, scalars, buffers, self._by_row, checked)
        for index, (buffer, out) in enumerate(zip(buffers, outs, strict=True)):
            if copy := program.results[index].copy:
                if program.results[index].holds_scales:
                    _quantize_into(outs[index - 1], out, buffer, copy)
            elif buffer is not out:
                layout = self.layouts[index - len(outs)]
                if destinations is not None and index in scattered:
                    buffer = _scattered(buffer, destinations, layout.shape[0])
                out.copy_(swizzled(buffer) if layout.swizzled else buffer)

    @cached_property
    def _ungrouped(self) -> Program:
        return ungrouped(self.program, self.rows[-1])

    def _labels(self, indices: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return each row's group, and its destination if the results are scattered.

        Both are -1 for a row that belongs to no group.
        """
        (count,), grouping = self.rows, self.program.grouping
        assert grouping
        ends = clamped_ends(indices[0], count)
        rows = torch.arange(count, dtype=ends.dtype, device=ends.device)
        groups = torch.bucketize(rows, ends, out_int32=True, right=True)
        groups = groups.masked_fill(groups == len(ends), -1)
        if not grouping.scatter:
            return groups, None
        return groups, indices[grouping.scatter].masked_fill(groups < 0, -1)

    @property
    def _by_row(self) -> bool:
        """Whether to compute one row at a time, so that a row's bits do not depend on its batch."""
        return bool(self.config.batch_invariant) and 0 not in self.rows

    def _accumulator(self, tensors: list[torch.Tensor], source: int) -> torch.Tensor:
        operands = plain_operands(tensors, self.layouts, source, torch.float32)
        a, b = (operand.float() for operand in operands)
        if self.program.conv_params:
            return convolved(a, b, self.program.conv_params, self._by_row)
        multiply: Any = torch.matmul
        if source in self._int32_sources:
            multiply = int32_matmul
        elif self._by_row:
            multiply = partial(in_row_blocks, torch.mm, block_rows=1)
        if self.program.grouping:
            return group_by_group(multiply, a, b, self.program, tensors, source)
        a = a.expand(*self.rows, -1) if self._by_row else a
        return multiply(a, b).expand(*self.rows, -1)  # type: ignore[no-any-return]

    @cached_property
    def _int32_sources(self) -> Collection[int]:
        return int32_sources(self.program.nodes)


def _quantize_into(
    codes: torch.Tensor, scales: torch.Tensor, value: torch.Tensor, copy: QuantizedCopy
) -> None:
    """Fill the two results of a quantized copy of the fp32 `value`."""
    if copy.transposed:
        value = F.pad(value.mT, (0, codes.shape[-1] - value.shape[-2]))
    block = copy.block_rows, COPY_BLOCK
    scaling = Scaling(ELEMENTS[codes.dtype], block, torch.float32, "nearest")
    found_codes, found_scales, _ = quantized(value, scaling, None, None)
    codes.copy_(found_codes)
    scales.copy_(found_scales)
    if not copy.saturates:
        codes.view(torch.uint8).masked_fill_(value.isinf(), _FP8_NAN)
        scales.masked_fill_(block_maxima(value.abs(), block).isinf(), torch.inf)


def _scattered(rows: torch.Tensor, destinations: torch.Tensor, count: int) -> torch.Tensor:
    """Return `count` rows that are zero, except that `rows` are put at their `destinations`.

    A row whose destination is out of range goes to one extra row, which is dropped.
    """
    bits = rows.view(torch.uint8) if rows.element_size() == 1 else rows  # PyTorch cannot index fp8
    placed = bits.new_zeros(count + 1, *rows.shape[1:])
    placed[torch.where((destinations >= 0) & (destinations < count), destinations, count)] = bits
    return placed[:count].view(rows.dtype)
