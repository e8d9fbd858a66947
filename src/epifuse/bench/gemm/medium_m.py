"""Benchmarks of a few hundred rows, where memory and the tensor cores bound a matmul about equally.

Such matmuls come from short prompts, from chunked prefill and from large batches of generation.
"""

from collections.abc import Callable
from functools import partial

import torch

from epifuse.bench.gemm.decode import WEIGHT_SHAPES
from epifuse.bench.operands import checked, in_turn, label, normal, rotated_weights
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.runtime.timing import Benchmark

TITLE = "Speed relative to cuBLAS, sustained, with weights rotated out of L2. N x K"
SUMMARISED = True
FLAGS = ("--shape",)
SHAPES: list[Shape] = [
    (m, n, k)
    for n, k in ((3072, 2048), (2048, 8192), *WEIGHT_SHAPES)
    for m in (140, 200, 280, 384, 512, 700)
]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [partial(_measure, shape, options) for shape in options.shapes or SHAPES]


def _measure(shape: Shape, options: Options) -> list[Measurement]:
    m, n, k = shape
    a, weights = normal(options, m, k), rotated_weights(options, n, k)
    calls = {"ours": checked(a, weights), "cuBLAS": in_turn(torch.mm, a, weights)}
    times = Benchmark(calls).sustained(heat_s=0.3)
    return [Measurement(label((n, k)), f"M = {m}", times["ours"], times["cuBLAS"])]
