"""What a call costs the host: the first time, and every time after."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F

import epifuse as ef
from epifuse.bench.dense import bias_gelu
from epifuse.bench.report import Measurement, Options
from epifuse.bench.timing import host_microseconds

TITLE = "Host time of bias + GELU"
SUMMARISED = False


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return [partial(_first_calls, options.dtype), partial(_later_calls, options.dtype)]


def _layer(size: int, dtype: torch.dtype) -> list[torch.Tensor]:
    return [
        torch.randn(shape, device="cuda", dtype=dtype)
        for shape in ((size, size), (size, size), (size,))
    ]


def _first_calls(dtype: torch.dtype) -> list[Measurement]:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        return [
            Measurement(case, "time", pool.submit(_first_call_us, folder, dtype).result())
            for case in (
                "first call in a process, empty cache",
                "first call in a process, from the cache",
            )
        ]


def _first_call_us(cache_folder: str, dtype: torch.dtype) -> float:
    os.environ["EPIFUSE_CACHE_DIR"] = cache_folder
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC keeps a cache of its own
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
