"""A CTA's tile, its warpgroups and its cluster."""

from typing import NamedTuple

import torch

from epifuse.arch import HOPPER, WARP_THREADS
from epifuse.plan.problem.addressing import Access, Order
from epifuse.plan.problem.layout import ceil_div, round_up

# An MN-major operand is loaded in panels of this many 16-bit rows or columns.
PANEL = HOPPER.max_swizzle_bytes // 2
MMA_TILE_ROWS = HOPPER.wgmma_m  # of one wgmma
PATCH_ROWS = 32  # that a swapped tile transposes at a time
LINE_BYTES = HOPPER.max_swizzle_bytes
SWIZZLE_REPEAT_BYTES = HOPPER.swizzle_rows * LINE_BYTES
MAX_TILE_N = HOPPER.wgmma_max_n
WARPGROUP_THREADS = HOPPER.warpgroup_threads
WARPGROUP_WARPS = WARPGROUP_THREADS // WARP_THREADS
BLOCK_ROWS = MMA_TILE_ROWS // WARPGROUP_WARPS  # a warp's share of a slab
MAX_CLUSTER = HOPPER.max_cluster_ctas
CLUSTER_SIZES = tuple(2**power for power in range(MAX_CLUSTER.bit_length()))

_CONSUMER_REGISTERS = {consumers: HOPPER.consumer_registers(consumers) for consumers in (1, 2, 3)}


def is_k_major(operand: Access) -> bool:
    return operand.order is Order.ROW_MAJOR


def step_elements(dtype: torch.dtype) -> int:
    """How far one stage reaches along K."""
    return LINE_BYTES // dtype.itemsize


def tile_bytes(k_major: bool, extent: int) -> int:
    """Of one stage of `extent` rows of A, or columns of B."""
    return (extent if k_major else round_up(extent, PANEL)) * LINE_BYTES


class Tiling(NamedTuple):
    m: int
    n: int
    pingpong: bool
    cluster_m: int = 1
    cluster_n: int = 1
    swapped: bool = False  # B's columns fill wgmma's slabs, and A's rows are its free width
    by_columns: bool = False  # its two consumers share out those slabs, until the epilogue

    @property
    def consumers(self) -> int:
        if self.m <= MMA_TILE_ROWS and not self.pingpong:
            return 1
        return 3 if self.m == 192 and not (self.pingpong or self.swapped) else 2

    @property
    def consumers_per_tile(self) -> int:
        return 1 if self.pingpong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.m // self.consumers_per_tile

    @property
    def mma_tiles(self) -> int:
        """Of a consumer's rows, as the epilogue sees them."""
        return ceil_div(self.consumer_rows, MMA_TILE_ROWS)

    @property
    def wgmma_shape(self) -> tuple[int, int]:
        """A consumer's slabs in the main loop, and the width of each."""
        if self.by_columns:
            return self.n // MMA_TILE_ROWS // self.consumers, self.m
        if self.swapped:
            return ceil_div(self.n, MMA_TILE_ROWS), self.consumer_rows
        return self.mma_tiles, self.n

    @property
    def team(self) -> tuple[int, int]:
        return self.cluster_m, self.cluster_n

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP_THREADS

    @property
    def register_limit(self) -> int:
        return _CONSUMER_REGISTERS[self.consumers]

    @property
    def accumulator_registers(self) -> int:
        return self.mma_tiles * MMA_TILE_ROWS * self.n // WARPGROUP_THREADS

    def sharing_columns(self) -> "Tiling":
        """If it can, so that no column is decoded twice, and each wgmma covers all the rows."""
        can = self.swapped and self.consumers_per_tile == 2 and self.n % (2 * MMA_TILE_ROWS) == 0
        return self._replace(by_columns=can)

    def has_room_for(self, accumulators: int) -> bool:
        return accumulators * self.accumulator_registers <= self.register_limit - 32

    def flaw(self) -> str | None:
        """Why no kernel has this tiling, if none does."""
        heights = (64, 128, 192) if self.pingpong else (64, 128, 192, 256)
        if self.m > heights[-1] or not (self.swapped or self.m in heights):
            return (
                f"a {'pingpong' if self.pingpong else 'cooperative'} tile has one of {heights} "
                "rows, or with swapped operands a height between those"
            )
        if self.m % (step := BLOCK_ROWS * self.consumers_per_tile):
            return f"this tile's height must be a multiple of {step}, or 16 rows for each consumer"
        if self.n % 16 or self.n > MAX_TILE_N:
            return f"a tile's width is a multiple of 16, up to {MAX_TILE_N}"
        if self.consumers == 3 and self.n > 192:
            return (
                "ptxas must fit one wgmma in the 128 registers that 192 rows start with, "
                "so use at most 192 columns"
            )
        if self.cluster not in CLUSTER_SIZES:
            return "a cluster has 1, 2, 4 or 8 CTAs"
        if self.n % (8 * self.cluster_m):
            return f"each of the {self.cluster_m} CTAs that share B loads a multiple of 8 columns"
        if self.m % (8 * self.cluster_n):
            return f"each of the {self.cluster_n} CTAs that share A loads a multiple of 8 rows"
        if not self.has_room_for(1):
            return (
                f"the accumulator takes {self.accumulator_registers} of a thread's "
                f"{self.register_limit} registers. Use a smaller tile"
            )
        return None
