"""How a kernel's CTAs come by their work, as far as that is in its text."""

from typing import NamedTuple

from epifuse.plan.config import Config, Raster, Scheduler, SchedulerHost, SplitMode
from epifuse.plan.tile.tile_shape import Tiling


class Ranks(NamedTuple):
    """The GPUs that each sum a shard of K."""

    size: int
    two_shot: bool  # each adds up a share of every tile for the others, rather than all of it


class Schedule(NamedTuple):
    split: SplitMode | None  # how it can split K. Whether it does is decided at each launch
    raster: Raster
    scheduler: Scheduler
    host: SchedulerHost | None
    limited: bool = False  # to some of the SMs, which a kernel that starts early would take
    ranks: Ranks | None = None

    @classmethod
    def of(
        cls, tiling: Tiling, split: SplitMode | None, config: Config, groups_rows: bool = False
    ) -> "Schedule":
        """A group's last tiles take less time than the others, so those are drawn as they come.

        Its B is read from memory once for each band, so one band should span the group.
        """
        scheduler = config.scheduler or (
            "dynamic" if config.scheduler_host or groups_rows else "static"
        )
        raster = config.raster or ("zigzag_n32" if groups_rows else _usual_raster(tiling))
        host = config.scheduler_host or ("loader" if scheduler == "dynamic" else None)
        return cls(split, raster, scheduler, host, bool(config.max_sms))

    @property
    def along_m(self) -> bool:
        return "_m" in self.raster

    @property
    def band_width(self) -> int:
        return 1 if self.raster.startswith("along") else int(self.raster[len("zigzag_m") :])


def _usual_raster(tiling: Tiling) -> Raster:
    """L2 serves a line faster when many SMs want it at once.

    So the tiles in flight should span few tiles of the operand that multicast does not cover: a low
    band when that is A, and a tall one when it is B. A tall one of the tallest tiles would not fit.
    """
    if tiling.cluster_m == tiling.cluster_n or (tiling.m > 192 and tiling.cluster_n > 1):
        return "zigzag_n8"
    return "zigzag_n4" if tiling.cluster_m > tiling.cluster_n else "zigzag_n32"
