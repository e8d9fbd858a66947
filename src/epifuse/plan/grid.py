"""The order in which a kernel's clusters visit the tiles. `kernels/scheduler.cuh` reads it."""

import math
from dataclasses import dataclass

from epifuse.plan.addressing import MAP_BATCH_AXES
from epifuse.plan.kernel import GemmSpec
from epifuse.plan.layout import ceil_div
from epifuse.plan.problem import Problem
from epifuse.plan.tiling import TILE_K, Tiling


def divisor(value: int) -> tuple[int, int, int]:
    """The value, multiplier and shift that divide any number below 2^31 by it."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift


@dataclass(frozen=True)
class Grid:
    """Counted in the tiles of whole clusters."""

    batch: tuple[int, ...]
    rows: int
    phase_steps: tuple[int, ...]
    down: int
    across: int
    band_height: int

    @classmethod
    def of(cls, problem: Problem, spec: GemmSpec) -> "Grid":
        tiling = spec.tiling
        down = ceil_div(problem.m, tiling.m * tiling.cluster_m)
        across = ceil_div(spec.section_ends[-1], tiling.cluster_n)
        depths = (problem.products[phase.sources[0]].a.cols for phase in spec.demand.phases)
        steps = tuple(ceil_div(max(k, 1), TILE_K) for k in depths)
        batch = problem.batch[-MAP_BATCH_AXES:]
        return cls(batch, problem.m, steps, down, across, min(down, _band_height(tiling)))

    @property
    def tiles(self) -> int:
        return math.prod(self.batch) * self.down * self.across

    @property
    def k_steps(self) -> int:
        return sum(self.phase_steps)

    @staticmethod
    def word_count(batch_axes: int) -> int:
        return 5 + 3 * (4 + batch_axes)

    def words(self) -> tuple[int, ...]:
        """The fields of `BandedGrid`."""
        whole_bands, rest = divmod(self.down, self.band_height)
        sizes = (self.tiles, self.rows, self.k_steps, self.across, whole_bands)
        divisors = (
            self.down * self.across,
            self.band_height * self.across,
            self.band_height,
            rest or self.band_height,
            *self.batch,
        )
        return sizes + tuple(word for value in divisors for word in divisor(value))


def _band_height(tiling: Tiling) -> int:
    """L2 serves a line faster when many SMs want it at once.

    So the tiles in flight should span few tiles of the operand that multicast does not cover: a low
    band when that is A, and a tall one when it is B.
    """
    if tiling.cluster_m == tiling.cluster_n:
        return 8
    return 4 if tiling.cluster_m > tiling.cluster_n else 32
