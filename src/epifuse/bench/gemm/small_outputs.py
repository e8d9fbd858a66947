"""Benchmarks of matmuls with few output tiles: weight gradients with a long K, and batches."""

from collections.abc import Callable
from functools import partial

import torch

from epifuse.bench.operands import checked, label, normal
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.runtime.timing import Benchmark

TITLE = "Speed relative to the peer, sustained. M x N x K"
SUMMARISED = False
FLAGS = ("--shape",)
GRADIENTS: list[Shape] = [(768, 768, 65536), (1024, 4096, 32768), (256, 256, 131072)]
BATCHES = [(64, (512, 512, 512)), (16, (2048, 128, 2048))]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    gradients = [partial(_gradient, shape, options) for shape in options.shapes or GRADIENTS]
    batches = [partial(_batch, *batch, options) for batch in BATCHES if not options.shapes]
    return [*gradients, *batches]


def _gradient(shape: Shape, options: Options) -> list[Measurement]:
    m, n, k = shape
    a, b = normal(options, k, m).T, normal(options, k, n, fan_in=k)
    return _measure(f"{label(shape)}, both MN-major", a, b)


def _batch(count: int, shape: Shape, options: Options) -> list[Measurement]:
    m, n, k = shape
    a, b = normal(options, count, m, k), normal(options, count, k, n, fan_in=k)
    return _measure(f"{count} of {label(shape)}", a, b)


def _measure(case: str, a: torch.Tensor, b: torch.Tensor) -> list[Measurement]:
    times = Benchmark({"ours": checked(a, [b]), "cuBLAS": partial(torch.matmul, a, b)}).sustained()
    return [Measurement(case, "plain / cuBLAS", times["ours"], times["cuBLAS"])]
