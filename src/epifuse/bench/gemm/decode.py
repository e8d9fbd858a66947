"""Benchmarks of small-M matmuls, whose weights come from memory as they do in token generation."""

from collections.abc import Callable
from functools import partial

import torch

import epifuse as ef
from epifuse.bench.gemm.epilogues import checked_epilogue, transformer_calls
from epifuse.bench.operands import (
    STREAM_BYTES,
    checked,
    in_turn,
    label,
    normal,
    rotated_weights,
    streamer,
)
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.runtime.timing import Benchmark

TITLE = "Speed relative to the peer, sustained, with weights rotated out of L2. M x N x K"
SUMMARISED = True
FLAGS = ("--shape",)
WEIGHT_SHAPES = (4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)  # of Llama-3-8B
SHAPES: list[Shape] = [(m, n, k) for n, k in WEIGHT_SHAPES for m in (1, 8, 32, 128)]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [partial(_measure, shape, options) for shape in options.shapes or SHAPES]


def _measure(shape: Shape, options: Options) -> list[Measurement]:
    m, n, k = shape
    a, weights = normal(options, m, k), rotated_weights(options, n, k)
    ours = {"plain": checked(a, weights)}
    for name, call in transformer_calls(partial(normal, options), m, n):
        checked_epilogue(a, weights[0], *call)
        ours[name] = in_turn(ef.matmul, a, weights, *call)
    peers = {"cuBLAS": in_turn(torch.mm, a, weights), "stream": streamer()}
    times = Benchmark(ours | peers).sustained()
    stream_us = times["stream"] * weights[0].nbytes / STREAM_BYTES
    return [
        *(
            Measurement(label(shape), f"{name} / cuBLAS", times[name], times["cuBLAS"])
            for name in ours
        ),
        Measurement(label(shape), "plain / streaming the weights", times["plain"], stream_us),
    ]
