"""What `ef.quantize` gives inside an epilogue.

It is recorded as one step, since its dozens of operations would be too slow to run on every call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from epifuse.formats.numerics.options import Request
from epifuse.formats.numerics.packing import pack, row_bytes, swizzled, swizzled_length
from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.numerics.scale_blocks import WHOLE, Block, grid_shape, turned, turned_shape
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
from epifuse.ir.graph import ROWS
from epifuse.lowering.decompositions import COARSE
from epifuse.lowering.subclass_results import Builder, Compound, to_be_swizzled, unstored

Convert = Callable[[Request, Tensor], Parts]  # quantises a real tensor


class Quantized(Compound):
    """It reads as a QTensor does, and becomes one if it is returned."""

    def __init__(self, x: Proxy, request: Request, convert: Convert) -> None:
        self._x, self._tape = x, x.pool.tape
        scaling, outline, scale, global_scale = request
        if scaling.computes_global_scale:
            self._tape.computes_global_scale = True
            global_scale = self._tape.call(find_global_scale, (x, tuple(scaling)))
            scaling = scaling._replace(computes_global_scale=False)
        self._request = request = Request(scaling, outline, scale, global_scale)
        self._arguments = x, tuple(scaling), outline.transposed, scale, global_scale
        self._later = convert if _crosses_rows(x, request) else None
        if self._later:
            self._tape.crosses_rows = True
            self._stored = self._tape.call(kept, (x, scale, global_scale))
        else:
            self._stored = self._tape.call(quantize, self._arguments)
        self.format, self.axis = outline.format, -2 if outline.transposed else -1
        self.global_scale = global_scale

    def _oriented(self, place: int) -> Tensor:
        # The step that was put off raises, unless the product can be transposed.
        stored = self._tape.call(quantize, self._arguments) if self._later else self._stored
        part: Tensor = stored[place]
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
        if self._request.outline.swizzled:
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
            f"`{name}` of a quantised value", "use its `dequantize()`, or return it as it is"
        )

    def taken_apart(self) -> tuple[Tensor, list[Tensor], Builder]:
        scaling, outline, scale, global_scale = self._request
        present = {"values": True, "scale": scale is not None}
        if not self._later:
            present = {"codes": True, "scale": True, "zero": scaling.has_zero}
        present["global_scale"] = global_scale is not None
        places = {name: place for place, name in enumerate(present) if present[name]}
        parts = [self._stored[place] for place in places.values()]
        swizzles_later = outline.swizzled and not self._later
        if swizzles_later and has_own_rows(self._x, outline.transposed):
            parts[1], swizzles_later = self._tape.call(to_be_swizzled, (parts[1],)), False
        outer = self._tape.call(unstored, (self._x,))
        return outer, parts, _Builder(scaling, outline, tuple(places), self._later, swizzles_later)


def has_own_rows(x: Proxy, transposed: bool) -> bool:
    """Whether the rows of its matrices are the product's, and its other dimensions the batch."""
    *batch, rows, columns = turned_shape(x.pool.tape.dims_of(x.reference[0]), transposed)
    return rows in (ROWS, 1) and columns >= 0 and all(own < ROWS or own == 1 for own in batch)


def _crosses_rows(x: Proxy, request: Request) -> bool:
    """Whether a block, or a byte of codes, holds some of the product's rows but not all."""
    scaling, outline, *_ = request
    grouped = [size not in (1, WHOLE) for size in outline.block or (1, 1)]
    grouped[-1] |= scaling.encoding.bits < 8
    if True not in grouped:
        return False
    dims = turned_shape(x.pool.tape.dims_of(x.reference[0]), outline.transposed)
    return any(flag and dim < 0 for flag, dim in zip(grouped, dims[-2:], strict=False))


class _Builder(NamedTuple):
    scaling: Scaling
    outline: QuantSpec
    names: tuple[str, ...]  # of what is stored
    later: Convert | None  # if that is the values, and not yet the codes
    swizzles: bool  # the scales, which were stored plainly

    @property
    def later_step(self) -> str:
        if self.later:
            return "quantises stored fp32 values, because its blocks hold several rows"
        return "swizzles the stored scales, whose rows are not the product's" * self.swizzles

    def __call__(self, outer: Tensor, *stored: Tensor) -> Tensor:
        found = dict(zip(self.names, stored, strict=True))
        if self.later:
            given = found.get("scale"), found.get("global_scale")
            parts = self.later(Request(self.scaling, self.outline, *given), found["values"])
        else:
            parts = Parts(**found)
            parts = parts._replace(scale=swizzled(parts.scale)) if self.swizzles else parts
        return make_qtensor(outer, parts, self.outline)

    def stand_in(self, outer: Tensor) -> Tensor:
        def blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty((), dtype=dtype, device=outer.device).expand(shape)

        scaling, encoding = self.scaling, self.scaling.encoding
        *rows, columns = shape = turned_shape(outer.shape, self.outline.transposed)
        scales = grid = grid_shape(shape, scaling.block)
        if self.outline.swizzled:
            scales = *grid[:-2], swizzled_length(*grid[-2:])
        parts = Parts(
            blank((*rows, row_bytes(columns, encoding.bits)), encoding.dtype),
            blank(scales, scaling.stored_dtype),
            blank(grid, torch.uint8) if scaling.has_zero else None,
            blank((), torch.float32) if "global_scale" in self.names else None,
        )
        return make_qtensor(outer, parts, self.outline)


# The steps. Errors quote their names.


def quantize(x: Tensor, scaling: Any, transposed: bool, *given: Any) -> tuple[Any, ...]:
    codes, *others = _unpacked(x, scaling, transposed, *given)
    return pack(codes, Scaling(*scaling).encoding.bits), *others


def find_global_scale(x: Tensor, scaling: Any) -> Tensor:
    """The default global scale of `x`, which the other steps then take as a given one."""
    return global_scale_for(finite_amax(COARSE(x.detach().float())), Scaling(*scaling))


def kept(x: Tensor, *given: Any) -> tuple[Any, ...]:
    """What a later step needs in order to quantise."""
    copies = (own if own is None else own.detach().clone() for own in given)
    return x.detach().to(torch.float32, copy=True), *copies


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
    values = COARSE(x.detach().float())
    values = values.mT if transposed else values
    return *quantized(values, Scaling(*scaling), scale, global_scale), global_scale
