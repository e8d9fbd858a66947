"""Whether two products run back to back, and in which kernel."""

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
from epifuse.plan.search.split_k import slicings
from epifuse.plan.tile.grid import Grid
from epifuse.plan.tile.tile_shape import MAX_TILE_N, step_elements

_MARGIN = 1.2
_HIDDEN_LAUNCH_CYCLES = 1700  # of each separate kernel's estimate, behind the kernel before it


class B2bChoice(NamedTuple):
    spec: B2bSpec
    grid: Grid
    cycles: float

    def config(self, asked: Config, gpu: Gpu) -> Config:
        """Every choice, so that the planner would have none left."""
        whole = Choice(self.spec.second, self.grid).config(asked, gpu)
        return replace(whole, stages=self.spec.a_stages, back_to_back=True)


def b2b_choices(
    first: Problem, second: Problem, fed_slot: int, config: Config, gpu: Gpu
) -> list[B2bChoice]:
    """Fastest first. `fed_slot` is the first's result that is the second's A. Raises `Declined`."""
    choices = []
    for spec in b2b_specs(_pairing(first, second, fed_slot, config, gpu), config):
        (grid,) = slicings(second.extent, spec.second, config, gpu)
        choices.append(B2bChoice(spec, grid, b2b_cycles(spec, grid, gpu)))
    return sorted(choices, key=lambda choice: choice.cycles)


def may_win(widths: Sequence[int], config: Config) -> bool:
    """A second tile of output repeats the first product. And only M could settle the choice."""
    return sum(widths) <= MAX_TILE_N and not config.batch_invariant


def wins(choice: B2bChoice, separate: Sequence[Problem], config: Config, gpu: Gpu) -> bool:
    """Whether it is faster than a kernel for each problem, by more than the estimates' errors."""
    if choice.spec.excess_registers > 0:
        return False
    apart = sum(gemm_cycles(own, config, gpu) - _HIDDEN_LAUNCH_CYCLES for own in separate)
    return choice.cycles * _MARGIN < apart


def _check_order(first: Problem, second: Problem, fed_slot: int) -> None:
    """A consumer hands its own rows on, so they must be the rows that the second product reads."""
    written = (view for view in first.views if view.slot == fed_slot)
    if any(view.strides[:-1] != second.products[0].a.strides[:-1] for view in written):
        raise Declined("the intermediate's rows are not the first product's, as after a transpose")


def _pairing(first: Problem, second: Problem, fed_slot: int, config: Config, gpu: Gpu) -> B2bTraits:
    _check_order(first, second, fed_slot)
    graph, accesses, traits = without_sizes(first, config, gpu.architecture)
    marked = tuple(
        access._replace(fed=view.slot == fed_slot)
        for access, view in zip(accesses, first.views, strict=True)
    )
    weights = (b for problem in (first, second) for _, b in problem.products)
    return B2bTraits(
        (graph, marked, traits),
        without_sizes(second, config, gpu.architecture),
        ceil_div(max(first.products[0].a.cols, 1), step_elements(traits.dtype)),
        second.products[0].a.cols,
        not any(any(b.batch_strides) for b in weights),
    )
