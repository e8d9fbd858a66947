"""Everything that decides a Hopper kernel's text, and the resources that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from epifuse.plan.addressing import ceil_div, round_up
from epifuse.plan.epilogue import EpilogueSpec
from epifuse.plan.problem import Varies

SHARED_LIMIT_BYTES = 227 * 1024
TILE_K = 64
PANEL = 64  # an MN-major operand is loaded in panels of this many rows or columns
SLAB_ROWS = 64  # of one wgmma
BLOCK_ROWS = 16  # a warp's share of a slab
LINE_BYTES = 128  # the widest swizzle
BARRIER_BYTES = 8
WARPGROUP_THREADS = 128
WARPGROUP_WARPS = 4

# By the number of consumers: the most that each may have once the loader has shrunk to 24.
_CONSUMER_REGISTERS = {1: 255, 2: 240, 3: 160}


class Tiling(NamedTuple):
    m: int
    n: int
    pingpong: bool
    cluster_m: int = 1
    cluster_n: int = 1

    @property
    def consumers(self) -> int:
        if self.pingpong or self.m == 256:
            return 2
        return self.m // SLAB_ROWS

    @property
    def consumer_rows(self) -> int:
        return self.m if self.pingpong else self.m // self.consumers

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
        return self.consumer_rows * self.n // WARPGROUP_THREADS

    def flaw(self) -> str | None:
        """Why no kernel has this tiling, if none does."""
        heights = (64, 128) if self.pingpong else (64, 128, 192, 256)
        if self.m not in heights:
            return (
                f"a {'pingpong' if self.pingpong else 'cooperative'} tile has one of {heights} rows"
            )
        if self.n % 16 or self.n > 256:
            return "a tile's width is a multiple of 16, up to 256"
        if self.consumers == 3 and self.n > 192:
            return (
                "ptxas must fit one wgmma in the 128 registers that 192 rows start with, "
                "so use at most 192 columns"
            )
        if self.cluster not in (1, 2, 4):
            return "a cluster has 1, 2 or 4 CTAs"
        if self.n % (8 * self.cluster_m):
            return f"each of the {self.cluster_m} CTAs that share B loads a multiple of 8 columns"
        if self.accumulator_registers > self.register_limit - 32:
            return (
                f"the accumulator takes {self.accumulator_registers} of a thread's "
                f"{self.register_limit} registers. Use a smaller tile"
            )
        return None


class Operand(NamedTuple):
    k_major: bool
    batch_mask: int

    def tile_bytes(self, extent: int) -> int:
        return (extent if self.k_major else round_up(extent, PANEL)) * LINE_BYTES


@dataclass(frozen=True)
class Product:
    """What a problem asks of a kernel, whatever the sizes and the tiling."""

    dtype: torch.dtype
    a: Operand
    b: Operand
    batch_axes: int
    epilogue: EpilogueSpec


class Staging(NamedTuple):
    block_cols: int
    load_slots: int  # blocks of each full-size argument that a warp has in flight
    store_slots: int


class SharedLayout(NamedTuple):
    """Byte offsets. The stages come first."""

    sources: tuple[int, ...]
    sinks: tuple[int, ...]
    vectors: tuple[int, ...]
    ring_barriers: int
    turn_barriers: int
    load_barriers: int
    total_bytes: int


@dataclass(frozen=True)
class GemmSpec:
    product: Product
    tiling: Tiling
    stages: int
    staging: Staging

    @property
    def stage_bytes(self) -> int:
        return self.product.a.tile_bytes(self.tiling.m) + self.product.b.tile_bytes(self.tiling.n)

    @property
    def blocks(self) -> int:
        """How many a warp has in each tile."""
        return self.tiling.consumer_rows // SLAB_ROWS * self.tiling.n // self.staging.block_cols

    @cached_property
    def shared(self) -> SharedLayout:
        epilogue, tiling, staging = self.product.epilogue, self.tiling, self.staging
        warps = tiling.consumers * WARPGROUP_WARPS
        elements = warps * BLOCK_ROWS * staging.block_cols
        end = self.stages * self.stage_bytes

        def take(size_bytes: int) -> int:
            nonlocal end
            end += size_bytes
            return end - size_bytes

        def vector_bytes(node: int) -> int:
            length = tiling.consumer_rows if epilogue.variation[node] is Varies.BY_ROW else tiling.n
            return (
                tiling.consumers
                * round_up(length, WARPGROUP_THREADS)
                * epilogue.element_bytes(node)
            )

        return SharedLayout(
            tuple(take(staging.load_slots * elements * size) for size in epilogue.source_bytes),
            tuple(take(staging.store_slots * elements * size) for size in epilogue.sink_bytes),
            tuple(take(vector_bytes(node)) for node in epilogue.shared_vectors),
            take(2 * self.stages * BARRIER_BYTES),
            take(2 * BARRIER_BYTES),
            take(warps * staging.load_slots * BARRIER_BYTES),
            end,
        )

    @property
    def fits(self) -> bool:
        return self.shared.total_bytes <= SHARED_LIMIT_BYTES

    @property
    def registers(self) -> int:
        """An estimate of what a consumer needs. The build tests hold it against ptxas."""
        epilogue, values = self.product.epilogue, self.staging.block_cols // 2
        columns = sum(
            epilogue.variation[node] is Varies.BY_COLUMN for node in epilogue.shared_vectors
        )
        held = (
            len(epilogue.inputs_that_vary(Varies.NEVER))
            + len(epilogue.inputs_that_vary(Varies.BY_ROW))
            + len(epilogue.inputs_that_vary(Varies.BY_COLUMN))
            * ceil_div(self.tiling.n, WARPGROUP_THREADS)
        )
        # Bytes are not packed until they are stored, so they take more room than their size.
        tensors = (*epilogue.source_bytes, *epilogue.sink_bytes[1:])
        block_bytes = sum(2 if size == 2 else max(size, 4) for size in tensors) + 2 * columns
        working = values * block_bytes // 4 + (0 if epilogue.unrolled else 2 * values + 24)
        addressing = 18 + 2 * self.product.batch_axes + 12 * any(epilogue.direct_stores)
        return self.tiling.accumulator_registers + addressing + held + working
