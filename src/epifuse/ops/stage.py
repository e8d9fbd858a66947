"""`ef.Stage` and `ef.Grad`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True, eq=False)
class Grad:
    """How a product's backward pass runs.

    Attributes:
        b_into: An fp32 tensor of `b`'s shape, to which each backward pass adds `b`'s gradient in
            place. Autograd then gets none for `b`. Several b's take a tuple, which may hold None.
        recompute: Save nothing of the product, and compute it again in the backward pass.
    """

    b_into: torch.Tensor | Sequence[torch.Tensor | None] | None = None
    recompute: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.recompute, bool):
            raise TypeError(f"Grad recompute={self.recompute!r} must be True or False.")


class Stage:
    """One product of `ef.chain`. Its arguments are those that follow `a` in `ef.matmul`."""

    def __init__(
        self,
        b: torch.Tensor | Sequence[torch.Tensor],
        f: Callable[..., Any] | None = None,
        *args: Any,
        grad: Grad | None = None,
    ) -> None:
        self.b, self.f, self.args, self.grad = b, f, args, grad


def buffers_of(grad: Grad | None, count: int) -> Sequence[Any]:
    """What each of so many b's adds its gradient to, or None."""
    given = grad.b_into if grad is not None else None
    if given is None:
        return [None] * count
    buffers = given if isinstance(given, (tuple, list)) else [given]
    if len(buffers) != count:
        raise ValueError(
            f"`b_into` has {len(buffers)} tensors, but there are {count} b's. Give one for each, "
            "with None for those that take an ordinary gradient."
        )
    return buffers
