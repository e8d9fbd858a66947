"""Elementwise functions that between them reach every row of the op table."""

import math

import torch
import torch.nn.functional as F

# Of the accumulator alone. Its values are multiples of 1/16, within about 6 of zero.
ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "elu": lambda x: F.elu(x, 0.7),
    "celu": lambda x: F.celu(x, 1.3),
    "selu": F.selu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "rrelu": F.rrelu,
    "softplus": lambda x: F.softplus(x, 2.0, 5.0),
    "softsign": F.softsign,
    "softshrink": F.softshrink,
    "hardshrink": F.hardshrink,
    "tanhshrink": F.tanhshrink,
    "hardtanh": lambda x: F.hardtanh(x, -0.5, 2.0),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "logsigmoid": F.logsigmoid,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "threshold": lambda x: F.threshold(x, 0.25, -3.0),
    "dropout_off": lambda x: F.dropout(x, 0.1, training=False),
    "module": torch.nn.Sequential(torch.nn.GELU(), torch.nn.ReLU(inplace=True)),
    "gelu_by_hand": lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))),
}

# Of the accumulator and a full-size tensor of multiples of 1/4.
ARITHMETIC = {
    "operators": lambda x, y: (x + y, x - y, x * y, -x, +x, abs(x), 2 - x, 1.5 * x + 1),
    "division": lambda x, y: (x / y, 3 / x, x / 3, x.reciprocal()),
    "rounded_division": lambda x, y: (x // (y + 2), x % (y - 2), torch.fmod(x, y + 2), torch.div(x, y + 2, rounding_mode="trunc")),
    "alpha": lambda x, y: (torch.add(x, y, alpha=0.5), torch.sub(x, y, alpha=3), torch.rsub(x, y, alpha=2.0)),
    "powers": lambda x, y: (x**2, x**3, x.square(), x**-1, x.abs() ** 0.5, x.abs() ** -0.5, x**0, x**5),
    "general_powers": lambda x, y: (2.0**x, x.abs() ** y, x.abs() ** 1.5),
    "rounding": lambda x, y: (x.floor(), x.ceil(), x.round(), x.trunc(), x.frac(), x.round(decimals=1)),
    "signs": lambda x, y: (x.sign(), x.sgn(), torch.copysign(x, y + 0.125), torch.signbit(y), torch.heaviside(x, y)),
    "extremes": lambda x, y: (torch.maximum(x, y), torch.min(x, y), torch.fmax(x.sqrt(), y), torch.fmin(y, x.sqrt()), torch.maximum(x.sqrt(), y)),
    "clamps": lambda x, y: (x.clamp(-1, 1), x.clamp(min=0.5), x.clamp(max=y), x.clamp_min(-0.25), x.clip(y, y + 1)),
    "comparisons": lambda x, y: (x == y, x != y, x < y, x <= 0.5, x > 0, y >= x),
    "logic": lambda x, y: ((x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0), torch.logical_and(x, y), torch.logical_not(x)),
    "where": lambda x, y: (torch.where(x > y, x, y), torch.where(x > 0, x, 0.0), x.masked_fill(y > 0, -math.inf), x * (y > 0), torch.where(x > 0, 1, -1)),
    "non_finite": lambda x, y: ((x / y).isnan(), (x / y).isinf(), (x / y).isfinite(), (x / y).nan_to_num(1.0, 2.0, -2.0)),
    "exponentials": lambda x, y: (x.exp(), x.exp2(), x.expm1(), torch.logaddexp(x, y)),
    "logarithms": lambda x, y: (x.log(), x.log2(), x.log10(), x.log1p(), x.sqrt(), x.rsqrt()),
    "trigonometry": lambda x, y: (x.sin(), x.cos(), y.tan() + x, y.asin() + x, y.acos(), x.atan(), torch.atan2(x, y + 2)),
    "hyperbolic": lambda x, y: (x.sinh(), x.cosh(), x.asinh(), x.acosh(), y.atanh()),
    "special": lambda x, y: (x.erf(), x.erfc(), y.erfinv(), (x.abs() + 1).lgamma()),
    "ternary": lambda x, y: (torch.lerp(x, y, 0.25), torch.addcmul(x, y, y, value=0.5), torch.addcdiv(x, y, y + 2)),
    "factories": lambda x, y: (x + torch.ones_like(x), torch.full_like(x, 2.5), torch.maximum(x, x.new_zeros(())), torch.zeros_like(x, dtype=torch.int32)),
    "integer_casts": lambda x, y: (x.int(), x.long(), x.short(), x.to(torch.int8), x.abs().byte(), x.bool()),
    "integers": lambda x, y: (x.int() // 2, x.int() % 3, x.long() * 3 + 1, x.int().abs(), x.int() ** 5, x.int().clamp(-1, 2), x.int() / 2),
    "bits": lambda x, y: (x.int() << 2, x.int() >> 1, x.int() & 6, ~x.int(), torch.fmod(x.int(), 3), x.int().sign()),
}
