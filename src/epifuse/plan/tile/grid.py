"""How a launch shares out the tiles, and the slices of K. `kernels/gemm/grid.cuh` reads it."""

import math
from typing import NamedTuple

from epifuse.plan.tile.scheduler import Schedule

LEAVING_STEPS = 6  # what it takes to leave a slice's sums in global memory, in steps along K


def divisor(value: int) -> tuple[int, int, int]:
    """The value, multiplier and shift that divide any number below 2^31 by it."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift


class Grid(NamedTuple):
    """Counted in the tiles of whole teams."""

    schedule: Schedule
    batch: tuple[int, ...]  # under a "global" split, the last axis counts the slices
    rows: int
    phase_steps: tuple[int, ...]
    down: float  # not whole only where it is an estimate
    across: int
    room: int  # the most clusters that run at once
    slices: int = 1
    tail_tiles: int = 0  # those that a "stream" split slices
    lead: int = 0  # the first of two such slices is this many times the second longer
    # The most units that groups of rows can have. The batch and `down` are then only estimates.
    most_units: int = 0

    @property
    def tiles(self) -> int:
        return round(math.prod(self.batch) * self.down * self.across)

    @property
    def units(self) -> int:
        return self.tiles + self.meetings

    @property
    def meetings(self) -> int:
        """How often a "stream" split adds one team's sums to another's."""
        return self.tail_tiles * (self.slices - 1)

    @property
    def clusters(self) -> int:
        units = self.most_units or self.units
        return units if self.schedule.scheduler == "per_tile" else min(units, self.room)

    @property
    def multicast_groups_per_cluster(self) -> int:
        return self.slices if self.schedule.split == "cluster" else 1

    @property
    def k_steps(self) -> int:
        return sum(self.phase_steps)

    @property
    def band(self) -> tuple[float, float]:
        """The length of the raster's bands, and the width of them all together."""
        return (self.down, self.across) if self.schedule.along_m else (self.across, self.down)

    @staticmethod
    def word_count(batch_axes: int, phases: int) -> int:
        return 7 + 3 * (4 + batch_axes + phases)

    def words(self) -> tuple[int, ...]:
        """The fields of `TileGrid`."""
        down, width = 1 if self.most_units else int(self.down), self.schedule.band_width
        length, breadth = (down, self.across) if self.schedule.along_m else (self.across, down)
        shares = self.slices + self.lead
        return (
            *(self.units, self.rows, self.tiles - self.tail_tiles, self.slices, self.lead),
            *divisor(self.tail_tiles or 1),
            *divisor(down * self.across),
            *(length, breadth // width),
            *divisor(min(width, breadth) * length),
            *divisor(breadth % width or 1),
            *(word for size in self.batch for word in divisor(size)),
            *(word for steps in self.phase_steps for word in (steps, *divmod(steps, shares))),
        )
