"""`ef.quantize` inside an epilogue.

Quantizing takes dozens of PyTorch operations, which would be too slow to record on every call. So
it is recorded as a single step, whose function runs only when the step is lowered.

An epilogue computes scales only for blocks that lie within one row. Where a block spans rows, the
quantization is *deferred*: the recorded steps store fp32 values, and a later kernel quantizes them.
The tape notes this in `crosses_rows`, so that the caller can try the transposed GEMM instead. Or
the caller lets the kernel quantize those values as it stores them, if they suit a `QuantizedCopy`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from epifuse.formats.numerics.dtypes import FP8
from epifuse.formats.numerics.options import QuantizeOptions
from epifuse.formats.numerics.packing import pack, row_bytes, swizzled, swizzled_length
from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.numerics.scale_blocks import (
    WHOLE,
    Block,
    grid_shape,
    transposed_block,
    transposed_shape,
)
from epifuse.formats.numerics.scaling import (
    Scaling,
    check_rank,
    dequantized,
    finite_amax,
    global_scale_for,
    quantized,
)
from epifuse.formats.straight_through import make_qtensor
from epifuse.frontend.proxy import Proxy, refuse_here
from epifuse.ir.graph import COPY_BLOCK, ROWS, QuantizedCopy
from epifuse.lowering.decompositions import COARSE
from epifuse.lowering.subclass_results import (
    SubclassResult,
    ToBeCopied,
    Unflattener,
    to_be_swizzled,
    unstored,
)

Convert = Callable[[QuantizeOptions, Tensor], Parts]  # quantizes a real tensor


class Quantized(SubclassResult):
    """What `ef.quantize` returns for a proxy.

    It offers a QTensor's attributes, as proxies, and becomes a QTensor if the epilogue returns it.
    """

    def __init__(self, x: Proxy, request: QuantizeOptions, convert: Convert) -> None:
        self._x, self._tape = x, x.pool.tape
        scaling, quant_spec, scale, global_scale = request
        if scaling.computes_global_scale:
            self._tape.computes_global_scale = True
            global_scale = self._tape.call(find_global_scale, (x, tuple(scaling)))
            scaling = scaling._replace(computes_global_scale=False)
        self._request = request = QuantizeOptions(scaling, quant_spec, scale, global_scale)
        self._arguments = x, tuple(scaling), quant_spec.transposed, scale, global_scale
        self._deferred = convert if _crosses_rows(x, request) else None
        if self._deferred:
            self._tape.crosses_rows = True
            self._tape.has_copies |= _as_copy(x, request) is not None
            self._stored = self._tape.call(kept, (x, scale, global_scale))
        else:
            self._stored = self._tape.call(quantize, self._arguments)
        self.format, self.axis = quant_spec.format, -2 if quant_spec.transposed else -1
        self.global_scale = global_scale

    def _oriented(self, index: int) -> Tensor:
        """Return part `index` (0 codes, 1 scale, 2 zero point), oriented as the input is."""
        # Reading a part forces the deferred step, which raises unless the GEMM can be transposed.
        stored = self._tape.call(quantize, self._arguments) if self._deferred else self._stored
        part: Tensor = stored[index]
        return part.mT if self.axis == -2 and (self.block or not index) else part

    @property
    def shape(self) -> torch.Size:
        return self._x.shape

    @property
    def block(self) -> Block:
        block = self._request.quant_spec.block
        return transposed_block(block) if self.axis == -2 else block

    @property
    def codes(self) -> Tensor:
        return self._oriented(0).to(self._request.scaling.encoding.dtype)

    @property
    def scale(self) -> Tensor:
        """The scales. An e8m0 scale is returned as uint8, since an epilogue has no e8m0 type."""
        if self._request.quant_spec.swizzled:
            refuse_here("`scale`", "it is swizzled as it is stored. Read it from the result")
        return self._oriented(1).to(self._request.scaling.stored_dtype)

    @property
    def zero(self) -> Tensor | None:
        return self._oriented(2) if self._request.scaling.has_zero else None

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        values: Tensor = self._tape.call(dequantize, self._arguments)
        return values if dtype is None else values.to(dtype)

    def __getattr__(self, name: str) -> NoReturn:
        refuse_here(
            f"`{name}` of a quantized value", "use its `dequantize()`, or return it as it is"
        )

    def _flatten_copy(self, copy: QuantizedCopy) -> tuple[Tensor, list[Tensor], Unflattener]:
        scaling, quant_spec, *_ = self._request
        value = self._tape.call(COARSE, (self._stored[0],))
        dtypes = {"codes": scaling.encoding.dtype, "scale": scaling.dtype}
        parts = [self._tape.call(ToBeCopied(copy, dtype), (value,)) for dtype in dtypes.values()]
        builder = _QTensorBuilder(
            scaling, quant_spec, tuple(dtypes), deferred=None, swizzles=False, copy=copy
        )
        return self._tape.call(unstored, (self._x,)), parts, builder

    def flatten_result(self) -> tuple[Tensor, list[Tensor], Unflattener]:
        scaling, quant_spec, scale, global_scale = self._request
        may_copy = self._deferred and self._tape.stores_copies
        if may_copy and (copy := _as_copy(self._x, self._request)):
            return self._flatten_copy(copy)
        present = {"values": True, "scale": scale is not None}
        if not self._deferred:
            present = {"codes": True, "scale": True, "zero": scaling.has_zero}
        present["global_scale"] = global_scale is not None
        indices = {name: index for index, name in enumerate(present) if present[name]}
        parts = [self._stored[index] for index in indices.values()]
        swizzles_later = quant_spec.swizzled and not self._deferred
        if swizzles_later and _has_matmul_rows(self._x, quant_spec.transposed):
            parts[1], swizzles_later = self._tape.call(to_be_swizzled, (parts[1],)), False
        unstored_result = self._tape.call(unstored, (self._x,))
        return (
            unstored_result,
            parts,
            _QTensorBuilder(scaling, quant_spec, tuple(indices), self._deferred, swizzles_later),
        )


def _has_matmul_rows(x: Proxy, transposed: bool) -> bool:
    """Whether the matrices of `x` have the matmul's rows, and the other axes are its batch axes."""
    *batch, rows, columns = transposed_shape(x.pool.tape.dims_of(x.reference[0]), transposed)
    return rows in (ROWS, 1) and columns >= 0 and all(dim < ROWS or dim == 1 for dim in batch)


def suits_a_copy(scaling: Scaling, *user_scales: Tensor | None) -> bool:
    """Whether a `QuantizedCopy` can have this format, these blocks and these scales."""
    return (
        scaling.encoding.dtype in FP8
        and scaling.block in ((1, COPY_BLOCK), (COPY_BLOCK, COPY_BLOCK))
        and scaling == Scaling(scaling.format, scaling.block, torch.float32, "nearest")
        and all(scale is None for scale in user_scales)
    )


def _as_copy(x: Proxy, request: QuantizeOptions) -> QuantizedCopy | None:
    """Return the QuantizedCopy that `request` asks for, if it is one."""
    scaling, quant_spec, scale, global_scale = request
    rows = x.pool.tape.dims_of(x.reference[0])[-2]
    has_rows = rows == ROWS and _has_matmul_rows(x, transposed=False)
    if scaling.block and has_rows and suits_a_copy(scaling, scale, global_scale):
        return QuantizedCopy(scaling.block[0], quant_spec.transposed, saturates=True)
    return None


def _crosses_rows(x: Proxy, request: QuantizeOptions) -> bool:
    """Whether a block, or a byte of packed codes, holds some of the matmul's rows but not all."""
    scaling, quant_spec, *_ = request
    grouped = [size not in (1, WHOLE) for size in quant_spec.block or (1, 1)]
    grouped[-1] |= scaling.encoding.bits < 8
    if True not in grouped:
        return False
    dims = transposed_shape(x.pool.tape.dims_of(x.reference[0]), quant_spec.transposed)
    return any(flag and dim < 0 for flag, dim in zip(grouped, dims[-2:], strict=False))


class _QTensorBuilder(NamedTuple):
    """The `Unflattener` that makes a QTensor from the tensors that the kernel stored."""

    scaling: Scaling
    quant_spec: QuantSpec
    names: tuple[str, ...]  # of the stored tensors, in order
    deferred: Convert | None  # quantizes the stored fp32 values, if quantization was deferred
    swizzles: bool  # the scales were stored unswizzled, and must be swizzled afterwards
    copy: QuantizedCopy | None = None  # the layout of the stored tensors, if they are a copy

    @property
    def later_step(self) -> str:
        if self.deferred:
            return "quantizes stored fp32 values, because its blocks hold several rows"
        if self.swizzles:
            return "swizzles the stored scales, whose rows are not the matmul's"
        return ""

    def __call__(self, unstored_result: Tensor, *stored: Tensor) -> Tensor:
        by_name = dict(zip(self.names, stored, strict=True))
        if self.deferred:
            user_scales = by_name.get("scale"), by_name.get("global_scale")
            parts = self.deferred(
                QuantizeOptions(self.scaling, self.quant_spec, *user_scales), by_name["values"]
            )
        else:
            parts = Parts(**by_name)
            parts = parts._replace(scale=swizzled(parts.scale)) if self.swizzles else parts
            if self.copy and self.copy.transposed:  # a QTensor's rows are not padded
                codes = parts.codes.narrow(-1, 0, unstored_result.shape[-2])
                parts = parts._replace(codes=codes.contiguous())
        return make_qtensor(unstored_result, parts, self.quant_spec)

    def placeholder(self, unstored_result: Tensor) -> Tensor:
        def blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty((), dtype=dtype, device=unstored_result.device).expand(shape)

        scaling, encoding = self.scaling, self.scaling.encoding
        *rows, columns = shape = transposed_shape(unstored_result.shape, self.quant_spec.transposed)
        scales = grid = grid_shape(shape, scaling.block)
        if self.quant_spec.swizzled:
            scales = *grid[:-2], swizzled_length(*grid[-2:])
        parts = Parts(
            blank((*rows, row_bytes(columns, encoding.bits)), encoding.dtype),
            blank(scales, scaling.stored_dtype),
            blank(grid, torch.uint8) if scaling.has_zero else None,
            blank((), torch.float32) if "global_scale" in self.names else None,
        )
        return make_qtensor(unstored_result, parts, self.quant_spec)


# The functions that are recorded as steps. Error messages quote their names. `scaling` is a
# `Scaling` as a plain tuple, and `user_scales` are the caller's scale and global scale, or None.


def quantize(x: Tensor, scaling: Any, transposed: bool, *user_scales: Any) -> tuple[Any, ...]:
    """Return the packed codes, scale, zero point and global scale of `x`."""
    codes, *others = _quantize_unpacked(x, scaling, transposed, *user_scales)
    return pack(codes, Scaling(*scaling).encoding.bits), *others


def find_global_scale(x: Tensor, scaling: Any) -> Tensor:
    """Return the default global scale of `x`. Later steps treat it as the caller's."""
    return global_scale_for(finite_amax(COARSE(x.detach().float())), Scaling(*scaling))


def kept(x: Tensor, *user_scales: Any) -> tuple[Any, ...]:
    """Return the copies to store for a deferred quantization: `x` in fp32, and `user_scales`."""
    copies = (scale if scale is None else scale.detach().clone() for scale in user_scales)
    return x.detach().to(torch.float32, copy=True), *copies


def dequantize(x: Tensor, scaling: Any, transposed: bool, *user_scales: Any) -> Tensor:
    """Return `x` quantized and dequantized again, with a straight-through gradient."""
    codes, scale, zero, global_scale = _quantize_unpacked(x, scaling, transposed, *user_scales)
    rule = Scaling(*scaling)
    values = dequantized(rule.encoding.decode(codes), scale, zero, rule.block)
    values = values if global_scale is None else values * global_scale
    # Autograd sees only the copy, and so gives the identity's gradient.
    result = x.to(torch.float32, copy=True)
    with torch.no_grad():
        return result.copy_(values.mT if transposed else values)


def _quantize_unpacked(
    x: Tensor, scaling: Any, transposed: bool, *user_scales: Any
) -> tuple[Any, ...]:
    """Like `quantize`, but with one code in each element."""
    check_rank(x)
    scale, global_scale = (factor if factor is None else factor.detach() for factor in user_scales)
    values = COARSE(x.detach().float())
    values = values.mT if transposed else values
    return *quantized(values, Scaling(*scaling), scale, global_scale), global_scale
