"""Operators that take positions from a tensor's values.

A tensor in memory is simply read there. The product is in registers, which have no run-time index,
so each position is compared with every column.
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


def _checked(trace: Primitives, index: Tensor, size: int, wraps: bool = False) -> Tensor:
    """The positions in int32, with -1 for any that is out of range."""
    if index.dtype not in (torch.int64, torch.int32):
        raise refuse(
            f"it indexes with {index.dtype}, and needs int64 or int32. For a mask, use "
            "`torch.where` or `masked_fill`"
        )
    index = torch.where(index < 0, index + size, index) if wraps else index
    return trace.apply("in_range", index.long(), index.new_full((), size, dtype=torch.int64))


def _unless_missing(found: Tensor, index: Tensor) -> Tensor:
    return found.masked_fill(index < 0, math.nan if found.is_floating_point() else 0)


def _read(trace: Primitives, table: Tensor, shape: Sequence[int], sources: Sequence[Any]) -> Tensor:
    safe = [source.clamp(min=0) if isinstance(source, Tensor) else source for source in sources]
    found = trace.look_up(table, shape, safe)
    for source in sources:
        if isinstance(source, Tensor):
            found = _unless_missing(found, source)
    return found


def _matches(trace: Primitives, x: Tensor, dim: int, index: Tensor) -> Iterator[Tensor]:
    """For each position that a row has in `index`, a mask of the element of `x` that it names."""
    if is_axis(trace.value(x).roles[dim]):
        raise refuse("it picks rows of the product, and only columns can be picked")
    if index.size(dim) > MAX_TOP:
        raise refuse(
            f"it picks {index.size(dim)} columns of each row by value, and the limit is {MAX_TOP}"
        )
    return (trace.positions(x, dim) == index.narrow(dim, i, 1) for i in range(index.size(dim)))


def _cropped(x: Tensor, dim: int | None, index: Tensor) -> Tensor:
    """`gather` and `scatter` let the index be the smaller along the other dimensions."""
    if index.dim() != x.dim():
        raise ValueError(f"an index of shape {tuple(index.shape)} needs {x.dim()} dimensions")
    for other, size in enumerate(index.shape):
        if other != dim and size != x.size(other):
            x = x.narrow(other, 0, size)
    return x


@decomposition("gather")
def _gather(
    trace: Primitives, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False
) -> Tensor:
    index, dim = _checked(trace, index, x.size(dim)), dim % x.dim()
    x = _cropped(x, dim, index)
    if not trace.value(x).from_product:
        return _read(trace, x, index.shape, [index if d == dim else d for d in range(x.dim())])
    wide = widened(x)
    found = [
        torch.where(match, wide, identity("amax", wide.dtype)).amax(dim, True)
        for match in _matches(trace, x, dim, index)
    ]
    return _unless_missing(torch.cat([x.narrow(dim, 0, 0), *found], dim).to(x.dtype), index)


def _scatter(join: Callable[[Tensor, Any], Any]) -> Callable[..., Tensor]:
    def rule(
        trace: Primitives, x: Tensor, dim: int, index: Tensor, source: Any, **options: Any
    ) -> Tensor:
        index, dim = _checked(trace, index, x.size(dim)), dim % x.dim()
        if options or _cropped(x, dim, index).shape != x.shape:
            raise refuse("it needs an index for every row, and takes no `reduce`")
        source = _cropped(source, None, index) if isinstance(source, Tensor) else source
        result = x.clone()
        for i, match in enumerate(_matches(trace, x, dim, index)):
            one = source.narrow(dim, i, 1) if isinstance(source, Tensor) else x.new_full((), source)
            result = torch.where(match, join(result, one), result).to(x.dtype)
        return result

    return rule


decomposition("scatter")(_scatter(lambda old, new: new))
decomposition("scatter_add")(_scatter(torch.add))


@decomposition("index")
def _index(
    trace: Primitives, x: Tensor, indices: Sequence[Tensor | None], wraps: bool = True
) -> Tensor:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    if last - first >= len(given) or last >= x.dim():
        raise refuse("its index tensors must stand side by side, one for each dimension")
    together = torch.broadcast_tensors(*given.values())[0].shape
    after = x.dim() - last - 1
    shape = (*x.shape[:first], *together, *x.shape[last + 1 :])

    # `x[arange(M), positions]` picks within each row.
    if len(given) == 2 and trace.value(given[first]).counts_up and together == x.shape[first:last]:
        within = torch.where(given[last] < 0, given[last] + x.size(last), given[last])
        within = within.expand(together).reshape(*together, *(1,) * (after + 1))
        return x.gather(last, within.expand(*x.shape[:last], 1, *x.shape[last + 1 :])).squeeze(last)

    checked = {dim: _checked(trace, index, x.size(dim), wraps) for dim, index in given.items()}
    if not trace.value(x).from_product:
        aligned = (index.reshape(index.shape + (1,) * after) for index in checked.values())
        return _read(
            trace, x, shape, [*range(first), *aligned, *range(len(shape) - after, len(shape))]
        )
    if len(given) > 1:
        raise refuse(
            "it indexes the product along several dimensions, as pooling does. Use `gather` along "
            "one, or do that to the result"
        )
    flat = checked[first].reshape(-1, *(1,) * after)
    return x.gather(first, flat.expand(*x.shape[:first], -1, *x.shape[last + 1 :])).reshape(shape)


@decomposition("index_put")
def _index_put(
    trace: Primitives, x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False
) -> Tensor:
    (mask, *others) = indices
    if others or accumulate or mask.dtype != torch.bool or mask.shape != x.shape or value.dim():
        raise refuse("it assigns to indexed elements. Use `torch.where` or `scatter`")
    return torch.where(mask, value.to(x.dtype), x)


@decomposition("index_select")
def _index_select(trace: Primitives, x: Tensor, dim: int, index: Tensor) -> Any:
    return _index(trace, x, [*[None] * (dim % x.dim()), index.reshape(-1)], wraps=False)


@decomposition("embedding")
def _embedding(trace: Primitives, table: Tensor, index: Tensor, *_: Any) -> Any:
    return _index(trace, table, [index], wraps=False)


@decomposition("nll_loss_forward")
def _nll_loss(
    trace: Primitives,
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
        weights = weights * _index(trace, weight, [target.unsqueeze(-1)], wraps=False).squeeze(-1)
    losses = torch.where(counted, -x.gather(-1, target.unsqueeze(-1)).squeeze(-1) * weights, 0)
    total = torch.where(counted.expand_as(losses), weights, torch.zeros_like(losses)).sum()
    return (losses, losses.sum() / total, losses.sum())[reduction], total
