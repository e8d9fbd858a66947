"""What calls cost the host. `runtime/race.py` times them on the GPU."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from epifuse.runtime.race import Name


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
