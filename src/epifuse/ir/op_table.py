"""The op table: what each elementwise op means in PyTorch, and how CUDA computes it.

An activation that PyTorch can decompose into existing ops needs no entry. To add an op:

- Add an `Op` to `OPS`, with a PyTorch function, a CUDA expression and a cost. If the key is the
  name of an ATen operator with the same operands, lowering finds the entry by itself. Otherwise,
  add a rule that emits the op to `lowering/values/pointwise_rules.py`.
- Define any CUDA function that the expression calls in `kernels/common/math.cuh`.
- If the op has a fast approximation, give its error bound in `tests/epilogues/test_accuracy.py` and
  in the documentation.
- Use the op in a test epilogue. `tests/epilogues/test_tracing.py` checks that every op is covered.

No gradient is needed, because autodiff traces PyTorch's own backward formula. An activation's
derivative may still have an entry, named `<activation>_slope`, to give it a fast form.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from epifuse.ir import bit_ops


@dataclass(frozen=True)
class Op:
    """One elementwise op.

    All operands have one dtype, which is fp32, an integer type or bool. The exception is "where",
    whose first operand is a bool.
    """

    evaluate: Callable[..., torch.Tensor]  # the op in PyTorch, which defines its meaning
    cuda: str  # a CUDA expression, with {0}, {1}, ... for the operands
    cost: int = 1  # roughly the instruction issue slots per element, for the cost model
    fast_cuda: str = ""  # a faster approximation, used where `analysis.approximated_nodes` allows
    fast_cost: int = 0  # the issue slots of `fast_cuda`
    # A small error in an operand stays small in the result, so the operands may be approximated.
    tolerant: bool = False
    result: torch.dtype | None = None  # the result's dtype, if it differs from the operands'


def _library(evaluate: Callable[..., torch.Tensor], cost: int) -> Op:
    """Return the entry for a unary function that CUDA's math library has under the same name."""
    return Op(evaluate, evaluate.__name__ + "f({0})", cost)


def _approximated(
    evaluate: Callable[..., torch.Tensor], name: str, cost: int, fast_cost: int
) -> Op:
    """Return the entry for a function that `math.cuh` defines as both `name` and `fast::name`."""
    return Op(evaluate, name + "({0})", cost, "fast::" + name + "({0})", fast_cost, tolerant=True)


def _slope(backward: Callable[..., torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return an activation's derivative, given its ATen backward operator.

    A derivative is an op of its own because its fast form shares most of its work with the
    activation's fast form.
    """
    return lambda x: backward(torch.ones_like(x), x)


OPS: dict[str, Op] = {
    "add": Op(torch.add, "{0} + {1}", tolerant=True),
    "sub": Op(torch.sub, "{0} - {1}", tolerant=True),
    "mul": Op(torch.mul, "{0} * {1}", tolerant=True),
    "div": Op(torch.div, "{0} / {1}", 14, "fast::divide({0}, {1})", 8),
    "neg": Op(torch.neg, "-{0}", 0, tolerant=True),
    "abs": Op(torch.abs, "absolute({0})", 0, tolerant=True),
    "sign": Op(torch.sign, "({0} > 0) - ({0} < 0)", 4),
    "copysign": Op(torch.copysign, "copysignf({0}, {1})"),
    "maximum": Op(torch.maximum, "maximum({0}, {1})", 2, tolerant=True),
    "minimum": Op(torch.minimum, "minimum({0}, {1})", 2, tolerant=True),
    "where": Op(torch.where, "{0} ? {1} : {2}", 2, tolerant=True),
    "floor_divide": Op(torch.floor_divide, "floor_divide({0}, {1})", 80),
    "trunc_divide": Op(partial(torch.div, rounding_mode="trunc"), "trunc_divide({0}, {1})", 30),
    "remainder": Op(torch.remainder, "floor_remainder({0}, {1})", 60),
    "fmod": Op(torch.fmod, "trunc_remainder({0}, {1})", 60),
    "pow": Op(torch.pow, "power({0}, {1})", 80),
    "floor": Op(torch.floor, "floorf({0})", 8),
    "ceil": Op(torch.ceil, "ceilf({0})", 8),
    "trunc": Op(torch.trunc, "truncf({0})", 8),
    "round": Op(torch.round, "rintf({0})", 8),
    "eq": Op(torch.eq, "{0} == {1}", 2, result=torch.bool),
    "ne": Op(torch.ne, "{0} != {1}", 2, result=torch.bool),
    "lt": Op(torch.lt, "{0} < {1}", 2, result=torch.bool),
    "le": Op(torch.le, "{0} <= {1}", 2, result=torch.bool),
    "gt": Op(torch.gt, "{0} > {1}", 2, result=torch.bool),
    "ge": Op(torch.ge, "{0} >= {1}", 2, result=torch.bool),
    "signbit": Op(torch.signbit, "sign_bit({0})", 2, result=torch.bool),
    "bitwise_and": Op(torch.bitwise_and, "{0} & {1}"),
    "bitwise_or": Op(torch.bitwise_or, "{0} | {1}"),
    "bitwise_xor": Op(torch.bitwise_xor, "{0} ^ {1}"),
    "bitwise_not": Op(torch.bitwise_not, "invert({0})"),
    "bitwise_left_shift": Op(torch.bitwise_left_shift, "shift_left({0}, {1})", 3),
    "bitwise_right_shift": Op(torch.bitwise_right_shift, "shift_right({0}, {1})", 3),
    "exp": Op(torch.exp, "expf({0})", 10, "fast::exp({0})", 8),
    "exp2": _library(torch.exp2, 8),
    "expm1": _library(torch.expm1, 22),
    "log": _library(torch.log, 22),
    "log2": _library(torch.log2, 26),
    "log10": _library(torch.log10, 24),
    "log1p": _library(torch.log1p, 30),
    "sqrt": _library(torch.sqrt, 14),
    "rsqrt": _library(torch.rsqrt, 8),
    "sin": Op(torch.sin, "sinf({0})", 100, "fast::sin({0})", 12),
    "cos": Op(torch.cos, "cosf({0})", 100, "fast::cos({0})", 12),
    "tan": _library(torch.tan, 100),
    "asin": _library(torch.asin, 25),
    "acos": _library(torch.acos, 25),
    "atan": _library(torch.atan, 25),
    "atan2": Op(torch.atan2, "atan2f({0}, {1})", 60),
    "sinh": _library(torch.sinh, 30),
    "cosh": _library(torch.cosh, 20),
    "asinh": _library(torch.asinh, 50),
    "acosh": _library(torch.acosh, 50),
    "atanh": _library(torch.atanh, 45),
    "erf": _library(torch.erf, 26),
    "erfc": _library(torch.erfc, 45),
    "erfinv": _library(torch.erfinv, 30),
    "special_erfcx": Op(torch.special.erfcx, "erfcxf({0})", 45),
    "i0": Op(torch.i0, "bessel_i0({0})", 45),
    "hypot": Op(torch.hypot, "hypotf({0}, {1})", 25),
    "nextafter": Op(torch.nextafter, "nextafterf({0}, {1})", 15),
    "logaddexp": Op(torch.logaddexp, "log_add_exp({0}, {1})", 45),
    "lgamma": _library(torch.lgamma, 200),
    "tanh": Op(torch.tanh, "tanhf({0})", 20, "fast::tanh({0})", 8, tolerant=True),
    "sigmoid": _approximated(torch.sigmoid, "sigmoid", 18, 16),
    "silu": _approximated(F.silu, "silu", 19, 8),
    "gelu": _approximated(F.gelu, "gelu", 30, 12),
    "gelu_tanh": _approximated(partial(F.gelu, approximate="tanh"), "gelu_tanh", 28, 8),
    "silu_slope": _approximated(_slope(torch.ops.aten.silu_backward), "silu_slope", 28, 6),
    "gelu_slope": _approximated(_slope(torch.ops.aten.gelu_backward), "gelu_slope", 42, 10),
    "gelu_tanh_slope": _approximated(
        _slope(partial(torch.ops.aten.gelu_backward, approximate="tanh")), "gelu_tanh_slope", 32, 8
    ),
    # The identity. It marks a value that is about to be quantized, so that fast approximations may
    # compute the value.
    "coarse": Op(torch.clone, "{0}", 0),
    # Bit casts, and the building blocks of top-k, indexing and random numbers (see `bit_ops`).
    "float_bits": Op(lambda x: x.view(torch.int32), "__float_as_int({0})", 0, result=torch.int32),
    "bits_float": Op(
        lambda x: x.view(torch.float32), "__int_as_float({0})", 0, result=torch.float32
    ),
    "float_order": Op(bit_ops.float_order, "float_order({0})", 5, result=torch.int32),
    "ordered_float": Op(bit_ops.ordered_float, "ordered_float({0})", 2, result=torch.float32),
    "key": Op(bit_ops.key, "make_key({0}, {1})", 0, result=torch.int64),
    "in_range": Op(bit_ops.in_range, "u64({0}) < u64({1}) ? i32({0}) : -1", 3, result=torch.int32),
    "philox": Op(bit_ops.philox, "philox({0}, {1})", 30, result=torch.float32),
}


def identity(op: str, dtype: torch.dtype) -> float:
    """Return the identity element of the reduction `op`: the value that leaves it unchanged."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if dtype.is_floating_point:
        return math.inf if op == "amin" else -math.inf
    return torch.iinfo(dtype).max if op == "amin" else torch.iinfo(dtype).min
