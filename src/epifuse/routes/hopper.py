"""One fused kernel, after a copy of any view that TMA cannot address."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from epifuse.codegen.gemm import generate_gemm
from epifuse.codegen.source import input_name, output_name
from epifuse.plan.addressing import Copy, make_addressable, round_up, store_obstacle
from epifuse.plan.config import Config
from epifuse.plan.grid import Grid
from epifuse.plan.hardware import Gpu
from epifuse.plan.kernel import BLOCK_ROWS, PANEL, TILE_K
from epifuse.plan.planner import plan_gemm
from epifuse.plan.problem import TMA_ALIGNMENT_BYTES, Problem, Varies, View
from epifuse.routes.binding import number_arguments, value_reader, view_arguments
from epifuse.routes.plan import Kernel, Plan, Runner
from epifuse.runtime.arguments import Argument, Map, Slot

MAP_BATCH_AXES = 3  # a tensor map has five axes at most; the host loops over any more


class HopperRoute:
    def __init__(self, problem: Problem, gpu: Gpu, config: Config) -> None:
        self.gpu = gpu
        self.whole, self.copies = make_addressable(problem)
        self.outer = problem.batch[:-MAP_BATCH_AXES]
        self.problem = self.whole.without_outer_axes(len(self.outer))
        self.spec = plan_gemm(self.problem, config, gpu)
        self.grid = Grid.of(self.problem, self.spec.tiling)
        self.source = generate_gemm(self.spec)

    def plan(self) -> Plan:
        problem, spec, tiling = self.problem, self.spec, self.spec.tiling
        config = Config(
            route="hopper",
            arch=self.gpu.arch,
            tile=(tiling.m, tiling.n),
            cluster=(tiling.cluster_m, tiling.cluster_n),
            stages=spec.stages,
            consumers="pingpong" if tiling.pingpong else "cooperative",
        )
        matrices = math.prod(problem.batch)
        majors = ("K" if operand.k_major else "MN" for operand in (spec.product.a, spec.product.b))
        summary = (
            f"{f'{matrices} of ' if matrices > 1 else ''}{problem.m} x {problem.n} x {problem.k}, "
            "A {}-major, B {}-major, ".format(*majors)
            + f"{self.grid.tiles * tiling.cluster:,} tiles, "
            f"{spec.shared.total_bytes:,} bytes of shared memory"
        )
        kernels = [Kernel("copy", f"{copy.name}, to a padded workspace") for copy in self.copies]
        kernels.append(Kernel(self.source.name, summary, self.source.text))
        notes = [f"{copy.name} is copied first, because {copy.reason}." for copy in self.copies]
        notes += [
            f"{view.name} is written without TMA, which is slower, because {obstacle}."
            for view in self.whole.outputs
            if (obstacle := store_obstacle(view))
        ]
        if self.outer:
            notes.append(
                f"The kernel is launched {math.prod(self.outer)} times, because more than "
                f"{MAP_BATCH_AXES} batch axes cannot be merged."
            )
        workspace_bytes = sum(copy.workspace.span_bytes for copy in self.copies)
        return Plan("hopper", tuple(kernels), config, workspace_bytes, tuple(notes))

    def bind(self, device: torch.device) -> Runner:
        from epifuse.runtime.launch import Launch  # cuda-bindings is absent where CUDA is

        launches = [
            Launch(self.source, device.index, self.grid.tiles, self._arguments(index))
            for index in itertools.product(*map(range, self.outer))
        ]
        copies, read_values = self.copies, value_reader(self.problem)

        def run(tensors: list[torch.Tensor], numbers: Sequence[Any]) -> None:
            if copies:
                tensors = tensors + [_copied(copy, tensors[copy.slot]) for copy in copies]
            values = read_values(tensors, numbers)
            for launch in launches:
                launch(values)

        return run

    def _arguments(self, outer_index: tuple[int, ...]) -> dict[str, Argument]:
        problem, spec, tiling = self.whole, self.spec, self.spec.tiling
        block = (spec.staging.block_cols, BLOCK_ROWS)

        def inner(view: View) -> tuple[View, int]:
            offset = sum(i * stride for i, stride in zip(outer_index, view.strides, strict=False))
            return replace(
                view, strides=view.strides[len(outer_index) :]
            ), offset * view.dtype.itemsize

        def operand(
            name: str, view: View, k_major: bool, extent: int, sharers: int
        ) -> dict[str, Argument]:
            if not k_major:
                return {
                    name: self._map(*inner(view.transposed()), (PANEL, TILE_K // sharers)),
                    f"{name}_edge": (),
                }
            share = extent // sharers
            return {
                name: self._map(*inner(view), (TILE_K, share)),
                f"{name}_edge": self._map(*inner(view), (TILE_K, view.rows % share or share)),
            }

        arguments = number_arguments(problem, problem.outputs[-1].slot + 1 + len(self.copies))
        arguments["grid"] = self.grid.words()
        arguments |= operand("a", problem.a, spec.product.a.k_major, tiling.m, tiling.cluster_n)
        arguments |= operand("b", problem.b, spec.product.b.k_major, tiling.n, tiling.cluster_m)
        tensors = [
            (input_name(node), view, view.varies is Varies.BY_ELEMENT)
            for node, view in problem.inputs.items()
        ]
        direct = spec.product.epilogue.direct_stores
        tensors += [(output_name(i), view, not direct[i]) for i, view in enumerate(problem.outputs)]
        for name, view, mapped in tensors:
            arguments |= (
                {name: self._map(*inner(view), block)}
                if mapped
                else view_arguments(name, *inner(view))
            )
        return arguments

    def _map(self, view: View, offset_bytes: int, box: tuple[int, int]) -> Map:
        size = view.dtype.itemsize
        pairs = zip(self.problem.batch, view.batch_strides, strict=True)
        sizes = (view.cols, view.rows, *(count if stride else 1 for count, stride in pairs))
        # An axis of size 1 is never stepped along, but its stride must still be valid.
        unused = round_up(view.cols * size, TMA_ALIGNMENT_BYTES)
        strides = tuple(
            stride * size or unused for stride in (view.strides[-2], *view.batch_strides)
        )
        return Map(Slot(view.slot, offset_bytes), size, sizes, strides, box)


def _copied(copy: Copy, tensor: torch.Tensor) -> torch.Tensor:
    layout = copy.workspace
    workspace = tensor.new_empty_strided(layout.shape, layout.strides)
    if tensor.numel() == 0:
        return workspace.zero_()
    return workspace.copy_(tensor.as_strided(copy.source.shape, copy.source.strides))
