"""`ef.quantize`."""

import torch
from torch import Tensor

from epifuse.dispatch.run.standalone_quantize import quantize_eagerly
from epifuse.formats.numerics.scaling import (
    ScaleRounding,
)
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
        from epifuse.compile.dynamo import quantize_in_dynamo  # importing Dynamo takes seconds

        return quantize_in_dynamo(x, *options)  # type: ignore[no-any-return]
    return quantize_eagerly(x, *options)
