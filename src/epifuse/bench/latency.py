"""Benchmarks of host time: the first call in a process, and later calls, eager and compiled."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import epifuse as ef
from epifuse.bench.operands import bias_gelu
from epifuse.bench.report import Measurement, Options
from epifuse.bench.timing import host_microseconds, in_a_new_process

TITLE = "Host time of bias + GELU"
SUMMARISED = False
FLAGS = ()

_GRAPH_CALLS = 32  # enough to hide the cost of entering a compiled graph


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    measures = _first_calls, _inference, _training, _compiled
    return [partial(measure, options.dtype) for measure in measures]


def _layer(size: int, dtype: torch.dtype) -> list[torch.Tensor]:
    return [
        torch.randn(shape, device="cuda", dtype=dtype)
        for shape in ((size, size), (size, size), (size,))
    ]


def _first_calls(dtype: torch.dtype) -> list[Measurement]:
    empty_us, cached_us = in_a_new_process(_first_call_us, dtype, runs=2)
    return [
        Measurement("first call in a process, empty cache", "time", empty_us),
        Measurement("first call in a process, from the cache", "time", cached_us),
    ]


def _first_call_us(dtype: torch.dtype) -> float:
    x, weight, bias = _layer(4096, dtype)
    torch.cuda.synchronize()
    start = time.perf_counter()
    ef.matmul(x, weight.T, bias_gelu, bias)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def _fused(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return ef.matmul(x, weight.T, bias_gelu, bias)  # type: ignore[no-any-return]


def _fused_closure(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return ef.matmul(x, weight.T, lambda acc: F.gelu(acc + bias, approximate="tanh"))  # type: ignore[no-any-return]


def _unfused(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def _inference(dtype: torch.dtype) -> list[Measurement]:
    layer, ways = _layer(256, dtype), {"ours": _fused, "closure": _fused_closure, "peer": _unfused}
    times = host_microseconds({name: partial(way, *layer) for name, way in ways.items()})
    labels = {
        "ours": "each later call, against F.gelu(F.linear(...))",
        "closure": "the same, with the bias in a closure",
    }
    return [Measurement(labels[name], "time", times[name], times["peer"]) for name in labels]


def _training(dtype: torch.dtype) -> list[Measurement]:
    leaves = [tensor.requires_grad_() for tensor in _layer(256, dtype)]
    cotangent = torch.randn_like(leaves[0])

    def step(layer: Callable[..., torch.Tensor]) -> None:
        torch.autograd.backward(layer(*leaves), cotangent)
        for leaf in leaves:
            leaf.grad = None

    times = host_microseconds({"ours": partial(step, _fused), "peer": partial(step, _unfused)})
    return [Measurement("each call with its backward pass", "time", times["ours"], times["peer"])]


def _compiled(dtype: torch.dtype) -> list[Measurement]:
    """Time a graph of many layers. Each has its own weight, so each launch has new addresses."""
    x, _, bias = _layer(256, dtype)
    weights = [_layer(256, dtype)[1] / 16 for _ in range(_GRAPH_CALLS)]

    def ours(hidden: torch.Tensor) -> torch.Tensor:
        for weight in weights:
            hidden = _fused(hidden, weight, bias)
        return hidden

    def peer(hidden: torch.Tensor) -> torch.Tensor:
        for weight in weights:
            hidden = torch.mm(hidden, weight.T)
        return hidden

    graphs = {
        name: partial(torch.compile(layers, fullgraph=True), x)
        for name, layers in (("ours", ours), ("peer", peer))
    }
    times = host_microseconds(graphs, calls=10)
    ours_us, peer_us = times["ours"] / _GRAPH_CALLS, times["peer"] / _GRAPH_CALLS
    return [
        Measurement("each call in a compiled graph, against torch.mm", "time", ours_us, peer_us)
    ]
