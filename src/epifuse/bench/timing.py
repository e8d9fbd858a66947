"""What calls cost the host. `runtime/timing.py` times them on the GPU."""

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
    contestants: Mapping[Name, Callable[[], object]], calls: int = 200, rounds: int = 15
) -> dict[Name, float]:
    """What a call costs the CPU. The calls must be small, so that the launch queue never fills."""
    samples: dict[Name, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def in_a_new_process(work: Callable[[Any], Any], argument: Any, runs: int = 1) -> list[Any]:
    """The result of each run, which all share a kernel cache that starts empty."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, _use_cache, (folder,), max_tasks_per_child=1) as pool,
    ):
        return [pool.submit(work, argument).result() for _ in range(runs)]


def _use_cache(folder: str) -> None:
    os.environ["EPIFUSE_CACHE_DIR"] = folder
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC keeps a cache of its own
