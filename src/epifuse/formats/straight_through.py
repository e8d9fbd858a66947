"""Builds a QTensor from computed parts, with a straight-through gradient.

The QTensor's gradient passes unchanged to the unquantized value, as if quantizing were the
identity.
"""

import json

import torch
from torch import Tensor

from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.qtensor import QTensor, straight_through, value_dtype

_LIBRARY = torch.library.Library("epifuse", "FRAGMENT")
# Exported graphs store the operator's name and the names of its arguments, so neither may change.
_LIBRARY.define("standing_for(Tensor value, Tensor?[] parts, str outline) -> Tensor")


def make_qtensor(value: Tensor, parts: Parts, quant_spec: QuantSpec) -> Tensor:
    """Return a QTensor of `parts`, whose gradient flows to `value`.

    The QTensor takes the shape and the dtype of `value`, whose elements are not read.
    """
    if torch.compiler.is_exporting():  # export records operators, but not a constructor
        return torch.ops.epifuse.standing_for(value, [*parts], json.dumps(quant_spec))  # type: ignore[no-any-return]
    return _construct(value, parts, quant_spec)


def _construct(value: Tensor, parts: Parts, quant_spec: QuantSpec) -> Tensor:
    dtype = value_dtype(value.dtype)
    return straight_through(value, lambda _: QTensor(parts, quant_spec, value.shape, dtype))


def _run(value: Tensor, parts: list[Tensor], quant_spec: str) -> Tensor:
    """Implement `make_qtensor` as an operator, which takes the QuantSpec as JSON."""
    format, block, *flags = json.loads(quant_spec)
    return _construct(value, Parts(*parts), QuantSpec(format, block and tuple(block), *flags))


_LIBRARY.impl("standing_for", _run, "CompositeImplicitAutograd")
