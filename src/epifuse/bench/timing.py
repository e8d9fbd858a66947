"""Timing of calls on the host. `runtime/timing.py` times calls on the GPU."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from epifuse.runtime.timing import Name


def host_microseconds(
    timed_calls: Mapping[Name, Callable[[], object]], calls: int = 200, rounds: int = 15
) -> dict[Name, float]:
    """Return the median CPU time of each call, in microseconds.

    The kernels must be short, so that the launch queue never fills and blocks the host.
    """
    samples: dict[Name, list[float]] = {name: [] for name in timed_calls}
    for _ in range(rounds):
        for name, call in timed_calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def in_a_new_process(work: Callable[[Any], Any], argument: Any, runs: int = 1) -> list[Any]:
    """Run `work(argument)` `runs` times, each in a new process, and return the results.

    The processes share their caches, which start empty.
    """
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(
            1, spawn, set_environment, (cache_variables(folder),), max_tasks_per_child=1
        ) as pool,
    ):
        return [pool.submit(work, argument).result() for _ in range(runs)]


def cache_variables(folder: str) -> dict[str, str]:
    """Return the environment that puts each compiler's cache in `folder`. CUDA's is for NVRTC."""
    names = "EPIFUSE_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    return {name: os.path.join(folder, name) for name in names}


def set_environment(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)
