"""The rule for each elementwise ATen operator, which writes it in ops of the op table.

An operator with the name of an op maps to that op. The other rules here are for operators that
PyTorch treats as primitive. PyTorch decomposes all remaining elementwise operators into these.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from epifuse.errors import refuse
from epifuse.ir.op_table import OPS


class Term(NamedTuple):
    """A node's index, wrapped so that it cannot be mistaken for a Python integer operand."""

    node: int


Operand = Term | float


class Emitter(Protocol):
    """What a rule uses to add nodes."""

    dtype: torch.dtype  # the type that the operator computes in

    def __call__(self, op: str, *operands: Operand) -> Term:
        """Apply an op of the op table."""

    def literal(self, value: float) -> Term:
        """Return a constant, even if `value` equals the probe value of a run-time scalar."""

    def rounded(self, term: Term) -> Term:
        """Round `term` to `dtype`. Otherwise a 16-bit operator stays in fp32 until its result."""


Rule = Callable[..., Operand]


def _scaled(emit: Emitter, value: Operand, alpha: float) -> Operand:
    return value if alpha == 1 else emit("mul", value, alpha)


def _divide(emit: Emitter, x: Operand, y: Operand, rounding_mode: str | None = None) -> Term:
    is_16_bit = emit.dtype in (torch.float16, torch.bfloat16)
    if rounding_mode == "trunc" and is_16_bit and isinstance(y, Term):
        return emit("trunc", emit.rounded(emit("div", x, y)))  # as PyTorch does, for two tensors
    return emit(
        {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], x, y
    )


def _clamp(
    emit: Emitter, x: Operand, min: Operand | None = None, max: Operand | None = None
) -> Operand:
    if min is not None:
        x = emit("maximum", x, min)
    return x if max is None else emit("minimum", x, max)


def _power(emit: Emitter, x: Operand, exponent: Operand) -> Operand:
    """Return `x ** exponent`, with cheaper code than `pow` for the common constant exponents."""
    if isinstance(exponent, Term):
        return emit("pow", x, exponent)
    if exponent in (0.5, -0.5):
        return emit("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent in (-1, -2):
        return emit("div", 1, _power(emit, x, -exponent))
    if exponent == 1:
        return x
    if exponent in (2, 3, 4):
        return emit(
            "mul", _power(emit, x, exponent // 2), _power(emit, x, exponent - exponent // 2)
        )
    return emit("pow", x, emit.literal(exponent))


def _round(emit: Emitter, x: Operand, decimals: int = 0) -> Operand:
    if not emit.dtype.is_floating_point:
        return x
    if decimals == 0:
        return emit("round", x)
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    scale = emit.literal(10.0 ** abs(decimals))
    return emit(back, emit("round", emit(there, x, scale)), scale)


def _rounding(op: str) -> Rule:
    """Return the rule for floor, ceil or trunc, which leave an integer unchanged."""
    return lambda emit, x: emit(op, x) if emit.dtype.is_floating_point else x


def _ignoring_nan(op: str) -> Rule:
    """Return the rule for fmax or fmin, which return the other operand if one is NaN."""

    def rule(emit: Emitter, x: Operand, y: Operand) -> Term:
        unless_y_is_nan = emit("where", emit("ne", y, y), x, emit(op, x, y))
        return emit("where", emit("ne", x, x), y, unless_y_is_nan)

    return rule


def _single_op(op: str) -> Rule:
    """Return the rule that applies the single op `op`."""
    return lambda emit, *operands: emit(op, *operands)


def _gelu(emit: Emitter, x: Operand, approximate: str = "none") -> Term:
    return emit("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _gelu_backward(emit: Emitter, gradient: Operand, x: Operand, approximate: str = "none") -> Term:
    slope = emit("gelu_tanh_slope" if approximate == "tanh" else "gelu_slope", x)
    return emit("mul", gradient, slope)


def _rrelu(
    emit: Emitter,
    x: Operand,
    noise: Operand,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> Term:
    if training:
        raise refuse("it draws random slopes. Use it with training=False")
    slope = emit("mul", emit("add", lower, upper), 0.5)
    return emit("where", emit("gt", x, 0), x, emit("mul", x, slope))


def _fill(emit: Emitter, x: Operand, value: Operand, *_: Any) -> Operand:
    return value


RULES: dict[str, Rule] = {name: _single_op(name) for name in OPS} | {
    "add": lambda emit, x, y, alpha=1: emit("add", x, _scaled(emit, y, alpha)),
    "sub": lambda emit, x, y, alpha=1: emit("sub", x, _scaled(emit, y, alpha)),
    "rsub": lambda emit, x, y, alpha=1: emit("sub", y, _scaled(emit, x, alpha)),
    "div": _divide,
    "reciprocal": lambda emit, x: emit("div", 1, x),
    "pow": _power,
    "sgn": _single_op("sign"),
    "relu": lambda emit, x: emit("maximum", x, 0),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu_backward": lambda emit, gradient, x: emit("mul", gradient, emit("silu_slope", x)),
    "rrelu_with_noise": _rrelu,
    "clamp": _clamp,
    "clamp_min": _single_op("maximum"),
    "clamp_max": _single_op("minimum"),
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "round": _round,
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "trunc": _rounding("trunc"),
    "isnan": lambda emit, x: emit("ne", x, x),
    "masked_fill": lambda emit, x, mask, value: emit("where", mask, value, x),
    "fill": _fill,
    "copy": _fill,
    "logical_and": _single_op("bitwise_and"),
    "logical_or": _single_op("bitwise_or"),
    "logical_xor": _single_op("bitwise_xor"),
    "logical_not": _single_op("bitwise_not"),
    "__lshift__": _single_op("bitwise_left_shift"),
    "__rshift__": _single_op("bitwise_right_shift"),
}

# Operators that promote their operands to a common type, but return a bool.
COMPARISONS = frozenset({name for name, op in OPS.items() if op.result == torch.bool} | {"isnan"})
