"""The `ViewOp` for each of ATen's view operators.

Each function here takes the shape of the view, followed by the operator's own arguments.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from epifuse.lowering.values import views
from epifuse.lowering.values.mutation import ViewOp
from epifuse.lowering.values.value import Shape


def _reshape(shape: Shape, x: torch.Tensor, *_: Any) -> ViewOp:
    return ViewOp(
        lambda base: views.reshaped(base, shape), lambda base, new: views.reshaped(new, base.shape)
    )


def _permute(shape: Shape, x: torch.Tensor, dims: Sequence[int]) -> ViewOp:
    inverse = sorted(range(x.dim()), key=lambda dim: dims[dim] % x.dim())
    return ViewOp(
        lambda base: views.permuted(base, dims), lambda _, new: views.permuted(new, inverse)
    )


def _transpose(shape: Shape, x: torch.Tensor, first: int = 0, second: int = -1) -> ViewOp:
    dims = list(range(x.dim()))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(shape, x, dims)


def _slice(
    shape: Shape,
    x: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = sys.maxsize,
    step: int = 1,
) -> ViewOp:
    dim %= x.dim()
    kept = range(x.shape[dim])[start:end:step]
    sliced_shape = (*x.shape[:dim], len(kept), *x.shape[dim + 1 :])
    return ViewOp(
        lambda base: views.reshaped(views.sliced(base, dim, kept), shape),
        lambda base, new: views.overwritten(base, dim, kept, views.reshaped(new, sliced_shape)),
    )


def _select(shape: Shape, x: torch.Tensor, dim: int, index: int) -> ViewOp:
    return _slice(shape, x, dim, index, index + 1 or None)


def _expand(shape: Shape, x: torch.Tensor, *_: Any, implicit: bool = False) -> ViewOp:
    if shape == x.shape:
        return _reshape(shape, x)
    return ViewOp(lambda base: views.expanded(base, shape), write=None)


VIEW_OPS: dict[str, Callable[..., ViewOp]] = dict.fromkeys(
    ("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "alias", "detach"), _reshape
) | {
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "slice": _slice,
    "select": _select,
    "expand": _expand,
}
