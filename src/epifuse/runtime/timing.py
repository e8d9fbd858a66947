"""Times calls side by side on the GPU, as CUDA graph replays in a new random order each round."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)

_MAX_CALLS_PER_REPLAY = 200
_SPACER_BYTES = 2**28


class Benchmark(Generic[Name]):
    """Times named calls against each other, in microseconds per call.

    Each call is captured in a graph that repeats it for about `replay_ms`.
    """

    def __init__(
        self, candidates: Mapping[Name, Callable[[], object]], replay_ms: float = 3.0
    ) -> None:
        self._graphs: dict[Name, tuple[torch.cuda.CUDAGraph, int]] = {}
        self._random = random.Random()  # the global one may be the caller's, and seeded
        # No two replays overlap, so the graphs can share the memory of their workspaces.
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        for name, call in candidates.items():
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                call()  # libraries set up a workspace for each stream, which cannot be captured
            probe = _capture(call, 1, stream, pool)
            probe.replay()
            start, end = _replay(probe)
            end.synchronize()
            calls = max(1, min(_MAX_CALLS_PER_REPLAY, int(replay_ms / start.elapsed_time(end))))
            self._graphs[name] = _capture(call, calls, stream, pool), calls

    def sustained(self, rounds: int = 21, heat_s: float = 0.7) -> dict[Name, float]:
        """Return each call's median time, once `heat_s` has brought the GPU to its power limit."""
        self.round_times(list(self._graphs), seconds=heat_s, at_least=0)
        round_times = self.round_times(list(self._graphs), seconds=0, at_least=rounds)
        return {
            name: statistics.median(times[name] for times in round_times) for name in self._graphs
        }

    def round_times(
        self, names: Sequence[Name], seconds: float, at_least: int
    ) -> list[dict[Name, float]]:
        """Return each round's times. Run `at_least` rounds, and more until `seconds` pass."""
        deadline = time.monotonic() + seconds
        round_times: list[dict[Name, float]] = []
        while len(round_times) < at_least or time.monotonic() < deadline:
            round_times.append(self._round(self._random.sample(names, len(names))))
        return round_times

    def bursts(
        self, rounds: int = 7, cool_s: float = 1.0, rest_s: float = 0.015
    ) -> dict[Name, float]:
        """Return each call's median time on a GPU that stays under its power limit.

        The GPU first idles for `cool_s`, and then for `rest_s` before each replay.
        """
        spacer = torch.empty(_SPACER_BYTES, dtype=torch.uint8, device="cuda")
        samples: dict[Name, list[float]] = {name: [] for name in self._graphs}
        torch.cuda.synchronize()
        time.sleep(cool_s)
        for _ in range(rounds):
            for name in self._random.sample(list(samples), len(samples)):
                time.sleep(rest_s)
                spacer.zero_()  # keeps the GPU busy while the host launches the replay
                samples[name].append(self._times([name])[name])
        return {name: statistics.median(times) for name, times in samples.items()}

    def _round(self, names: list[Name]) -> dict[Name, float]:
        # An untimed replay goes first, so that no timed one waits for the host.
        self._graphs[names[-1]][0].replay()
        return self._times(names)

    def _times(self, names: list[Name]) -> dict[Name, float]:
        events = {name: _replay(self._graphs[name][0]) for name in names}
        torch.cuda.synchronize()
        return {
            name: start.elapsed_time(end) * 1e3 / self._graphs[name][1]
            for name, (start, end) in events.items()
        }


def _capture(
    call: Callable[[], object], calls: int, stream: torch.cuda.Stream, pool: Any
) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would also empty the allocator's cache, which is slower than the timing.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Other threads, such as a data loader's, may go on using CUDA.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            for _ in range(calls):
                call()
        finally:
            graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    return start, end
