"""The Program, run with PyTorch on any device."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from epifuse.plan.config import Config
from epifuse.program.graph import Program
from epifuse.program.interpret import interpret
from epifuse.routes.plan import Kernel, Plan, Runner
from epifuse.routes.products import in_row_blocks, plain_pair


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@dataclass(frozen=True)
class ReferenceRoute:
    program: Program
    rows: tuple[int, ...]
    blocked: Collection[int]  # the products whose B is K-blocked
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
        by_row = bool(self.config.batch_invariant) and 0 not in self.rows
        with without_autocast(tensors[0].device):
            pairs = (plain_pair(tensors, source, self.blocked) for source in range(first // 2))
            products = [
                in_row_blocks(torch.mm, a.float().expand(*self.rows, -1), b.float(), 1)
                if by_row
                else (a.float() @ b.float()).expand(*self.rows, -1)
                for a, b in pairs
            ]
            interpret(self.program, products, tensors[first:last], numbers, tensors[last:], by_row)
