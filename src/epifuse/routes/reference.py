"""The Program, run with PyTorch on any device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from epifuse.plan.config import Config
from epifuse.program.graph import Program
from epifuse.program.interpret import interpret
from epifuse.routes.plan import Kernel, Plan, Runner


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@dataclass(frozen=True)
class ReferenceRoute:
    program: Program
    rows: tuple[int, ...]
    notes: tuple[str, ...]
    conflicts: frozenset[tuple[int, int]] = frozenset()  # it reads everything before it writes

    def plan(self) -> Plan:
        kernels = (
            Kernel("torch.matmul", "the product, in fp32"),
            Kernel("epilogue", f"{len(self.program.nodes)} nodes, each run by PyTorch"),
        )
        return Plan("reference", kernels, Config(route="reference"), notes=self.notes)

    def bind(self, device: torch.device) -> Runner:
        return self._run

    def _run(self, tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
        first, last = 2 * len(self.program.widths), -len(self.program.results)
        with without_autocast(tensors[0].device):
            pairs = zip(tensors[0:first:2], tensors[1:first:2], strict=True)
            products = [(a.float() @ b.float()).expand(*self.rows, -1) for a, b in pairs]
            interpret(self.program, products, tensors[first:last], numbers, tensors[last:])
