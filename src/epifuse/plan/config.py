"""The caller's say in how a product runs."""

import re
from dataclasses import dataclass
from typing import Literal

Route = Literal["hopper", "library", "reference"]
Consumers = Literal["pingpong", "cooperative"]

_CHOICES = {"route": ("hopper", "library", "reference"), "consumers": ("pingpong", "cooperative")}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Overrides for the planner, which chooses whatever is left as None.

    Attributes:
        route: "hopper", "library" or "reference".
        arch: The GPU to plan for, such as "sm_90", so that `explain` works without one. A call
            that runs checks it against the tensors' device.
        tile: Rows and columns of the output that one CTA computes at a time.
        cluster: CTAs along M and along N that share operand tiles by multicast.
        stages: Operand tiles in flight in shared memory.
        consumers: "cooperative" warpgroups share a tile's rows. "pingpong" ones take alternate
            tiles, which hides the epilogue.

    The last four shape the `hopper` route's kernel, and have no effect on the other routes.
    """

    route: Route | None = None
    arch: str | None = None
    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None
    stages: int | None = None
    consumers: Consumers | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise ValueError(f"Config {name}={getattr(self, name)!r} must be one of {choices}.")
        if self.arch is not None and not re.fullmatch(r"sm_\d{2,3}a?", str(self.arch)):
            raise ValueError(f"Config arch={self.arch!r} must look like 'sm_90'.")
        for name in ("tile", "cluster"):
            pair = getattr(self, name)
            if pair is None:
                continue
            if (
                not isinstance(pair, tuple | list)
                or len(pair) != 2
                or not all(map(_positive, pair))
            ):
                raise ValueError(
                    f"Config {name}={pair!r} must be two positive integers, for M and N."
                )
            object.__setattr__(self, name, tuple(pair))
        if self.stages is not None and not _positive(self.stages):
            raise ValueError(f"Config stages={self.stages!r} must be a positive integer.")

    def __repr__(self) -> str:
        chosen = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Config({', '.join(chosen)})"


def _positive(value: object) -> bool:
    return type(value) is int and value > 0
