"""What a format's name stands for."""

from typing import Any, NamedTuple

import torch

from epifuse.formats.numerics.encodings import ENCODINGS, Encoding
from epifuse.formats.numerics.scale_blocks import Block

E8M0 = torch.float8_e8m0fnu
VALUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_DTYPES = (*VALUE_DTYPES, torch.float8_e4m3fn, E8M0)


class Recipe(NamedTuple):
    element: str
    block: Block = None  # if the name implies one, and then a type of scale too
    scale_dtype: torch.dtype | None = None

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.element]


RECIPES = {name: Recipe(name) for name in ENCODINGS} | {
    "mxfp8": Recipe("e4m3", (1, 32), E8M0),
    "mxfp6": Recipe("e2m3", (1, 32), E8M0),
    "mxfp4": Recipe("e2m1", (1, 32), E8M0),
    "nvfp4": Recipe("e2m1", (1, 16), torch.float8_e4m3fn),
}


def recipe_of(format: str) -> Recipe:
    return RECIPES[format]


def check_format(format: Any, sparse: bool = False) -> None:
    """Sparse products have 8-bit and 16-bit codes, and no dense QTensor has the latter."""
    widths = (8, 16) if sparse else (4, 6, 8)
    known = [name for name, own in RECIPES.items() if own.encoding.bits in widths]
    if not isinstance(format, str) or format not in known:
        raise ValueError(f"format={format!r} must be one of {', '.join(known)}.")


def settled(format: str, block: Block, scale_dtype: Any) -> tuple[Block, torch.dtype | None]:
    """The block and the type of scale, with what the name implies filled in."""
    recipe = recipe_of(format)
    if scale_dtype is not None and scale_dtype not in SCALE_DTYPES:
        raise TypeError(f"A scale cannot be {scale_dtype!r}. Use one of {SCALE_DTYPES}.")
    if recipe.block is None:
        return block, scale_dtype
    if block not in (None, recipe.block) or scale_dtype not in (None, recipe.scale_dtype):
        raise ValueError(
            f"{format} has a {recipe.scale_dtype} scale for each {recipe.block[1]} elements. "
            f"For another block or type of scale, use format={recipe.element!r}."
        )
    return recipe.block, recipe.scale_dtype


def check_swizzle(block: Block, scale_dtype: torch.dtype) -> None:
    if block is None or block[0] != 1 or scale_dtype.itemsize != 1:
        raise ValueError(
            f"Only one-byte scales of blocks along the packed axis can be swizzled, and these are "
            f"{scale_dtype} with block={block}. Leave `swizzle` out."
        )
