"""`ef.quantize`: conversion of a tensor, or of a value in an epilogue, to a `QTensor`."""

import torch
from torch import Tensor

from epifuse.dispatch.run.standalone_quantize import quantize_eagerly
from epifuse.formats.numerics.scaling import ScaleRounding
from epifuse.formats.qtensor import QTensor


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
    """Quantize `x` to a low-precision format, with a scale for each block of elements.

    This works on an ordinary tensor, and also inside an epilogue, which may return the result. The
    gradient passes through unchanged (the straight-through estimator).

    Args:
        x: A tensor of at least two dimensions, in bfloat16, float16 or float32.
        format: An element type: "e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "int8", "int4", "uint4" or
            "nf4". Or a block format, which also implies `block` and `scale_dtype`: "mxfp8",
            "mxfp6", "mxfp4" or "nvfp4".
        block: The elements that share a scale: either (rows, columns), with -1 for a whole axis, or
            a length along `axis`. None gives the whole tensor one scale.
        axis: The axis along which the codes are packed, -1 or -2. For a weight, use its K axis.
        scale: The scales to use, one for each block. By default, each scale is computed to fit its
            block's largest magnitude.
        scale_dtype: float32 (the default), bfloat16, float16, float8_e4m3fn or float8_e8m0fnu.
        scale_rounding: How a computed scale is rounded: "nearest", or to a power of two by "floor"
            (the default for e8m0), "ceil", "even" or "rceil".
        global_scale: A factor for the whole tensor, which brings the block scales into their
            dtype's range. When scales are computed in float8_e4m3fn, the default comes from the
            largest finite magnitude in `x`: for "nvfp4" it is `amax / (448 * 6)`. Pass 1.0 for no
            factor, which saves kernels but suits only blocks whose scales lie between 2^-6 and 448.
            An epilogue under `Config(batch_invariant=True)` cannot use that default, and must pass
            a value.
        swizzle: Whether to store one-byte scales in tiles of 128 x 4.

    Returns:
        An `ef.QTensor` with the shape of `x`, which holds the codes and their scales.

    Examples:
        >>> q = ef.quantize(weight, "int4", 128)
        >>> q = ef.matmul(x, weight.T, lambda acc: ef.quantize(acc.relu(), "e4m3", 128))
    """
    options = format, block, axis, scale, scale_dtype, scale_rounding, global_scale, swizzle
    return quantize_with(x, *options)


def quantize_with(x: Tensor, *options: object) -> QTensor:
    """Quantize `x` with the options of `checked_request`, in order, including the private one."""
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import quantize_in_dynamo  # importing Dynamo takes seconds

        return quantize_in_dynamo(x, *options)  # type: ignore[no-any-return]
    return quantize_eagerly(x, *options)
