"""How one launch divides its tiles, and the slices of K, between clusters.

`kernels/gemm/grid.cuh` reads the result.
"""

import math
from typing import NamedTuple

from epifuse.plan.tile.scheduler import Schedule


def divisor(value: int) -> tuple[int, int, int]:
    """Return `value`, and a multiplier and shift that divide any number below 2^31 by `value`."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift


class Grid(NamedTuple):
    """The run-time part of a GEMM launch.

    Here a tile is the output of a whole multicast group. A *unit* is the work that a cluster takes
    at a time: one tile, over all of K or over a slice of K.
    """

    schedule: Schedule
    batch: tuple[int, ...]  # under a "global" split, the last axis counts the slices
    rows: int  # the matmul's M
    phase_steps: tuple[int, ...]  # each phase's steps along K
    down: float  # tiles along M; fractional only where it is an estimate
    across: int  # tiles along N
    clusters_per_wave: int  # the most clusters that run at once
    streams_b: bool = False  # B is read once and is too large for L2, while A can stay there
    slices: int = 1  # of K
    tail_tiles: int = 0  # the tiles of the last wave, which a "stream" split divides into slices
    # If not 0, the last of those slices is shorter than the others, and has this many steps.
    short_steps: int = 0
    # With groups of rows, an upper bound on the units. `batch` and `down` are then only estimates.
    most_units: int = 0

    @property
    def tiles(self) -> int:
        return round(math.prod(self.batch) * self.down * self.across)

    @property
    def units(self) -> int:
        return self.tiles + self.stream_k_reductions

    @property
    def stream_k_reductions(self) -> int:
        """How many times a "stream" split adds one multicast group's partial sums to another's."""
        return self.tail_tiles * (self.slices - 1)

    @property
    def long_slices(self) -> int:
        """How many of a "stream" split's units are longer than a tile's last slice."""
        return self.stream_k_reductions if self.short_steps else 0

    @property
    def clusters(self) -> int:
        """The number of clusters to launch."""
        units = self.most_units or self.units
        return (
            units if self.schedule.scheduler == "per_tile" else min(units, self.clusters_per_wave)
        )

    @property
    def multicast_groups_per_cluster(self) -> int:
        return self.slices if self.schedule.split == "cluster" else 1

    @property
    def k_steps(self) -> int:
        return sum(self.phase_steps)

    @property
    def band(self) -> tuple[float, float]:
        """The length of the raster's bands and their total width, both in tiles."""
        return (self.down, self.across) if self.schedule.along_m else (self.across, self.down)

    @staticmethod
    def word_count(batch_axes: int, phases: int) -> int:
        """Return the length of `words()`."""
        return 8 + 3 * (4 + batch_axes + phases)

    def words(self) -> tuple[int, ...]:
        """Return the fields of the kernel's `TileGrid`, as 32-bit words."""
        down, width = 1 if self.most_units else int(self.down), self.schedule.band_width
        length, breadth = (down, self.across) if self.schedule.along_m else (self.across, down)
        return (
            *(self.units, self.rows, self.tiles - self.tail_tiles, self.slices, self.long_slices),
            int(self.streams_b),
            *divisor(self.tail_tiles or 1),
            *divisor(down * self.across),
            *(length, breadth // width),
            *divisor(min(width, breadth) * length),
            *divisor(breadth % width or 1),
            *(word for size in self.batch for word in divisor(size)),
            *(word for steps in self.phase_steps for word in (steps, *self._divided(steps))),
        )

    def _divided(self, steps: int) -> tuple[int, int]:
        """Return the steps of one slice of a phase, and how many slices have one step more."""
        if not self.short_steps:
            return divmod(steps, self.slices)
        return divmod(steps - steps * self.short_steps // self.k_steps, self.slices - 1)
