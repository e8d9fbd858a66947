"""The convolutions that give the gradients of a convolution's input (dgrad) and weight (wgrad)."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from epifuse.autodiff.specialize import matmul_program
from epifuse.dispatch.run.launch_replay import launched
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.ir.graph import ConvParams, Program
from epifuse.ir.passes.conv import stride_phases, with_conv_params
from epifuse.plan.config import Config


def transposed_taps(b: Tensor, groups: int) -> Tensor:
    """Transpose (R, S, C / groups, O) to (R, S, O / groups, C). Only groups need a copy."""
    if groups == 1:
        return b.mT
    return b.unflatten(3, (groups, b.shape[3] // groups)).transpose(2, 4).flatten(3)  # type: ignore[no-any-return]


def input_gradient(
    gradient: Tensor,
    taps: Tensor,
    conv_params: ConvParams,
    shape: Sequence[Any],
    dtype: torch.dtype,
    config: Config,
) -> Tensor:
    """The gradient of an input whose `shape` is (N, H, W, C).

    `taps` comes from `transposed_taps`, and `conv_params` is that of the forward pass.
    """
    launcher = functools.partial(_by_stride_phases, conv_params, shape, dtype, config)
    total: Tensor = launched(launcher, [gradient, taps], [])[0]
    return total


def _by_stride_phases(
    conv_params: ConvParams,
    shape: Sequence[Any],
    dtype: torch.dtype,
    config: Config,
    tensors: list[Tensor],
    *_: Any,
) -> list[Tensor]:
    """The Launcher of `input_gradient`.

    With a stride, the input's pixels fall into phases, each of which is reached by its own subset
    of the taps. Each phase is computed as a dense convolution, and then copied to its pixels.
    """
    (gradient, taps), phases = tensors, stride_phases(conv_params, shape)
    plain = matmul_program(3, int(shape[-1]), dtype, adds=False)
    parts = (
        run_program(
            with_conv_params(plain, phase.conv_params), [gradient, taps[phase.taps]], [], [], config
        )[0]
        for phase in phases
    )
    if conv_params.stride == (1, 1):
        return [*parts]
    covers_all_pixels = len(phases) == conv_params.stride[0] * conv_params.stride[1]
    total = (gradient.new_empty if covers_all_pixels else gradient.new_zeros)(shape, dtype=dtype)
    for phase, part in zip(phases, parts, strict=True):
        total[:, phase.pixels[0], phase.pixels[1]] = part
    return [total]


def weight_gradient(
    a: Tensor, gradient: Tensor, conv_params: ConvParams, config: Config, into: Tensor | None
) -> Tensor:
    """The weight's gradient, viewed as (R, S, C / groups, O).

    It is added to `into` if that is given. Otherwise it has the layout of a channels-last weight.
    """
    addends = [] if into is None else [into.permute(3, 2, 0, 1)]
    dtype = a.dtype if into is None else into.dtype
    program = _weight_program(conv_params, int(gradient.shape[-1]), dtype, bool(addends))
    (total,) = run_program(program, [a, gradient.flatten(0, 2)], addends, [], config, addends)
    return total.permute(2, 3, 1, 0)


@functools.lru_cache(maxsize=1024)
def _weight_program(conv_params: ConvParams, width: int, dtype: torch.dtype, adds: bool) -> Program:
    """The wgrad Program. Its result, and with `adds` its addend, are (O, C / groups, R, S)."""

    def as_weight(dims: tuple[Any, ...]) -> tuple[Any, ...]:
        return dims and (dims[3], dims[2], dims[0], dims[1])

    plain = matmul_program(3, width, dtype, adds)
    program = replace(
        plain,
        nodes=tuple(node._replace(axes=as_weight(node.axes)) for node in plain.nodes),
        results=tuple(result._replace(dims=as_weight(result.dims)) for result in plain.results),
        tensors=tuple(map(as_weight, plain.tensors)),
    )
    return with_conv_params(program, conv_params._replace(along_k=True, channels_last=True))
