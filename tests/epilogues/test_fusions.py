"""Each upstream name that `ef.fusions` covers, against its formula in float64."""

import math
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_rounded, in_float64

import epifuse as ef
from epifuse import fusions as fs

M, N = 70, 88
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def logistic(x):
    return 1 / (1 + (-x).exp())


def normal_cdf(x):
    return (1 + (x / math.sqrt(2)).erf()) / 2


def taylor_tanh(x):
    return (0.7978845608 * (x + 0.044715 * x**3)).tanh()


def f(x):
    return x * logistic(x)


def linear(t):
    return t.alpha * t.acc + t.beta * t.c


def fp8(x, dtype):
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)


def scaled_z(t, bias):
    return 0.25 * t.beta * t.c + (2 * 4 * t.alpha * t.acc + bias)


def top_softmax(logits, k):
    top = logits.sort(descending=True).values[:, :k]
    return torch.where(logits >= top[:, -1:], logits.exp() / top.exp().sum(1, keepdim=True), 0)


def d_gelu(g, x):
    h = taylor_tanh(x)
    return g * ((1 + h) / 2 + x * (1 - h * h) * (0.7978845608 + 0.1070322243 * x * x) / 2)


with_f = partial(fs.linear_combination, activation=fs.silu)
scaled_f = partial(fs.scaled_linear_combination, activation=fs.silu, dtype=E4M3)
SCALES = (2.0, 4.0, 0.25, 16.0, 0.5)

# Each entry has the call's epilogue and arguments, and then the formula.
OPERATIONS = {
    "ScaledAcc": (lambda t: (fs.linear_combination, t.alpha), lambda t: t.alpha * t.acc),
    "LinearCombination": (lambda t: (fs.linear_combination, t.alpha, t.beta, t.c), linear),
    "LinCombEltAct": (lambda t: (with_f, t.alpha, t.beta, t.c), lambda t: f(linear(t))),
    "PerColResAddPerColBiasEltAct": (
        lambda t: (
            partial(fs.residual_after_activation, activation=fs.silu),
            *t.Col[1:],
            t.c,
            t.Col[0],
        ),
        lambda t: f(t.Col[1] * t.acc + t.Col[0]) + t.Col[2] * t.c,
    ),
    "LinCombDeEltAct": (
        lambda t: (
            partial(fs.activation_gradient, derivative=fs.d_gelu),
            t.aux,
            t.alpha,
            t.beta,
            t.c,
        ),
        lambda t: d_gelu(linear(t), t.aux),
    ),
    "LinCombDeEltActDePerRowBias": (
        lambda t: (
            partial(fs.activation_gradient, derivative=fs.d_relu_z, bias_dim=-1),
            t.aux,
            t.alpha,
            t.beta,
            t.c,
        ),
        lambda t: (linear(t) * (t.aux >= 0), (linear(t) * (t.aux >= 0)).sum(1)),
    ),
    "LinCombTopKSoftmaxCol": (
        lambda t: (partial(fs.topk_softmax, k=4), t.alpha, t.beta, t.c),
        lambda t: top_softmax(linear(t), 4),
    ),
    "LinearCombinationBiasElementwise": (
        lambda t: (
            partial(fs.bias_elementwise, combine=torch.mul, activation=fs.silu),
            t.Col[0],
            t.alpha,
            t.beta,
            t.c,
        ),
        lambda t: (f(linear(t) * t.Col[0]), linear(t) * t.Col[0]),
    ),
    "LinearCombinationPerChannelScalingBiasElementwise": (
        lambda t: (partial(fs.bias_elementwise, activation=fs.silu, store_t=False), *t.Col, t.c),
        lambda t: f(t.Col[1] * t.acc + t.Col[2] * t.c + t.Col[0]),
    ),
}


def along(axis):
    def bias(t):
        return getattr(t, axis)[0]

    def common(t):
        return t.alpha, t.beta, t.c, bias(t)

    return {
        f"LinCombPer{axis}Bias": (
            lambda t: (fs.linear_combination, *common(t)),
            lambda t: linear(t) + bias(t),
        ),
        f"LinCombPer{axis}BiasEltAct": (
            lambda t: (with_f, *common(t)),
            lambda t: f(linear(t) + bias(t)),
        ),
        f"LinCombPer{axis}BiasEltActAux": (
            lambda t: (partial(with_f, aux=torch.float16), *common(t)),
            lambda t: (f(linear(t) + bias(t)), linear(t) + bias(t)),
        ),
        f"Per{axis}LinCombPer{axis}BiasEltAct": (
            lambda t: (with_f, *getattr(t, axis)[1:], t.c, bias(t)),
            lambda t: f(getattr(t, axis)[1] * t.acc + getattr(t, axis)[2] * t.c + bias(t)),
        ),
        f"ScaledLinCombPer{axis}BiasEltAct": (
            lambda t: (scaled_f, *common(t), *SCALES),
            lambda t: fp8(16 * f(scaled_z(t, bias(t))), E4M3),
        ),
        f"ScaledLinCombPer{axis}BiasEltActAmaxAux": (
            lambda t: (partial(scaled_f, aux=E5M2, amax=True), *common(t), *SCALES),
            lambda t: (
                fp8(16 * f(z := scaled_z(t, bias(t))), E4M3),
                fp8(0.5 * z, E5M2),
                f(z).abs().max(),
                z.abs().max(),
            ),
        ),
    }


OPERATIONS |= along("Row") | along("Col")

# Each entry has a function of the accumulator and a full-size tensor, and then its formula.
ACTIVATIONS = {
    "Identity": (lambda x, y: fs.identity(x), lambda x, y: x),
    "Scale": (lambda x, y: fs.scaled(x, 1.5), lambda x, y: 1.5 * x),
    "ReLu": (lambda x, y: fs.relu(x), lambda x, y: x * (x > 0)),
    "LowerBound": (lambda x, y: fs.relu(x, 0.5), lambda x, y: torch.where(x < 0.5, 0.5, x)),
    "Clamp": (
        lambda x, y: fs.clamp(x, y, 1.0),
        lambda x, y: x.maximum(y).minimum(torch.ones_like(x)),
    ),
    "LeakyReLU": (lambda x, y: fs.leaky_relu(x, 0.25), lambda x, y: x * (0.25 + 0.75 * (x > 0))),
    "ThresholdReLU": (
        lambda x, y: fs.threshold_relu(x, 0.5, 2.0),
        lambda x, y: (x * (x > 0.5)).clamp(max=2),
    ),
    "Tanh": (lambda x, y: fs.tanh(x), lambda x, y: 2 * logistic(2 * x) - 1),
    "Sigmoid": (lambda x, y: fs.sigmoid(x), lambda x, y: logistic(x)),
    "SiLu": (lambda x, y: fs.silu(x), lambda x, y: f(x)),
    "HardSwish": (lambda x, y: fs.hard_swish(x), lambda x, y: x * (x + 3).clamp(0, 6) / 6),
    "GELU": (lambda x, y: fs.gelu(x), lambda x, y: x * normal_cdf(x)),
    "GELU_taylor": (lambda x, y: fs.gelu_taylor(x), lambda x, y: x * (1 + taylor_tanh(x)) / 2),
    "ElementwiseFilter": (
        lambda x, y: fs.elementwise_filter(x, 0.25, 9.0),
        lambda x, y: x + 8.75 * (x == 0.25),
    ),
    "Snake": (lambda x, y: fs.snake(x, y + 1), lambda x, y: x + ((y + 1) * x).sin() ** 2 / (y + 1)),
    "dGELU": (fs.d_gelu, d_gelu),
    "dReLU": (fs.d_relu, lambda g, mask: g * (mask != 0)),
    "dReLU_Z": (fs.d_relu_z, lambda g, x: g * (x >= 0)),
    "Relu2": (lambda x, y: fs.relu2(x), lambda x, y: x * x * (x > 0)),
    "SwiGlu": (
        lambda x, y: (fs.swiglu(y, x), fs.swiglu(y, x, 1.702, 1.0, 0.5)),
        lambda x, y: (
            y * f(x),
            (y.clamp(-0.5, 0.5) + 1) * (g := x.clamp(max=0.5)) * logistic(1.702 * g),
        ),
    ),
    "GeGlu": (
        lambda x, y: (fs.geglu(y, x), fs.geglu(y, x, 0.5, 1.0, 0.5)),
        lambda x, y: (
            y * x * normal_cdf(x),
            (y.clamp(-0.5, 0.5) + 1) * (g := x.clamp(max=0.5)) * normal_cdf(g / 2),
        ),
    ),
}
ACTIVATIONS |= {
    f"Scaled{name}": (
        lambda x, y, name=name: fs.scaled(x, 1.5, activation=lambda x: ACTIVATIONS[name][0](x, y)),
        lambda x, y, name=name: 1.5 * ACTIVATIONS[name][1](x, y),
    )
    for name in ("SiLu", "HardSwish", "GELU", "GELU_taylor")
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(target, name):
    call, formula = OPERATIONS[name]
    a, b = target.operands(M, N)
    tensors = {
        "alpha": torch.tensor(0.5, device=target.device),
        "beta": torch.tensor(-2.0, device=target.device),
        "c": target.grid(M, N),
        "aux": target.grid(M, N) * 4,
        "Row": target.grid(3, M, 1),
        "Col": target.grid(3, N),
    }
    exact = SimpleNamespace(acc=in_float64(a, b), **{key: t.double() for key, t in tensors.items()})
    assert_rounded(target.matmul(a, b, *call(SimpleNamespace(**tensors))), formula(exact))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(target, name):
    function, formula = ACTIVATIONS[name]
    a, b, y = *target.operands(), target.grid(M, N)
    assert_rounded(target.matmul(a, b, function, y), formula(in_float64(a, b), y.double()))


def test_the_docs_list_every_name():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "fusions.md").read_text()
    assert set(re.findall(r"\w+", page)) >= {*OPERATIONS, *ACTIVATIONS}


def test_a_beta_of_zero_ignores_c(target):
    a, b = (
        torch.ones(shape, dtype=torch.bfloat16, device=target.device)
        for shape in ((8, 16), (16, 8))
    )
    c = torch.full((8, 8), math.nan, device=target.device)
    for beta in (0, 0.0, torch.zeros((), device=target.device)):
        assert (target.matmul(a, b, fs.linear_combination, 1.0, beta, c) == 16).all()
    assert target.matmul(a, b, fs.linear_combination, 1.0, c.new_zeros(8), c).isnan().all()
    hopper = ef.Config(arch="sm_90")
    reads = [
        "TmaLoad"
        in ef.explain(ef.matmul, a, b, fs.linear_combination, 1.0, beta, c, config=hopper).source
        for beta in (0.0, 1.0)
    ]
    assert reads == [False, True]


def test_scales_for_each_batch_and_captured_tensors(target):
    a, b, c = target.grid(3, M, 40), target.grid(40, N), target.normal(3, M, N)
    alpha, beta = target.normal(3, 1, 1), target.normal(3, 1, 1)
    epilogue = partial(fs.linear_combination, alpha=alpha, beta=beta, c=c)
    expected = alpha.double() * in_float64(a, b) + beta.double() * c.double()
    assert_rounded(target.matmul(a, b, epilogue, out_dtype=torch.float32), expected)


def test_a_one_bit_aux_drives_the_gradient(target):
    a, b = target.operands()
    bias = target.grid(N)
    bias[3] = math.nan
    z = in_float64(a, b) + bias
    passed = ((z >= -1) & (z <= 2)) | z.isnan()
    forward = partial(
        fs.linear_combination, activation=partial(fs.clamp, low=-1.0, high=2.0), aux="mask"
    )
    _, mask = target.matmul(a, b, forward, 1.0, 0.0, None, bias)
    assert np.array_equal(mask.cpu(), np.packbits(passed.cpu(), axis=-1, bitorder="little"))
    backward = partial(fs.activation_gradient, derivative=fs.d_relu_bits, bias_dim=-2)
    gradient = in_float64(a, b) * passed
    assert_rounded(target.matmul(a, b, backward, mask), (gradient, gradient.sum(0)))


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_softmax_of_the_top_three(target, offset):
    a, b = target.operands(1, 8)
    ramp = torch.arange(8.0, device=target.device) + offset
    weights = target.matmul(
        a * 0, b, partial(fs.topk_softmax, k=3), 1.0, 1.0, ramp, out_dtype=torch.float32
    )
    assert weights[0].tolist() == pytest.approx([0] * 5 + [0.090, 0.245, 0.665], abs=5e-4)


def test_the_amax_of_no_rows_is_zero(target):
    epilogue = partial(fs.scaled_linear_combination, dtype=E4M3, amax=True)
    assert target.matmul(*target.operands(m=0), epilogue)[1] == 0


def test_only_fp8_results_are_scaled_and_have_an_amax(cpu):
    a, b = cpu.operands()
    epilogue = partial(
        fs.scaled_linear_combination,
        scale_d=4.0,
        scale_aux=2.0,
        dtype=torch.float16,
        aux=E4M3,
        amax=True,
    )
    z = in_float64(a, b)
    assert_rounded(ef.matmul(a, b, epilogue), (z, 2 * z, z.abs().max()))
