"""The CUDA types of quantized elements, and of their scales and zero points."""

from collections.abc import Iterable

import torch

from epifuse.codegen.cuda_text import CUDA_TYPES, named, template
from epifuse.formats.numerics.encodings import ENCODINGS, Float, Integer, Table
from epifuse.plan.tile.operand_specs import BlockGrid


def element_type(element: str) -> str:
    """Return the CUDA type that describes the encoding called `element`, such as "e2m1"."""
    encoding = ENCODINGS[element]
    if isinstance(encoding, Table):
        return template("CodeTable", element.upper())
    if isinstance(encoding, Integer):
        signed = named("Signed", encoding.least < 0)
        return "SignedByte" if encoding.bits == 8 else template("Nibble", signed)
    assert isinstance(encoding, Float)
    if encoding.bits == 8:
        return template("Fp8", CUDA_TYPES[encoding.dtype])
    return template("SmallFloat", encoding.bits, encoding.mantissa_bits, encoding.bias)


def tables(elements: Iterable[str | None]) -> list[str]:
    """Return the arrays of values that `element_type` refers to for table encodings like NF4."""
    return [
        f"const float {name.upper()}[] = {{{', '.join(f'{x!r}f' for x in encoding.values)}}};"
        for name in dict.fromkeys(elements)
        if name and isinstance(encoding := ENCODINGS[name], Table)
    ]


def part_type(part: str, grid: BlockGrid) -> str:
    """Return the element type of the "scale" or "zero" part. A uint8 scale holds e8m0."""
    return "e8m0" if part == "scale" and grid.dtype is torch.uint8 else CUDA_TYPES[grid.dtype]


def grid_type(part: str, grid: BlockGrid) -> str:
    """Return the CUDA type that finds a block's scale or zero point in memory."""
    swizzled = named("Swizzled", grid.swizzled)
    return template("BlockGrid", part_type(part, grid), grid.rows, grid.cols, swizzled)
