"""`ef.ConvStage`, and its conversion to the stage of an implicit GEMM.

That matmul has a row for each output pixel and a column for each output channel. Its operands are
permuted views: A is the input as (N, H, W, C), and B is the weight as (R, S, C / groups, O). A
*tap* is one of the filter's R x S positions.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import SymInt, Tensor

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.stage import Grad, Stage, StageWithConv
from epifuse.formats.qtensor import QTensor
from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.ir.graph import ConvParams, Pair
from epifuse.ir.passes.conv import result_pixels

Sizes = int | Sequence[int]
Padding = Sizes | str

_INTEGER_TYPES = (int, np.integer, SymInt)
_TO_PIXELS, _TO_IMAGE = (0, 2, 3, 1), (0, 3, 1, 2)
_TO_TAPS, _TO_WEIGHT = (2, 3, 1, 0), (3, 2, 0, 1)


class ConvStage:
    """One convolution of `ef.chain`, with its epilogue.

    The arguments are those that follow `x` in `ef.conv2d`.

    Args:
        weight: Shape (O, C / groups, R, S).
        f: The epilogue, a function of the fp32 (N, O, H, W) accumulator and `args`. Unless the
            stage is the last, its first result is the next stage's input, and must be a plain 4-D
            tensor.
        *args: The epilogue's other arguments. A per-channel tensor has shape (O, 1, 1).
        stride: The step between output pixels, as in `F.conv2d`.
        padding: The zeros on each side in pixels, or "valid" or "same", as in `F.conv2d`.
        dilation: The spacing of the filter's elements, as in `F.conv2d`.
        groups: The number of channel groups, as in `F.conv2d`.
        grad: Options for the backward pass. Its `format` must be None.

    Example:
        >>> y = ef.chain(x, ef.ConvStage(w1, torch.relu, padding=1), ef.ConvStage(w2))
    """

    def __init__(
        self,
        weight: Tensor,
        f: Callable[..., Any] | None = None,
        *args: Any,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        grad: Grad | None = None,
    ) -> None:
        self.weight, self.f, self.args, self.grad = weight, f, args, grad
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups


def as_matmul_stages(x: Any, stages: Sequence[Any]) -> tuple[Any, Sequence[Stage]]:
    """Convert a chain of ConvStages to an A and Stages. A chain of matmuls is returned as it is."""
    convolves = [isinstance(stage, ConvStage) for stage in stages]
    if True not in convolves:
        return x, stages
    if False in convolves:
        raise TypeError(
            f"Stage {convolves.index(False)} is not an ef.ConvStage, but stage "
            f"{convolves.index(True)} is, and they must all be of one kind. For a linear layer "
            "over channels, use ef.ConvStage(weight[:, :, None, None])."
        )
    _check_rank("`x`", x, "(N, C, H, W)")
    channels_last, converted = _is_channels_last(x), []
    for position, stage in enumerate(stages, 1):
        if isinstance(stage.f, Tensor):  # where `F.conv2d` has its bias
            raise TypeError(
                "The epilogue is a Tensor, and must be a function. To add a bias, write "
                "ef.conv2d(x, weight, torch.add, bias[:, None, None])."
            )
        checks.check_options(stage.f, stage.args, stage.grad, config=None)
        _check_rank("`weight`", stage.weight, "(O, C / groups, R, S)")
        channels_last = channels_last or _is_channels_last(stage.weight)
        epilogue = _permuting(stage.f, _TO_IMAGE, has_next_stage=position < len(stages))
        sliding = stage.stride, stage.padding, stage.dilation, stage.groups
        conv_params = _conv_params(stage.weight.shape[2:], *sliding, channels_last, along_k=False)
        taps = stage.weight.permute(_TO_TAPS)
        converted.append(
            StageWithConv(conv_params, taps, epilogue, *stage.args, grad=_grad_by_taps(stage))
        )
    return x.permute(_TO_PIXELS), converted


def as_matmul(
    x: Tensor, weight: Tensor, epilogue: Any, args: tuple[Any, ...], *options: Any
) -> tuple[Tensor, Stage]:
    """The A and the Stage of `ef.conv2d`. `options` are stride, padding, dilation, groups, grad."""
    conv = ConvStage(weight, epilogue, *args)
    conv.stride, conv.padding, conv.dilation, conv.groups, conv.grad = options
    a, (stage,) = as_matmul_stages(x, [conv])
    return a, stage


def as_weight_gradient(
    x: Tensor, grad_output: Tensor, size: Sizes, epilogue: Any, args: tuple[Any, ...], *sliding: Any
) -> tuple[Tensor, Stage]:
    """The A and the Stage of `ef.conv2d_weight_grad`, whose matmul sums over the pixels."""
    checks.check_options(epilogue, args, grad=None, config=None)
    _check_rank("`x`", x, "(N, C, H, W)")
    _check_rank("`grad_output`", grad_output, "(N, O, H, W)")
    stride, padding, dilation, groups = sliding
    channels_last = _is_channels_last(x) or _is_channels_last(grad_output)
    conv_params = _conv_params(size, stride, padding, dilation, groups, channels_last, along_k=True)
    a, gradient = x.permute(_TO_PIXELS), grad_output.permute(_TO_PIXELS)
    images, height, width = result_pixels(conv_params, a.shape)
    if gradient.shape[:-1] != (images, height, width):
        raise ValueError(
            f"`grad_output` has shape {tuple(grad_output.shape)}, but this convolution of "
            f"{tuple(x.shape)} gives ({images}, O, {height}, {width}). Pass its own options."
        )
    return a, StageWithConv(
        conv_params,
        gradient.flatten(0, 2),
        _permuting(epilogue, _TO_WEIGHT, has_next_stage=False),
        *args,
    )


def _permuting(f: Callable[..., Any] | None, order: tuple[int, ...], has_next_stage: bool) -> Any:
    """Wrap the epilogue `f` so that it sees the accumulator with its axes in PyTorch's `order`."""

    def epilogue(acc: Tensor, *args: Any) -> Any:
        outcome = acc.permute(order) if f is None else f(acc.permute(order), *args)
        if not has_next_stage:
            return outcome
        first, *others = outcome if isinstance(outcome, (tuple, list)) else [outcome]
        return (_as_next_input(first), *others) if others else _as_next_input(first)

    return epilogue


def _as_next_input(result: Any) -> Tensor:
    """View a stage's (N, C, H, W) result as the next stage's A."""
    if not isinstance(result, Tensor) or isinstance(result, QTensor) or result.dim() != 4:
        raise ValueError(
            "The first result of an ef.ConvStage is the next one's input, so it must be a plain "
            "(N, C, H, W) tensor. Return any other after it."
        )
    return result.permute(_TO_PIXELS)


def _grad_by_taps(stage: ConvStage) -> Grad | None:
    """The stage's `ef.Grad`, with `b_into` permuted as the weight is."""
    grad = stage.grad
    if grad is not None and grad.format is not None:
        raise NotImplementedError(
            "A convolution's backward pass runs in the operands' dtype. Leave `format` out of its "
            "ef.Grad."
        )
    if grad is None or grad.b_into is None:
        return grad
    if not isinstance(grad.b_into, Tensor) or grad.b_into.shape != stage.weight.shape:
        raise ValueError(
            f"`b_into` must be one tensor of the weight's shape, {tuple(stage.weight.shape)}."
        )
    return dataclasses.replace(grad, b_into=grad.b_into.permute(_TO_TAPS))


def _check_rank(name: str, tensor: Any, shape: str) -> None:
    if type(tensor) not in PLAIN_TYPES or tensor.is_sparse:
        checks.check_tensor(name, tensor)
    if tensor.dim() != 4:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, and must be {shape}. Add a missing axis with "
            "`unsqueeze`."
        )


def _is_channels_last(tensor: Tensor) -> bool:
    """Whether the channels are the innermost axis of a 4-D tensor.

    Unlike `is_contiguous`, this is true of a slice too, and false where sizes of 1 make the two
    memory formats ambiguous.
    """
    _, channel, row, pixel = tensor.stride()
    # Under `torch.compile`, only a branch makes a plain bool of symbols.
    return True if 0 < channel < row or 0 < channel < pixel else False  # noqa: SIM210


def _conv_params(
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    channels_last: bool,
    along_k: bool,
) -> ConvParams:
    """Check the options of a convolution, and normalize them as `F.conv2d` does."""
    size, stride = _int_pair("the kernel's size", size, 1), _int_pair("`stride`", stride, 1)
    dilation = _int_pair("`dilation`", dilation, 1)
    if not isinstance(padding, str):
        before = after = _int_pair("`padding`", padding, 0)
    elif padding == "valid" or (padding == "same" and stride == (1, 1)):
        down, across = ((size[i] - 1) * dilation[i] if padding == "same" else 0 for i in range(2))
        before, after = (down // 2, across // 2), ((down + 1) // 2, (across + 1) // 2)
    else:
        raise ValueError(
            f"`padding` is {padding!r} and `stride` {stride}. It may be 'valid', or with a stride "
            "of 1, 'same'. Or give it in pixels."
        )
    if not isinstance(groups, _INTEGER_TYPES) or groups < 1:
        raise ValueError(f"`groups` is {groups!r}, and must be an int, 1 or more.")
    return ConvParams(
        size, stride, dilation, before, after, operator.index(groups), channels_last, along_k
    )


def _int_pair(name: str, option: Any, least: int) -> Pair:
    """Parse an option that is one int, or one each for the height and the width."""
    values = option if isinstance(option, (tuple, list)) else (option,)
    if (
        len(values) in (1, 2)
        and isinstance(values[0], _INTEGER_TYPES)
        and isinstance(values[-1], _INTEGER_TYPES)
    ):
        down, across = operator.index(values[0]), operator.index(values[-1])
        if down >= least and across >= least:
            return down, across
    raise ValueError(f"{name} is {option!r}, and must be one or two ints, each {least} or more.")
