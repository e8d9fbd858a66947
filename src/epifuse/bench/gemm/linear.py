"""Benchmarks of the three matmuls with which a transformer's linear layers train."""

from collections.abc import Callable
from functools import partial

import torch

from epifuse.bench.operands import checked, label, normal
from epifuse.bench.report import Measurement, Options, Shape
from epifuse.runtime.timing import Benchmark

TITLE = "Speed relative to cuBLAS, sustained (burst). Tokens x outputs x inputs"
SUMMARISED = True
FLAGS = ("--shape",)
_TOKENS = 8192
# A model's width, the outputs of its QKV projection, and those of its MLP's first layer before and
# after the activation.
_MODELS = {
    "GPT-2": (768, 2304, 3072, 3072),
    "Qwen2.5-1.5B": (1536, 2048, 17920, 8960),
    "Llama-3.2-1B": (2048, 3072, 16384, 8192),
    "Llama-3-8B": (4096, 6144, 28672, 14336),
    "Llama-3-70B": (8192, 10240, 57344, 28672),
}
SHAPES: list[Shape] = [
    (_TOKENS, *weight)
    for width, qkv, up, hidden in _MODELS.values()
    for weight in ((qkv, width), (width, width), (up, width), (width, hidden))
]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [partial(_measure, shape, options) for shape in options.shapes or SHAPES]


def _matmuls(shape: Shape, options: Options) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Return the operands of a layer's matmuls, in the layouts that training gives them."""
    tokens, outputs, inputs = shape
    x, weight = normal(options, tokens, inputs), normal(options, outputs, inputs, fan_in=inputs)
    grad_output = normal(options, tokens, outputs, fan_in=max(tokens, outputs))
    return {
        "forward": (x, weight.T),
        "input gradient": (grad_output, weight),
        "weight gradient": (grad_output.T, x),
    }


def _measure(shape: Shape, options: Options) -> list[Measurement]:
    operands = _matmuls(shape, options)
    ours = {(name, "ours"): checked(a, [b]) for name, (a, b) in operands.items()}
    peers = {(name, "peer"): partial(torch.mm, a, b) for name, (a, b) in operands.items()}
    benchmark = Benchmark({**ours, **peers}, replay_ms=1.5)
    burst, sustained = benchmark.bursts(), benchmark.sustained()
    return [
        Measurement(
            label(shape),
            name,
            sustained[name, "ours"],
            sustained[name, "peer"],
            burst[name, "ours"],
            burst[name, "peer"],
        )
        for name in operands
    ]
