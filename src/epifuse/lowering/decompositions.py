"""ATen operators written in simpler ones, and in the few primitives that ATen lacks.

A decomposition takes the `Lowering` and then the operator's arguments. It runs inside the dispatch
mode, so the PyTorch calls that it makes are lowered in turn. Operators that are not listed here use
PyTorch's own decompositions, which bake sizes into the Program and take seconds to import.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from epifuse.errors import invalid, refuse
from epifuse.formats.numerics.dtypes import compute_dtype
from epifuse.lowering.values.value import MAX_PIECES, Value, too_many_pieces

MAX_TOP = 32  # the largest k of a top-k, and the most columns that a row can gather or scatter
Dim = int | Sequence[int] | None


class Primitives(Protocol):
    """The operations that a decomposition needs beyond ATen. `Lowering` implements them."""

    def value(self, tensor: Tensor) -> Value:
        """Return the current Value of a meta tensor."""

    def apply(self, op: str, *operands: Tensor) -> Tensor:
        """Apply an op of the op table, to operands that already have the op's dtypes."""

    def reduce(self, op: str, x: Tensor, dims: Sequence[int], keep: int = 1) -> Tensor:
        """Reduce `x` over `dims`, each of which remains, with size `keep`."""

    def count(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        """Return the number of elements along `dims` of `x`, counting rows at run time."""

    def positions(self, x: Tensor, dim: int) -> Tensor:
        """Return each element's int32 position along `dim`, in a shape that broadcasts to `x`."""

    def uniform(self, like: Tensor) -> Tensor:
        """Return new fp32 random numbers in [0, 1), in the shape of `like`."""

    def look_up(
        self, table: Tensor, shape: Sequence[int], sources: Sequence[int | Tensor]
    ) -> Tensor:
        """Return a tensor of `shape` that is loaded from `table`.

        `sources` has an entry for each dimension of `table`: the dimension of the result that it
        follows, or a tensor of positions that are in range.
        """


Decomposition = Callable[..., Any]
DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposition(*names: str) -> Callable[[Decomposition], Decomposition]:
    """Return a decorator that registers a decomposition for the ATen operators in `names`."""

    def register(function: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


# The op table's "coarse", as a PyTorch operator, so that the dispatch mode can see it. It is the
# identity, and marks a value that is about to be quantized.
torch.library.define("epifuse::coarse", "(Tensor x) -> Tensor")
torch.library.impl("epifuse::coarse", "default", torch.clone)
COARSE = torch.ops.epifuse.coarse.default


def widened(x: Tensor) -> Tensor:
    """Return `x` in a dtype that reductions run in: fp32, int32 or int64."""
    return (
        x
        if x.dtype == torch.int64
        else x.to(torch.float32 if x.is_floating_point() else torch.int32)
    )


def _dims(x: Tensor, dim: Dim) -> list[int]:
    """Return a reduction's `dim` argument as a sorted list of non-negative dimensions."""
    chosen = [dim] if isinstance(dim, int) else dim or range(x.dim())
    x.new_empty(x.shape or (1,)).squeeze(tuple(chosen))  # PyTorch's own check of the dimensions
    return sorted(axis % x.dim() for axis in chosen) if x.dim() else []


def _reduce(lowering: Primitives, op: str, x: Tensor, dim: Dim, keepdim: bool) -> Tensor:
    dims = _dims(x, dim)
    if op in ("amax", "amin") and any(x.shape[axis] == 0 for axis in dims):
        raise IndexError(f"{op} needs at least one element, but the shape is {tuple(x.shape)}")
    result = lowering.reduce(op, widened(x), dims).to(x.dtype)
    return result if keepdim else result.squeeze(dims)


def _accumulation(op: str) -> Decomposition:
    """Return the decomposition of sum, prod or logsumexp, which promote an integer input."""

    def rule(
        lowering: Primitives, x: Tensor, dim: Dim = None, keepdim: bool = False, dtype: Any = None
    ) -> Tensor:
        promoted = torch.float32 if op == "logsumexp" else torch.int64
        x = x.to(dtype or (x.dtype if x.is_floating_point() else promoted))
        return _reduce(lowering, op, x, dim, keepdim)

    return rule


def _extreme(op: str) -> Decomposition:
    return lambda lowering, x, dim=None, keepdim=False: _reduce(lowering, op, x, dim, keepdim)


def _quantifier(op: str) -> Decomposition:
    """Return the decomposition of `any` or `all`, as the reduction `op` over zeros and ones.

    Unlike other reductions, these two take an empty `dim` to mean no dimension.
    """

    def rule(lowering: Primitives, x: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
        dims = [] if isinstance(dim, Sequence) and not dim else _dims(x, dim)
        truth = lowering.reduce(op, x.bool().int(), dims)
        if any(x.shape[axis] == 0 for axis in dims):
            truth = torch.full_like(truth, op == "amin")
        truth = truth.to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)
        return truth if keepdim else truth.squeeze(dims)

    return rule


DECOMPOSITIONS |= {op: _accumulation(op) for op in ("sum", "prod", "logsumexp")}
DECOMPOSITIONS |= {op: _extreme(op) for op in ("amax", "amin")}
DECOMPOSITIONS |= {"any": _quantifier("amax"), "all": _quantifier("amin")}
DECOMPOSITIONS["aminmax"] = lambda lowering, x, dim=None, keepdim=False: tuple(
    _reduce(lowering, op, x, dim, keepdim) for op in ("amin", "amax")
)


@decomposition("mean")
def _mean(
    lowering: Primitives, x: Tensor, dim: Dim = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if not x.is_floating_point():
        raise TypeError(f"mean needs a floating dtype, not {x.dtype}")
    return (
        _reduce(lowering, "sum", x.float(), dim, keepdim) / lowering.count(x, _dims(x, dim))
    ).to(x.dtype)


@decomposition("var_mean")
def _var_mean(
    lowering: Primitives,
    x: Tensor,
    dim: Dim = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    # Subtract the mean first. E[x^2] - E[x]^2 would cancel badly when the mean is large.
    dims = _dims(x, dim)
    centre = x.float().mean(dims, keepdim=True)
    freedom = (lowering.count(x, dims) - (1 if correction is None else correction)).clamp(min=0)
    variance = (x.float() - centre).square().sum(dims, keepdim) / freedom
    return variance.to(x.dtype), (centre if keepdim else centre.squeeze(dims)).to(x.dtype)


@decomposition("std_mean")
def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*args, **kwargs)
    return variance.sqrt(), mean


DECOMPOSITIONS["var"] = lambda *args, **kwargs: _var_mean(*args, **kwargs)[0]
DECOMPOSITIONS["std"] = lambda *args, **kwargs: _std_mean(*args, **kwargs)[0]


@decomposition("linalg_vector_norm")
def _norm(
    lowering: Primitives,
    x: Tensor,
    order: float = 2,
    dim: Dim = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    magnitudes = x.float().abs()
    if math.isinf(order):
        norm = _reduce(lowering, "amax" if order > 0 else "amin", magnitudes, dim, keepdim)
    elif order == 0:
        norm = _reduce(lowering, "sum", (magnitudes != 0).float(), dim, keepdim)
    else:
        norm = _reduce(lowering, "sum", magnitudes**order, dim, keepdim) ** (1 / order)
    return norm.to(dtype or x.dtype)


def _shifted(lowering: Primitives, x: Tensor, dim: int) -> Tensor:
    """Return `x` in fp32, less its maximum along `dim`, so that `exp` cannot overflow."""
    return x.float() - lowering.reduce("amax", x.float(), _dims(x, dim))


@decomposition("_softmax")
def _softmax(lowering: Primitives, x: Tensor, dim: int, to_float: bool) -> Tensor:
    weights = _shifted(lowering, x, dim).exp()
    return (weights * weights.sum(dim, keepdim=True).reciprocal()).to(
        torch.float32 if to_float else x.dtype
    )


@decomposition("_log_softmax")
def _log_softmax(lowering: Primitives, x: Tensor, dim: int, to_float: bool) -> Tensor:
    shifted = _shifted(lowering, x, dim)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(
        torch.float32 if to_float else x.dtype
    )


@decomposition("native_layer_norm")
def _layer_norm(
    lowering: Primitives,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(x.dim() - len(shape), x.dim()))
    for part in (x.shape[dims[0] :], *(t.shape for t in (weight, bias) if t is not None)):
        if list(part) != list(shape):
            raise ValueError(f"layer_norm over {tuple(shape)} was given shape {tuple(part)}")
    variance, mean = torch.var_mean(x.float(), dims, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    y = (x.float() - mean) * scale
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype), mean, scale


@decomposition("native_group_norm")
def _group_norm(
    lowering: Primitives, x: Tensor, weight: Tensor | None, bias: Tensor | None, *scalars: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *_, groups, eps = scalars
    grouped = x.unflatten(1, (groups, -1))
    y, mean, scale = _layer_norm(
        lowering, grouped, grouped.shape[2:], weight=None, bias=None, eps=eps
    )
    y, per_channel = y.flatten(1, 2), (-1, *(1,) * (x.dim() - 2))
    y = y if weight is None else y * weight.view(per_channel)
    return y if bias is None else y + bias.view(per_channel), mean.flatten(1), scale.flatten(1)


def _sort_keys(lowering: Primitives, x: Tensor, dim: int, largest: bool) -> Tensor:
    """Return int64 sort keys, with a value's order in the high half and its position in the low.

    The best element has the largest key. Among equal values, the first is the best.
    """
    if x.dtype == torch.int64:
        raise refuse("it ranks int64 values. Convert them with `.int()` or `.float()`")
    order = lowering.apply("float_order", x.float()) if x.is_floating_point() else x.int()
    return lowering.apply("key", order if largest else ~order, lowering.positions(x, dim))


def _decode_keys(
    lowering: Primitives, keys: Tensor, dtype: torch.dtype, largest: bool
) -> tuple[Tensor, Tensor]:
    """Return the values and the indices that `keys` encode. This inverts `_sort_keys`."""
    order = (keys >> 32).int() if largest else ~(keys >> 32).int()
    values = lowering.apply("ordered_float", order) if dtype.is_floating_point else order
    return values.to(dtype), (~keys.int()).long()


@decomposition("topk")
def _topk(
    lowering: Primitives,
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> tuple[Tensor, Tensor]:
    if not 0 <= k <= x.size(dim):
        raise ValueError(f"k={k} is out of range for a dimension of size {x.size(dim)}")
    if k > MAX_TOP:
        raise refuse(f"it keeps the top {k}, and the limit is {MAX_TOP}")
    keys = _sort_keys(lowering, x, dim, largest)
    top = lowering.reduce("top", keys, _dims(x, dim), k) if k else keys.narrow(dim, 0, 0)
    return _decode_keys(lowering, top, x.dtype, largest)


def _best(
    lowering: Primitives, x: Tensor, dim: int, keepdim: bool, largest: bool
) -> tuple[Tensor, Tensor]:
    """Return the largest or the smallest value along `dim`, and its index."""
    # NaN wins for `min` too, so floats are negated where `topk` would reverse their order.
    negated = x.is_floating_point() and not largest
    keys = _sort_keys(lowering, -x if negated else x, dim, largest or negated)
    values, indices = _decode_keys(lowering, keys.amax(dim, keepdim), x.dtype, largest or negated)
    return -values if negated else values, indices


def _with_indices(largest: bool) -> Decomposition:
    """Return the decomposition of `max` or `min`."""

    def rule(lowering: Primitives, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return x.amax() if largest else x.amin()
        return _best(lowering, x, dim, keepdim, largest)

    return rule


def _index_of(largest: bool) -> Decomposition:
    """Return the decomposition of `argmax` or `argmin`."""

    def rule(
        lowering: Primitives, x: Tensor, dim: int | None = None, keepdim: bool = False
    ) -> Tensor:
        if dim is not None:
            return _best(lowering, x, dim, keepdim, largest)[1]
        # Reduce one dimension at a time, since a key has no room for an index into all the
        # elements.
        best, flat = x, x.new_zeros((), dtype=torch.int64)
        for axis in reversed(range(x.dim())):
            best, position = _best(lowering, best, axis, keepdim=True, largest=largest)
            if axis < x.dim() - 1:
                flat = torch.where(lowering.positions(x, axis) == position, flat, 0).sum(
                    axis, keepdim=True
                )
            flat = flat + position * lowering.count(x, range(axis + 1, x.dim()))
        return flat if keepdim else flat.reshape(())

    return rule


DECOMPOSITIONS |= {"max": _with_indices(largest=True), "min": _with_indices(largest=False)}
DECOMPOSITIONS |= {"argmax": _index_of(largest=True), "argmin": _index_of(largest=False)}


def _check_piece_count(parts: range) -> range:
    """Return `parts`, or refuse if they are more than `MAX_PIECES`."""
    if len(parts) > MAX_PIECES:
        raise too_many_pieces()
    return parts


@decomposition("split")
def _split(lowering: Primitives, x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    total = x.size(dim)
    return [
        x.narrow(dim, start, min(size, total - start))
        for start in _check_piece_count(range(0, total or 1, size or 1))
    ]


@decomposition("split_with_sizes")
def _split_with_sizes(
    lowering: Primitives, x: Tensor, sizes: Sequence[int], dim: int = 0
) -> list[Tensor]:
    if sum(sizes) != x.size(dim):
        raise ValueError(f"the sizes {list(sizes)} do not add up to {x.size(dim)}")
    starts = itertools.accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@decomposition("unbind")
def _unbind(lowering: Primitives, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in _check_piece_count(range(x.size(dim)))]


@decomposition("stack")
def _stack(lowering: Primitives, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


@decomposition("slice_scatter")
def _slice_scatter(lowering: Primitives, x: Tensor, part: Tensor, *where: int | None) -> Tensor:
    result = x.clone()
    torch.ops.aten.slice(result, *where).copy_(part)
    return result


@decomposition("select_scatter")
def _select_scatter(lowering: Primitives, x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    result = x.clone()
    result.select(dim, index).copy_(part)
    return result


@decomposition("slice_backward")
def _slice_backward(
    lowering: Primitives, gradient: Tensor, shape: Sequence[int], *where: int | None
) -> Tensor:
    input_gradient: Tensor = gradient.new_zeros(shape)
    torch.ops.aten.slice(input_gradient, *where).copy_(gradient)
    return input_gradient


@decomposition("select_backward")
def _select_backward(
    lowering: Primitives, gradient: Tensor, shape: Sequence[int], dim: int, index: int
) -> Tensor:
    input_gradient = gradient.new_zeros(shape)
    input_gradient.select(dim, index).copy_(gradient)
    return input_gradient


@decomposition("hardshrink_backward", "softshrink_backward")
def _shrink_backward(lowering: Primitives, gradient: Tensor, x: Tensor, width: float) -> Tensor:
    return gradient.masked_fill(x.abs() <= width, 0)


def scalar_like(x: Tensor, scalar: float) -> Tensor:
    """Return `scalar` as a 0-d fp32 tensor.

    Arithmetic on the tensor happens in the kernel, so the scalar can still be a run-time value.
    """
    return x.new_full((), scalar, dtype=torch.float32)


@decomposition("hardtanh")
def _hardtanh(lowering: Primitives, x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    if x.is_floating_point():
        return x.clamp(low, high)
    if x.dtype == torch.bool or (x.dtype == torch.uint8 and min(low, high) < 0):
        raise invalid(f"hardtanh cannot hold {x.dtype} between {low} and {high}")
    return x.clamp(int(low), int(high))


@decomposition("leaky_relu_backward")
def _leaky_relu_backward(
    lowering: Primitives, gradient: Tensor, x: Tensor, slope: float, is_result: bool
) -> Tensor:
    if is_result and slope < 0:
        raise ValueError("an in-place leaky_relu with a negative slope loses its input's sign")
    return torch.where(x > 0, gradient, gradient * slope)


@decomposition("celu")
def _celu(lowering: Primitives, x: Tensor, alpha: float = 1.0) -> Any:
    if alpha == 0:
        raise invalid("alpha cannot be 0 for CELU")
    return torch.ops.aten.elu(x, alpha, 1, 1 / alpha)


@decomposition("elu_backward")
def _elu_backward(
    lowering: Primitives,
    gradient: Tensor,
    alpha: float,
    scale: float,
    input_scale: float,
    is_result: bool,
    x: Tensor,
) -> Tensor:
    if is_result and alpha < 0:
        raise ValueError("an in-place elu with a negative alpha loses its input's sign")
    wide, terms = x.float(), gradient.float()
    depth = scalar_like(x, alpha) if scale == 1 else scalar_like(x, alpha) * scale
    slopes = wide + depth if is_result else depth * (wide * input_scale).exp()
    return torch.where(wide <= 0, terms * input_scale * slopes, terms * scale).to(gradient.dtype)


@decomposition("logit")
def _logit(lowering: Primitives, x: Tensor, eps: float | None = None) -> Tensor:
    probability = x.float()
    if eps is not None and eps >= 0:
        low = scalar_like(x, eps)
        probability = torch.where(probability < low, low, probability.clamp(max=1 - low))
    return (
        (probability / (1 - probability))
        .log()
        .to(x.dtype if x.is_floating_point() else torch.float32)
    )


@decomposition("logit_backward")
def _logit_backward(
    lowering: Primitives, gradient: Tensor, x: Tensor, eps: float | None = None
) -> Tensor:
    probability, clamps = x.float(), eps is not None and eps >= 0
    low = scalar_like(x, eps if eps is not None and clamps else 0)
    outside = (probability < low) | (probability > 1 - low)
    slopes = gradient / (probability * (1 - probability))
    return slopes.masked_fill(outside, 0 if clamps else math.nan).to(x.dtype)


@decomposition("roll")
def _roll(
    lowering: Primitives, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()
) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, 0).view_as(x)
    for shift, dim in zip(shifts, dims, strict=True):
        moved = shift % max(x.size(dim), 1)
        x = torch.cat(x.split_with_sizes([x.size(dim) - moved, moved], dim)[::-1], dim)
    return x


@decomposition("glu")
def _glu(lowering: Primitives, x: Tensor, dim: int = -1) -> Tensor:
    linear, gate = x.split_with_sizes([x.size(dim) // 2] * 2, dim)
    return linear * gate.sigmoid()


@decomposition("constant_pad_nd")
def _pad(lowering: Primitives, x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in zip(range(x.dim() - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        if before or after:
            x = x.narrow(dim, max(-before, 0), x.size(dim) + min(before, 0) + min(after, 0))
            edges = [
                (*x.shape[:dim], max(size, 0), *x.shape[dim + 1 :]) for size in (before, after)
            ]
            x = torch.cat([x.new_full(edges[0], value), x, x.new_full(edges[1], value)], dim)
    return x.clone()


@decomposition(
    "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"
)
def _interpolate(*_: Any, **__: Any) -> Tensor:
    # PyTorch's decompositions subtract neighbours, and so turn an infinity into NaN.
    raise refuse("it interpolates between elements. Do that before the call, or to its result")


@decomposition("tril")
def _tril(lowering: Primitives, x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(lowering.positions(x, -1) - lowering.positions(x, -2) > diagonal, 0)


@decomposition("triu")
def _triu(lowering: Primitives, x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(lowering.positions(x, -1) - lowering.positions(x, -2) < diagonal, 0)


def _draw(lowering: Primitives, like: Tensor, generator: Any = None) -> Tensor:
    if generator is not None:
        raise refuse("it draws from its own generator. Use PyTorch's default one")
    return lowering.uniform(like)


@decomposition("rand_like")
def _rand_like(
    lowering: Primitives, x: Tensor, dtype: Any = None, generator: Any = None, **_: Any
) -> Tensor:
    drawn, dtype = _draw(lowering, x, generator), dtype or x.dtype
    if compute_dtype(dtype) == dtype:
        return drawn
    return drawn.clamp(max=1 - torch.finfo(dtype).eps / 2).to(dtype)  # rounding must not reach 1


@decomposition("randn_like")
def _randn_like(
    lowering: Primitives, x: Tensor, dtype: Any = None, generator: Any = None, **_: Any
) -> Tensor:
    centred = _draw(lowering, x, generator) * 2 - (1 - 2**-24)
    return (centred.erfinv() * math.sqrt(2)).to(dtype or x.dtype)


@decomposition("bernoulli")
def _bernoulli(lowering: Primitives, x: Tensor, p: Any = None, generator: Any = None) -> Tensor:
    return (_draw(lowering, x, generator) < (x if p is None else p)).to(x.dtype)


@decomposition("native_dropout")
def _dropout(
    lowering: Primitives, x: Tensor, p: float, train: bool | None
) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _draw(lowering, x) < 1 - p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept
