"""PyTorch's products with fp32 results, then the epilogue as generated kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from epifuse.codegen.source import KernelSource
from epifuse.codegen.sweep import generate_sweep
from epifuse.plan.config import Config
from epifuse.plan.handover import after_products
from epifuse.plan.hardware import Gpu
from epifuse.plan.hazards import conflicts, sweep_touches
from epifuse.plan.layout import Layout, View, dense_strides
from epifuse.plan.problem import Problem
from epifuse.plan.sweeps import plan_sweeps
from epifuse.plan.workspace import Workspaces
from epifuse.program.integers import whole_sources
from epifuse.routes.binding import runner, sweep_kernel, sweep_start
from epifuse.routes.plan import Kernel, Plan, Runner
from epifuse.routes.products import in_row_blocks, plain_pair, whole_product
from epifuse.routes.reference import without_autocast

# No more than one of cuBLAS's tiles has, since it may sum different tiles in different orders.
_INVARIANT_ROWS = 64


class LibraryRoute:
    def __init__(
        self,
        problem: Problem,
        rows: tuple[int, ...],
        layouts: Sequence[Layout],
        gpu: Gpu,
        config: Config,
        notes: tuple[str, ...],
    ) -> None:
        """`rows` has the leading axes before any were merged."""
        self.layouts, first_free_slot = layouts, len(layouts)
        self.whole = whole_sources(problem.nodes)
        self.rows, self.gpu, self.config, self.notes = rows, gpu, config, notes
        self.used = sorted({node.source for node in problem.nodes if node.op == "acc"})
        self.products: dict[int, View] = {}
        for slot, source in enumerate(self.used, first_free_slot):
            shape = (*problem.sizes, problem.products[source].b.rows)
            strides = tuple(
                step * (size > 1) for size, step in zip(shape, dense_strides(shape), strict=True)
            )
            dtype = torch.int32 if source in self.whole else torch.float32
            self.products[source] = View("a product", slot, dtype, problem.m, shape[-1], strides)
        self.workspaces = Workspaces(first_free_slot + len(self.used))
        self.problem = after_products(problem, self.products)
        self.sweeps = plan_sweeps(self.problem, self.workspaces, config)

    @property
    def conflicts(self) -> frozenset[tuple[int, int]]:
        return conflicts(
            [
                touch
                for kernel, sweep in enumerate(self.sweeps)
                for touch in sweep_touches(kernel, sweep)
            ]
        )

    @property
    def sources(self) -> list[KernelSource]:
        return [generate_sweep(sweep.spec, self.gpu) for sweep in self.sweeps]

    def plan(self) -> Plan:
        pace = f", {_INVARIANT_ROWS} rows at a time" if self.config.batch_invariant else ""
        product = Kernel("torch.mm", f"a product, written to a workspace in fp32{pace}")
        kernels = (
            *(product for _ in self.used),
            *(sweep_kernel(sweep, self.gpu) for sweep in self.sweeps),
        )
        product_bytes = 4 * math.prod(self.rows) * sum(view.cols for view in self.products.values())
        total_bytes = product_bytes + self.workspaces.total_bytes
        return Plan(str(self.config.route), kernels, self.config, total_bytes, self.notes)

    def bind(self, device: torch.device) -> Runner:
        starts = [sweep_start(sweep, self.gpu) for sweep in self.sweeps]
        run_sweeps = runner(starts, self.workspaces, self.problem.views, device)

        def run(tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
            with without_autocast(device):
                tensors += [self._multiply(tensors, source) for source in self.used]
            run_sweeps(tensors, numbers)

        return run

    def _multiply(self, tensors: list[torch.Tensor], source: int) -> torch.Tensor:
        pair = self.layouts[2 * source : 2 * source + 2]
        dtype = next((own.dtype for own in pair if not own.is_narrow), torch.float32)
        a, b = plain_pair(tensors, self.layouts, source, dtype)
        a = a.expand(*self.rows, -1)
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
