"""`ef.Stage`, `ef.Grad` and `ef.per_group`, with which a caller describes one fused matmul."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from epifuse.dispatch.args.precision import Precision
from epifuse.formats.numerics.recipes import resolved_block_and_dtype
from epifuse.formats.numerics.scale_blocks import Block, parsed_block
from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.grouping import PerGroup

_GRADIENT_FORMATS = ("e4m3", "e5m2", "mxfp8")
# The format and the scale block of the backward matmuls' operands. The block's columns run along K.
GradQuant = tuple[str, Block]


@dataclass(frozen=True, kw_only=True, eq=False)
class Grad:
    """Options for the backward pass of a fused matmul, passed as `grad=`.

    Args:
        format: "e4m3", "e5m2" or "mxfp8". Both operands of each backward matmul are quantized to
            this format, along the axis that the matmul sums over. None keeps the operands' dtype.
        block: The scale block for `format`, as in `ef.quantize`, with its columns along the summed
            axis. None is one scale for the whole tensor, or the format's own block if it has one.
        b_into: An fp32 tensor of `b`'s shape, to which each backward pass adds `b`'s gradient in
            place. Autograd then gets no gradient for `b`. Several b's take a tuple, which may hold
            None.
        recompute: Whether to save no intermediate values, and compute the matmul again in the
            backward pass.

    Example:
        >>> y = ef.matmul(x, weight.T, F.gelu, grad=ef.Grad(recompute=True))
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
                f"Grad block={self.block!r} needs a `format` to quantize to. Add format='e4m3'."
            )
        if self.format is not None:
            if self.format not in _GRADIENT_FORMATS:
                raise ValueError(
                    f"Grad format={self.format!r} must be one of {', '.join(_GRADIENT_FORMATS)}. "
                    "Leave it out to keep the backward matmuls in the operands' dtype."
                )
            resolved_block_and_dtype(self.format, parsed_block(self.block), scale_dtype=None)


def backward_options(grad: Grad | None) -> tuple[bool, GradQuant | None]:
    """Whether the backward pass recomputes the matmul, and how it quantizes its operands."""
    if grad is None:
        return False, None
    return grad.recompute, None if grad.format is None else (grad.format, parsed_block(grad.block))


class Inverted(NamedTuple):
    """An index tensor whose values may repeat, together with its inverse.

    Row r of `inverse` lists the positions at which `index` holds r, padded with -1. As a `gather`,
    this spares the backward pass a sort. As a `scatter`, it sums the rows that have the same
    target.
    """

    index: torch.Tensor  # type: ignore[assignment]
    inverse: torch.Tensor


class Stage:
    """One matmul of `ef.chain`, with its epilogue.

    The arguments are those that follow `a` in `ef.matmul`. With `offsets`, the stage is a grouped
    matmul, as in `ef.grouped_matmul`.

    Args:
        b: Shape (K, N) or (..., K, N), or (G, K, N) with `offsets`. A tuple of b's gives the
            epilogue one accumulator for each.
        f: The epilogue, a function of the fp32 accumulators and `args`. Unless the stage is the
            last, its first result is the next stage's `a`.
        *args: The epilogue's other arguments.
        offsets: Each group's end row, as G int32 or int64 values on the operands' device.
        gather: Row i of the matmul reads `a[gather[i]]`, or zeros for -1. Needs `offsets`.
        scatter: Row i of each result goes to row `scatter[i]`, or nowhere for -1. Needs `offsets`.
        out_rows: The number of rows in a scattered result. The default is the length of `scatter`.
        grad: Options for the backward pass.

    Example:
        >>> y = ef.chain(x, ef.Stage(w1.T, torch.relu), ef.Stage(w2.T, torch.add, bias))
    """

    conv_params: ConvParams | None = None
    precision: Precision | None = None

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
    """The Stage that an `ef.ConvStage` becomes. Without `conv_params`, it is a plain Stage."""

    def __init__(self, conv_params: ConvParams | None, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.conv_params = conv_params


class Fp8Stage(Stage):
    """A Stage of a layer with `precision="fp8"`, whose three matmuls take quantized copies.

    Every stage of its chain must be one too, and have no `grad`. The chain's `a` is one matrix,
    which only the first stage may gather. If a grouped chain needs gradients, every offset must be
    a multiple of 128.
    """

    precision = "fp8"


def buffers_of(grad: Grad | None, count: int) -> Sequence[Any]:
    """For each of `count` b's, the `b_into` buffer that accumulates its gradient, or None."""
    b_into = grad.b_into if grad is not None else None
    if b_into is None:
        return [None] * count
    buffers = b_into if isinstance(b_into, (tuple, list)) else [b_into]
    if len(buffers) != count:
        raise ValueError(
            f"`b_into` has {len(buffers)} tensors, but there are {count} b's. Give one for each, "
            "with None for those that take an ordinary gradient."
        )
    return buffers


def per_group(tensor: torch.Tensor) -> PerGroup:
    """Mark an argument of a grouped matmul's epilogue as having one entry for each group.

    Args:
        tensor: Shape (G, ...). For the rows of group g, the epilogue sees `tensor[g]`.

    Returns:
        A marker to pass among the epilogue's arguments, in place of `tensor`.

    Examples:
        >>> ef.grouped_matmul(x, w.mT, offsets, torch.clamp_max, ef.per_group(limits))
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"ef.per_group takes a (G, ...) tensor, not a {type(tensor).__name__}. Pass a value "
            "that all the groups share as it is."
        )
    return PerGroup(tensor)
