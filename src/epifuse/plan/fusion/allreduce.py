"""Plans the kernel of a matmul whose K is split between GPUs. See `kernels/gemm/allreduce.cuh`.

The ranks exchange accumulator registers, so they must all choose the same tiles, without asking
each other on every call. The plan therefore ignores what may differ between ranks: K, and the
operands' layouts.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from epifuse.arch import HOPPER, Gpu
from epifuse.plan.config import Config
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.gemm.spec import GemmSpec, GemmTraits
from epifuse.plan.gemm.traits import without_sizes
from epifuse.plan.problem.layout import View, ceil_div
from epifuse.plan.problem.problem import MatmulOperands, Problem
from epifuse.plan.search.fitting import covers_of
from epifuse.plan.search.planner import Choice, gemm_cycles, plan_gemm
from epifuse.plan.tile.scheduler import Ranks

MAX_RANKS = 8
# One consumer's exchange area: its flags, and two buffers that each hold all of its registers.
SEAT_BYTES = 256 + 2 * 128 * 1024
SEATS_PER_SM = 3
_NOMINAL_DEPTH = 2048  # the K that every rank plans for
_ENDLESS_BLOCK = 2**30  # the width of a scale block that spans any K
_ROUND_US = 4  # the latency of one exchange over NVLink on an H100: assumed, not measured


@dataclass(frozen=True)
class CommonGpu(Gpu):
    """The resources that every rank's GPU has. Cards of one model group their SMs differently."""

    # How many clusters of 1, 2, ... CTAs run at once, with a CTA to an SM.
    cluster_capacities: tuple[int, ...] = ()

    def resident_clusters(self, size: int, max_sms: int | None = None, per_sm: int = 1) -> int:
        usual = super().resident_clusters(size, max_sms, per_sm)
        return (
            min(usual, self.cluster_capacities[size - 1] * per_sm)
            if size <= len(self.cluster_capacities)
            else usual
        )


def prefers_two_shots(ranks: int, sum_bytes: int) -> bool:
    """Whether a two-shot all-reduce saves more transfer time than its second round costs."""
    spared_bytes = sum_bytes * (ranks - 1) * (ranks - 2) / ranks
    return spared_bytes / HOPPER.nvlink_bytes_per_us > _ROUND_US


def with_scales_in_main_loop(problem: Problem) -> Problem:
    """Mark the operands' scales as changing along K, so that the main loop applies them.

    Each rank has its own scales, so they cannot wait for the epilogue, even if K is one block.
    """

    def blocked(view: View) -> View:
        if view.quant is None or view.quant.scale is None:
            return view
        rows, cols = view.quant.block
        return replace(view, quant=view.quant._replace(block=(rows, cols or _ENDLESS_BLOCK)))

    return _with_operands(problem, blocked, blocked)


def plan_for_ranks(problem: Problem, config: Config, gpu: Gpu, ranks: Ranks) -> Choice:
    """Return this rank's kernel and grid, whose tiles are the same as every other rank's."""
    nominal = _with_operands(problem, _nominal, _nominal)
    spec, grid = _with_fixed_owners(nominal, config, gpu)
    with_k_major_a = _with_operands(problem, _k_major, lambda b: b)
    rank_traits = without_sizes(with_k_major_a, config, gpu.architecture)[-1]
    spec = _suited(spec, rank_traits, grid.slices)
    spec = replace(spec, schedule=spec.schedule._replace(ranks=ranks))
    depths = (problem.extent.depths[phase.sources[0]] for phase in spec.traits.phases)
    # A slice that gets no step sums zeros.
    steps = (ceil_div(max(k, 1), shape.step) for k, shape in zip(depths, spec.shapes, strict=True))
    return Choice(spec, grid._replace(phase_steps=tuple(steps)))


def _with_operands(
    problem: Problem, change_a: Callable[[View], View], change_b: Callable[[View], View]
) -> Problem:
    matmuls = (MatmulOperands(change_a(a), change_b(b)) for a, b in problem.matmuls)
    return replace(problem, matmuls=tuple(matmuls))


def _k_major(operand: View) -> View:
    return replace(operand, strides=(*operand.batch_strides, _NOMINAL_DEPTH, 1))


def _nominal(operand: View) -> View:
    """Return the operand that every rank plans for, in place of its real one.

    The resulting kernel can take any real operand, because it reads scales one at a time and the
    rest can be copied.
    """
    unaligned = operand.mapped(lambda view: replace(view, base_aligned=False))
    return replace(_k_major(unaligned), cols=_NOMINAL_DEPTH)


def _with_fixed_owners(problem: Problem, config: Config, gpu: Gpu) -> Choice:
    """Plan the GEMM so that the same CTA finishes a given tile on every rank.

    Of the ways to split K, only "cluster" guarantees that.
    """
    spec, grid = choice = plan_gemm(problem, config, gpu)
    if spec.schedule.split in (None, "cluster"):
        return choice
    whole, in_clusters = replace(config, split_k=1), replace(config, split_k_mode="cluster")
    if (config.split_k or 1) > 1:
        return plan_gemm(problem, in_clusters, gpu)
    if grid.slices > 1 and grid.tiles <= grid.clusters_per_wave:
        with contextlib.suppress(ValueError):  # the Config may leave no room for a cluster
            if gemm_cycles(problem, in_clusters, gpu) < gemm_cycles(problem, whole, gpu):
                return plan_gemm(problem, in_clusters, gpu)
    return plan_gemm(problem, whole, gpu)


def _suited(spec: GemmSpec, traits: GemmTraits, slices: int) -> GemmSpec:
    """Adapt `spec` to this rank's real B and scales, if every sum stays in the same register."""
    covers = [section.cover for section in spec.sections]
    same_phases = [phase.sources for phase in traits.phases] == [
        p.sources for p in spec.traits.phases
    ]
    rank_covers = covers_of(traits, spec.epilogue, spec.tiling, spec.schedule.row_clusters)
    if not same_phases or rank_covers != covers:
        return spec
    for stages in range(spec.stages, 1, -1):
        adapted = replace(spec, traits=traits, stages=stages)
        if (
            SharedLayout(adapted).fits
            and adapted.received_bytes(slices) <= stages * adapted.stage_bytes
        ):
            return adapted
    return spec
