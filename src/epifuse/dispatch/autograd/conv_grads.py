"""The convolutions that give the gradients of a convolution's input and weight."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from epifuse.autodiff.specialize import product_program
from epifuse.dispatch.run.launch_replay import launched
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.ir.graph import ConvParams, Program
from epifuse.ir.passes.conv import lattices, windowed
from epifuse.plan.config import Config


def turned_taps(b: Tensor, groups: int) -> Tensor:
    """(R, S, C / groups, O) as (R, S, O / groups, C). Only groups need a copy."""
    if groups == 1:
        return b.mT
    return b.unflatten(3, (groups, b.shape[3] // groups)).transpose(2, 4).flatten(3)  # type: ignore[no-any-return]


def input_gradient(
    gradient: Tensor,
    taps: Tensor,
    window: ConvParams,
    shape: Sequence[Any],
    dtype: torch.dtype,
    config: Config,
) -> Tensor:
    """Of that (N, H, W, C) shape. `taps` have been turned, and `window` is the forward pass's."""
    launcher = functools.partial(_by_lattices, window, shape, dtype, config)
    total: Tensor = launched(launcher, [gradient, taps], [])[0]
    return total


def _by_lattices(
    window: ConvParams,
    shape: Sequence[Any],
    dtype: torch.dtype,
    config: Config,
    tensors: list[Tensor],
    *_: Any,
) -> list[Tensor]:
    """A Launcher. Unless there is only one lattice, each is computed densely and then copied."""
    (gradient, taps), found = tensors, lattices(window, shape)
    plain = product_program(3, int(shape[-1]), dtype, adds=False)
    parts = (
        run_program(windowed(plain, own.window), [gradient, taps[own.taps]], [], [], config)[0]
        for own in found
    )
    if window.stride == (1, 1):
        return [*parts]
    whole = len(found) == window.stride[0] * window.stride[1]
    total = (gradient.new_empty if whole else gradient.new_zeros)(shape, dtype=dtype)
    for own, part in zip(found, parts, strict=True):
        total[:, own.pixels[0], own.pixels[1]] = part
    return [total]


def weight_gradient(
    a: Tensor, gradient: Tensor, window: ConvParams, config: Config, into: Tensor | None
) -> Tensor:
    """As (R, S, C / groups, O). It is added to `into`, or else it is a channels-last weight."""
    addends = [] if into is None else [into.permute(3, 2, 0, 1)]
    dtype = a.dtype if into is None else into.dtype
    program = _weight_program(window, int(gradient.shape[-1]), dtype, bool(addends))
    (total,) = run_program(program, [a, gradient.flatten(0, 2)], addends, [], config, addends)
    return total.permute(2, 3, 1, 0)


@functools.lru_cache(maxsize=1024)
def _weight_program(window: ConvParams, width: int, dtype: torch.dtype, adds: bool) -> Program:
    """Its result and its addend are (O, C / groups, R, S)."""

    def as_weight(dims: tuple[Any, ...]) -> tuple[Any, ...]:
        return dims and (dims[3], dims[2], dims[0], dims[1])

    plain = product_program(3, width, dtype, adds)
    program = replace(
        plain,
        nodes=tuple(node._replace(axes=as_weight(node.axes)) for node in plain.nodes),
        results=tuple(own._replace(dims=as_weight(own.dims)) for own in plain.results),
        tensors=tuple(map(as_weight, plain.tensors)),
    )
    return windowed(program, window._replace(along_k=True, channels_last=True))
