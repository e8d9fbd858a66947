"""Pick the fastest of some calls, without being led by noise."""

import statistics
from collections.abc import Callable, Mapping

from epifuse.runtime.timing import Benchmark, Name

_FINALISTS = 3
_MIN_SPEEDUP = 1.01
_MIN_SHARE_OF_LAPS = 0.8


def fastest(contestants: Mapping[Name, Callable[[], object]]) -> Name:
    """The first contestant, unless another clearly beats it."""
    default, *rivals = contestants
    if not rivals:
        return default
    race = Benchmark(contestants)
    race.laps(list(contestants), seconds=0.5, at_least=1)  # the card settles at its power limit
    heats = race.laps(rivals, seconds=0.5, at_least=3)
    rivals.sort(key=lambda name: statistics.median(lap[name] for lap in heats))

    # The best of many is partly the luckiest, so new laps decide.
    final = race.laps([default, *rivals[:_FINALISTS]], seconds=0.4, at_least=10)
    speedups = {name: [lap[default] / lap[name] for lap in final] for name in rivals[:_FINALISTS]}
    clear = {
        name: statistics.median(own)
        for name, own in speedups.items()
        if statistics.median(own) >= _MIN_SPEEDUP
        and sum(speedup > 1 for speedup in own) >= _MIN_SHARE_OF_LAPS * len(own)
    }
    return max(clear, key=clear.__getitem__, default=default)
