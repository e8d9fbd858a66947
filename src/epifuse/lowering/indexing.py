"""Decompositions of the operators that index by a tensor's values, such as gather and scatter.

A tensor argument lies in memory, and is simply loaded at the computed position. The accumulator
lies in registers, which cannot be indexed at run time, so each position is compared with every
column instead. A kernel cannot raise, so an index that is out of range reads NaN, or 0 for
integers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.errors import refuse
from epifuse.ir.graph import is_axis
from epifuse.ir.op_table import identity
from epifuse.lowering.decompositions import MAX_TOP, Primitives, decomposition, widened


def _checked(lowering: Primitives, index: Tensor, size: int, wraps: bool = False) -> Tensor:
    """Return `index` in int32, with -1 for a position that is out of range.

    With `wraps`, a negative position counts from the end.
    """
    if index.dtype not in (torch.int64, torch.int32):
        raise refuse(
            f"it indexes with {index.dtype}, and needs int64 or int32. For a mask, use "
            "`torch.where` or `masked_fill`"
        )
    index = torch.where(index < 0, index + size, index) if wraps else index
    return lowering.apply("in_range", index.long(), index.new_full((), size, dtype=torch.int64))


def _unless_missing(values: Tensor, index: Tensor) -> Tensor:
    """Return `values`, with NaN or 0 wherever `index` was out of range."""
    return values.masked_fill(index < 0, math.nan if values.is_floating_point() else 0)


def _read(
    lowering: Primitives, table: Tensor, shape: Sequence[int], sources: Sequence[Any]
) -> Tensor:
    """Load from a `table` in memory, as `Primitives.look_up` does, but allow indices of -1."""
    safe = [source.clamp(min=0) if isinstance(source, Tensor) else source for source in sources]
    values = lowering.look_up(table, shape, safe)
    for source in sources:
        if isinstance(source, Tensor):
            values = _unless_missing(values, source)
    return values


def _matches(lowering: Primitives, x: Tensor, dim: int, index: Tensor) -> Iterator[Tensor]:
    """For each slice of `index` along `dim`, yield a mask of the elements of `x` that it names."""
    if is_axis(lowering.value(x).roles[dim]):
        raise refuse("it picks rows of the matmul, and only columns can be picked")
    if index.size(dim) > MAX_TOP:
        raise refuse(
            f"it picks {index.size(dim)} columns of each row by value, and the limit is {MAX_TOP}"
        )
    return (lowering.positions(x, dim) == index.narrow(dim, i, 1) for i in range(index.size(dim)))


def _cropped(x: Tensor, dim: int | None, index: Tensor) -> Tensor:
    """Crop `x` to the shape of `index`, except along `dim`, as `gather` and `scatter` do."""
    if index.dim() != x.dim():
        raise ValueError(f"an index of shape {tuple(index.shape)} needs {x.dim()} dimensions")
    for other, size in enumerate(index.shape):
        if other != dim and size != x.size(other):
            x = x.narrow(other, 0, size)
    return x


@decomposition("gather")
def _gather(
    lowering: Primitives, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False
) -> Tensor:
    index, dim = _checked(lowering, index, x.size(dim)), dim % x.dim()
    x = _cropped(x, dim, index)
    if not lowering.value(x).from_accumulator:
        return _read(lowering, x, index.shape, [index if d == dim else d for d in range(x.dim())])
    wide = widened(x)
    picked = [
        torch.where(match, wide, identity("amax", wide.dtype)).amax(dim, keepdim=True)
        for match in _matches(lowering, x, dim, index)
    ]
    return _unless_missing(torch.cat([x.narrow(dim, 0, 0), *picked], dim).to(x.dtype), index)


def _scatter(combine: Callable[[Tensor, Any], Any]) -> Callable[..., Tensor]:
    """Return the decomposition of a scatter that writes `combine(old, new)`."""

    def rule(
        lowering: Primitives, x: Tensor, dim: int, index: Tensor, source: Any, **options: Any
    ) -> Tensor:
        index, dim = _checked(lowering, index, x.size(dim)), dim % x.dim()
        if options or _cropped(x, dim, index).shape != x.shape:
            raise refuse("it needs an index for every row, and takes no `reduce`")
        source = _cropped(source, dim=None, index=index) if isinstance(source, Tensor) else source
        result = x.clone()
        for i, match in enumerate(_matches(lowering, x, dim, index)):
            update = (
                source.narrow(dim, i, 1) if isinstance(source, Tensor) else x.new_full((), source)
            )
            result = torch.where(match, combine(result, update), result).to(x.dtype)
        return result

    return rule


decomposition("scatter")(_scatter(lambda old, new: new))
decomposition("scatter_add")(_scatter(torch.add))


@decomposition("index")
def _index(
    lowering: Primitives, x: Tensor, indices: Sequence[Tensor | None], wraps: bool = True
) -> Tensor:
    by_dim = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(by_dim), max(by_dim)
    if last - first >= len(by_dim) or last >= x.dim():
        raise refuse("its index tensors must stand side by side, one for each dimension")
    index_shape = torch.broadcast_tensors(*by_dim.values())[0].shape
    after = x.dim() - last - 1
    shape = (*x.shape[:first], *index_shape, *x.shape[last + 1 :])

    # `x[arange(M), positions]` picks within each row.
    if (
        len(by_dim) == 2
        and lowering.value(by_dim[first]).counts_up
        and index_shape == x.shape[first:last]
    ):
        within = torch.where(by_dim[last] < 0, by_dim[last] + x.size(last), by_dim[last])
        within = within.expand(index_shape).reshape(*index_shape, *(1,) * (after + 1))
        return x.gather(last, within.expand(*x.shape[:last], 1, *x.shape[last + 1 :])).squeeze(last)

    checked = {dim: _checked(lowering, index, x.size(dim), wraps) for dim, index in by_dim.items()}
    if not lowering.value(x).from_accumulator:
        aligned = (index.reshape(index.shape + (1,) * after) for index in checked.values())
        return _read(
            lowering, x, shape, [*range(first), *aligned, *range(len(shape) - after, len(shape))]
        )
    if len(by_dim) > 1:
        raise refuse(
            "it indexes the matmul along several dimensions, as pooling does. Use `gather` along "
            "one, or do that to the result"
        )
    flat = checked[first].reshape(-1, *(1,) * after)
    return x.gather(first, flat.expand(*x.shape[:first], -1, *x.shape[last + 1 :])).reshape(shape)


@decomposition("index_put")
def _index_put(
    lowering: Primitives, x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False
) -> Tensor:
    (mask, *others) = indices
    if others or accumulate or mask.dtype != torch.bool or mask.shape != x.shape or value.dim():
        raise refuse("it assigns to indexed elements. Use `torch.where` or `scatter`")
    return torch.where(mask, value.to(x.dtype), x)


@decomposition("index_select")
def _index_select(lowering: Primitives, x: Tensor, dim: int, index: Tensor) -> Any:
    return _index(lowering, x, [*[None] * (dim % x.dim()), index.reshape(-1)], wraps=False)


@decomposition("embedding")
def _embedding(lowering: Primitives, table: Tensor, index: Tensor, *_: Any) -> Any:
    return _index(lowering, table, [index], wraps=False)


@decomposition("nll_loss_forward")
def _nll_loss(
    lowering: Primitives,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
) -> tuple[Tensor, Tensor]:
    counted = target != ignored
    target = target.masked_fill(~counted, 0)
    weights = counted.to(x.dtype)
    if weight is not None:
        weights = weights * _index(lowering, weight, [target.unsqueeze(-1)], wraps=False).squeeze(
            -1
        )
    losses = torch.where(counted, -x.gather(-1, target.unsqueeze(-1)).squeeze(-1) * weights, 0)
    total = torch.where(counted.expand_as(losses), weights, torch.zeros_like(losses)).sum()
    return (losses, losses.sum() / total, losses.sum())[reduction], total
