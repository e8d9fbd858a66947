"""Pick a Hopper kernel for a problem, and how to launch it, with no tuning run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from epifuse.plan.addressing import MAP_BATCH_AXES, Access, access_of
from epifuse.plan.boxes import Phase
from epifuse.plan.config import Config
from epifuse.plan.cost import estimate_cycles, load_of
from epifuse.plan.designs import RIVALS, USUAL, Design
from epifuse.plan.fitting import NO_ROOM, fitted_specs
from epifuse.plan.grid import Grid
from epifuse.plan.handover import partial_products
from epifuse.plan.hardware import Gpu
from epifuse.plan.kernel import Demand, GemmSpec
from epifuse.plan.partition import Graph
from epifuse.plan.problem import Problem
from epifuse.plan.slicing import slicing_obstacle, slicings
from epifuse.plan.tiling import is_k_major, step_elements
from epifuse.plan.workspace import Workspaces

# A second kernel sums the slices of an output only if that leaves most SMs without a tile.
_SMALL_OUTPUT_ELEMENTS = 2**21
_RIVAL_COUNT = 24


class Choice(NamedTuple):
    spec: GemmSpec
    grid: Grid

    def config(self, asked: Config, gpu: Gpu) -> Config:
        """Every choice, so that the planner would have none left."""
        tiling, schedule = self.spec.tiling, self.spec.schedule
        return replace(
            asked,
            route="hopper",
            arch=gpu.arch,
            tile=(tiling.m, tiling.n),
            cluster=tiling.team,
            stages=self.spec.stages,
            consumers="pingpong" if tiling.pingpong else "cooperative",
            swap_operands=tiling.swapped,
            split_k=self.grid.slices,
            split_k_mode=schedule.split,
            scheduler=schedule.scheduler,
            scheduler_host=schedule.host,
            raster=schedule.raster,
        )


def plan_gemm(problem: Problem, config: Config, gpu: Gpu) -> Choice:
    return ranked(problem, config, gpu)[0]


def ranked(
    problem: Problem, config: Config, gpu: Gpu, usual: tuple[Design, ...] = USUAL
) -> list[Choice]:
    """Fastest first."""
    specs = candidates(problem, config, usual)
    choices = [
        Choice(spec, grid) for spec in specs for grid in slicings(problem, spec, config, gpu)
    ]
    if not choices:
        reason = slicing_obstacle(problem, specs[0], config.split_k or 2) if specs else NO_ROOM
        raise ValueError(f"{config} is impossible with these operands: {reason}.")
    return sorted(choices, key=lambda choice: estimate_cycles(load_of(problem, *choice, gpu)))


def rivals(problem: Problem, config: Config, gpu: Gpu) -> list[Config]:
    """The planner's own pick, the likeliest of many more kernels, and the best in other orders."""
    default = plan_gemm(problem, config, gpu)
    others = ranked(problem, config, gpu, USUAL + RIVALS)
    if config.batch_invariant:  # another width could order a row's reduction differently
        others = [own for own in others if _same_reductions(own.spec, default.spec)]
    found = [choice.config(config, gpu) for choice in [default, *others[:_RIVAL_COUNT]]]
    if default.grid.units > default.grid.clusters:
        found += _reordered(found[0], config)
    return list(dict.fromkeys(found))


def _same_reductions(spec: GemmSpec, other: GemmSpec) -> bool:
    reduces = any(task.reach for task in spec.epilogue.partition.tasks)
    return not reduces or (spec.tiling.n, spec.tiling.team) == (other.tiling.n, other.tiling.team)


def _reordered(chosen: Config, asked: Config) -> Iterator[Config]:
    if not asked.raster:
        for raster in ("zigzag_n4", "zigzag_n8", "zigzag_m4", "zigzag_m8"):
            yield replace(chosen, raster=raster)


def candidates(
    problem: Problem, config: Config, usual: tuple[Design, ...] = USUAL
) -> list[GemmSpec]:
    specs = fitted_specs(*_without_sizes(problem, config), config, usual, False)
    elements = problem.rows * sum(b.rows for _, b in problem.products)
    if elements <= _SMALL_OUTPUT_ELEMENTS or config.split_k_mode or (config.split_k or 1) > 1:
        sliced, _ = partial_products(problem, 2, Workspaces(0))
        specs = specs + fitted_specs(*_without_sizes(sliced, config), config, usual, True)
    return specs


def _without_sizes(problem: Problem, config: Config) -> tuple[Graph, tuple[Access, ...], Demand]:
    batch, dtype = problem.batch, problem.products[0].a.dtype
    written = {store.view for store in problem.stores}
    accesses = tuple(
        access_of(view, batch, index in written) for index, view in enumerate(problem.views)
    )
    operands = [(access_of(a, batch), access_of(b, batch)) for a, b in problem.products]
    phases: dict[object, Phase] = {}
    for source, (a, b) in enumerate(operands):
        # wgmma transposes only 16-bit operands, so the others are copied if they are not K-major.
        majors = [is_k_major(own) or dtype is torch.float32 for own in (a, b)]
        key = problem.products[source].a, majors[1]
        phase = phases.get(key, Phase((), *majors))
        phases[key] = phase._replace(sources=(*phase.sources, source))
    widths = tuple(b.rows for _, b in problem.products)
    demand = Demand(
        dtype,
        tuple(phases.values()),
        tuple((a.batch_mask, b.batch_mask) for a, b in operands),
        min(len(batch), MAP_BATCH_AXES),
        tuple(b.block_stride // step_elements(dtype) for _, b in problem.products),
        bool(config.batch_invariant),
    )
    return Graph(problem.nodes, problem.stores, widths, len(batch), len(accesses)), accesses, demand
