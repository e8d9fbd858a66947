"""The Program, run with PyTorch on any device."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from epifuse.codegen.kernel_source import KernelSource
from epifuse.formats.numerics.packing import swizzled
from epifuse.ir.graph import Program
from epifuse.ir.interpreter import interpret
from epifuse.ir.passes.grouping import scattered_results, ungrouped
from epifuse.ir.passes.int32_accumulate import whole_sources
from epifuse.plan.config import Config
from epifuse.plan.problem.layout import Layout
from epifuse.routes.bind.report import Kernel, Plan, Runner
from epifuse.routes.torch_conv import convolved
from epifuse.routes.torch_matmul import (
    clamped_ends,
    group_by_group,
    in_row_blocks,
    indices_of,
    plain_pair,
    whole_product,
)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@dataclass(frozen=True)
class ReferenceRoute:
    program: Program
    rows: tuple[int, ...]
    layouts: Sequence[Layout]
    config: Config
    notes: tuple[str, ...]
    conflicts: frozenset[tuple[int, int]] = frozenset()  # it reads everything before it writes
    sources: tuple[KernelSource, ...] = ()

    def plan(self) -> Plan:
        kernels = (
            Kernel("F.conv2d" if self.program.window else "torch.matmul", "the product, in fp32"),
            Kernel("epilogue", f"{len(self.program.nodes)} nodes, each run by PyTorch"),
        )
        return Plan("reference", kernels, self.config, notes=self.notes)

    def bind(self, device: torch.device) -> Runner:
        return self._run

    def _run(self, tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
        program, first = self.program, 2 * len(self.program.widths)
        arguments, outs = tensors[first:][: len(program.tensors)], tensors[-len(program.results) :]
        places, scattered = None, scattered_results(program, self.rows[-1])
        if program.grouping and not program.grouping.along_k:
            groups, places = self._labels(indices_of(program, tensors))
            program, arguments = self._ungrouped, [*arguments, groups]
        drafts = [
            out.new_empty(program.shape(result.dims, self.rows, program.widths))
            if result.pieces and (result.swizzled or number in scattered)
            else out
            for number, (result, out) in enumerate(zip(program.results, outs, strict=True))
        ]
        with without_autocast(tensors[0].device):
            products = [self._product(tensors, source) for source in range(first // 2)]
            checked = self.config.checked is not False
            interpret(program, products, arguments, numbers, drafts, self._by_row, checked)
        for number, (draft, out) in enumerate(zip(drafts, outs, strict=True)):
            if draft is not out:
                layout = self.layouts[number - len(outs)]
                if places is not None and number in scattered:
                    draft = _scattered(draft, places, layout.shape[0])
                out.copy_(swizzled(draft) if layout.swizzled else draft)

    @cached_property
    def _ungrouped(self) -> Program:
        return ungrouped(self.program, self.rows[-1])

    def _labels(self, indices: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each row's group, and its place if the results are scattered. -1 for a spare row."""
        (count,), grouping = self.rows, self.program.grouping
        assert grouping
        ends = clamped_ends(indices[0], count)
        rows = torch.arange(count, dtype=ends.dtype, device=ends.device)
        groups = torch.bucketize(rows, ends, out_int32=True, right=True)
        groups = groups.masked_fill(groups == len(ends), -1)
        places = indices[grouping.scatter].masked_fill(groups < 0, -1) if grouping.scatter else None
        return groups, places

    @property
    def _by_row(self) -> bool:
        return bool(self.config.batch_invariant) and 0 not in self.rows

    def _product(self, tensors: list[torch.Tensor], source: int) -> torch.Tensor:
        a, b = (own.float() for own in plain_pair(tensors, self.layouts, source, torch.float32))
        if self.program.window:
            return convolved(a, b, self.program.window, self._by_row)
        multiply: Any = torch.matmul
        if source in self._whole:
            multiply = whole_product
        elif self._by_row:
            multiply = partial(in_row_blocks, torch.mm, block_rows=1)
        if self.program.grouping:
            return group_by_group(multiply, a, b, self.program, tensors, source)
        a = a.expand(*self.rows, -1) if self._by_row else a
        return multiply(a, b).expand(*self.rows, -1)  # type: ignore[no-any-return]

    @cached_property
    def _whole(self) -> Collection[int]:
        return whole_sources(self.program.nodes)


def _scattered(rows: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
    """Those whose place is out of range go to one more row, which is dropped."""
    bits = rows.view(torch.uint8) if rows.element_size() == 1 else rows  # PyTorch cannot index fp8
    placed = bits.new_zeros(count + 1, *rows.shape[1:])
    placed[torch.where((places >= 0) & (places < count), places, count)] = bits
    return placed[:count].view(rows.dtype)
