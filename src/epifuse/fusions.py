"""Ready-made epilogues and activations: those of CUTLASS and TensorRT-LLM, in plain PyTorch.

Pass tensors and scalars as arguments of the call, and bind keyword options with
`functools.partial`:

    epilogue = partial(ef.fusions.linear_combination, activation=ef.fusions.gelu)
    d = ef.matmul(a, b, epilogue, alpha, beta, c, bias)

By broadcasting, each scale and bias may be a scalar, per row (M, 1), per column (N,) or per batch.
The manual's page on fusions maps each upstream name to its call.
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
    """Return `x` unchanged. This is the default activation."""
    return x


def scaled(x: Tensor, scale: Scale = 1.0, *, activation: Activation = identity) -> Tensor:
    """Return `scale * activation(x)`."""
    return scale * activation(x)


def relu(x: Tensor, threshold: Scale = 0.0) -> Tensor:
    """Return `max(x, threshold)`."""
    return x.clamp(min=threshold)


def relu2(x: Tensor) -> Tensor:
    """Return the squared ReLU, `max(x, 0) ** 2`."""
    return x.relu().square()


def clamp(x: Tensor, low: Scale = -_LARGEST, high: Scale = _LARGEST) -> Tensor:
    """Limit `x` to the range from `low` to `high`, by default the finite range of fp32."""
    return relu(x, low).clamp(max=high)


def leaky_relu(x: Tensor, slope: Scale = 0.0) -> Tensor:
    """Return `x` where it is positive, and `slope * x` elsewhere."""
    return torch.where(x > 0, x, slope * x)


def threshold_relu(x: Tensor, threshold: Scale = 0.0, high: Scale = _LARGEST) -> Tensor:
    """Return 0 where `x <= threshold` and `x` elsewhere, limited to at most `high`."""
    return torch.where(x <= threshold, 0.0, x).clamp(max=high)


# These activations of the catalogue are PyTorch's functions under CUTLASS's names.
tanh, sigmoid, silu, hard_swish, gelu = torch.tanh, torch.sigmoid, F.silu, F.hardswish, F.gelu


def gelu_taylor(x: Tensor) -> Tensor:
    """Return the tanh approximation of GELU."""
    return F.gelu(x, approximate="tanh")


def elementwise_filter(x: Tensor, value: Scale = -0.0, replacement: Scale = 0.0) -> Tensor:
    """Replace each element of `x` that equals `value` with `replacement`."""
    return torch.where(x == value, replacement, x)


def snake(x: Tensor, frequency: Scale) -> Tensor:
    """Return the Snake activation, `x + sin(frequency * x) ** 2 / frequency`."""
    return x + (frequency * x).sin().square() * (1 / _widened(frequency, x))


def swiglu(
    linear: Tensor, gate: Tensor, alpha: Scale = 1.0, beta: Scale = 0.0, limit: Scale = math.inf
) -> Tensor:
    """Return the SwiGLU activation, `(linear + beta) * gate * sigmoid(alpha * gate)`.

    Args:
        linear: The up projection.
        gate: The gate projection.
        alpha: The factor inside the sigmoid.
        beta: An offset added to `linear`.
        limit: A bound applied first: `linear` is clamped to [-limit, limit], and `gate` to at most
            `limit`.

    Returns:
        The gated values. With the defaults, these are `linear * F.silu(gate)`.

    Examples:
        >>> hidden = ef.matmul(x, (w_up.T, w_gate.T), ef.fusions.swiglu)
    """
    return _gated(linear, gate, alpha, beta, limit, F.silu)


def geglu(
    linear: Tensor, gate: Tensor, alpha: Scale = 1.0, beta: Scale = 0.0, limit: Scale = math.inf
) -> Tensor:
    """Return the GeGLU activation, `(linear + beta) * gate * Phi(alpha * gate)`.

    `Phi` is the cumulative distribution function of the standard normal distribution.

    Args:
        linear: The up projection.
        gate: The gate projection.
        alpha: The factor inside `Phi`.
        beta: An offset added to `linear`.
        limit: A bound applied first: `linear` is clamped to [-limit, limit], and `gate` to at most
            `limit`.

    Returns:
        The gated values. With the defaults, these are `linear * F.gelu(gate)`.
    """
    return _gated(linear, gate, alpha, beta, limit, F.gelu)


def _gated(
    linear: Tensor, gate: Tensor, alpha: Scale, beta: Scale, limit: Scale, activation: Activation
) -> Tensor:
    """Compute SwiGLU or GeGLU, as `activation` is `F.silu` or `F.gelu`."""
    if not _is_constant(limit, math.inf):
        linear, gate = clamp(linear, -limit, limit), gate.clamp(max=limit)
    if _is_constant(alpha, 1):
        return (linear + beta) * activation(gate)
    weight = (
        (alpha * gate).sigmoid()
        if activation is F.silu
        else (1 + (alpha * gate / math.sqrt(2)).erf()) / 2
    )
    return (linear + beta) * gate * weight


def d_gelu(gradient: Tensor, x: Tensor) -> Tensor:
    """Backpropagate `gradient` through `gelu_taylor`, whose input was `x`."""
    slope = torch.ops.aten.gelu_backward
    return slope(gradient, _widened(x, gradient), approximate="tanh")  # type: ignore[no-any-return]


def d_relu(gradient: Tensor, mask: Tensor) -> Tensor:
    """Backpropagate through ReLU: return `gradient` where `mask` is non-zero, and 0 elsewhere."""
    return torch.where(mask != 0, gradient, 0.0)


def d_relu_bits(gradient: Tensor, packed_mask: Tensor) -> Tensor:
    """Backpropagate `gradient` through ReLU, given a mask from `ef.pack_bits`."""
    return torch.where(unpack_bits(packed_mask, gradient.shape[-1]), gradient, 0.0)


def d_relu_z(gradient: Tensor, x: Tensor) -> Tensor:
    """Backpropagate `gradient` through ReLU, whose input was `x`.

    Unlike PyTorch's ReLU, this passes the gradient where `x` is 0.
    """
    return torch.where(x < 0, 0.0, gradient)


def _is_constant(value: Scale, constant: float) -> bool:
    """Whether `value` is a Python scalar equal to `constant`. A tensor never is."""
    return not isinstance(value, Tensor) and value == constant


def _widened(value: Scale, traced: Tensor) -> Tensor:
    """Return `value` as an fp32 tensor in the epilogue that `traced` belongs to.

    Arithmetic on the result is part of the kernel, even if `value` was captured rather than passed
    as an argument.
    """
    return traced.new_ones(1) * value


def _plus_beta_c(z: Tensor, beta: Scale, c: Tensor | None, scale: Scale = 1.0) -> Tensor:
    """Return `z + beta * scale * c`.

    If `beta` is a scalar 0, `c` is ignored even where it is NaN. If that 0 is a Python scalar
    rather than a tensor, `c` is not read at all.
    """
    if _is_constant(beta, 0):
        return z
    if c is None:
        raise ValueError("beta is not the number 0, so the epilogue needs `c`.")
    weight = _widened(beta, z)
    weight = weight if _is_constant(scale, 1) else weight * scale
    if isinstance(beta, Tensor) and all(size == 1 for size in beta.shape[-2:]):
        return torch.where(weight == 0, z, z + weight * c)
    return z + weight * c


def _biased(z: Tensor, bias: Tensor | None) -> Tensor:
    return z if bias is None else z + bias


def _auxiliary(z: Tensor, d: Tensor, aux: torch.dtype | Literal["mask"]) -> Tensor:
    """Return `z` in the dtype `aux` or, for "mask", the bits where the activation kept `z`."""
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
    """Compute `D = activation(Z)`, where `Z = alpha * acc + bias + beta * c`.

    Args:
        acc: The matmul's accumulator, which `ef.matmul` passes.
        alpha: The factor of `acc`.
        beta: The factor of `c`. If it is a scalar 0, `c` is ignored, even where `c` is NaN.
        c: The matrix to add. It is required unless `beta` is the Python scalar 0.
        bias: A bias that broadcasts against `acc`.
        activation: The function applied last.
        aux: Asks for a second result, `Aux`. A dtype gives `Z` in that dtype. "mask" gives packed
            bits that are set where the activation let `Z` through.

    Returns:
        `D`, or `(D, Aux)` if `aux` is given.

    Examples:
        >>> d = ef.matmul(a, b, ef.fusions.linear_combination, 0.5, 2.0, c)
    """
    z = _plus_beta_c(_biased(alpha * acc, bias), beta, c)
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
    """Compute `activation(alpha * acc + bias + beta * c)`, and quantize it in blocks.

    Each block's scale is its largest magnitude, times `norm_constant`, over the format's largest
    value. An e8m0 scale is rounded up, and an e4m3 scale to nearest. Unlike the scales of
    `ef.quantize`, these have no lower bound.

    Args:
        acc: The matmul's accumulator, which `ef.matmul` passes.
        alpha: The factor of `acc`.
        beta: The factor of `c`.
        c: The matrix to add. It is required unless `beta` is the Python scalar 0.
        bias: A bias that broadcasts against `acc`.
        norm_constant: A factor in every block's scale. Its reciprocal is the result's global scale.
        format: Any format of `ef.quantize`.
        block: The number of elements that share a scale. The default is 32, unless `format` implies
            another.
        axis: The axis along which the blocks lie, -1 or -2.
        scale_dtype: The scales' dtype. The default is e8m0, unless `format` implies another.
        swizzle: Whether to store one-byte scales in tiles of 128 x 4.
        activation: The function applied before quantizing.

    Returns:
        An `ef.QTensor`.
    """
    d = linear_combination(acc, alpha, beta, c, bias, activation=activation)
    check_format(format)
    recipe = recipe_of(format)
    if recipe.block is None:
        block, scale_dtype = 32 if block is None else block, scale_dtype or E8M0
    ratio = _widened(norm_constant, d) * (1 / recipe.encoding.largest)
    inverse = None if _is_constant(norm_constant, 1) else _widened(norm_constant, d).reciprocal()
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
    """Compute `activation(alpha * acc + bias) + beta * c`.

    Args:
        acc: The matmul's accumulator, which `ef.matmul` passes.
        alpha: The factor of `acc`.
        beta: The factor of `c`.
        c: The residual. It is required unless `beta` is the Python scalar 0.
        bias: A bias that broadcasts against `acc`.
        activation: The function applied before the residual is added.

    Returns:
        The sum, with the shape of `acc`.
    """
    return _plus_beta_c(activation(_biased(alpha * acc, bias)), beta, c)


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
    """Compute `linear_combination` with the per-tensor scales of fp8 training.

    `D = activation(Z)`, where `Z = scale_a * scale_b * alpha * acc + bias + scale_c * beta * c`.

    Args:
        acc: The matmul's accumulator, which `ef.matmul` passes.
        alpha: The factor of `acc`.
        beta: The factor of `c`.
        c: The matrix to add. It is required unless `beta` is the Python scalar 0.
        bias: A bias that broadcasts against `acc`.
        scale_a: The scale of the operand `a`.
        scale_b: The scale of the operand `b`.
        scale_c: The scale of `c`.
        scale_d: Multiplies `D` before rounding, if `dtype` is fp8.
        scale_aux: Multiplies `Z` before rounding, if `aux` is fp8.
        dtype: The dtype of `D`.
        activation: The function from `Z` to `D`.
        aux: A dtype in which to return `Z` as well.
        amax: Whether to return the largest magnitude of each fp8 result, before its scaling.

    Returns:
        `D`, then `Z` if `aux` is given, then the largest magnitudes in the same order. A single
        result is not wrapped in a tuple.
    """
    z = _plus_beta_c(
        _biased(acc * (_widened(scale_a, acc) * scale_b * alpha), bias), beta, c, scale_c
    )
    outputs = [(activation(z), scale_d, dtype), *([(z, scale_aux, aux)] if aux else [])]
    results = [(x * scale if x_dtype in FP8 else x).to(x_dtype) for x, scale, x_dtype in outputs]
    measured = [x for x, _, x_dtype in outputs if amax and x_dtype in FP8]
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
    """Backpropagate through an activation: `D = derivative(alpha * acc + beta * c, aux)`.

    Args:
        acc: The matmul's accumulator, which `ef.matmul` passes.
        aux: What the forward pass saved: the activation's input, or a mask.
        alpha: The factor of `acc`.
        beta: The factor of `c`.
        c: The matrix to add. It is required unless `beta` is the Python scalar 0.
        derivative: A function of `(gradient, aux)`, such as `d_gelu` or `d_relu`.
        bias_dim: Asks for the bias's gradient too, which is the sum of the unrounded `D` along this
            axis: -1 for a per-row bias, and -2 for a per-column bias.

    Returns:
        `D`, or a tuple of `D` and the bias's gradient if `bias_dim` is given.
    """
    d = derivative(linear_combination(acc, alpha, beta, c), aux)
    return d if bias_dim is None else (d, d.sum(bias_dim))


def topk_softmax(
    acc: Tensor, alpha: Scale = 1.0, beta: Scale = 0.0, c: Tensor | None = None, *, k: int
) -> Tensor:
    """Compute the softmax over the `k` largest entries in each row of `alpha * acc + beta * c`.

    Args:
        acc: The matmul's accumulator, which `ef.matmul` passes.
        alpha: The factor of `acc`.
        beta: The factor of `c`.
        c: The matrix to add. It is required unless `beta` is the Python scalar 0.
        k: The number of entries to keep in each row. Ties with the k-th largest are kept too.

    Returns:
        A tensor with the shape of `acc`, in which the other entries are 0.
    """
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
    """Compute `Z = activation(T)`, where `T = combine(alpha * acc + beta * c, vector)`.

    Args:
        acc: The matmul's accumulator, which `ef.matmul` passes.
        vector: A bias or scale that broadcasts against `acc`.
        alpha: The factor of `acc`.
        beta: The factor of `c`.
        c: The matrix to add. It is required unless `beta` is the Python scalar 0.
        combine: The elementwise function that applies `vector`.
        activation: The function from `T` to `Z`.
        store_t: Whether to return `T` as well.

    Returns:
        `(Z, T)`, or only `Z` if `store_t` is false.
    """
    t = combine(linear_combination(acc, alpha, beta, c), vector)
    return (activation(t), t) if store_t else activation(t)
