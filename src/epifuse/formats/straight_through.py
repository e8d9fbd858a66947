"""A QTensor that is made of computed parts, and passes its gradient to the value it stands for."""

import json

import torch
from torch import Tensor

from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.qtensor import QTensor, straight_through, value_dtype

_LIBRARY = torch.library.Library("epifuse", "FRAGMENT")
_LIBRARY.define("make_qtensor(Tensor value, Tensor?[] parts, str outline) -> Tensor")


def make_qtensor(value: Tensor, parts: Parts, outline: QuantSpec) -> Tensor:
    """It takes the shape and the dtype of `value`, whose elements are not read."""
    if torch.compiler.is_exporting():  # which records operators, but not a constructor
        return torch.ops.epifuse.make_qtensor(value, [*parts], json.dumps(outline))  # type: ignore[no-any-return]
    return _made(value, parts, outline)


def _made(value: Tensor, parts: Parts, outline: QuantSpec) -> Tensor:
    dtype = value_dtype(value.dtype)
    return straight_through(value, lambda _: QTensor(parts, outline, value.shape, dtype))


def _run(value: Tensor, parts: list[Tensor], outline: str) -> Tensor:
    format, block, *flags = json.loads(outline)
    return _made(value, Parts(*parts), QuantSpec(format, block and tuple(block), *flags))


_LIBRARY.impl("make_qtensor", _run, "CompositeImplicitAutograd")
