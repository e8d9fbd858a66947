"""`ef.ConvStage`, and how it becomes a stage with pixels for rows and channels for columns."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import SymInt, Tensor

from epifuse.dispatch.args import checks
from epifuse.dispatch.args.stage import Grad, Stage, StageWithConv
from epifuse.formats.qtensor import QTensor
from epifuse.ir.graph import ConvParams, Pair
from epifuse.ir.passes.conv import result_pixels

Sizes = int | Sequence[int]
Padding = Sizes | str

_WHOLE = (int, np.integer, SymInt)
_TO_PIXELS, _TO_IMAGE = (0, 2, 3, 1), (0, 3, 1, 2)
_TO_TAPS, _TO_WEIGHT = (2, 3, 1, 0), (3, 2, 0, 1)


class ConvStage:
    """One convolution of `ef.chain`. Its arguments are those that follow `x` in `ef.conv2d`."""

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


def as_products(x: Any, stages: Sequence[Any]) -> tuple[Any, Sequence[Stage]]:
    """A chain's A and its stages. Those of plain products stay as they are."""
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
    channels_last, made = _is_channels_last(x), []
    for position, own in enumerate(stages, 1):
        if isinstance(own.f, Tensor):  # where `F.conv2d` has its bias
            raise TypeError(
                "The epilogue is a Tensor, and must be a function. To add a bias, write "
                "ef.conv2d(x, weight, torch.add, bias[:, None, None])."
            )
        checks.check_options(own.f, own.args, own.grad, None)
        _check_rank("`weight`", own.weight, "(O, C / groups, R, S)")
        channels_last = channels_last or _is_channels_last(own.weight)
        epilogue = _permuting(own.f, _TO_IMAGE, feeds=position < len(stages))
        sliding = own.stride, own.padding, own.dilation, own.groups
        window = _window(own.weight.shape[2:], *sliding, channels_last, along_k=False)
        taps = own.weight.permute(_TO_TAPS)
        made.append(StageWithConv(window, taps, epilogue, *own.args, grad=_by_taps(own)))
    return x.permute(_TO_PIXELS), made


def as_product(
    x: Tensor, weight: Tensor, epilogue: Any, args: tuple[Any, ...], *options: Any
) -> tuple[Tensor, Stage]:
    own = ConvStage(weight, epilogue, *args)
    own.stride, own.padding, own.dilation, own.groups, own.grad = options
    a, (stage,) = as_products(x, [own])
    return a, stage


def as_weight_gradient(
    x: Tensor, grad_output: Tensor, size: Sizes, epilogue: Any, args: tuple[Any, ...], *sliding: Any
) -> tuple[Tensor, Stage]:
    checks.check_options(epilogue, args, None, None)
    _check_rank("`x`", x, "(N, C, H, W)")
    _check_rank("`grad_output`", grad_output, "(N, O, H, W)")
    stride, padding, dilation, groups = sliding
    channels_last = _is_channels_last(x) or _is_channels_last(grad_output)
    window = _window(size, stride, padding, dilation, groups, channels_last, along_k=True)
    a, gradient = x.permute(_TO_PIXELS), grad_output.permute(_TO_PIXELS)
    images, height, width = result_pixels(window, a.shape)
    if gradient.shape[:-1] != (images, height, width):
        raise ValueError(
            f"`grad_output` has shape {tuple(grad_output.shape)}, but this convolution of "
            f"{tuple(x.shape)} gives ({images}, O, {height}, {width}). Pass its own options."
        )
    return a, StageWithConv(
        window, gradient.flatten(0, 2), _permuting(epilogue, _TO_WEIGHT, False), *args
    )


def _permuting(f: Callable[..., Any] | None, order: tuple[int, ...], feeds: bool) -> Any:
    def epilogue(acc: Tensor, *args: Any) -> Any:
        outcome = acc.permute(order) if f is None else f(acc.permute(order), *args)
        if not feeds:
            return outcome
        first, *others = outcome if isinstance(outcome, (tuple, list)) else [outcome]
        return (_fed(first), *others) if others else _fed(first)

    return epilogue


def _fed(result: Any) -> Tensor:
    if not isinstance(result, Tensor) or isinstance(result, QTensor) or result.dim() != 4:
        raise ValueError(
            "The first result of an ef.ConvStage is the next one's input, so it must be a plain "
            "(N, C, H, W) tensor. Return any other after it."
        )
    return result.permute(_TO_PIXELS)


def _by_taps(stage: ConvStage) -> Grad | None:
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
    if type(tensor) not in checks.PLAIN_TYPES or tensor.is_sparse:
        checks.check_tensor(name, tensor)
    if tensor.dim() != 4:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, and must be {shape}. Add a missing axis with "
            "`unsqueeze`."
        )


def _is_channels_last(tensor: Tensor) -> bool:
    """Unlike `is_contiguous`, this holds for a slice too, and not where sizes of 1 blur the two."""
    _, channel, row, pixel = tensor.stride()
    # Under `torch.compile`, only a branch makes a plain bool of symbols.
    return True if 0 < channel < row or 0 < channel < pixel else False  # noqa: SIM210


def _window(
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    channels_last: bool,
    along_k: bool,
) -> ConvParams:
    size, stride = _pair("the kernel's size", size, 1), _pair("`stride`", stride, 1)
    dilation = _pair("`dilation`", dilation, 1)
    if not isinstance(padding, str):
        before = after = _pair("`padding`", padding, 0)
    elif padding == "valid" or (padding == "same" and stride == (1, 1)):
        down, across = ((size[i] - 1) * dilation[i] * (padding == "same") for i in range(2))
        before, after = (down // 2, across // 2), ((down + 1) // 2, (across + 1) // 2)
    else:
        raise ValueError(
            f"`padding` is {padding!r} and `stride` {stride}. It may be 'valid', or with a stride "
            "of 1, 'same'. Or give it in pixels."
        )
    if not isinstance(groups, _WHOLE) or groups < 1:
        raise ValueError(f"`groups` is {groups!r}, and must be an int, 1 or more.")
    return ConvParams(
        size, stride, dilation, before, after, operator.index(groups), channels_last, along_k
    )


def _pair(name: str, given: Any, least: int) -> Pair:
    each = given if isinstance(given, (tuple, list)) else (given,)
    if len(each) in (1, 2) and isinstance(each[0], _WHOLE) and isinstance(each[-1], _WHOLE):
        down, across = operator.index(each[0]), operator.index(each[-1])
        if down >= least and across >= least:
            return down, across
    raise ValueError(f"{name} is {given!r}, and must be one or two ints, each {least} or more.")
