"""A QTensor that is made of computed parts, and passes its gradient to the value it stands for."""

import json

import torch
from torch import Tensor

from epifuse.formats.numerics.parts import Outline, Parts
from epifuse.formats.qtensor import QTensor, straight_through, value_dtype

_LIBRARY = torch.library.Library("epifuse", "FRAGMENT")
_LIBRARY.define("standing_for(Tensor value, Tensor?[] parts, str outline) -> Tensor")


def standing_for(value: Tensor, parts: Parts, outline: Outline) -> Tensor:
    """It takes the shape and the dtype of `value`, whose elements are not read."""
    if torch.compiler.is_exporting():  # which records operators, but not a constructor
        return torch.ops.epifuse.standing_for(value, [*parts], json.dumps(outline))  # type: ignore[no-any-return]
    return _made(value, parts, outline)


def _made(value: Tensor, parts: Parts, outline: Outline) -> Tensor:
    dtype = value_dtype(value.dtype)
    return straight_through(value, lambda _: QTensor(parts, outline, value.shape, dtype))


def _run(value: Tensor, parts: list[Tensor], outline: str) -> Tensor:
    format, block, *flags = json.loads(outline)
    return _made(value, Parts(*parts), Outline(format, block and tuple(block), *flags))


_LIBRARY.impl("standing_for", _run, "CompositeImplicitAutograd")
