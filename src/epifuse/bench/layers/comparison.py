"""Compares ways to speed up whole models: their steps, their memory and their first steps."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import NamedTuple

import torch

from epifuse.bench.layers.contestants import (
    Contestant,
    FirstStep,
    Side,
    Step,
    relative_error,
    side_by_side,
)
from epifuse.bench.layers.workloads import Workload
from epifuse.bench.report import Measurement
from epifuse.runtime.compile_threads import cores

OURS = "epifuse"

_BYTES_PER_SIDE = 5 * 2**30  # on average, while it compiles
_LOSS_TOLERANCE = 2**-7


class Row(NamedTuple):
    """A workload, and the sides that run it, by name.

    Attributes:
        sides: Ours, and then the peer that its results are checked against.
        autotuned: Further peers, which time their kernels and so need the GPU to themselves.
        also_ours: Other ways to use epifuse. Each has a line of its own, against the same peers.
        shows_errors: Whether to report how far each side's gradients are from the first peer's.
    """

    workload: Workload
    sides: Mapping[str, Side]
    autotuned: Mapping[str, Side] = {}
    also_ours: Mapping[str, Side] = {}
    shows_errors: bool = False


def cases_of(rows: Sequence[Row], dtype: torch.dtype) -> list[Callable[[], list[Measurement]]]:
    """A case has as many rows as can compile at once, of those whose packages are here."""
    rows = [row for row in rows if all(map(importlib.util.find_spec, row.workload.packages))]
    memory = torch.cuda.get_device_properties().total_memory
    sides = max((len(row.sides) + len(row.also_ours) for row in rows), default=1)
    count = max(min(cores(), memory // _BYTES_PER_SIDE) // sides, 1)
    return [
        partial(compare, rows[start : start + count], dtype) for start in range(0, len(rows), count)
    ]


def compare(rows: Sequence[Row], dtype: torch.dtype) -> list[Measurement]:
    """Compile all the rows at once, and time one at a time. A failure loses only its row."""
    with contextlib.ExitStack() as processes:

        def start(row: Row, sides: Mapping[str, Side], threads: int = 1) -> dict[str, Contestant]:
            started = {}
            for name, side in sides.items():
                started[name] = Contestant(row.workload, side, dtype, compile_threads=threads)
                processes.callback(started[name].close)
            return started

        running = [start(row, {**row.sides, **row.also_ours}) for row in rows]
        wait([each.first_step for contestants in running for each in contestants.values()])
        measurements = []
        for row, contestants in zip(rows, running, strict=True):
            title, (_, peer, *_) = row.workload.title, row.sides
            try:
                contestants |= start(row, row.autotuned, cores())
                measurements += _measure(row, contestants)
            except Exception:
                print(f"{title} failed:", file=sys.stderr)
                traceback.print_exc()
                measurements.append(Measurement(title, peer, 0, has_failed=True))
            for contestant in contestants.values():
                contestant.close()
        return measurements


def _measure(row: Row, contestants: Mapping[str, Contestant]) -> list[Measurement]:
    firsts = {side: contestant.first_step.result() for side, contestant in contestants.items()}
    titles = {side: f"{row.workload.title}, {side}" for side in row.also_ours}
    titles = {OURS: row.workload.title, **titles}
    peers = [side for side in contestants if side not in titles]
    baseline = firsts[peers[0]]
    for side in titles:
        check(row.workload, firsts[side], baseline)
    times = side_by_side(contestants)
    peaks = {side: each.submit(Step.peak_bytes).result() for side, each in contestants.items()}
    errors = {
        side: relative_error(first.gradients, baseline.gradients)
        for side, first in firsts.items()
        if row.shows_errors and first is not baseline
    }
    measurements = []
    for ours, title in titles.items():
        measurements += [
            Measurement(
                *(title, peer, times[ours], times[peer]),
                ours_bytes=peaks[ours],
                peer_bytes=peaks[peer],
                ours_error=errors.get(ours),
                peer_error=errors.get(peer),
            )
            for peer in peers
        ]
        seconds = firsts[ours].seconds, baseline.seconds
        measurements.append(Measurement(title, "first step", 1e6 * seconds[0], 1e6 * seconds[1]))
    return measurements


def check(workload: Workload, ours: FirstStep, peer: FirstStep) -> None:
    """Raise unless the loss or the output, and any gradients, agree with the peer's."""
    if ours.gradients.keys() != peer.gradients.keys():
        raise AssertionError("The parameters that have gradients differ from the peer's.")
    comparisons = [("output", ours.output, peer.output, workload.tolerance)]
    if workload.trains:
        if peer.output["output"].size == 1:
            comparisons = [("loss", ours.output, peer.output, _LOSS_TOLERANCE)]
        comparisons.append(("gradient", ours.gradients, peer.gradients, workload.tolerance))
    for name, actual, expected, bound in comparisons:
        if not (error := relative_error(actual, expected)) <= bound:
            raise AssertionError(f"The {name} differs from the peer's by {error:.1%}.")
