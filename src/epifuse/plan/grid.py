"""How a launch shares out the tiles, and the slices of K. `kernels/grid.cuh` reads it."""

import math
from typing import NamedTuple

from epifuse.plan.schedule import Schedule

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
    down: int
    across: int
    room: int  # the most clusters that run at once
    slices: int = 1
    tail_tiles: int = 0  # those that a "stream" split slices
    lead: int = 0  # the first of two such slices is this many times the second longer

    @property
    def tiles(self) -> int:
        return math.prod(self.batch) * self.down * self.across

    @property
    def units(self) -> int:
        return self.tiles + self.meetings

    @property
    def meetings(self) -> int:
        """How often a "stream" split adds one team's sums to another's."""
        return self.tail_tiles * (self.slices - 1)

    @property
    def clusters(self) -> int:
        return self.units if self.schedule.scheduler == "per_tile" else min(self.units, self.room)

    @property
    def teams_per_cluster(self) -> int:
        return self.slices if self.schedule.split == "cluster" else 1

    @property
    def k_steps(self) -> int:
        return sum(self.phase_steps)

    @property
    def band(self) -> tuple[int, int]:
        """The length of the raster's bands, and the width of them all together."""
        return (self.down, self.across) if self.schedule.along_m else (self.across, self.down)

    @staticmethod
    def word_count(batch_axes: int, phases: int) -> int:
        return 7 + 3 * (4 + batch_axes + phases)

    def words(self) -> tuple[int, ...]:
        """The fields of `TileGrid`."""
        (length, breadth), width = self.band, self.schedule.band_width
        shares = self.slices + self.lead
        return (
            *(self.units, self.rows, self.tiles - self.tail_tiles, self.slices, self.lead),
            *divisor(self.tail_tiles or 1),
            *divisor(self.down * self.across),
            *(length, breadth // width),
            *divisor(min(width, breadth) * length),
            *divisor(breadth % width or 1),
            *(word for size in self.batch for word in divisor(size)),
            *(word for steps in self.phase_steps for word in (steps, *divmod(steps, shares))),
        )
