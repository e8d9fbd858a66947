"""Benchmarks of host time: the first call in a process, and every later call."""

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


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [partial(_first_calls, options.dtype), partial(_later_calls, options.dtype)]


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


def _later_calls(dtype: torch.dtype) -> list[Measurement]:
    x, weight, bias = _layer(256, dtype)
    times = host_microseconds(
        {
            "ours": lambda: ef.matmul(x, weight.T, bias_gelu, bias),
            "peer": lambda: F.gelu(F.linear(x, weight, bias), approximate="tanh"),
        }
    )
    return [
        Measurement(
            "each later call, against F.gelu(F.linear(...))", "time", times["ours"], times["peer"]
        )
    ]
