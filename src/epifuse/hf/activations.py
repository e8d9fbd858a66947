"""How a layer with quantized weights quantizes its input, as W8A8 and fp8 checkpoints ask."""

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import Module

from epifuse.api.matmul import matmul
from epifuse.api.quantize import quantize
from epifuse.backend.rewrites.quantized_inputs import QUANTIZE_INPUT
from epifuse.formats.qtensor import QTensor
from epifuse.nn.linear import biased

Format = Literal["int8", "e4m3"]
Granularity = Literal["tensor", "token", "group"]
GROUP_SIZE = 128

_SCHEMES = "_epifuse_input_schemes"
_BLOCKS = {"tensor": None, "token": (1, -1), "group": (1, GROUP_SIZE)}
_INT8 = torch.iinfo(torch.int8)


class InputScheme(NamedTuple):
    """The quantization of the input that one weight multiplies.

    Attributes:
        format: The type of the codes.
        granularity: What shares a scale: the tensor, a token, or `GROUP_SIZE` values of a token.
        is_static: Whether the scale was calibrated. Otherwise each call computes its own.
        is_symmetric: Whether there is no zero point. Only int8 may have one.
    """

    format: Format
    granularity: Granularity
    is_static: bool = False
    is_symmetric: bool = True


def buffer_names(weight: str = "weight") -> tuple[str, str]:
    """Return the names of the static scale and zero point of the input of a module's `weight`."""
    prefix = "" if weight == "weight" else f"{weight}_"
    return f"{prefix}input_scale", f"{prefix}input_zero_point"


def set_input_scheme(
    module: Module,
    scheme: InputScheme | None,
    weight: str = "weight",
    *,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> None:
    """Have `module` quantize the input of its parameter `weight`, while that is a QTensor.

    This may come before or after `ef.accelerate`. A `scheme` of None removes an earlier one.

    A static scheme needs `scale`, and `zero` too if it is asymmetric. They become the buffers of
    `buffer_names`, and hold one value, or one for each expert. A value is `(code - zero) * scale`.
    """
    if scheme is not None:
        _check(scheme, scale, zero)
    for name, tensor in zip(buffer_names(weight), (scale, zero), strict=True):
        if hasattr(module, name):
            delattr(module, name)
        if tensor is not None:
            module.register_buffer(name, tensor)
    schemes = getattr(module, _SCHEMES, {}) | {weight: scheme}
    vars(module)[_SCHEMES] = {name: each for name, each in schemes.items() if each is not None}
    if not vars(module)[_SCHEMES]:
        del vars(module)[_SCHEMES]


def input_scheme(module: Module, weight: str = "weight") -> InputScheme | None:
    """Return how `module` quantizes the input of its parameter `weight`, if it does."""
    return getattr(module, _SCHEMES, {}).get(weight)


def _check(scheme: InputScheme, scale: Tensor | None, zero: Tensor | None) -> None:
    format, granularity, is_static, is_symmetric = scheme
    if format not in get_args(Format) or granularity not in get_args(Granularity):
        raise ValueError(
            f"An input can be quantized to int8 or e4m3, with a scale for each tensor, token or "
            f"group. It cannot be quantized to {format!r} for each {granularity!r}."
        )
    if is_static and granularity != "tensor":
        raise ValueError(f"An input's static scale is for the tensor, not for a {granularity}.")
    if not is_symmetric and (format != "int8" or granularity == "group"):
        raise ValueError("Only an int8 input has a zero point, for the tensor or for a token.")
    for name, tensor, is_needed in (
        ("scale", scale, is_static),
        ("zero", zero, is_static and not is_symmetric),
    ):
        if (tensor is not None) != is_needed:
            raise ValueError(f"{scheme} {'needs a' if is_needed else 'takes no'} `{name}`.")


class InputQuantizer(NamedTuple):
    """A scheme with its static scale and zero point, which have one element each."""

    scheme: InputScheme
    scale: Tensor | None
    zero: Tensor | None

    def quantized(self, x: Tensor) -> Tensor:
        """Return `x` as a QTensor. With a zero point, return its rounded values in its dtype."""
        format, granularity, _, is_symmetric = self.scheme
        if is_symmetric:
            return quantize(x, format, _BLOCKS[granularity], scale=_scalar(self.scale))
        codes, scale, zero = self._asymmetric_parts(x.detach())
        rounded = ((codes - zero) * scale).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded  # straight through

    def linear(self, x: Tensor, b: QTensor, bias: Tensor | None) -> Any:
        """Return `x @ b + bias`, on the 8-bit tensor cores if the codes of `b` suit them."""
        format, granularity, _, is_symmetric = self.scheme
        if is_symmetric and torch.compiler.is_dynamo_compiling():
            a = QUANTIZE_INPUT(x, format, _BLOCKS[granularity], self.scale)
            return matmul(a, b, biased, bias)
        if is_symmetric or b.format != "int8" or (x.requires_grad and torch.is_grad_enabled()):
            return matmul(self.quantized(x), b, biased, bias)
        # The tensor cores take no zero point, whose term is a multiple of the sums of `b`.
        codes, scale, zero = self._asymmetric_parts(x)
        ones = torch.ones(1, x.shape[-1], dtype=torch.int8, device=x.device)
        sums, product = (matmul(a, b, out_dtype=torch.float32) for a in (ones, codes.char()))
        return biased((product - zero * sums) * scale, bias).to(x.dtype)

    def _asymmetric_parts(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the int8 codes of `x`, their scales and their zero points, all in fp32."""
        scale, zero = _scalar(self.scale), _scalar(self.zero)
        if scale is None or zero is None:
            dims = [-1] if self.scheme.granularity == "token" else [*range(x.dim())]
            least, most = x.amin(dims, keepdim=True), x.amax(dims, keepdim=True)
            scale, zero = _covering(least.float(), most.float())
        return (x.float() / scale + zero).round().clamp(_INT8.min, _INT8.max), scale, zero


def _scalar(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().reshape(())


def _covering(least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the zero point with which int8 spans `least`, `most` and 0.

    The zero point is not rounded, since two kernels that compute it might round a tie differently.
    """
    least, span = least.clamp(max=0), most.clamp(min=0) - least.clamp(max=0)
    scale = torch.where(span == 0, 1.0, span / (_INT8.max - _INT8.min))
    return scale, _INT8.min - least / scale


def input_quantizer(module: Module, weight: str = "weight") -> InputQuantizer | None:
    """Return what quantizes the input of the parameter `weight` of `module`, if anything does."""
    if (scheme := input_scheme(module, weight)) is None:
        return None
    if not scheme.is_static:
        return InputQuantizer(scheme, None, None)
    scale_name, zero_name = buffer_names(weight)
    scale = getattr(module, scale_name)
    zero = None if scheme.is_symmetric else getattr(module, zero_name)
    if scale.numel() == 1:
        return InputQuantizer(scheme, scale, zero)
    # A token is quantized once for all its experts, so the range must cover each expert's.
    if zero is None:
        return InputQuantizer(scheme, scale.amax(), None)
    least, most = ((end - zero.float()) * scale.float() for end in (_INT8.min, _INT8.max))
    return InputQuantizer(scheme, *_covering(least.amin(), most.amax()))
