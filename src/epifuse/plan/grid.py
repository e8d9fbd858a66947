"""The order in which a kernel's clusters visit the tiles. `kernels/scheduler.cuh` reads it."""

import math
from dataclasses import dataclass

from epifuse.plan.addressing import ceil_div
from epifuse.plan.kernel import TILE_K, Tiling
from epifuse.plan.problem import Problem


def divisor(value: int) -> tuple[int, int, int]:
    """The value, multiplier and shift that divide any number below 2^31 by it."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift


@dataclass(frozen=True)
class Grid:
    """Counted in the tiles of whole clusters."""

    problem: Problem
    down: int
    across: int
    band_height: int

    @classmethod
    def of(cls, problem: Problem, tiling: Tiling) -> "Grid":
        rows, cols = tiling.m * tiling.cluster_m, tiling.n * tiling.cluster_n
        down, across = ceil_div(problem.m, rows), ceil_div(problem.n, cols)
        return cls(problem, down, across, min(down, _band_height(tiling)))

    @property
    def tiles(self) -> int:
        return math.prod(self.problem.batch) * self.down * self.across

    @property
    def k_steps(self) -> int:
        return ceil_div(self.problem.k, TILE_K)

    @staticmethod
    def word_count(batch_axes: int) -> int:
        return 6 + 3 * (4 + batch_axes)

    def words(self) -> tuple[int, ...]:
        """The fields of `BandedGrid`."""
        whole_bands, rest = divmod(self.down, self.band_height)
        sizes = (self.tiles, self.problem.m, self.problem.n, self.k_steps, self.across, whole_bands)
        divisors = (
            self.down * self.across,
            self.band_height * self.across,
            self.band_height,
            rest or self.band_height,
            *self.problem.batch,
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
