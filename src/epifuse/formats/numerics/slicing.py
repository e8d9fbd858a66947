"""Views of a range of a quantized tensor, which share the memory of its parts.

Every shape and axis here has the packed axis last.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from epifuse.formats.numerics.packing import SWIZZLE_ROWS, row_bytes, swizzled_length
from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.numerics.pieces import BYTE_ALIGNED_COLUMNS
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scale_blocks import WHOLE, grid_shape
from epifuse.formats.numerics.sparse import kept_count, position_bytes


def granularity(parts: Parts, quant_spec: QuantSpec, axis: int) -> int:
    """Return the length at whose multiples the negative `axis` can be cut or joined.

    A cut may split neither a block of scales nor a byte of codes.
    """
    if axis < -2:
        return 1
    block_length = max(quant_spec.block[axis], 1) if quant_spec.block else 1
    if axis == -2:
        return block_length
    if parts.positions is not None:
        return math.lcm(block_length, BYTE_ALIGNED_COLUMNS)
    return math.lcm(block_length, 8 // math.gcd(recipe_of(quant_spec.format).encoding.bits, 8))


def shared_along(parts: Parts, quant_spec: QuantSpec, shape: Sequence[int], axis: int) -> set[str]:
    """Return the names of the parts that are the same at every index of the negative `axis`."""
    present = parts.present()
    if axis < -2:
        return {name for name, part in present.items() if not part.dim()}
    names = {"perm"} if axis == -2 else set()
    if quant_spec.block is None or quant_spec.block[axis] == WHOLE:
        names |= {"scale", "zero"}
    overall = parts.global_scale
    if axis == -1 or overall is None or not overall.dim() or overall.shape[-2] != shape[-2]:
        names.add("global_scale")
    return names & present.keys()


def sliced(
    parts: Parts, quant_spec: QuantSpec, shape: Sequence[int], axis: int, span: slice
) -> Parts:
    """Return views of the parts of the elements at `span` of the negative `axis`.

    `span` has a start, a stop and a step, and lies within the axis. Raises NotImplementedError,
    with the reason, if no views hold just those elements.
    """
    _check_span(parts, quant_spec, shape, axis, span)
    shared = shared_along(parts, quant_spec, shape, axis)

    def view(name: str, part: Tensor) -> Tensor:
        if name in shared:
            return part
        if axis < -2:
            return part[(*[slice(None)] * (len(shape) + axis), span)]
        first, last = (
            part_length(name, parts, quant_spec, shape, axis, end)
            for end in (span.start, span.stop)
        )
        if name == "scale" and quant_spec.swizzled:
            return part[..., first:last]
        return part[..., first : last : span.step, :] if axis == -2 else part[..., first:last]

    return Parts(**{name: view(name, part) for name, part in parts.present().items()})


def part_length(
    name: str, parts: Parts, quant_spec: QuantSpec, shape: Sequence[int], axis: int, length: int
) -> int:
    """Return how much of the part `name` holds the first `length` elements along `axis`."""
    if axis < -2:
        return length
    if name == "scale" and quant_spec.swizzled:
        return swizzled_length(length, grid_shape(shape, quant_spec.block)[-1])
    if name in ("scale", "zero"):
        assert quant_spec.block
        return (length + quant_spec.block[axis] - 1) // quant_spec.block[axis]
    if axis == -2:
        return length
    if parts.positions is not None:
        return position_bytes(length) if name == "positions" else kept_count(length)
    return row_bytes(length, recipe_of(quant_spec.format).encoding.bits)


def _check_span(
    parts: Parts, quant_spec: QuantSpec, shape: Sequence[int], axis: int, span: slice
) -> None:
    if axis == -1 and parts.perm is not None:
        raise NotImplementedError("`perm` stores that axis out of order")
    if axis == -1 and quant_spec.swizzled:
        raise NotImplementedError("swizzling interleaves the scales along that axis")
    unit, length = granularity(parts, quant_spec, axis), shape[axis]
    if axis == -2 and quant_spec.swizzled:
        unit = SWIZZLE_ROWS
    if span.step != 1 and (unit > 1 or axis == -1):
        raise NotImplementedError("its blocks and its packed codes allow no step along that axis")
    if any(end % unit and end != length for end in (span.start, span.stop)):
        raise NotImplementedError(
            f"its blocks and its packed codes allow a cut only at multiples of {unit} there"
        )
