"""Side-by-side GPU timing: graph replays, contestants shuffled every round, medians."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)

_REPLAY_MS = 3.0
_MAX_CALLS_PER_REPLAY = 200


class Race(Generic[Name]):
    """Times are in microseconds a call."""

    def __init__(self, contestants: Mapping[Name, Callable[[], object]]) -> None:
        self._graphs: dict[Name, tuple[torch.cuda.CUDAGraph, int]] = {}
        stream = torch.cuda.Stream()
        for name, call in contestants.items():
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                call()  # libraries set up a workspace for each stream, which cannot be captured
            probe = _capture(call, 1, stream)
            probe.replay()
            start, end = _replay(probe)
            end.synchronize()
            calls = max(1, min(_MAX_CALLS_PER_REPLAY, int(_REPLAY_MS / start.elapsed_time(end))))
            self._graphs[name] = _capture(call, calls, stream), calls

    def sustained(self, rounds: int = 21, heat_s: float = 0.7) -> dict[Name, float]:
        """Once the card has settled at its power limit."""
        deadline = time.monotonic() + heat_s
        while time.monotonic() < deadline:
            self._round(list(self._graphs))
        laps = [
            self._round(random.sample(list(self._graphs), len(self._graphs))) for _ in range(rounds)
        ]
        return {name: statistics.median(lap[name] for lap in laps) for name in self._graphs}

    def burst(self, name: Name, rounds: int = 5, rest_s: float = 0.2) -> float:
        """On a rested card, before the power limit lowers its clock."""
        time.sleep(rest_s)
        return statistics.median(self._round([name])[name] for _ in range(rounds))

    def _round(self, names: list[Name]) -> dict[Name, float]:
        # An untimed replay goes first, so that no timed one waits for the host.
        self._graphs[names[-1]][0].replay()
        events = {name: _replay(self._graphs[name][0]) for name in names}
        torch.cuda.synchronize()
        return {
            name: start.elapsed_time(end) * 1e3 / self._graphs[name][1]
            for name, (start, end) in events.items()
        }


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


def _capture(
    call: Callable[[], object], calls: int, stream: torch.cuda.Stream
) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than the race.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for _ in range(calls):
            call()
        graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    return start, end
