"""How long a launch will take, well enough to rank them.

`tools/fit_cost_model.py` fits the rates to the sustained timings in `tools/timings/`, and scores
the picks on each card.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from epifuse.plan.workload import Load, Wave, stacked

_ENERGY_WEIGHT = 0.03  # where memory decides the time, prefer the kernel that multiplies less


class Rates(NamedTuple):
    """In cycles, unless the name says otherwise."""

    launch: float = 3850
    overlap_norm: float = 11.6
    feed_norm: float = 6.88
    step_floor: float = 184
    load_bytes_per_cycle: float = 80.7  # into one SM
    l2_bytes_per_cycle: float = 6120  # out of L2, to all the SMs
    coalescing: float = 0.14  # a line that r clusters read at once costs L2 r^-this for each
    memory_cycles_per_ns: float = 1.87
    clock_droop: float = 0.2  # under the tensor cores' full load
    per_pair_byte: float = 0.00187  # two neighbouring SMs share one queue of requests
    per_pair_miss_byte: float = 0.0179
    followers: float = 0.614  # of r clusters that read a line at once, r^this wait for memory
    load_latency: float = 1590
    memory_latency: float = 293
    per_l2_byte: float = 4.07e-07  # the power that moving operands takes from the tensor cores
    per_memory_byte: float = 1.59e-05
    per_element: float = 1.17
    per_issue_slot: float = 0.603
    per_element_byte: float = 3.47
    per_block: float = 139
    per_loaded_block: float = 180
    epilogue_leak: float = 0.0315  # the part of a ping-pong epilogue that the main loop still feels
    load_leak: float = 0.361  # the part of a cooperative one for which loading stops
    per_patch: float = 282
    cluster_join: float = 978
    per_cluster_byte: float = 0.0556
    meeting: float = 1280
    per_meeting_byte: float = 0.0366
    per_partial_byte: float = 0.000372
    second_kernel: float = 2390
    per_summed_element: float = 0.000828


RATES = Rates()


def estimate_cycles(loads: Sequence[Load]) -> np.ndarray:
    return cycles_of(stacked(loads), RATES) if loads else np.zeros(0)


def cycles_of(load: Load, rates: Rates) -> Any:
    tile, launch = load.tile, load.launch
    epilogue = (
        rates.per_patch * tile.patches
        + rates.per_block * tile.blocks
        + rates.per_loaded_block * tile.loaded_blocks
        + rates.load_latency * tile.exchanges
        + rates.per_element * tile.elements
        + rates.per_issue_slot * tile.issue_slots
        + rates.per_element_byte * tile.element_bytes
        + rates.cluster_join * (launch.cluster_bytes > 0)
        + rates.per_cluster_byte * launch.cluster_bytes
    )
    compute, feed = _main_loop_cycles(load, load.early, rates)
    cooperative = 1 - tile.pingpong
    period = _slowest(
        rates.overlap_norm,
        compute + epilogue * (cooperative + tile.pingpong * rates.epilogue_leak),
        feed + epilogue * cooperative * rates.load_leak,
        (compute + epilogue) / 2,
    )
    return (
        rates.launch
        + load.early.repeats * period
        + _slowest(rates.overlap_norm, *_main_loop_cycles(load, load.last, rates))
        + epilogue
        + launch.meetings * (rates.meeting + rates.per_meeting_byte * launch.meeting_bytes)
        + rates.per_partial_byte * launch.partial_bytes
        + rates.second_kernel * (launch.summed_elements > 0)
        + rates.per_summed_element * launch.summed_elements
    )


def _slowest(norm: float, *limits: Any) -> Any:
    """Two limits that are close also hinder each other, the more so under a low norm."""
    return sum(limit**norm for limit in limits) ** (1 / norm)


def _main_loop_cycles(load: Load, wave: Wave, rates: Rates) -> tuple[Any, Any]:
    """What one unit would take if only its products, or only its loads, held it up."""
    tile, launch, asked_bytes = load.tile, load.launch, wave.a_bytes + wave.b_bytes
    l2_bytes = (
        wave.a_bytes / wave.a_readers**rates.coalescing
        + wave.b_bytes / wave.b_readers**rates.coalescing
    )
    missed_bytes = (
        wave.a_memory_bytes * wave.a_readers**rates.followers
        + wave.b_memory_bytes * wave.b_readers**rates.followers
    )
    memory_bytes = wave.a_memory_bytes + wave.b_memory_bytes + wave.written_bytes
    compute = (
        _slowest(rates.overlap_norm, tile.tensor_cycles, rates.step_floor)
        + rates.per_l2_byte * l2_bytes
        + rates.per_memory_byte * memory_bytes
    )
    clock = 1 / (1 + rates.clock_droop * launch.intensity)
    pair = rates.per_pair_byte * asked_bytes + rates.per_pair_miss_byte * missed_bytes * clock
    feed = _slowest(
        rates.feed_norm,
        launch.stage_bytes / rates.load_bytes_per_cycle,
        pair * wave.pair_share,
        l2_bytes / rates.l2_bytes_per_cycle,
        memory_bytes / launch.memory_bytes_per_ns * rates.memory_cycles_per_ns * clock,
        (rates.load_latency + rates.memory_latency * missed_bytes / asked_bytes)
        / (tile.stages - 1),
    )
    energy = _ENERGY_WEIGHT * tile.tensor_cycles * wave.busy_share
    return wave.steps * compute, wave.steps * (feed + energy)
