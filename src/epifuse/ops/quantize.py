"""`ef.quantize`."""

import torch
from torch import Tensor

from epifuse.formats.packing import pack, swizzled
from epifuse.formats.parts import Parts
from epifuse.formats.pieces import needs_pieces
from epifuse.formats.piecewise import finite_amax_in_pieces, quantized_in_pieces
from epifuse.formats.qtensor import QTensor, value_dtype
from epifuse.formats.request import Request, checked_request
from epifuse.formats.scaling import (
    ScaleRounding,
    check_rank,
    finite_amax,
    global_scale_for,
    quantized,
)
from epifuse.formats.standing import standing_for
from epifuse.ops.phantom import parts_by_kernels
from epifuse.program.proxy import Proxy
from epifuse.program.quantized import Quantized


def quantize(
    x: Tensor,
    format: str,
    block: int | tuple[int, int] | None = None,
    *,
    axis: int = -1,
    scale: Tensor | float | None = None,
    scale_dtype: torch.dtype | None = None,
    scale_rounding: ScaleRounding | None = None,
    global_scale: Tensor | float | None = None,
    swizzle: bool = False,
) -> QTensor:
    """Round `x` to narrow codes, with a scale for each block. The gradient is the identity's.

    It works on a tensor, and inside an epilogue, which may return the result.

    Args:
        x: At least two dimensions, in bfloat16, float16 or float32.
        format: "e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "int8", "int4", "uint4" or "nf4". Or else
            "mxfp8", "mxfp6", "mxfp4" or "nvfp4", which imply a block and a type of scale.
        block: The rows and columns that share a scale, with -1 for a whole axis, or a length
            along `axis`. None is the whole tensor.
        axis: The one of the last two along which the codes are packed. For a weight, that is K.
        scale: Scales to use, one for each block, instead of those that fit the largest values.
        scale_dtype: float32 (the default), bfloat16, float16, float8_e4m3fn or float8_e8m0fnu.
        scale_rounding: "nearest", or a rule for a power of two: "floor" (the default for e8m0),
            "ceil", "even" or "rceil".
        global_scale: One more factor, which brings the scales into their type's range. Scales that
            are computed in float8_e4m3fn, as those of "nvfp4" are, get one by default, from the
            largest finite magnitude in `x`: for "nvfp4", `amax / (448 * 6)`. Pass 1.0 for none,
            which saves kernels but suits only blocks whose scales lie between 2^-6 and 448.
            An epilogue under `Config(batch_invariant=True)` must pass one.
        swizzle: Whether to lay one-byte scales out in tiles of 128 x 4.

    Example:
        >>> q = ef.quantize(weight, "int4", 128)
        >>> q = ef.matmul(x, weight.T, lambda acc: ef.quantize(acc.relu(), "e4m3", 128))
    """
    options = format, block, axis, scale, scale_dtype, scale_rounding, global_scale, swizzle
    return quantize_with(x, *options)


def quantize_with(x: Tensor, *options: object) -> QTensor:
    """The options are those of `checked_request`."""
    if torch.compiler.is_dynamo_compiling():
        from epifuse.ops.dynamo import quantize_in_dynamo  # importing Dynamo takes seconds

        return quantize_in_dynamo(x, *options)  # type: ignore[no-any-return]
    return quantize_eagerly(x, *options)


def quantize_eagerly(x: Tensor, *options: object) -> QTensor:
    if type(x) is Proxy:
        return Quantized(x, checked_request(x, *options), _parts)  # type: ignore[arg-type,return-value]
    if not isinstance(x, Tensor):
        raise TypeError(f"`x` is a {type(x).__name__}, and must be a torch.Tensor.")
    value_dtype(x.dtype)
    check_rank(x)
    request = checked_request(x, *options)  # type: ignore[arg-type]
    return standing_for(x, _parts(request, x.detach()), request.outline)  # type: ignore[return-value]


def _parts(request: Request, x: Tensor) -> Parts:
    scaling, outline, scale, global_scale = request
    values = x.mT if outline.transposed else x
    # A GPU's kernels need a plain tensor. A CPU decodes each piece of a QTensor as it is read.
    if isinstance(values, QTensor) and not (x.is_cpu and needs_pieces(values._codes, x.shape)):
        values = values.dequantize(torch.float32)
    parts = parts_by_kernels(values, scaling, scale, global_scale, outline.swizzled)
    if parts is None:
        parts = _parts_by_pytorch(values, request)
    return Parts(
        parts.codes.contiguous(),
        parts.scale.contiguous(),
        None if parts.zero is None else parts.zero.contiguous(),
        parts.global_scale if global_scale is None else global_scale.clone(),
    )


def _parts_by_pytorch(values: Tensor, request: Request) -> Parts:
    scaling, outline, scale, global_scale = request
    if isinstance(values, QTensor) or needs_pieces(values, values.shape):
        read = values._reader() if isinstance(values, QTensor) else values.__getitem__
        if scaling.computes_global_scale:
            amax = finite_amax_in_pieces(read, values.shape, values.device)
            global_scale = global_scale_for(amax, scaling)
        parts = quantized_in_pieces(read, values.shape, values.device, scaling, scale, global_scale)
    else:
        if scaling.computes_global_scale:
            global_scale = global_scale_for(finite_amax(values), scaling)
        # The caller may go on to update its scale, as delayed scaling does.
        scale = None if scale is None else scale.clone()
        codes, scale, zero = quantized(values, scaling, scale, global_scale)
        parts = Parts(pack(codes, scaling.encoding.bits), scale, zero)
    scale = swizzled(parts.scale) if outline.swizzled else parts.scale
    return parts._replace(scale=scale, global_scale=global_scale)
