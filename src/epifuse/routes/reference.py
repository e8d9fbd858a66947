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
    notes: tuple[str, ...]

    def plan(self) -> Plan:
        kernels = (
            Kernel("torch.matmul", "the product, in fp32"),
            Kernel("epilogue", f"{len(self.program.nodes)} nodes, each run by PyTorch"),
        )
        return Plan("reference", kernels, Config(route="reference"), notes=self.notes)

    def bind(self, device: torch.device) -> Runner:
        return self._run

    def _run(self, tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
        program = self.program
        a, b, *rest = tensors
        with without_autocast(a.device):
            results = interpret(program, a.float() @ b.float(), rest, numbers)
        # An argument returned as it is might be overwritten by an earlier result.
        results = [
            result.clone() if program.nodes[node].op == "input" else result
            for node, result in zip(program.results, results, strict=True)
        ]
        for output, result in zip(rest[-len(results) :], results, strict=True):
            output.copy_(result)
