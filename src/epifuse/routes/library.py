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
from epifuse.plan.layout import View, dense_strides
from epifuse.plan.problem import Problem
from epifuse.plan.sweeps import plan_sweeps
from epifuse.plan.workspace import Workspaces
from epifuse.routes.binding import runner, sweep_kernel, sweep_start
from epifuse.routes.plan import Kernel, Plan, Runner
from epifuse.routes.reference import without_autocast


class LibraryRoute:
    def __init__(
        self,
        problem: Problem,
        rows: tuple[int, ...],
        gpu: Gpu,
        config: Config,
        first_free_slot: int,
        notes: tuple[str, ...],
    ) -> None:
        """`rows` has the leading axes as they were before any were merged."""
        self.rows, self.gpu, self.config, self.notes = rows, gpu, config, notes
        self.used = sorted({node.source for node in problem.nodes if node.op == "acc"})
        self.products: dict[int, View] = {}
        for slot, source in enumerate(self.used, first_free_slot):
            shape = (*problem.sizes, problem.products[source].b.rows)
            strides = tuple(
                step * (size > 1) for size, step in zip(shape, dense_strides(shape), strict=True)
            )
            self.products[source] = View(
                "a product", slot, torch.float32, problem.m, shape[-1], strides
            )
        self.workspaces = Workspaces(first_free_slot + len(self.used))
        self.problem = after_products(problem, self.products)
        self.sweeps = plan_sweeps(self.problem, self.workspaces)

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
        kernels = (
            *(Kernel("torch.mm", "a product, written to a workspace in fp32") for _ in self.used),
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
                for source in self.used:
                    tensors.append(
                        _product(tensors[2 * source], tensors[2 * source + 1], self.rows)
                    )
            run_sweeps(tensors, numbers)

        return run


def _product(a: torch.Tensor, b: torch.Tensor, rows: tuple[int, ...]) -> torch.Tensor:
    a = a.expand(*rows, -1)
    if a.dtype == torch.float32 or a.shape[-1] == 0:
        return (a.float() @ b.float()).contiguous()
    if b.dim() == 2:
        return torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32)
    b = b.expand(*rows[:-1], -1, -1)
    return torch.bmm(a.flatten(0, -3), b.flatten(0, -3), out_dtype=torch.float32)
