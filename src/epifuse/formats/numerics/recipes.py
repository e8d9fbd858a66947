"""Format names, and the element type, block shape and scale dtype that each name implies.

Every element type in `encodings.ENCODINGS` is a format name already, and leaves the block and the
scale dtype to the caller. To add a name that fixes them, as "mxfp4" does, add a `Recipe` to
`RECIPES`. It needs a key of `ENCODINGS`, a block as (rows, columns), and one of `SCALE_DTYPES`.
Then list the name in the docstring of `ef.quantize`.
"""

from typing import Any, NamedTuple

import torch

from epifuse.formats.numerics.encodings import ENCODINGS, Encoding
from epifuse.formats.numerics.scale_blocks import Block

E8M0 = torch.float8_e8m0fnu  # a power of two in one byte: the scale of the MX formats
VALUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_DTYPES = (*VALUE_DTYPES, torch.float8_e4m3fn, E8M0)


class Recipe(NamedTuple):
    """What a format name implies. `block` and `scale_dtype` are both set, or both None."""

    element: str  # a key of ENCODINGS
    block: Block = None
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
    """Raise ValueError unless `format` names a dense format, or with `sparse` a 2:4 format.

    Sparse matmuls take 8-bit and 16-bit codes. No dense QTensor has 16-bit codes.
    """
    widths = (8, 16) if sparse else (4, 6, 8)
    known = [name for name, recipe in RECIPES.items() if recipe.encoding.bits in widths]
    if not isinstance(format, str) or format not in known:
        raise ValueError(f"format={format!r} must be one of {', '.join(known)}.")


def resolved_block_and_dtype(
    format: str, block: Block, scale_dtype: Any
) -> tuple[Block, torch.dtype | None]:
    """Return the block and the scale dtype, filling in those that `format` implies.

    Raises an error if the caller's values conflict with the format's.
    """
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
    """Raise ValueError unless scales of this block and dtype can be stored swizzled."""
    if block is None or block[0] != 1 or scale_dtype.itemsize != 1:
        raise ValueError(
            f"Only one-byte scales of blocks along the packed axis can be swizzled, and these are "
            f"{scale_dtype} with block={block}. Leave `swizzle` out."
        )
