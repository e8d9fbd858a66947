"""What `ef.quantize` gives inside an epilogue.

It is recorded as one step, since its dozens of operations would be too slow to run on every call.
"""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from epifuse.formats.blocks import Block, turned
from epifuse.formats.packing import pack
from epifuse.formats.parts import Outline, Parts
from epifuse.formats.qtensor import QTensor, straight_through, value_dtype
from epifuse.formats.request import Request
from epifuse.formats.scaling import Scaling, check_rank, dequantized, quantized
from epifuse.program.assembly import Compound, unstored
from epifuse.program.proxy import Proxy, refuse_here


class Quantized(Compound):
    """It reads as a QTensor does, and becomes one if it is returned."""

    def __init__(self, x: Proxy, request: Request) -> None:
        if request.outline.swizzled:
            refuse_here("swizzled scales", "a kernel stores only plain ones. Leave `swizzle` out")
        self._x, self._tape, self._request = x, x.pool.tape, request
        scaling, outline, scale, global_scale = request
        self._arguments = x, tuple(scaling), outline.transposed, scale, global_scale
        self._stored = self._tape.call(quantize, self._arguments)
        self.format, self.axis = outline.format, -2 if outline.transposed else -1
        self.global_scale = global_scale

    def _oriented(self, place: int) -> Tensor:
        part: Tensor = self._stored[place]
        return part.mT if self.axis == -2 and (self.block or not place) else part

    @property
    def shape(self) -> torch.Size:
        return self._x.shape

    @property
    def block(self) -> Block:
        block = self._request.outline.block
        return turned(block) if self.axis == -2 else block

    @property
    def codes(self) -> Tensor:
        return self._oriented(0).to(self._request.scaling.encoding.dtype)

    @property
    def scale(self) -> Tensor:
        """One of e8m0 is its byte, since an epilogue has no such type."""
        return self._oriented(1).to(self._request.scaling.stored_dtype)

    @property
    def zero(self) -> Tensor | None:
        return self._oriented(2) if self._request.scaling.has_zero else None

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        values: Tensor = self._tape.call(dequantize, self._arguments)
        return values if dtype is None else values.to(dtype)

    def __getattr__(self, name: str) -> NoReturn:
        refuse_here(
            f"`{name}` of a quantised value", "use its `dequantize()`, or return it as it is"
        )

    def taken_apart(self) -> tuple[Tensor, list[Tensor], Any]:
        scaling, outline, _, global_scale = self._request
        names = ["codes", "scale", *["zero"] * scaling.has_zero]
        parts = [self._stored[place] for place in range(len(names))]
        if global_scale is not None:
            names.append("global_scale")
            parts.append(self._stored[3])
        outer = self._tape.call(unstored, (self._x,))
        return outer, parts, partial(_assembled, outline, names)


def _assembled(outline: Outline, names: list[str], outer: Tensor, *stored: Tensor) -> Tensor:
    parts = Parts(**dict(zip(names, stored, strict=True)))
    dtype = value_dtype(outer.dtype)
    return straight_through(outer, lambda _: QTensor(parts, outline, outer.shape, dtype))


# The two steps. Errors quote their names.


def quantize(x: Tensor, scaling: Any, transposed: bool, *given: Any) -> tuple[Any, ...]:
    codes, *others = _unpacked(x, scaling, transposed, *given)
    return pack(codes, Scaling(*scaling).encoding.bits), *others


def dequantize(x: Tensor, scaling: Any, transposed: bool, *given: Any) -> Tensor:
    codes, scale, zero, global_scale = _unpacked(x, scaling, transposed, *given)
    own = Scaling(*scaling)
    values = dequantized(own.encoding.decode(codes), scale, zero, own.block)
    values = values if global_scale is None else values * global_scale
    # Autograd sees only the copy, and so gives the identity's gradient.
    result = x.to(torch.float32, copy=True)
    with torch.no_grad():
        return result.copy_(values.mT if transposed else values)


def _unpacked(x: Tensor, scaling: Any, transposed: bool, *given: Any) -> tuple[Any, ...]:
    check_rank(x)
    scale, global_scale = (own if own is None else own.detach() for own in given)
    values = x.detach().mT if transposed else x.detach()
    return *quantized(values, Scaling(*scaling), scale, global_scale), global_scale
