"""Picks the fastest of several calls, without being misled by noise."""

import statistics
from collections.abc import Callable, Mapping

from epifuse.runtime.timing import Benchmark, Name

_FINALISTS = 3
_MIN_SPEEDUP = 1.01
_MIN_SHARE_OF_ROUNDS = 0.8


def fastest(candidates: Mapping[Name, Callable[[], object]]) -> Name:
    """Return the name of the first candidate, unless another is clearly faster."""
    default, *others = candidates
    if not others:
        return default
    benchmark = Benchmark(candidates)
    benchmark.round_times(
        list(candidates), seconds=0.5, at_least=1
    )  # bring the GPU to its power limit
    screening = benchmark.round_times(others, seconds=0.5, at_least=3)
    others.sort(key=lambda name: statistics.median(times[name] for times in screening))

    # The best of many is partly the luckiest, so fresh rounds decide.
    final = benchmark.round_times([default, *others[:_FINALISTS]], seconds=0.4, at_least=10)
    speedups = {
        name: [times[default] / times[name] for times in final] for name in others[:_FINALISTS]
    }
    clearly_faster = {
        name: statistics.median(ratios)
        for name, ratios in speedups.items()
        if statistics.median(ratios) >= _MIN_SPEEDUP
        and sum(speedup > 1 for speedup in ratios) >= _MIN_SHARE_OF_ROUNDS * len(ratios)
    }
    return max(clearly_faster, key=clearly_faster.__getitem__, default=default)
