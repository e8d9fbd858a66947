"""Pick a Hopper kernel for a problem, and how to launch it, with no tuning run."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from epifuse.arch import Gpu
from epifuse.plan.config import Config
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.gemm.traits import Sizeless, within_traits, without_sizes
from epifuse.plan.problem.problem import Extent, Problem
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.rewrite.pre_post_kernels import partial_products
from epifuse.plan.search.cost_features import loads_of
from epifuse.plan.search.cost_model import estimate_cycles
from epifuse.plan.search.fitting import fitted_specs, misfit_reason
from epifuse.plan.search.shortlist import shortlist, suits_groups
from epifuse.plan.search.split_k import slicing_obstacle, slicings
from epifuse.plan.search.tile_candidates import CandidateSet, TileCandidate, candidate_set_for
from epifuse.plan.tile.grid import Grid

_COMPILATIONS = 12  # for one layer
_MANY_WAVES_COMPILATIONS = 4
_LATER_KERNELS = 2  # that finish an epilogue which the GEMM kernel cannot
# The values of M that a layer's kernels are chosen for: closest where a tile's height matters most.
_FEW_WAVES_ROWS = (1, 4, 16, *range(32, 257, 32), 320, 384, 448, 576, 768, 1024, 1400, 2048)
_MANY_WAVES_ROWS = (2500, 3300, 4096, 5800, 8192, 12000, 16384)
_GROUP_ROWS = (2, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)  # on average
_GROUP_COMPILATIONS = 8
_LARGE_ELEMENTS = 2**23
_RIVAL_COUNT = 24


class _Layer(NamedTuple):
    """All that decides which kernels are possible."""

    fused: Sizeless
    sliced: Sizeless | None  # the GEMM of a "global" split
    config: Config

    @property
    def menu(self) -> CandidateSet:
        return candidate_set_for(self.fused[-1])

    def specs(self, usual: tuple[TileCandidate, ...]) -> list[GemmSpec]:
        fused = fitted_specs(*self.fused, self.config, usual, partial_sums=False)
        if self.sliced is None:
            return fused
        return fused + fitted_specs(*self.sliced, self.config, usual, partial_sums=True)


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
    layer = _layer(problem, config, gpu)
    specs = _candidates(layer, problem.extent, gpu)
    if choices := _ranked(problem.extent, specs, layer.config, gpu):
        return choices[0]
    if specs:
        reason = slicing_obstacle(problem.extent, specs[0], config.split_k or 2)
        reason = reason or f"one cluster takes more than the GPU's {gpu.sm_count} SMs"
    else:
        reason = misfit_reason(layer.fused[-1], layer.config)
    raise ValueError(f"{config} is impossible with these operands: {reason}.")


def gemm_cycles(problem: Problem, config: Config, gpu: Gpu) -> float:
    """An estimate, for the kernel that `plan_gemm` picks."""
    spec, grid = plan_gemm(problem, config, gpu)
    return float(estimate_cycles(loads_of(spec, [(problem.extent, grid)], gpu))[0])


def candidates(problem: Problem, config: Config, gpu: Gpu) -> list[GemmSpec]:
    return _candidates(_layer(problem, config, gpu), problem.extent, gpu)


def _candidates(layer: _Layer, extent: Extent, gpu: Gpu) -> list[GemmSpec]:
    """The layer's shortlist. A large product needs only the part that is quick to find."""
    # The batch and K count only roughly, so that a new one seldom needs a new list.
    batch, depths = _roughly(math.prod(extent.batch), 8), (_roughly(k, 2) for k in extent.depths)
    any_rows = Extent((batch,), 0, extent.n, tuple(depths), overlap=extent.overlap)
    if groups := layer.fused[-1].groups:
        specs = _for_groups(layer, any_rows._replace(batch=(groups.capacity,)), gpu)
        return [spec for spec in specs if suits_groups(spec.tiling, extent)] or specs
    if _is_large(extent) and not layer.config.batch_invariant:
        return _for_many_waves(layer, any_rows, gpu) or _for_any_rows(layer, any_rows, gpu)
    if not layer.fused[-1].phases[0].a_k_major:  # as in a weight's gradient, whose M never changes
        return layer.specs(layer.menu.usual)
    return _for_any_rows(layer, any_rows, gpu)


def _is_large(extent: Extent) -> bool:
    return extent.m > _FEW_WAVES_ROWS[-1] and extent.elements > _LARGE_ELEMENTS


def _roughly(size: int, base: int) -> int:
    return int(base ** round(math.log(max(size, 1), base)))


@functools.lru_cache(maxsize=1024)
def _for_many_waves(layer: _Layer, extent: Extent, gpu: Gpu) -> list[GemmSpec]:
    samples = [extent._replace(m=rows) for rows in _MANY_WAVES_ROWS]
    specs = layer.specs(layer.menu.many_waves)
    return shortlist(specs, samples, _MANY_WAVES_COMPILATIONS, layer.config, gpu)


@functools.lru_cache(maxsize=1024)
def _for_any_rows(layer: _Layer, extent: Extent, gpu: Gpu) -> list[GemmSpec]:
    every = (extent._replace(m=rows) for rows in _FEW_WAVES_ROWS + _MANY_WAVES_ROWS)
    samples = [sample for sample in every if not _is_large(sample)]
    kept = _for_many_waves(layer, extent, gpu)
    # Whatever varies by row does not at M = 1, which then takes a kernel of its own.
    compilations = _COMPILATIONS - any(node.axes for node in layer.fused[0].nodes)
    compilations -= _LATER_KERNELS * any(own.epilogue.partition.late_stores for own in kept)
    return shortlist(layer.specs(layer.menu.usual), samples, compilations, layer.config, gpu, kept)


@functools.lru_cache(maxsize=1024)
def _for_groups(layer: _Layer, extent: Extent, gpu: Gpu) -> list[GemmSpec]:
    specs = layer.specs(layer.menu.usual)
    if not layer.fused[-1].groups_rows:  # a weight's gradient, whose M never changes
        return specs
    (count,) = extent.batch
    shapes = [(touched, 1) for touched in (2, 8)] + [(count, rows) for rows in _GROUP_ROWS]
    samples = [extent._replace(batch=(n,), m=m, grouped_rows=n * m) for n, m in shapes]
    return shortlist(specs, samples, _GROUP_COMPILATIONS, layer.config, gpu)


def every_choice(problem: Problem, config: Config, gpu: Gpu) -> list[Choice]:
    """Fastest first, and with no regard for how many kernels that takes."""
    layer = _layer(problem, config, gpu)
    specs = layer.specs(layer.menu.usual + layer.menu.rivals)
    return _ranked(problem.extent, specs, layer.config, gpu)


def _ranked(extent: Extent, specs: list[GemmSpec], config: Config, gpu: Gpu) -> list[Choice]:
    choices, loads = [], []
    for spec in specs:
        grids = list(slicings(extent, spec, config, gpu))
        choices += [Choice(spec, grid) for grid in grids]
        loads += loads_of(spec, [(extent, grid) for grid in grids], gpu)
    return [choices[index] for index in estimate_cycles(loads).argsort(kind="stable")]


def rivals(problem: Problem, config: Config, gpu: Gpu) -> list[Config]:
    """The planner's own pick, the likeliest of many more kernels, and the best in other orders."""
    default = plan_gemm(problem, config, gpu)
    others = every_choice(problem, config, gpu)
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


def _layer(problem: Problem, config: Config, gpu: Gpu) -> _Layer:
    if gpu.sm_count < gpu.architecture.max_cluster_ctas and config.scheduler != "per_tile":
        # A limit on SMs rules out the designs whose clusters are larger than this GPU.
        config = replace(config, max_sms=min(config.max_sms or gpu.sm_count, gpu.sm_count))
    fused, sliced = without_sizes(problem, config, gpu.architecture), None
    if problem.groups is None:
        sliced = without_sizes(
            partial_products(problem, 2, Workspaces(0)), config, gpu.architecture
        )
    return _Layer(fused, sliced, within_traits(config, fused[-1]))
