"""The Program, run with PyTorch on any device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from epifuse.plan.config import Config
from epifuse.plan.layout import Layout
from epifuse.program.graph import Program
from epifuse.program.integers import whole_sources
from epifuse.program.interpret import interpret
from epifuse.routes.plan import Kernel, Plan, Runner
from epifuse.routes.products import in_row_blocks, plain_pair, whole_product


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

    def plan(self) -> Plan:
        kernels = (
            Kernel("torch.matmul", "the product, in fp32"),
            Kernel("epilogue", f"{len(self.program.nodes)} nodes, each run by PyTorch"),
        )
        return Plan("reference", kernels, self.config, notes=self.notes)

    def bind(self, device: torch.device) -> Runner:
        return self._run

    def _run(self, tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
        first, last = 2 * len(self.program.widths), -len(self.program.results)
        with without_autocast(tensors[0].device):
            products = [self._product(tensors, source) for source in range(first // 2)]
            arguments, results = tensors[first:last], tensors[last:]
            interpret(self.program, products, arguments, numbers, results, self._by_row)

    @property
    def _by_row(self) -> bool:
        return bool(self.config.batch_invariant) and 0 not in self.rows

    def _product(self, tensors: list[torch.Tensor], source: int) -> torch.Tensor:
        a, b = (own.float() for own in plain_pair(tensors, self.layouts, source, torch.float32))
        if source in whole_sources(self.program.nodes):
            return whole_product(a, b).expand(*self.rows, -1)
        if self._by_row:
            return in_row_blocks(torch.mm, a.expand(*self.rows, -1), b, 1)
        return (a @ b).expand(*self.rows, -1)
