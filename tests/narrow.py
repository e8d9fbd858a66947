"""Narrow operands whose values, and whose products' sums, are exact in every kernel."""

import torch

import epifuse as ef
from epifuse.formats.blocks import grid_shape, parsed_block
from epifuse.formats.packing import pack, swizzled
from epifuse.formats.recipes import E8M0, recipe_of, settled


def exact(target, shape, format, block=None, scale_dtype=None, *, zero=None, **options):
    """Codes stand for small whole numbers, and scales are 1/2, 1 or 2. `zero` is its dtype."""
    encoding, device = recipe_of(format).encoding, target.device
    block, scale_dtype = settled(format, parsed_block(block), scale_dtype)
    values = torch.randint(-4, 5, shape, device=device).float()
    codes = encoding.encode(values.abs() if format == "uint4" else values)
    grid = grid_shape(shape, block)
    powers = torch.randint(-1, 2, grid, device=device)
    scale = (powers + 127).byte() if scale_dtype == E8M0 else (2.0**powers).to(scale_dtype)
    if options.get("swizzle"):
        scale = swizzled(scale)
    if zero:
        options["zero"] = torch.randint(0, 4, grid, device=device).to(zero)
    if options.pop("shuffled", False):
        options["perm"] = torch.rand(*shape[:-2], shape[-1], device=device).argsort()
    codes = pack(codes, encoding.bits)
    return ef.QTensor.from_parts(codes, format, block, scale=scale, columns=shape[-1], **options)


def operand(target, shape, kind):
    """`kind` is a dtype, or the arguments of `exact`. A leading "2:4" prunes it."""
    kind = kind if isinstance(kind, tuple) else (kind,)
    if kind[0] == "2:4":
        return ef.sparsify(operand(target, shape, kind[1:]), prune=True)
    if isinstance(kind[0], torch.dtype):
        return torch.randint(-3, 4, shape, device=target.device).to(kind[0])
    *positional, options = kind if isinstance(kind[-1], dict) else (*kind, {})
    return exact(target, shape, *positional, **options)


def operands(target, a_kind, b_kind, m=70, n=200, k=640):
    return operand(target, (m, k), a_kind), operand(target, (n, k), b_kind).T
