"""The CUDA types that stand for narrow elements, and for their scales and zero points."""

from collections.abc import Iterable

import torch

from epifuse.codegen.cuda_text import CUDA_TYPES, named, template
from epifuse.formats.numerics.encodings import ENCODINGS, Float, Integer, Table
from epifuse.plan.tile.operand_specs import BlockGrid


def element_type(element: str) -> str:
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
    """The declarations that `element_type` needs."""
    return [
        f"const float {name.upper()}[] = {{{', '.join(f'{own!r}f' for own in encoding.values)}}};"
        for name in dict.fromkeys(elements)
        if name and isinstance(encoding := ENCODINGS[name], Table)
    ]


def part_type(part: str, grid: BlockGrid) -> str:
    """A scale in bytes is e8m0."""
    return "e8m0" if part == "scale" and grid.dtype is torch.uint8 else CUDA_TYPES[grid.dtype]


def grid_type(part: str, grid: BlockGrid) -> str:
    swizzled = named("Swizzled", grid.swizzled)
    return template("BlockGrid", part_type(part, grid), grid.rows, grid.cols, swizzled)
