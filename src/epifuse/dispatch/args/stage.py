"""`ef.Stage`, `ef.Grad` and `ef.per_group`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from epifuse.formats.numerics.recipes import settled
from epifuse.formats.numerics.scale_blocks import Block, parsed_block
from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.grouping import PerGroup

_GRADIENT_FORMATS = ("e4m3", "e5m2", "mxfp8")
Narrowing = tuple[str, Block]  # a format, and a block whose columns are those that are summed over


@dataclass(frozen=True, kw_only=True, eq=False)
class Grad:
    """How a product's backward pass runs.

    Attributes:
        format: "e4m3", "e5m2" or "mxfp8", to which both operands of each backward product are
            quantised, along the axis that it sums over.
        block: As in `ef.quantize`, with the columns along that axis. None is the whole tensor.
        b_into: An fp32 tensor of `b`'s shape, to which each backward pass adds `b`'s gradient in
            place. Autograd then gets none for `b`. Several b's take a tuple, which may hold None.
        recompute: Save nothing of the product, and compute it again in the backward pass.
    """

    format: str | None = None
    block: int | tuple[int, int] | None = None
    b_into: torch.Tensor | Sequence[torch.Tensor | None] | None = None
    recompute: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.recompute, bool):
            raise TypeError(f"Grad recompute={self.recompute!r} must be True or False.")
        if self.format is None and self.block is not None:
            raise ValueError(
                f"Grad block={self.block!r} needs a `format` to quantise to. Add format='e4m3'."
            )
        if self.format is not None:
            if self.format not in _GRADIENT_FORMATS:
                raise ValueError(
                    f"Grad format={self.format!r} must be one of {', '.join(_GRADIENT_FORMATS)}. "
                    "Leave it out to keep the backward products in the operands' dtype."
                )
            settled(self.format, parsed_block(self.block), None)


def backward_options(grad: Grad | None) -> tuple[bool, Narrowing | None]:
    """Whether it recomputes, and how it quantises."""
    if grad is None:
        return False, None
    return grad.recompute, None if grad.format is None else (grad.format, parsed_block(grad.block))


class Inverted(NamedTuple):
    """An index that may repeat, and for each row that it names, the rows that do so, or -1.

    As a `gather`, it spares the backward pass a sort. As a `scatter`, it sums the rows that meet.
    """

    index: torch.Tensor  # type: ignore[assignment]
    inverse: torch.Tensor


class Stage:
    """One product of `ef.chain`. Its arguments are those that follow `a` in `ef.matmul`.

    With `offsets`, they are those of `ef.grouped_matmul`.
    """

    window: ConvParams | None = None

    def __init__(
        self,
        b: torch.Tensor | Sequence[torch.Tensor],
        f: Callable[..., Any] | None = None,
        *args: Any,
        offsets: torch.Tensor | None = None,
        gather: torch.Tensor | Inverted | None = None,
        scatter: torch.Tensor | Inverted | None = None,
        out_rows: int | None = None,
        grad: Grad | None = None,
    ) -> None:
        self.b, self.f, self.args, self.grad = b, f, args, grad
        self.offsets, self.gather, self.scatter, self.out_rows = offsets, gather, scatter, out_rows


class StageWithConv(Stage):
    """What an `ef.ConvStage` becomes. With no `window`, it is a plain Stage."""

    def __init__(self, window: ConvParams | None, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.window = window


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


def per_group(tensor: torch.Tensor) -> PerGroup:
    """Mark a (G, ...) argument of a grouped product. The epilogue gets each row's own `tensor[g]`.

    Examples:
        >>> ef.grouped_matmul(x, w.mT, offsets, torch.clamp_max, ef.per_group(limits))
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"ef.per_group takes a (G, ...) tensor, not a {type(tensor).__name__}. Pass a value "
            "that all the groups share as it is."
        )
    return PerGroup(tensor)
