"""How long a kernel will take, well enough to rank tilings."""

from epifuse.plan.addressing import ceil_div
from epifuse.plan.grid import Grid
from epifuse.plan.hardware import Gpu
from epifuse.plan.kernel import GemmSpec
from epifuse.plan.problem import Problem


def estimate_cycles(spec: GemmSpec, problem: Problem, gpu: Gpu) -> float:
    tiling = spec.tiling
    grid = Grid.of(problem, tiling)
    waves = ceil_div(grid.tiles, gpu.sm_count // tiling.cluster)
    return waves * (grid.k_steps * max(tiling.m * tiling.n / 32, spec.stage_bytes / 50) + 1000)
