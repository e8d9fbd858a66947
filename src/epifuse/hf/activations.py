"""How a layer with quantized weights quantizes its input, as W8A8 and fp8 checkpoints ask."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import Module

from epifuse.api.quantize import quantize
from epifuse.formats.qtensor import straight_through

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
    """A scheme with its static scale and zero point, which are 0-d tensors in fp32."""

    scheme: InputScheme
    scale: Tensor | None
    zero: Tensor | None

    def quantized(self, x: Tensor) -> Tensor:
        """Return `x` as a QTensor. With a zero point, return its rounded values in its dtype."""
        format, granularity, _, is_symmetric = self.scheme
        if is_symmetric:
            return quantize(x, format, _BLOCKS[granularity], scale=self.scale)
        return straight_through(x, self._rounded)

    def _rounded(self, x: Tensor) -> Tensor:
        scale, zero = self.scale, self.zero
        if scale is None or zero is None:
            dims = [-1] if self.scheme.granularity == "token" else [*range(x.dim())]
            least = x.amin(dims, keepdim=True).float().clamp(max=0)
            span = x.amax(dims, keepdim=True).float().clamp(min=0) - least
            scale = torch.where(span == 0, 1.0, span / (_INT8.max - _INT8.min))
            zero = (_INT8.min - least / scale).round()
        codes = ((x.float() / scale).round() + zero).clamp(_INT8.min, _INT8.max)
        return ((codes - zero) * scale).to(x.dtype)


def input_quantizer(module: Module, weight: str = "weight") -> InputQuantizer | None:
    """Return what quantizes the input of the parameter `weight` of `module`, if anything does."""
    if (scheme := input_scheme(module, weight)) is None:
        return None
    if not scheme.is_static:
        return InputQuantizer(scheme, None, None)
    scale_name, zero_name = buffer_names(weight)
    scale = getattr(module, scale_name).float()
    zero = None if scheme.is_symmetric else getattr(module, zero_name).float()
    if scale.numel() == 1:
        return InputQuantizer(scheme, scale.reshape(()), zero if zero is None else zero.reshape(()))
    # A token is quantized once for all its experts, so the range must cover each expert's.
    if zero is None:
        return InputQuantizer(scheme, scale.amax(), None)
    least, most = ((_INT8.min - zero) * scale).amin(), ((_INT8.max - zero) * scale).amax()
    scale = (most - least) / (_INT8.max - _INT8.min)
    return InputQuantizer(scheme, scale, (_INT8.min - least / scale).round())
