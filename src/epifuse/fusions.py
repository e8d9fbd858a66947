"""Ready epilogues: the catalogue of CUTLASS and TensorRT-LLM, written in the public language.

Pass tensors and numbers through the call, and bind the keyword options with `functools.partial`:

    epilogue = partial(ef.fusions.linear_combination, activation=ef.fusions.gelu)
    d = ef.matmul(a, b, epilogue, alpha, beta, c, bias)

Broadcasting makes each scale and bias a scalar, per row `(M, 1)`, per column `(N,)` or per batch.
docs/fusions.md maps each upstream name to its call.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.api.quantize import quantize_with
from epifuse.casts import pack_bits, unpack_bits
from epifuse.formats.numerics.dtypes import FP8
from epifuse.formats.numerics.recipes import E8M0, check_format, recipe_of
from epifuse.formats.qtensor import QTensor

__all__ = [
    "activation_gradient",
    "bias_elementwise",
    "block_scaled_linear_combination",
    "clamp",
    "d_gelu",
    "d_relu",
    "d_relu_bits",
    "d_relu_z",
    "elementwise_filter",
    "geglu",
    "gelu",
    "gelu_taylor",
    "hard_swish",
    "identity",
    "leaky_relu",
    "linear_combination",
    "relu",
    "relu2",
    "residual_after_activation",
    "scaled",
    "scaled_linear_combination",
    "sigmoid",
    "silu",
    "snake",
    "swiglu",
    "tanh",
    "threshold_relu",
    "topk_softmax",
]

Scale = Tensor | float
Activation = Callable[[Tensor], Tensor]

_LARGEST = torch.finfo(torch.float32).max


def identity(x: Tensor) -> Tensor:
    return x


def scaled(x: Tensor, scale: Scale = 1.0, *, activation: Activation = identity) -> Tensor:
    return scale * activation(x)


def relu(x: Tensor, threshold: Scale = 0.0) -> Tensor:
    return x.clamp(min=threshold)


def relu2(x: Tensor) -> Tensor:
    return x.relu().square()


def clamp(x: Tensor, low: Scale = -_LARGEST, high: Scale = _LARGEST) -> Tensor:
    return relu(x, low).clamp(max=high)


def leaky_relu(x: Tensor, slope: Scale = 0.0) -> Tensor:
    return torch.where(x > 0, x, slope * x)


def threshold_relu(x: Tensor, threshold: Scale = 0.0, high: Scale = _LARGEST) -> Tensor:
    return torch.where(x <= threshold, 0.0, x).clamp(max=high)


tanh, sigmoid, silu, hard_swish, gelu = torch.tanh, torch.sigmoid, F.silu, F.hardswish, F.gelu


def gelu_taylor(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def elementwise_filter(x: Tensor, value: Scale = -0.0, replacement: Scale = 0.0) -> Tensor:
    return torch.where(x == value, replacement, x)


def snake(x: Tensor, frequency: Scale) -> Tensor:
    return x + (frequency * x).sin().square() * (1 / _widened(frequency, x))


def swiglu(
    linear: Tensor, gate: Tensor, alpha: Scale = 1.0, beta: Scale = 0.0, limit: Scale = math.inf
) -> Tensor:
    """`(linear + beta) * gate * sigmoid(alpha * gate)`, with both clamped to `limit` first."""
    return _gated(linear, gate, alpha, beta, limit, F.silu)


def geglu(
    linear: Tensor, gate: Tensor, alpha: Scale = 1.0, beta: Scale = 0.0, limit: Scale = math.inf
) -> Tensor:
    """As `swiglu`, with the normal distribution function in place of the sigmoid."""
    return _gated(linear, gate, alpha, beta, limit, F.gelu)


def _gated(
    linear: Tensor, gate: Tensor, alpha: Scale, beta: Scale, limit: Scale, activation: Activation
) -> Tensor:
    if not _is_number(limit, math.inf):
        linear, gate = clamp(linear, -limit, limit), gate.clamp(max=limit)
    if _is_number(alpha, 1):
        return (linear + beta) * activation(gate)
    weight = (
        (alpha * gate).sigmoid()
        if activation is F.silu
        else (1 + (alpha * gate / math.sqrt(2)).erf()) / 2
    )
    return (linear + beta) * gate * weight


def d_gelu(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient through `gelu_taylor`."""
    slope = torch.ops.aten.gelu_backward
    return slope(gradient, _widened(x, gradient), approximate="tanh")  # type: ignore[no-any-return]


def d_relu(gradient: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask != 0, gradient, 0.0)


def d_relu_bits(gradient: Tensor, packed_mask: Tensor) -> Tensor:
    return torch.where(unpack_bits(packed_mask, gradient.shape[-1]), gradient, 0.0)


def d_relu_z(gradient: Tensor, x: Tensor) -> Tensor:
    """Unlike PyTorch's, it passes the gradient where `x` is 0."""
    return torch.where(x < 0, 0.0, gradient)


def _is_number(value: Scale, number: float) -> bool:
    return not isinstance(value, Tensor) and value == number


def _widened(value: Scale, traced: Tensor) -> Tensor:
    """In fp32 and part of the kernel, even if it was captured rather than passed."""
    return traced.new_ones(1) * value


def _plus_source(z: Tensor, beta: Scale, c: Tensor | None, scale: Scale = 1.0) -> Tensor:
    """A scalar beta of 0 ignores `c`, NaN included. A number does not even read it."""
    if _is_number(beta, 0):
        return z
    if c is None:
        raise ValueError("beta is not the number 0, so the epilogue needs `c`.")
    weight = _widened(beta, z)
    weight = weight if _is_number(scale, 1) else weight * scale
    if isinstance(beta, Tensor) and all(size == 1 for size in beta.shape[-2:]):
        return torch.where(weight == 0, z, z + weight * c)
    return z + weight * c


def _biased(z: Tensor, bias: Tensor | None) -> Tensor:
    return z if bias is None else z + bias


def _auxiliary(z: Tensor, d: Tensor, aux: torch.dtype | Literal["mask"]) -> Tensor:
    return pack_bits((d == z) | z.isnan()) if aux == "mask" else z.to(aux)


def linear_combination(
    acc: Tensor,
    alpha: Scale = 1.0,
    beta: Scale = 0.0,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: Activation = identity,
    aux: torch.dtype | Literal["mask"] | None = None,
) -> Any:
    """`D = activation(Z)`, where `Z = alpha * acc + bias + beta * c`.

    With `aux`, it returns `(D, Aux)`. That is `Z` in the given dtype or, for "mask", one packed bit
    that says where the activation let `Z` through.
    """
    z = _plus_source(_biased(alpha * acc, bias), beta, c)
    d = activation(z)
    return d if aux is None else (d, _auxiliary(z, d, aux))


def block_scaled_linear_combination(
    acc: Tensor,
    alpha: Scale = 1.0,
    beta: Scale = 0.0,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    norm_constant: Scale = 1.0,
    *,
    format: str,
    block: int | None = None,
    axis: int = -1,
    scale_dtype: torch.dtype | None = None,
    swizzle: bool = False,
    activation: Activation = identity,
) -> QTensor:
    """`activation(alpha * acc + bias + beta * c)`, quantised in blocks along `axis`.

    A scale is `amax * norm_constant` over the format's largest value. In e8m0 it rounds up, and
    in e4m3 to nearest. Unlike those of `ef.quantize`, it has no floor. Unless `format` implies
    others, a block has 32 elements and a scale is e8m0.
    """
    d = linear_combination(acc, alpha, beta, c, bias, activation=activation)
    check_format(format)
    recipe = recipe_of(format)
    if recipe.block is None:
        block, scale_dtype = 32 if block is None else block, scale_dtype or E8M0
    ratio = _widened(norm_constant, d) * (1 / recipe.encoding.largest)
    inverse = None if _is_number(norm_constant, 1) else _widened(norm_constant, d).reciprocal()
    return quantize_with(d, format, block, axis, ratio, scale_dtype, None, inverse, swizzle, True)


def residual_after_activation(
    acc: Tensor,
    alpha: Scale = 1.0,
    beta: Scale = 0.0,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: Activation = identity,
) -> Tensor:
    """`activation(alpha * acc + bias) + beta * c`."""
    return _plus_source(activation(_biased(alpha * acc, bias)), beta, c)


def scaled_linear_combination(
    acc: Tensor,
    alpha: Scale = 1.0,
    beta: Scale = 0.0,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    scale_a: Scale = 1.0,
    scale_b: Scale = 1.0,
    scale_c: Scale = 1.0,
    scale_d: Scale = 1.0,
    scale_aux: Scale = 1.0,
    *,
    dtype: torch.dtype,
    activation: Activation = identity,
    aux: torch.dtype | None = None,
    amax: bool = False,
) -> Any:
    """`linear_combination` with the per-tensor scales of fp8 training.

    It returns `D` in `dtype`, then `Aux` if `aux` names a dtype. Those that are fp8 are multiplied
    by their scale and, with `amax`, their largest magnitudes before scaling follow.
    """
    z = _plus_source(
        _biased(acc * (_widened(scale_a, acc) * scale_b * alpha), bias), beta, c, scale_c
    )
    outputs = [(activation(z), scale_d, dtype), *([(z, scale_aux, aux)] if aux else [])]
    results = [(x * scale if own in FP8 else x).to(own) for x, scale, own in outputs]
    measured = [x for x, _, own in outputs if amax and own in FP8]
    results += [x.abs().amax() if x.numel() else x.sum() for x in measured]
    return results[0] if len(results) == 1 else tuple(results)


def activation_gradient(
    acc: Tensor,
    aux: Tensor,
    alpha: Scale = 1.0,
    beta: Scale = 0.0,
    c: Tensor | None = None,
    *,
    derivative: Callable[[Tensor, Tensor], Tensor],
    bias_dim: int | None = None,
) -> Any:
    """`D = derivative(alpha * acc + beta * c, aux)`.

    With `bias_dim`, it also returns the sum of the unrounded `D` along it: -1 for a per-row bias,
    and -2 for a per-column one.
    """
    d = derivative(linear_combination(acc, alpha, beta, c), aux)
    return d if bias_dim is None else (d, d.sum(bias_dim))


def topk_softmax(
    acc: Tensor, alpha: Scale = 1.0, beta: Scale = 0.0, c: Tensor | None = None, *, k: int
) -> Tensor:
    """The softmax of each row's `k` largest, and 0 elsewhere. Ties with the last survive."""
    logits = linear_combination(acc, alpha, beta, c)
    top = logits.topk(k).values
    peak = top[..., :1]
    weights = (logits - peak).exp() * (top - peak).exp().sum(-1, keepdim=True).reciprocal()
    return torch.where(logits < top[..., -1:], 0.0, weights)


def bias_elementwise(
    acc: Tensor,
    vector: Tensor,
    alpha: Scale = 1.0,
    beta: Scale = 0.0,
    c: Tensor | None = None,
    *,
    combine: Callable[[Tensor, Tensor], Tensor] = torch.add,
    activation: Activation = identity,
    store_t: bool = True,
) -> Any:
    """`(Z, T)`, where `T = combine(alpha * acc + beta * c, vector)` and `Z = activation(T)`."""
    t = combine(linear_combination(acc, alpha, beta, c), vector)
    return (activation(t), t) if store_t else activation(t)
