"""Benchmarks of whole models under `backend="epifuse"`, against plain `torch.compile`."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch

from epifuse.bench.layers.contestants import (
    Contestant,
    FirstStep,
    Step,
    relative_error,
    side_by_side,
)
from epifuse.bench.layers.workloads import WORKLOADS, Workload
from epifuse.bench.report import Measurement, Options
from epifuse.runtime.compile_threads import cores

TITLE = "Speed of a step of 4 layers relative to torch.compile, peak memory, and compile time"
SUMMARISED = True
FLAGS = ("--compile",)

OURS, PEER, AUTOTUNED = "epifuse", "torch.compile", "max-autotune"
# The keywords of `torch.compile`. No side uses CUDA graphs.
SIDES: dict[str, dict[str, Any]] = {
    OURS: {"backend": "epifuse"},
    PEER: {},
    AUTOTUNED: {"mode": "max-autotune-no-cudagraphs"},
}
_AUTOTUNED_WORKLOADS = "llama1b", "gpt"
_BYTES_PER_WORKLOAD = 10 * 2**30  # on average, for both sides, while they compile
_LOSS_TOLERANCE = 2**-7


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """A case has as many workloads as can compile at once, of those whose packages are here."""
    names = [
        name
        for name, workload in WORKLOADS.items()
        if all(map(importlib.util.find_spec, workload.packages))
    ]
    memory = torch.cuda.get_device_properties().total_memory
    count = max(min(cores() // 2, memory // _BYTES_PER_WORKLOAD), 1)
    return [
        partial(_compare, names[start : start + count], options)
        for start in range(0, len(names), count)
    ]


def _compare(names: Sequence[str], options: Options) -> list[Measurement]:
    """Compile all the workloads at once, and time one at a time. A failure loses only its row."""
    with contextlib.ExitStack() as processes:

        def start(name: str, side: str, compile_threads: int = 1) -> Contestant:
            contestant = Contestant(
                WORKLOADS[name], SIDES[side], options.dtype, compile_threads=compile_threads
            )
            processes.callback(contestant.close)
            return contestant

        rows = {name: {side: start(name, side) for side in (OURS, PEER)} for name in names}
        wait([contestant.first_step for row in rows.values() for contestant in row.values()])
        measurements = []
        for name, row in rows.items():
            try:
                if options.torch_compile and name in _AUTOTUNED_WORKLOADS:
                    # It chooses kernels by timing them, so it needs the GPU to itself.
                    row[AUTOTUNED] = start(name, AUTOTUNED, cores())
                measurements += _measure(WORKLOADS[name], row)
            except Exception:
                print(f"{WORKLOADS[name].title} failed:", file=sys.stderr)
                traceback.print_exc()
                measurements.append(Measurement(WORKLOADS[name].title, PEER, 0, has_failed=True))
            for contestant in row.values():
                contestant.close()
        return measurements


def _measure(workload: Workload, row: Mapping[str, Contestant]) -> list[Measurement]:
    firsts = {side: contestant.first_step.result() for side, contestant in row.items()}
    check(workload, firsts[OURS], firsts[PEER])
    times = side_by_side(row)
    peaks = {side: contestant.submit(Step.peak_bytes).result() for side, contestant in row.items()}
    steps = [
        Measurement(
            workload.title,
            side,
            times[OURS],
            times[side],
            ours_bytes=peaks[OURS],
            peer_bytes=peaks[side],
        )
        for side in row
        if side != OURS
    ]
    seconds = firsts[OURS].seconds, firsts[PEER].seconds
    return [*steps, Measurement(workload.title, "first step", 1e6 * seconds[0], 1e6 * seconds[1])]


def check(workload: Workload, ours: FirstStep, peer: FirstStep) -> None:
    """Raise unless the loss and the gradients, or else the output, agree with the peer's."""
    if ours.gradients.keys() != peer.gradients.keys():
        raise AssertionError("The parameters that have gradients differ from the peer's.")
    comparisons = [("output", ours.output, peer.output, workload.tolerance)]
    if workload.trains:
        comparisons = [
            ("loss", ours.output, peer.output, _LOSS_TOLERANCE),
            ("gradient", ours.gradients, peer.gradients, workload.tolerance),
        ]
    for name, actual, expected, bound in comparisons:
        if not (error := relative_error(actual, expected)) <= bound:
            raise AssertionError(f"The {name} differs from the peer's by {error:.1%}.")
