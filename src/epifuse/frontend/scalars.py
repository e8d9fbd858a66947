"""How the recorder treats the Python scalars that an epilogue passes to PyTorch.

Users change scalars on a schedule, so as many as possible should be run-time values, which need no
new kernel. The others are *fixed*: their value is part of the step. Three cases need care:

- An integer may be a dimension or a size, which must be fixed. `VALUES_FROM` lists the parameters
  at which an integer is a value instead.
- PyTorch may compute on a scalar, as dropout takes `1 / (1 - p)`. A rewrite in `REWRITES` does that
  arithmetic on the host, in double precision, and records a function that takes the results.
- PyTorch may test a scalar, to reject it or to take a shortcut. A rewrite fixes the values that the
  test singles out, so that PyTorch sees them when the step is lowered.

Rewrites run on every eager call, so they look only at Python scalars, never at a tensor's shape.
"""

import operator
import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.frontend.proxy import COMPARISONS
from epifuse.frontend.symbolic_sizes import example
from epifuse.lowering.decompositions import scalar_like
from epifuse.lowering.losses import smoothed_cross_entropy
from epifuse.lowering.steps import FixedFloat

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
Rewrite = Callable[[Any, tuple[Any, ...], dict[str, Any]], Call]

_FLOAT_TYPES: Any = (float, torch.SymFloat)
_SCALAR_TYPES: Any = (*_FLOAT_TYPES, int, torch.SymInt)
_SELU_LIMIT = 1.7580993408473766  # minus the lowest value of SELU, which alpha dropout drops to
_CHANNEL_DROPOUTS = (
    *("dropout1d", "dropout2d", "dropout3d"),
    *("feature_dropout", "feature_alpha_dropout"),
)


class FixedInteger(int):
    """An integer that stays part of its step, even at a parameter that `VALUES_FROM` lists."""


def _functions(*names: str) -> list[Any]:
    """Return every PyTorch function and method with these names, and their in-place forms."""
    spellings = [name + suffix for name in names for suffix in ("", "_")]
    owners = torch, Tensor, F, torch.special, torch.linalg
    return [getattr(owner, name) for name in spellings for owner in owners if hasattr(owner, name)]


def _replaces(original: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Return a decorator that gives a function the name of `original`, for errors to quote."""
    return wraps(original, assigned=("__name__",), updated=())


# The functions that rewrites record. They run when a step is lowered.


@_replaces(F.dropout)
def _dropout(x: Tensor, name: str, inplace: bool, keep: float, scale: float) -> Tensor:
    noise = torch.where(_keep_mask(x, name, keep), scalar_like(x, scale), 0)
    dropped = (x * noise).to(x.dtype)
    return x.copy_(dropped) if inplace else dropped


@_replaces(F.alpha_dropout)
def _alpha_dropout(
    x: Tensor, name: str, inplace: bool, keep: float, scale: float, shift: float, floor: float
) -> Tensor:
    """Turn each kept element into `x * scale + shift`, and each dropped element into `floor`."""
    kept = _keep_mask(x, name, keep)
    noise = torch.where(kept, scalar_like(x, scale), 0)
    offset = torch.where(kept, scalar_like(x, shift), floor)
    dropped = (x * noise + offset).to(x.dtype)
    return x.copy_(dropped) if inplace else dropped


@_replaces(F.hardtanh)
def _hardtanh(x: Tensor, low: float, high: float, inplace: bool) -> Tensor:
    """`F.hardtanh` without its check that `low <= high`, which a probe value could fail."""
    hardtanh = torch.ops.aten.hardtanh_ if inplace else torch.ops.aten.hardtanh
    return hardtanh(x, low, high)  # type: ignore[no-any-return]


@_replaces(F.celu)
def _celu(x: Tensor, alpha: float, inverse_alpha: float, inplace: bool) -> Tensor:
    activated: Tensor = torch.ops.aten.elu(x, alpha, 1, inverse_alpha)
    return x.copy_(activated) if inplace else activated


@_replaces(torch.lerp)
def _lerp(start: Tensor, end: Tensor, weight: float) -> Tensor:
    if start.dtype != end.dtype or not start.is_floating_point():
        return torch.lerp(start, end, weight)  # raises PyTorch's own error
    return torch.lerp(start.float(), end.float(), scalar_like(start, weight)).to(start.dtype)


@_replaces(torch.pow)
def _power(x: Tensor, exponent: float) -> Tensor:
    return x.float().pow(scalar_like(x, exponent)).to(torch.result_type(x, 0.5))


def _keep_mask(x: Tensor, name: str, keep: float) -> Tensor:
    """Return the keep mask of the dropout function called `name`. Some draw once per channel."""
    if not x.is_floating_point():
        raise TypeError(f"{name} needs a floating tensor, not {x.dtype}")
    if name not in _CHANNEL_DROPOUTS:
        return torch.empty_like(x, dtype=torch.bool).bernoulli_(keep)
    if x.dim() < 2 or (name == "dropout1d" and x.dim() > 3):
        raise ValueError(f"{name} cannot take a tensor of {x.dim()} dimensions")
    unbatched = x.dim() != {"dropout1d": 3, "dropout3d": 5}.get(name, x.dim())
    channels = x.shape[: 1 if unbatched else 2]
    shape = (*channels, *(1,) * (x.dim() - len(channels)))
    return x.new_empty(shape, dtype=torch.bool).bernoulli_(keep)


# The rewrites. Each takes a call, and returns the call to record. The functions of
# `torch.nn.functional` that are written in Python hand their options to the recorder by keyword,
# however the user passed them.


def _fixed(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Return the same call with all its scalars fixed."""

    def fixed(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(fixed, item))
        if isinstance(item, _FLOAT_TYPES):
            return FixedFloat(float(item))
        return FixedInteger(item) if type(item) is int else item

    return function, tuple(map(fixed, args)), {name: fixed(item) for name, item in kwargs.items()}


def _fixed_if(position: int, name: str, is_special: Callable[[Any], Any]) -> Rewrite:
    """Return a rewrite that fixes a call's scalars if one argument satisfies `is_special`.

    That argument is the one at `position`, or else the keyword `name`.
    """

    def rewrite(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        scalar = args[position] if position < len(args) else kwargs.get(name)
        if isinstance(scalar, _SCALAR_TYPES) and is_special(scalar):
            return _fixed(function, args, kwargs)
        return function, args, kwargs

    return rewrite


def _rewrite_dropout(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Compute dropout's factors on the host. A `p` of 0 or 1 is fixed, as it draws nothing."""
    name = function.__name__
    if "training" in kwargs:
        p, training, inplace = kwargs.get("p"), kwargs["training"], kwargs.get("inplace", False)
    else:  # `torch.dropout(x, p, train)`
        options = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
        p, training, inplace = options.get("p"), options.get("train"), name.endswith("_")
    if not (args and isinstance(p, _FLOAT_TYPES) and 0 < p < 1):
        return _fixed(function, args, kwargs)
    if not training:
        return torch.dropout, (args[0], 0, False), {}
    common, keep = (args[0], name.rstrip("_"), inplace), 1 - p
    if "alpha" not in name:
        return _dropout, (*common, keep, 1 / keep), {}
    scale = ((_SELU_LIMIT**2 * p + 1) * keep) ** -0.5
    shift = _SELU_LIMIT * scale * p
    return _alpha_dropout, (*common, keep, scale, shift, shift - _SELU_LIMIT * scale), {}


def _rewrite_hardtanh(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    low, high = kwargs["min_val"], kwargs["max_val"]
    if not (isinstance(low, _SCALAR_TYPES) and isinstance(high, _SCALAR_TYPES)) or low > high:
        return _fixed(function, args, kwargs)
    return _hardtanh, (args[0], low, high, kwargs["inplace"]), {}


def _rewrite_celu(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    alpha = kwargs["alpha"]
    if not isinstance(alpha, _SCALAR_TYPES) or alpha == 0:
        return _fixed(function, args, kwargs)
    return _celu, (args[0], alpha * 1.0, 1 / alpha, kwargs["inplace"]), {}


def _rewrite_lerp(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    operands = (*args, kwargs["weight"]) if kwargs.keys() == {"weight"} else args
    if len(operands) == 3 and "out" not in kwargs and isinstance(operands[2], _FLOAT_TYPES):
        return _lerp, operands, {}
    return function, args, kwargs


def _rewrite_power(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Make a float exponent a run-time value, unless it is a multiple of 0.5.

    Most of those exponents have far cheaper code than `powf`, so they stay constants.
    """
    has_float_exponent = len(args) == 2 and isinstance(args[1], _FLOAT_TYPES)
    if has_float_exponent and not kwargs and example(args[1]) % 0.5 > 0:
        return _power, args, kwargs
    return function, args, kwargs


def _rewrite_cross_entropy(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    smoothing = kwargs["label_smoothing"]
    is_legacy = kwargs["size_average"] is not None or kwargs["reduce"] is not None
    if is_legacy or not (isinstance(smoothing, _FLOAT_TYPES) and 0 < smoothing < 1):
        return _fixed(function, args, kwargs)
    options = kwargs["weight"], kwargs["ignore_index"], kwargs["reduction"]
    return smoothed_cross_entropy, (*args, *options, 1 - smoothing, smoothing), {}


def _rewrite_l1_loss(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Recover `weight` from the frame of `F.l1_loss`, which omits it from `__torch_function__`."""
    frame: FrameType | None = sys._getframe()
    while frame and kwargs.get("weight") is None:
        if frame.f_code is function.__code__ and frame.f_locals.get("weight") is not None:
            kwargs = kwargs | {"weight": frame.f_locals["weight"]}
        frame = frame.f_back
    return function, args, kwargs


REWRITES: dict[Any, Rewrite] = {
    **dict.fromkeys(_functions("dropout", "alpha_dropout", *_CHANNEL_DROPOUTS), _rewrite_dropout),
    F.hardtanh: _rewrite_hardtanh,
    F.celu: _rewrite_celu,
    F.l1_loss: _rewrite_l1_loss,
    F.cross_entropy: _rewrite_cross_entropy,
    **dict.fromkeys([torch.lerp, Tensor.lerp], _rewrite_lerp),
    **dict.fromkeys([torch.pow, Tensor.pow, operator.pow], _rewrite_power),
    # PyTorch rejects these values, or has another formula for them.
    F.huber_loss: _fixed_if(3, "delta", lambda delta: delta <= 0),
    F.smooth_l1_loss: _fixed_if(5, "beta", lambda beta: beta <= 0),
    F.softshrink: _fixed_if(1, "lambd", lambda width: width < 0),
    **dict.fromkeys(_functions("leaky_relu"), _fixed_if(1, "negative_slope", lambda s: s < 0)),
    **dict.fromkeys(_functions("elu"), _fixed_if(1, "alpha", lambda alpha: alpha < 0)),
    **dict.fromkeys(_functions("logit"), _fixed_if(1, "eps", lambda eps: eps < 0)),
    **dict.fromkeys(_functions("addr", "addmv"), _fixed_if(3, "beta", lambda beta: beta == 0)),
    # Here a float decides a shape or an algorithm, so a shape query must see its real value.
    **dict.fromkeys(_functions("interpolate", "norm", "matrix_norm", "vector_norm"), _fixed),
}

_ARITHMETIC = frozenset(
    [
        getattr(operator, prefix + name)
        for name in ("add", "sub", "mul", "truediv")
        for prefix in ("", "i")
    ]
    + [getattr(operator, name) for name in COMPARISONS]
    + _functions("add", "sub", "mul", "div", "tril", "triu", *COMPARISONS)
)
_TAKE_ONLY_VALUES = (
    *("clamp", "clamp_min", "clamp_max", "clip", "threshold", "where", "masked_fill", "fill"),
    *("subtract", "rsub", "multiply", "divide", "true_divide", "addcmul", "addcdiv", "full_like"),
    *("greater", "greater_equal", "less", "less_equal", "not_equal", "nan_to_num", "copysign"),
    *("leaky_relu", "elu", "softplus", "hardshrink", "softshrink", "huber_loss", "smooth_l1_loss"),
    *("margin_ranking_loss", "hinge_embedding_loss", "gumbel_softmax"),
)
# For each function, the first position from which an integer argument is a value, as a float is.
# Every integer that the function takes by keyword is a value too, except `dim`.
VALUES_FROM: dict[Any, int] = {
    **dict.fromkeys([*_ARITHMETIC, *_functions(*_TAKE_ONLY_VALUES), _hardtanh], 0),
    **dict.fromkeys([operator.setitem, Tensor.new_full], 2),
    **dict.fromkeys([F.pad, *_functions("scatter")], 3),
}


def is_run_time(function: Any, integer: Any) -> bool:
    """Whether an integer that `function` takes as a value can change without a new kernel."""
    if type(integer) is not int:
        return True
    if function in _ARITHMETIC:
        return abs(integer) <= 2**53  # run-time scalars are passed as doubles
    # A constant zero, as in `clamp(min=0)`, lets the backward pass save less. PyTorch must see an
    # integer beyond int32, because it rejects a bound or a fill that the tensor cannot hold.
    return integer != 0 and -(2**31) <= integer < 2**31
