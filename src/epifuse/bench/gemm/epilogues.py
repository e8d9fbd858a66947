"""Benchmarks of epilogues: a transformer's, those of `ef.fusions`, and an MoE router's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import epifuse as ef
from epifuse import fusions
from epifuse.bench.operands import STREAM_BYTES, label, streamer
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.runtime.timing import Benchmark

TITLE = "Speed relative to the peer, sustained. M x N x K"
SUMMARISED = False
FLAGS = ("--shape", "--compile")
SHAPES: list[Shape] = [(8192, 14336, 4096), (16384, 3072, 768)]
ROUTER_SHAPE = (16384, 128, 4096)
HEAD = 128

Make = Callable[..., Tensor]
Calls = Iterator[tuple[str, tuple[Any, ...]]]


def swiglu(acc: Tensor) -> Tensor:
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


def attention_inputs(
    acc: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor
) -> Any:
    """Split a QKV projection into heads, and apply RMSNorm and RoPE to the queries and keys."""

    def prepared(x: Tensor, weight: Tensor) -> Tensor:
        first, second = F.rms_norm(x, (HEAD,), weight, 1e-6).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    heads = acc.shape[-1] // HEAD
    kv_heads = heads // 6
    q, k, v = acc.unflatten(-1, (heads, HEAD)).split([heads - 2 * kv_heads, kv_heads, kv_heads], -2)
    return prepared(q, q_weight), prepared(k, k_weight), v


def residual_and_squares(acc: Tensor, residual: Tensor) -> Any:
    hidden = acc + residual
    return hidden, hidden.float().square().sum(-1)


def router(acc: Tensor) -> Any:
    top = acc.topk(8)
    return top.values.softmax(-1), top.indices


def transformer_calls(make: Make, m: int, n: int) -> Calls:
    """Yield the name, and the epilogue with its arguments, of each epilogue that fits M x N."""
    if n % 2 == 0:
        yield "SwiGLU", (swiglu,)
    if n % HEAD == 0 and n >= 6 * HEAD:
        tables = make(m, 1, HEAD // 2), make(m, 1, HEAD // 2)
        yield "QKV + head norm + RoPE", (attention_inputs, *tables, make(HEAD), make(HEAD))
    yield "residual + row sum of squares", (residual_and_squares, make(m, n))


def catalogue_calls(make: Make, m: int, n: int) -> Calls:
    """Yield each epilogue of `ef.fusions` that has one full-size result, by its upstream name.

    Where an epilogue takes an activation, that is the exact (erf) GELU.
    """
    c, aux = make(m, n), make(m, n)
    linear, common = fusions.linear_combination, (0.5, 2.0, c)
    with_gelu = partial(linear, activation=fusions.gelu)
    in_fp8 = partial(
        fusions.scaled_linear_combination, activation=fusions.gelu, dtype=torch.float8_e4m3fn
    )
    yield "ScaledAcc", (linear, 0.5)
    yield "LinearCombination", (linear, *common)
    yield "LinCombEltAct", (with_gelu, *common)
    for axis, vectors in (("Row", make(3, m, 1)), ("Col", make(3, n))):
        yield f"LinCombPer{axis}Bias", (linear, *common, vectors[0])
        yield f"LinCombPer{axis}BiasEltAct", (with_gelu, *common, vectors[0])
        yield f"Per{axis}LinCombPer{axis}BiasEltAct", (with_gelu, *vectors[1:], c, vectors[0])
        yield f"ScaledLinCombPer{axis}BiasEltAct", (in_fp8, *common, vectors[0], 0.5, 2.0, 0.5, 2.0)
    after = partial(fusions.residual_after_activation, activation=fusions.gelu)
    yield "PerColResAddPerColBiasEltAct", (after, *vectors[1:], c, vectors[0])
    backward = partial(fusions.activation_gradient, derivative=fusions.d_gelu)
    yield "LinCombDeEltAct", (backward, aux, 0.5)
    yield "LinCombDeEltActDePerRowBias", (partial(backward, bias_dim=-1), aux, 0.5)
    if n >= 4:
        yield "LinCombTopKSoftmaxCol", (partial(fusions.topk_softmax, k=4), 0.5)
    elementwise = partial(fusions.bias_elementwise, activation=fusions.gelu, store_t=False)
    yield "BiasElementwise", (elementwise, vectors[0], *common)
    yield "PerChannelScalingBiasElementwise", (elementwise, *vectors, c)
    for name in ("relu", "threshold_relu", "tanh", "sigmoid", "silu", "hard_swish", "gelu_taylor"):
        yield name, (getattr(fusions, name),)
    yield "snake", (fusions.snake, vectors[0].abs() + 0.5)
    yield "d_relu_bits", (fusions.d_relu_bits, ef.pack_bits(c > 0))


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    shapes = options.shapes or SHAPES
    tables = [
        partial(measure, shape, options)
        for shape in shapes
        for measure in (_transformer, _catalogue)
    ]
    return [*tables, partial(_router, options)]


def _operands(shape: Shape, options: Options) -> tuple[Make, Tensor, Tensor]:
    m, n, k = shape
    make = partial(torch.randn, device="cuda", dtype=options.dtype)
    return make, make(m, k), (make(n, k) / k**0.5).T


def checked_epilogue(
    a: Tensor, b: Tensor, epilogue: Callable[..., Any], *args: Any
) -> Callable[[], Any]:
    """Check the first result of a fused call, and return the call to time.

    The reference is the epilogue run by PyTorch on epifuse's own fp32 matmul.
    """
    call = partial(ef.matmul, a, b, epilogue, *args)
    widened = (x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)
    acc = ef.matmul(a, b, out_dtype=torch.float32)
    actual, expected = (
        x[0] if isinstance(x, tuple) else x for x in (call(), epilogue(acc, *widened))
    )
    torch.testing.assert_close(
        actual.float(), expected.float(), rtol=torch.finfo(actual.dtype).eps, atol=2**-8
    )
    return call


def _transformer(shape: Shape, options: Options) -> list[Measurement]:
    make, a, b = _operands(shape, options)
    calls = dict(transformer_calls(make, *shape[:2]))
    timed_calls: dict[Any, Callable[[], object]] = {"cuBLAS": partial(torch.mm, a, b)}
    torch.compiler.reset()
    for name, (epilogue, *args) in calls.items():
        timed_calls[name] = checked_epilogue(a, b, epilogue, *args)
        if options.torch_compile:
            timed_calls[name, "compile"] = partial(
                torch.compile(_in_pytorch, dynamic=False), a, b, epilogue, *args
            )
    times = Benchmark(timed_calls).sustained()
    return [
        Measurement(f"{name} / {peer}", label(shape), times[name], times[key])
        for name in calls
        for peer, key in (("cuBLAS", "cuBLAS"), ("compile", (name, "compile")))
        if key in times
    ]


def _in_pytorch(a: Tensor, b: Tensor, epilogue: Callable[..., Any], *args: Any) -> Any:
    return epilogue(a @ b, *args)


def _catalogue(shape: Shape, options: Options) -> list[Measurement]:
    """Time each epilogue against the plain `ef.matmul` plus the time to stream its arguments."""
    make, a, b = _operands(shape, options)
    calls = dict(catalogue_calls(make, *shape[:2]))
    ours = {name: checked_epilogue(a, b, *call) for name, call in calls.items()}
    times = Benchmark({**ours, "plain": partial(ef.matmul, a, b), "stream": streamer()}).sustained()

    def floor_us(call: tuple[Any, ...]) -> float:
        extra_bytes = sum(x.nbytes for x in call if isinstance(x, Tensor))
        return times["plain"] + times["stream"] * extra_bytes / STREAM_BYTES

    return [
        Measurement(f"{name} / plain + bytes", label(shape), times[name], floor_us(call))
        for name, call in calls.items()
    ]


def _router(options: Options) -> list[Measurement]:
    """Time a top-8 router against the time to stream its operands from memory."""
    _, a, b = _operands(ROUTER_SHAPE, options)
    times = Benchmark({"ours": checked_epilogue(a, b, router), "stream": streamer()}).sustained()
    floor_us = times["stream"] * (a.nbytes + b.nbytes) / STREAM_BYTES
    return [
        Measurement(
            "router, top 8 / streaming its operands", label(ROUTER_SHAPE), times["ours"], floor_us
        )
    ]
