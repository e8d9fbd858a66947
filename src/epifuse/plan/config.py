"""The caller's say in how a product runs."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

Route = Literal["hopper", "library", "reference"]
Consumers = Literal["pingpong", "cooperative"]
SplitMode = Literal["cluster", "global", "stream"]
Scheduler = Literal["per_tile", "static", "dynamic"]
SchedulerHost = Literal["own_warp", "loader"]
Raster = Literal[
    "along_m",
    "along_n",
    "zigzag_m2",
    "zigzag_m4",
    "zigzag_m8",
    "zigzag_m32",
    "zigzag_n2",
    "zigzag_n4",
    "zigzag_n8",
    "zigzag_n32",
]

_FLAGS = ("batch_invariant", "checked", "fast_accumulate", "swap_operands", "back_to_back")
_CHOICES = {
    "route": Route,
    "consumers": Consumers,
    "split_k_mode": SplitMode,
    "scheduler": Scheduler,
    "scheduler_host": SchedulerHost,
    "raster": Raster,
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Overrides for the planner, which chooses whatever is left as None.

    Attributes:
        route: "hopper", "library" or "reference".
        arch: The GPU to plan for, such as "sm_90", so that `explain` works without one. A call
            that runs checks it against the tensors' device.
        batch_invariant: Make a row's bits independent of the other rows, and of their number.
        checked: How a GPU checks a grouped call's offsets and indices, and the epilogue's indices.
            By default a bad one trips a device-side assertion. With True, a grouped call waits for
            the GPU and raises instead. False skips the checks. The CPU always raises.
        fast_accumulate: Leave all of an fp8 product's sum to the tensor cores, which keep some 14
            bits of it, unless its scales change along K.
        tile: Rows and columns of the output that one CTA computes at a time.
        cluster: CTAs along M and along N that share operand tiles by multicast.
        stages: Operand tiles in flight in shared memory.
        consumers: "cooperative" warpgroups share a tile's rows. "pingpong" ones take alternate
            tiles, which hides the epilogue.
        swap_operands: Compute the transpose, so that a tile may have as few as 16 rows.
        split_k: The slices of K that different CTAs sum for one tile.
        split_k_mode: Where the slices meet: in the shared memory of a "cluster", or in "global"
            memory, for a second kernel. "stream" splits only the last wave, within the kernel.
        scheduler: One CTA "per_tile", or persistent CTAs that take a "static" share of the tiles
            or draw them from a "dynamic" counter.
        scheduler_host: Whether a dynamic scheduler draws on its "own_warp" or on the "loader".
        raster: The order of the tiles: "along_m", "along_n", or a zig-zag such as "zigzag_m4",
            which runs along M in bands that are 2, 4, 8 or 32 tiles wide.
        max_sms: The most SMs that the GEMM kernel occupies, so that other work can run beside it.
        back_to_back: Whether two stages of `ef.chain` run as one kernel, whose intermediate never
            reaches memory. Left out, they do where that is faster.

    Those from `fast_accumulate` on shape the `hopper` route's kernel, and have no effect on the
    other routes.
    """

    route: Route | None = None
    arch: str | None = None
    batch_invariant: bool | None = None
    checked: bool | None = None
    fast_accumulate: bool | None = None
    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None
    stages: int | None = None
    consumers: Consumers | None = None
    swap_operands: bool | None = None
    split_k: int | None = None
    split_k_mode: SplitMode | None = None
    scheduler: Scheduler | None = None
    scheduler_host: SchedulerHost | None = None
    raster: Raster | None = None
    max_sms: int | None = None
    back_to_back: bool | None = None

    def __post_init__(self) -> None:
        for name, kind in _CHOICES.items():
            self._require(name, getattr(self, name) in get_args(kind), f"one of {get_args(kind)}")
        for name in _FLAGS:
            self._require(name, type(getattr(self, name)) is bool, "True or False")
        for name in ("stages", "split_k", "max_sms"):
            self._require(name, _positive(getattr(self, name)), "a positive integer")
        self._require("arch", bool(re.fullmatch(r"sm_\d{2,3}a?", str(self.arch))), "like 'sm_90'")
        for name in ("tile", "cluster"):
            pair = getattr(self, name)
            sound = isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_positive, pair))
            self._require(name, sound, "two positive integers, for M and N")
            if sound:
                object.__setattr__(self, name, tuple(pair))

    def _require(self, name: str, sound: bool, rule: str) -> None:
        if not sound and getattr(self, name) is not None:
            raise ValueError(f"Config {name}={getattr(self, name)!r} must be {rule}.")

    def __repr__(self) -> str:
        chosen = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Config({', '.join(chosen)})"


def _positive(value: object) -> bool:
    return type(value) is int and value > 0
