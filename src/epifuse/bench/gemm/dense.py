"""Benchmarks of large dense matmuls: plain, with bias and GELU, with a residual, and transposed."""

from collections.abc import Callable
from functools import partial

import torch

import epifuse as ef
from epifuse.bench.operands import bias_gelu, by_columns, label
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.runtime.timing import Benchmark
from epifuse.torch_compat import addmm_activation

TITLE = "Speed relative to the peer, sustained (burst). M x N x K"
SUMMARISED = True
FLAGS = ("--shape", "--compile")
SHAPES: list[Shape] = [
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 14336, 4096),
    (16384, 3072, 768),
    (8192, 4096, 1024),
    (2048, 2048, 2048),
    (1000, 1000, 1000),
    (5000, 6144, 2560),
    (1024, 4096, 4096),
]
_COMPARISONS = [
    ("plain", "cuBLAS"),
    ("GELU", "cuBLAS"),
    ("GELU", "cuBLASLt"),
    ("GELU", "compile"),
    ("GELU", "max-autotune"),
    ("residual", "addmm_"),
    ("A transposed", "plain"),
    ("B transposed", "plain"),
    ("both transposed", "plain"),
]


def bias_residual(acc: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return acc + bias + residual


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [partial(_measure, shape, options) for shape in options.shapes or SHAPES]


def _measure(shape: Shape, options: Options) -> list[Measurement]:
    m, n, k = shape
    random = partial(torch.randn, device="cuda", dtype=options.dtype)
    a, b, bias, residual = random(m, k), (random(n, k) / k**0.5).T, random(n), random(m, n)
    a_by_columns, b_by_rows, out = by_columns(a), b.contiguous(), torch.empty_like(residual)

    ours = {
        "plain": (partial(ef.matmul, a, b, out=out)),
        "GELU": partial(ef.matmul, a, b, bias_gelu, bias, out=out),
        "residual": partial(ef.matmul, a, b, bias_residual, bias, residual, out=residual),
        "A transposed": partial(ef.matmul, a_by_columns, b, out=out),
        "B transposed": partial(ef.matmul, a, b_by_rows, out=out),
        "both transposed": partial(ef.matmul, a_by_columns, b_by_rows, out=out),
    }
    acc = a.float() @ b.float()
    expected = {"GELU": bias_gelu(acc, bias), "residual": bias_residual(acc, bias, residual)}
    for name, call in ours.items():
        out.fill_(torch.nan)
        torch.testing.assert_close(call().float(), expected.get(name, acc), rtol=2**-7, atol=1e-3)

    peers: dict[str, Callable[[], object]] = {
        "cuBLAS": lambda: torch.mm(a, b, out=out),
        "cuBLASLt": lambda: addmm_activation(bias, a, b, use_gelu=True, out=out),
        "addmm_": lambda: residual.addmm_(a, b),
    }
    if options.torch_compile:
        torch.compiler.reset()
        for name, mode in (("compile", "default"), ("max-autotune", "max-autotune-no-cudagraphs")):
            peers[name] = partial(torch.compile(_in_pytorch, mode=mode, dynamic=False), a, b, bias)

    benchmark = Benchmark({**ours, **peers}, replay_ms=1.5)
    burst, sustained = benchmark.bursts(), benchmark.sustained()
    return [
        Measurement(
            label(shape),
            f"{name} / {peer}",
            sustained[name],
            sustained[peer],
            burst[name],
            burst[peer],
        )
        for name, peer in _COMPARISONS
        if peer in sustained
    ]


def _in_pytorch(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return bias_gelu(a @ b, bias)
