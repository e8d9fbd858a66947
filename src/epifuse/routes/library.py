"""PyTorch's product with an fp32 result, then the epilogue as one generated kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from epifuse.codegen.pointwise import COLUMNS_PER_LANE, THREADS, generate_pointwise
from epifuse.codegen.source import input_name, output_name
from epifuse.plan.addressing import ceil_div
from epifuse.plan.config import Config
from epifuse.plan.epilogue import EpilogueSpec
from epifuse.plan.hardware import Gpu
from epifuse.plan.problem import Layout, Problem
from epifuse.routes.binding import number_arguments, value_reader, view_arguments
from epifuse.routes.plan import Kernel, Plan, Runner
from epifuse.routes.reference import without_autocast
from epifuse.runtime.arguments import Argument, Slot

_WARP_THREADS = 32


class LibraryRoute:
    def __init__(self, problem: Problem, gpu: Gpu, notes: tuple[str, ...]) -> None:
        self.problem, self.gpu, self.notes = problem, gpu, notes
        self.shape = (*problem.batch, problem.m, problem.n)
        self.source = generate_pointwise(EpilogueSpec.of(problem), len(problem.batch), gpu.arch)

    def plan(self) -> Plan:
        kernels = (
            Kernel("torch.mm", "the product, written to a workspace in fp32"),
            Kernel(self.source.name, "the epilogue", self.source.text),
        )
        config = Config(route="library", arch=self.gpu.arch)
        return Plan("library", kernels, config, 4 * math.prod(self.shape), self.notes)

    def bind(self, device: torch.device) -> Runner:
        from epifuse.runtime.launch import Launch  # cuda-bindings is absent where CUDA is

        problem = self.problem
        acc_slot = problem.outputs[-1].slot + 1
        arguments: dict[str, Argument] = {
            "extents": self.shape,
            "acc": Slot(acc_slot),
            "acc_strides": Layout.contiguous(torch.float32, self.shape).strides,
        } | number_arguments(problem, acc_slot + 1)
        for node, view in problem.inputs.items():
            arguments |= view_arguments(input_name(node), view)
        for index, view in enumerate(problem.outputs):
            arguments |= view_arguments(output_name(index), view)
        warps = math.prod(self.shape[:-1]) * ceil_div(problem.n, COLUMNS_PER_LANE * _WARP_THREADS)
        launch = Launch(
            self.source, device.index, ceil_div(warps * _WARP_THREADS, THREADS), arguments
        )
        read_values = value_reader(problem)

        def run(tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
            with without_autocast(device):
                acc = _product(tensors[0], tensors[1], tensors[-1].shape).contiguous()
            launch(read_values([*tensors, acc], numbers))

        return run


def _product(a: torch.Tensor, b: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if a.dtype == torch.float32 or a.shape[-1] == 0:
        return a.float() @ b.float()
    if b.dim() == 2:
        return torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32)
    a, b = (operand.expand(*shape[:-2], -1, -1).flatten(0, -3) for operand in (a, b))
    return torch.bmm(a, b, out_dtype=torch.float32)
