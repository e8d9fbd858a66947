"""PyTorch's products with fp32 results, then the epilogue as generated kernels."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from epifuse.arch import Gpu
from epifuse.codegen.kernel_source import KernelSource
from epifuse.ir.graph import Program
from epifuse.ir.passes.int32_accumulate import whole_sources
from epifuse.plan.config import Config
from epifuse.plan.fusion.hazards import conflicts, standalone_touches
from epifuse.plan.problem.groups import RowLabels
from epifuse.plan.problem.layout import Layout, View, dense_strides
from epifuse.plan.problem.problem import Problem
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.rewrite.pre_post_kernels import after_products
from epifuse.plan.standalone.planner import plan_standalone_kernels
from epifuse.routes.bind.params import group_check_steps, labelling_step, standalone_step
from epifuse.routes.bind.report import Kernel, Plan, Runner
from epifuse.routes.bind.steps import plan_steps, runner, sources_of
from epifuse.routes.reference import without_autocast
from epifuse.routes.torch_conv import convolved
from epifuse.routes.torch_matmul import group_by_group, in_row_blocks, plain_pair, whole_product

# No more than one of cuBLAS's tiles has, since it may sum different tiles in different orders.
_INVARIANT_ROWS = 64


class LibraryRoute:
    def __init__(
        self,
        program: Program,
        problem: Problem,
        rows: tuple[int, ...],
        layouts: Sequence[Layout],
        gpu: Gpu,
        config: Config,
        notes: tuple[str, ...],
    ) -> None:
        """`rows` has the leading axes before any were merged."""
        self.layouts, first_free_slot = layouts, len(layouts)
        self.program, self.whole = program, whole_sources(problem.nodes)
        self.rows, self.gpu, self.config, self.notes = rows, gpu, config, notes
        self.used = sorted({node.source for node in problem.nodes if node.op == "acc"})
        self.products: dict[int, View] = {}
        for slot, source in enumerate(self.used, first_free_slot):
            stored = (n if at in problem.stored_axes else 1 for at, n in enumerate(problem.sizes))
            shape = (*stored, problem.products[source].b.rows)
            strides = tuple(
                step * (size > 1) for size, step in zip(shape, dense_strides(shape), strict=True)
            )
            dtype = torch.int32 if source in self.whole else torch.float32
            self.products[source] = View("a product", slot, dtype, problem.m, shape[-1], strides)
        self.workspaces = Workspaces(first_free_slot + len(self.used))
        labels = RowLabels(problem, self.workspaces)
        self.problem = labels.ungrouped(after_products(problem, self.products))
        self.sweeps = plan_standalone_kernels(self.problem, self.workspaces, config)
        kernels = [
            *group_check_steps(problem, gpu),
            *(labelling_step(labelling, gpu) for labelling in labels.planned),
            *(standalone_step(sweep, gpu) for sweep in self.sweeps),
        ]
        self.steps = plan_steps(kernels, self.workspaces, self.problem.views)

    @property
    def conflicts(self) -> frozenset[tuple[int, int]]:
        return conflicts(
            [
                touch
                for kernel, sweep in enumerate(self.sweeps)
                for touch in standalone_touches(kernel, sweep)
            ]
        )

    @property
    def sources(self) -> list[KernelSource]:
        return sources_of(self.steps)

    def plan(self) -> Plan:
        pace = f", {_INVARIANT_ROWS} rows at a time" if self.config.batch_invariant else ""
        each = " for each group, whose ends the host waits for" * bool(self.program.grouping)
        product = Kernel("torch.mm", f"a product{each}, written to a workspace in fp32{pace}")
        if self.program.window:
            product = Kernel("F.conv2d", "a convolution of fp32 copies, written to a workspace")
        kernels = (*(product for _ in self.used), *(step.kernel for step in self.steps))
        product_bytes = 4 * math.prod(self.rows) * sum(view.cols for view in self.products.values())
        total_bytes = product_bytes + self.workspaces.total_bytes
        return Plan(str(self.config.route), kernels, self.config, total_bytes, self.notes)

    def bind(self, device: torch.device) -> Runner:
        run_sweeps = runner(self.steps, self.workspaces, self.problem.views, device)

        def run(tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
            with without_autocast(device):
                tensors += [self._multiply(tensors, source) for source in self.used]
            run_sweeps(tensors, numbers)

        return run

    def _multiply(self, tensors: list[torch.Tensor], source: int) -> torch.Tensor:
        pair = self.layouts[2 * source : 2 * source + 2]
        dtype = next((own.dtype for own in pair if not own.is_narrow), torch.float32)
        a, b = plain_pair(tensors, self.layouts, source, dtype)
        if window := self.program.window:
            return convolved(a, b, window, bool(self.config.batch_invariant))
        if self.program.grouping:
            return group_by_group(
                partial(self._product, source), a, b, self.program, tensors, source
            )
        return self._product(source, a.expand(*self.rows, -1), b)

    def _product(self, source: int, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if source in self.whole:
            return whole_product(a, b)
        if self.config.batch_invariant:
            return in_row_blocks(_product, a, b, _INVARIANT_ROWS)
        return _product(a, b)


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a` has all the batch axes."""
    if a.dtype == torch.float32 or a.shape[-1] == 0:
        return (a.float() @ b.float()).contiguous()
    if b.dim() == 2:
        return torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32)
    b = b.expand(*a.shape[:-2], -1, -1)
    return torch.bmm(a.flatten(0, -3), b.flatten(0, -3), out_dtype=torch.float32)
