"""Power-of-two scales that keep fp32 values within fp16's range during training.

An epilogue can bring an accumulator of any magnitude into range, as a norm does. The saved
accumulator, and its gradient, may then overflow or underflow fp16 although every input and result
fits. Dividing by a power of two first gives fp32's range with fp16's precision, and changes no bit
of a value that was in range. bfloat16 has fp32's range, and needs no scales.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import Builder, Node, Piece, Result, ancestors

_MANTISSA_BITS = 23  # of fp32
_EXPONENT_BIAS = 127
_TOP_EXPONENT = 14  # the largest scaled value is below 2^15, so rounding cannot overflow it
_BLOCK_WIDTHS = (32, 16, 8)  # a kernel reduces multiples of 8 columns within its registers
_MODERATE = 2.0**7  # a factor from 1 / this to this leaves a gradient in its cotangent's range
_SLOPES = frozenset(["silu_slope", "gelu_slope", "gelu_tanh_slope"])
_BOUNDED = _SLOPES | {"tanh", "sigmoid", "erf", "sin", "cos", "sign"}
_ARITHMETIC = frozenset(
    ["add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum", "where", "cast", "coarse"]
)


def fits_unscaled(nodes: Sequence[Node], index: int, live: Collection[int]) -> bool:
    """Whether node `index` can be saved as fp16 with no scale, given the `live` backward nodes.

    An activation's derivative can, because it is bounded. So can a value that is used only for the
    derivative of `sigmoid` or `tanh`: those are flat at both zero and infinity, so underflow and
    overflow lose nothing.
    """

    def users(of: int) -> list[int]:
        return [user for user in live if of in nodes[user].operands]

    def is_tanh_slope(tanh: int) -> bool:
        return nodes[tanh].op == "tanh" and all(
            (nodes[square].op, nodes[square].operands) == ("mul", (tanh, tanh))
            and all(nodes[user].op == "sub" for user in users(square))
            for square in users(tanh)
        )

    if nodes[index].op in _SLOPES:
        return True
    readers = users(index)
    return bool(readers) and all(nodes[at].op == "sigmoid" or is_tanh_slope(at) for at in readers)


def block_width(width: int) -> int | None:
    """Return how many adjacent columns share a scale, or None if no block size divides `width`."""
    return next((block for block in _BLOCK_WIDTHS if width % block == 0), None)


def scaled_by_blocks(builder: Builder, value: int, block: int) -> tuple[int, int]:
    """Add nodes that divide the fp32 `value` by a scale for each `block` columns.

    Returns the scaled value in fp16, and the scales' biased exponents in uint8.
    """
    width = builder.nodes[value].width
    magnitudes = _finite_magnitude(builder, value)
    largest = builder.add(Node("amax", torch.float32, (magnitudes,), width // block, group=block))
    by_block = _exponent(builder, builder.pick(largest, Columns.run(width // block)))
    by_column = _exponent(builder, builder.pick(largest, blocks_of_columns(width, block)))
    scaled = _divided(builder, value, by_column)
    return builder.cast(scaled, torch.float16), builder.cast(by_block, torch.uint8)


def blocks_of_columns(width: int, block: int) -> Columns:
    """Return the index of the block that each of `width` columns lies in."""
    return Columns.fit(np.arange(width) // block)


def power_of_two(builder: Builder, exponent: int) -> int:
    """Add a node for the fp32 power of two whose biased exponent is the node `exponent`."""
    shift = builder.constant(_MANTISSA_BITS, torch.int32)
    bits = builder.apply(
        "bitwise_left_shift", torch.int32, builder.cast(exponent, torch.int32), shift
    )
    return builder.apply("bits_float", torch.float32, bits)


def scaled_as_a_whole(builder: Builder, gradient: Result) -> tuple[Result, Result]:
    """Return an accumulator's gradient divided by one scale, and that scale as a 0-d result.

    The dgrad matmul sums over the gradient's columns and the wgrad matmul over its rows, so no
    finer scale could be applied after both.
    """
    values = [builder.cast(piece.node, torch.float32) for piece in gradient.pieces]
    by_row = []
    for value in values:
        magnitudes, width = _finite_magnitude(builder, value), builder.nodes[value].width
        by_row.append(_largest(builder, magnitudes, group=width) if width > 1 else magnitudes)
    maximum = functools.partial(builder.apply, "maximum", torch.float32)
    largest = functools.reduce(maximum, by_row) if by_row else builder.constant(0, torch.float32)
    if axes := tuple(sorted(dim for dim in gradient.dims if dim < 0)):
        largest = _largest(builder, largest, axes=axes)
    exponent = _exponent(builder, largest)
    pieces = tuple(
        Piece(_divided(builder, value, exponent), piece.columns)
        for value, piece in zip(values, gradient.pieces, strict=True)
    )
    scale = Result((), torch.float32, (Piece(power_of_two(builder, exponent), Columns()),))
    return gradient._replace(dtype=torch.float32, pieces=pieces), scale


def scaled_tensor(gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scale a gradient that PyTorch computed, as `scaled_as_a_whole` does within a Program."""
    magnitudes = gradient.float().abs().nan_to_num(nan=0, posinf=0)
    largest = magnitudes.amax() if magnitudes.numel() else magnitudes.sum()
    exponent = ((largest.view(torch.int32) >> _MANTISSA_BITS) - _TOP_EXPONENT).clamp(min=1)
    scale = (exponent << _MANTISSA_BITS).view(torch.float32)
    return (gradient.float() / scale).half(), scale


def scalars_in_gradient(
    nodes: Sequence[Node], gradient: Result, from_cotangent: Collection[int]
) -> frozenset[int] | None:
    """Return the sources of the scalars by which `gradient` multiplies or divides its cotangents.

    If all those scalars pass `is_moderate`, the gradient needs no scale. Returns None if some other
    factor may have any magnitude, as a tensor or the accumulator itself may.
    """
    factors, divisors = list[int](), list[int]()
    for index in ancestors(nodes, (piece.node for piece in gradient.pieces)):
        if index in from_cotangent:
            coefficients = [
                operand for operand in nodes[index].operands if operand not in from_cotangent
            ]
            (divisors if nodes[index].op == "div" else factors).extend(coefficients)
    bounded = {
        index for index, node in enumerate(nodes) if node.op in _BOUNDED or node.dtype == torch.bool
    }
    parts = [nodes[index] for index in ancestors(nodes, factors, bounded) if index not in bounded]
    divisors += (node.operands[1] for node in parts if node.op == "div")
    parts += (nodes[index] for index in ancestors(nodes, divisors))  # a bounded divisor may be tiny
    for node in parts:
        is_moderate_constant = node.op == "constant" and is_moderate(node.value)
        if not (is_moderate_constant or node.op == "number" or node.op in _ARITHMETIC):
            return None
    return frozenset(node.source for node in parts if node.op == "number")


def is_moderate(scalar: Any) -> bool:
    """Whether `scalar` is known to be zero or near 1. A compiled graph's run-time scalar is not."""
    return isinstance(scalar, int | float) and (
        scalar == 0 or 1 / _MODERATE <= abs(scalar) <= _MODERATE
    )


def _finite_magnitude(builder: Builder, value: int) -> int:
    """Add `abs(value)`, with 0 for infinity and NaN, which must not spoil their block's scale."""
    magnitude = builder.apply("abs", torch.float32, builder.apply("coarse", torch.float32, value))
    finite = builder.apply("lt", torch.bool, magnitude, builder.constant(math.inf, torch.float32))
    return builder.masked(finite, magnitude)


def _largest(builder: Builder, magnitudes: int, **over: Any) -> int:
    return builder.pick(builder.add(Node("amax", torch.float32, (magnitudes,), **over)), Columns())


def _exponent(builder: Builder, largest: int) -> int:
    """Add the biased exponent of the scale that brings `largest` to the top of fp16's range."""
    exponent = builder.apply("float_bits", torch.int32, largest)
    steps = ("bitwise_right_shift", _MANTISSA_BITS), ("sub", _TOP_EXPONENT), ("maximum", 1)
    for op, operand in steps:
        exponent = builder.apply(op, torch.int32, exponent, builder.constant(operand, torch.int32))
    return exponent


def _divided(builder: Builder, value: int, exponent: int) -> int:
    """Add `value` divided by the power of two that has the biased `exponent`."""
    twice_bias = builder.constant(2 * _EXPONENT_BIAS, torch.int32)
    inverse = power_of_two(builder, builder.apply("sub", torch.int32, twice_bias, exponent))
    return builder.apply("mul", torch.float32, value, inverse)
