"""Decides whether two matmuls run back to back, and in which kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from epifuse.arch import Gpu
from epifuse.plan.config import Config
from epifuse.plan.fusion.b2b import B2bSpec, B2bTraits, Declined, b2b_specs
from epifuse.plan.fusion.b2b_cost import b2b_cycles
from epifuse.plan.gemm.traits import without_sizes
from epifuse.plan.problem.layout import ceil_div
from epifuse.plan.problem.problem import Problem
from epifuse.plan.search.planner import Choice, gemm_cycles
from epifuse.plan.search.split_k import launch_grids
from epifuse.plan.tile.grid import Grid
from epifuse.plan.tile.tile_shape import MAX_TILE_N, step_elements

_MARGIN = 1.2  # the factor by which one kernel must beat two, to allow for the estimates' errors
# The part of each separate kernel's estimate that the previous kernel hides.
_HIDDEN_LAUNCH_CYCLES = 2600


class B2bChoice(NamedTuple):
    """A back-to-back kernel, its grid and its estimated time."""

    spec: B2bSpec
    grid: Grid
    cycles: float

    def config(self, asked: Config, gpu: Gpu) -> Config:
        """Return `asked` with every choice filled in, so that the planner would repeat this one."""
        whole = Choice(self.spec.second, self.grid).config(asked, gpu)
        return replace(whole, stages=self.spec.a_stages, back_to_back=True)


def b2b_choices(
    first: Problem, second: Problem, intermediate_slot: int, config: Config, gpu: Gpu
) -> list[B2bChoice]:
    """Return the possible launches, fastest first, or raise `Declined`.

    `intermediate_slot` is the slot of the first problem's result that is the second problem's A.
    """
    choices = []
    for spec in b2b_specs(_b2b_traits(first, second, intermediate_slot, config, gpu), config):
        (grid,) = launch_grids(second.extent, spec.second, config, gpu)
        choices.append(B2bChoice(spec, grid, b2b_cycles(spec, grid, gpu)))
    return sorted(choices, key=lambda choice: choice.cycles)


def may_win(widths: Sequence[int], config: Config) -> bool:
    """Whether it is worth planning a back-to-back kernel whose second matmuls have these widths.

    A second tile of output would repeat the first matmul. And the choice depends on M, which a
    batch-invariant call must not.
    """
    return sum(widths) <= MAX_TILE_N and not config.batch_invariant


def wins(choice: B2bChoice, separate: Sequence[Problem], config: Config, gpu: Gpu) -> bool:
    """Whether `choice` beats a kernel for each problem, by more than the estimates' errors."""
    if choice.spec.excess_registers > 0:
        return False
    apart = sum(gemm_cycles(problem, config, gpu) - _HIDDEN_LAUNCH_CYCLES for problem in separate)
    return choice.cycles * _MARGIN < apart


def _check_order(first: Problem, second: Problem, intermediate_slot: int) -> None:
    """Raise `Declined` unless the second matmul reads the rows in the order of the first.

    A consumer passes its own rows on in registers, so it cannot reorder them.
    """
    written = (view for view in first.views if view.slot == intermediate_slot)
    if any(view.strides[:-1] != second.matmuls[0].a.strides[:-1] for view in written):
        raise Declined("the intermediate's rows are not the first matmul's, as after a transpose")


def _b2b_traits(
    first: Problem, second: Problem, intermediate_slot: int, config: Config, gpu: Gpu
) -> B2bTraits:
    _check_order(first, second, intermediate_slot)
    graph, accesses, traits = without_sizes(first, config, gpu.architecture)
    marked = tuple(
        access._replace(is_intermediate=view.slot == intermediate_slot)
        for access, view in zip(accesses, first.views, strict=True)
    )
    weights = (b for problem in (first, second) for _, b in problem.matmuls)
    return B2bTraits(
        (graph, marked, traits),
        without_sizes(second, config, gpu.architecture),
        ceil_div(max(first.matmuls[0].a.cols, 1), step_elements(traits.dtype)),
        second.matmuls[0].a.cols,
        not any(any(b.batch_strides) for b in weights),
    )
