"""One fused kernel, with whatever copies and sweeps the epilogue needs around it."""

import itertools
import math
from collections.abc import Iterator

import torch

from epifuse.codegen.gemm import generate_gemm
from epifuse.codegen.source import KernelSource
from epifuse.codegen.sweep import generate_sweep
from epifuse.plan.addressing import MAP_BATCH_AXES, along_memory, store_obstacle
from epifuse.plan.config import Config
from epifuse.plan.handover import ahead_of_product, hand_over, partial_products
from epifuse.plan.hardware import Gpu
from epifuse.plan.hazards import conflicts, gemm_touches, sweep_touches
from epifuse.plan.partition import Reach, leaves
from epifuse.plan.planner import plan_gemm, rivals
from epifuse.plan.problem import Problem
from epifuse.plan.sweeps import plan_sweeps
from epifuse.plan.workspace import Workspaces
from epifuse.routes.binding import (
    Start,
    argument,
    named_views,
    runner,
    sweep_kernel,
    sweep_start,
    view_slot,
)
from epifuse.routes.maps import tensor_maps
from epifuse.routes.plan import Kernel, Plan, Runner
from epifuse.runtime.arguments import Argument, Counters


class HopperRoute:
    def __init__(self, problem: Problem, gpu: Gpu, config: Config, first_free_slot: int) -> None:
        self.gpu, self.workspaces = gpu, Workspaces(first_free_slot)
        self.config = config
        first, self.problem = ahead_of_product(problem, self.workspaces)
        self.before = plan_sweeps(first, self.workspaces, config)
        self.spec, self.grid = self.choice = plan_gemm(self.problem, config, gpu)
        self.source = generate_gemm(self.spec)
        self.gemm, rest = self.problem, None
        if self.spec.schedule.split == "global":
            self.gemm, rest = partial_products(self.problem, self.grid.slices, self.workspaces)
        self.handover = hand_over(self.gemm, self.spec, self.workspaces)
        self.after = plan_sweeps(rest or self.handover.rest, self.workspaces, config)
        self.outer = self.gemm.batch[:-MAP_BATCH_AXES]
        self.meetings = self.grid.meetings * self.spec.tiling.cluster
        self.meetings *= self.spec.tiling.consumers_per_tile
        self.partials = self._partials()
        self.maps = tensor_maps(
            self.source.params.params, self.gemm, self.spec, self.handover.views, self.workspaces
        )

    @property
    def conflicts(self) -> frozenset[tuple[int, int]]:
        touches = [*gemm_touches(0, self.spec, self.handover.views)]
        for kernel, sweep in enumerate(self.after, 1):
            touches += sweep_touches(kernel, sweep)
        return conflicts(touches)

    @property
    def sources(self) -> list[KernelSource]:
        return [
            self.source,
            *(generate_sweep(sweep.spec, self.gpu) for sweep in self.before + self.after),
        ]

    def rivals(self) -> list[Config]:
        """Whole configs that the caller's allows and that are worth timing, this plan's first."""
        return rivals(self.problem, self.config, self.gpu)

    def _partials(self) -> Argument:
        """Where the first consumer to reach each meeting leaves its sums."""
        if not self.meetings:
            return 0
        count = self.meetings * self.spec.sum_bytes // torch.float32.itemsize
        return view_slot(self.workspaces.take("partial sums", torch.float32, [1], (), count))

    def plan(self) -> Plan:
        problem, spec = self.problem, self.spec
        matrices, phase = math.prod(problem.batch), spec.demand.phases[0]
        sizes = " and ".join(f"{problem.m} x {b.rows} x {b.cols}" for _, b in problem.products)
        a_major, b_major = (
            "K-major" if k_major else "MN-major" for k_major in (phase.a_k_major, phase.b_k_major)
        )
        b_major = "K-blocked" if spec.demand.block_lines[0] else b_major
        summary = (
            f"{f'{matrices} of ' * (matrices > 1)}{sizes}, A {a_major}, B {b_major}, "
            f"{self._work()}, "
            f"{self.source.shared_bytes:,} bytes of shared memory"
        )
        copies = [copy for _, copy in self.workspaces.taken if copy]
        kernels = (
            *(Kernel("copy", f"{copy.source.name}, to a padded workspace") for copy in copies),
            *(sweep_kernel(sweep, self.gpu) for sweep in self.before),
            Kernel(self.source.name, summary, self.source.text),
            *(sweep_kernel(sweep, self.gpu) for sweep in self.after),
        )
        notes = [f"{copy.source.name} is copied first, because {copy.reason}." for copy in copies]
        return Plan(
            "hopper",
            kernels,
            self.choice.config(self.config, self.gpu),
            self.workspaces.total_bytes,
            tuple(dict.fromkeys([*notes, *self._notes()])),
        )

    def _work(self) -> str:
        grid, team, split = self.grid, self.spec.tiling.cluster, self.spec.schedule.split
        tiles = grid.tiles * team // (grid.slices if split == "global" else 1)
        sliced = f", the last {grid.tail_tiles * team}" * bool(grid.tail_tiles)
        sliced += f" in {grid.slices} slices of K" * (grid.slices > 1)
        return f"{tiles:,} tiles{sliced}, on {grid.clusters * grid.teams_per_cluster * team:,} CTAs"

    def _notes(self) -> Iterator[str]:
        if self.spec.demand.dtype is torch.float32:
            yield "The operands are rounded to TF32, as PyTorch's precision setting allows."
        if self.spec.schedule.split == "global":
            yield "A second kernel sums the slices of K, and runs the epilogue."
        nodes, late_stores = self.spec.epilogue.nodes, self.spec.epilogue.partition.late_stores
        for section in self.spec.sections:
            for sink in (
                sink for blocks in section.blocks for sink in blocks.sinks if not sink.order
            ):
                view = self.handover.views[sink.view]
                obstacle = (
                    store_obstacle(along_memory(view)) or "its columns are written in short runs"
                )
                yield f"{view.name} is written without TMA, which is slower, because {obstacle}."
            if section.section.tasks(Reach.ROW_PART):
                yield "A row is wider than a cluster, so one more kernel finishes its reduction."
            if section.section.tasks(Reach.COLUMN_PART, Reach.TOTAL_PART):
                yield "A reduction over rows spans tiles, so one more kernel joins their parts."
        if any(
            not leaves(nodes, store.node, "acc") + leaves(nodes, store.node, "pick")
            for store in late_stores
        ):
            yield "Results that do not depend on the product are written by a later kernel."
        if self.before:
            yield "A reduction of an argument alone runs in a kernel before the product."
        for reason in self.spec.epilogue.partition.reasons:
            yield f"Part of the epilogue runs in a later kernel, because {reason}."
        if self.outer:
            yield (
                f"The kernel is launched {math.prod(self.outer)} times, because more than "
                f"{MAP_BATCH_AXES} batch axes cannot be merged."
            )

    def bind(self, device: torch.device) -> Runner:
        cluster_ctas = self.source.cluster * self.grid.teams_per_cluster
        gemms = (
            Start(self.source, self.grid.clusters, self._arguments(index), cluster_ctas)
            for index in itertools.product(*map(range, self.outer))
        )
        before, after = (
            [sweep_start(sweep, self.gpu) for sweep in own] for own in (self.before, self.after)
        )
        return runner([*before, *gemms, *after], self.workspaces, self.problem.views, device)

    def _arguments(self, outer_index: tuple[int, ...]) -> dict[str, Argument]:
        named = named_views(self.handover.views, self.handover.partials)
        views = {key: view.at_outer_index(outer_index) for key, view in named.items()}
        counts = self.meetings or self.spec.schedule.scheduler == "dynamic"
        schedule = {
            "grid": self.grid.words(),
            "counters": Counters(1 + self.meetings if counts else 0),
            "partials": self.partials,
        }
        return {
            param.name: self.maps[param.name].argument(self.grid.batch, outer_index)
            if param.name in self.maps
            else argument(param, views, schedule)
            for param in self.source.params.params
        }
