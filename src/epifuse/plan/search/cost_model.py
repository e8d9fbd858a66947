"""Estimates how long a GEMM launch takes, well enough to rank the candidates.

`tools/fit_cost_model.py` fits the rates to the timings in `tools/timings/`, and scores the
planner's picks on each card. The timings come from rested cards as well as hot ones, because a real
step lies between the two: attention and pointwise kernels let the card cool.
"""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from epifuse.plan.search.cost_features import Features, Wave, stacked

_ENERGY_WEIGHT = 0.03  # where memory decides the time, prefer the kernel that multiplies less
_SECOND_LAUNCH_MARGIN = 700  # the cycles that a second kernel must gain, since it costs host time
_LEAST_STACKED = 10  # NumPy's overhead makes it quicker to estimate fewer launches one by one


class Rates(NamedTuple):
    """The model's fitted parameters, in cycles unless the name says otherwise."""

    launch: float = 4810
    overlap_norm: float = 9.12  # the norm with which `slowest` combines work that overlaps
    load_norm: float = 6.91  # the same, for the limits on loading operands
    step_floor: float = 186  # the least that a step along K takes
    load_bytes_per_cycle: float = 69.9  # into one SM
    l2_bytes_per_cycle: float = 4230  # out of L2, to all the SMs
    per_narrow_request: float = 1.3  # for one line of L2, which serves its requests in turn
    coalescing: float = 0.503  # a line that r clusters read at once costs L2 r^-this for each
    memory_cycles_per_ns: float = 2.01
    clock_droop: float = 0.161  # under the tensor cores' full load
    per_pair_byte: float = 0.00235  # two neighbouring SMs share one queue of requests
    per_pair_miss_byte: float = 0.0197
    followers: float = 0.608  # of r clusters that read a line at once, r^this wait for memory
    load_latency: float = 1770
    memory_latency: float = 18.8
    per_l2_byte: float = 5.36e-05  # the power that moving operands takes from the tensor cores
    per_memory_byte: float = 1.24e-05
    per_argument_byte: float = 1.45e-04  # the epilogue's loads delay those of the operands
    per_stream_tile: float = 168  # to find a unit that may be a slice
    per_element: float = 2.69
    per_issue_slot: float = 0.561
    per_element_byte: float = 3.3
    per_subtile: float = 135
    per_loaded_subtile: float = 159
    per_column_sum: float = 213
    per_global_exchange: float = 1800
    per_uncached_code: float = 4.3  # how much fetching instructions lengthens an epilogue
    per_shared_slot: float = 1.97  # more, in a ping-pong epilogue that runs beside wgmma
    per_pingpong_switch: float = 1040  # for one ping-pong consumer to take over from the other
    load_leak: float = 0.734  # the share of a cooperative epilogue during which loading stops
    stagger_share: float = 0.68  # how much of a consumer's delayed steps hides an epilogue
    per_patch: float = 308
    cluster_reduction: float = 977
    per_cluster_byte: float = 0.063
    stream_k_reduction: float = 2410
    per_stream_k_byte: float = 0.0197
    per_partial_byte: float = 0.000342
    second_kernel: float = 1970
    per_summed_element: float = 0.00181


RATES = Rates()


def estimate_cycles(features: Iterable[Features]) -> np.ndarray:
    """Return the estimated cycles of each launch."""
    rest = iter(features)
    if len(first := [*islice(rest, _LEAST_STACKED)]) < _LEAST_STACKED:
        return np.array([*map(_with_margin, first)])
    return np.asarray(_with_margin(stacked(chain(first, rest))))


def _with_margin(features: Features) -> Any:
    margin = _SECOND_LAUNCH_MARGIN * (features.launch.summed_elements > 0)
    return cycles_of(features, RATES) + margin


def cycles_of(features: Features, rates: Rates) -> Any:
    """Return the estimated cycles under `rates`. The fields of `features` may be arrays."""
    tile, launch = features.tile, features.launch
    epilogue = (
        rates.per_stream_tile * tile.streams
        + rates.per_patch * tile.patches
        + rates.per_subtile * tile.subtiles
        + rates.per_loaded_subtile * tile.loaded_subtiles
        + rates.per_column_sum * tile.column_sums
        + rates.load_latency * tile.exchanges
        + rates.per_global_exchange * tile.global_exchanges
        + rates.per_element * tile.elements
        + rates.per_issue_slot * tile.issue_slots
        + rates.per_element_byte * tile.element_bytes
        + rates.cluster_reduction * (launch.cluster_bytes > 0)
        + rates.per_cluster_byte * launch.cluster_bytes
    ) * (1 + rates.per_uncached_code * tile.uncached_code)
    compute_cycles, load_cycles = _main_loop_cycles(features, features.early, rates)
    cooperative = 1 - tile.pingpong
    unhidden_epilogue = np.maximum(epilogue - rates.stagger_share * tile.stagger_cycles, 0)
    beside_wgmma = epilogue + rates.per_shared_slot * tile.issue_slots + rates.per_pingpong_switch
    period = slowest(
        rates.overlap_norm,
        compute_cycles + unhidden_epilogue * cooperative,
        load_cycles + epilogue * cooperative * rates.load_leak,
        (slowest(rates.overlap_norm, compute_cycles, load_cycles) + beside_wgmma)
        / 2
        * tile.pingpong,
    )
    return (
        rates.launch
        + features.early.repeats * period
        + slowest(rates.overlap_norm, *_main_loop_cycles(features, features.last, rates))
        + epilogue
        + launch.stream_k_reductions
        * (rates.stream_k_reduction + rates.per_stream_k_byte * launch.stream_k_bytes)
        + rates.per_partial_byte * launch.partial_bytes
        + rates.second_kernel * (launch.summed_elements > 0)
        + rates.per_summed_element * launch.summed_elements
    )


def slowest(norm: float, *limits: Any) -> Any:
    """Return a smooth maximum of `limits`: their p-norm, with p = `norm`.

    Two limits that are close also hinder each other, and the more so under a low norm.
    """
    return sum([limit**norm for limit in limits]) ** (1 / norm)


def _main_loop_cycles(features: Features, wave: Wave, rates: Rates) -> tuple[Any, Any]:
    """Return one unit's cycles if only its multiplications, or only its loads, held it up."""
    tile, launch, asked_bytes = features.tile, features.launch, wave.a_bytes + wave.b_bytes
    l2_bytes = (
        wave.a_bytes / wave.a_readers**rates.coalescing
        + wave.b_bytes / wave.b_readers**rates.coalescing
    )
    missed_bytes = (
        wave.a_memory_bytes * wave.a_readers**rates.followers
        + wave.b_memory_bytes * wave.b_readers**rates.followers
    )
    memory_bytes = wave.a_memory_bytes + wave.b_memory_bytes + wave.epilogue_bytes
    shared_cycles = tile.tensor_cycles * np.ceil(wave.busy_share)
    compute_cycles = (
        slowest(rates.overlap_norm, shared_cycles, tile.serial_cycles, rates.step_floor)
        + rates.per_l2_byte * l2_bytes
        + rates.per_memory_byte * memory_bytes
        + rates.per_argument_byte * wave.argument_bytes
    )
    clock = 1 / (1 + rates.clock_droop * launch.intensity)
    pair = (rates.per_pair_byte * asked_bytes + rates.per_pair_miss_byte * missed_bytes) * clock
    load_cycles = slowest(
        rates.load_norm,
        launch.stage_bytes / rates.load_bytes_per_cycle,
        pair * wave.pair_share,
        l2_bytes / rates.l2_bytes_per_cycle * clock,
        rates.per_narrow_request * wave.narrow_requests,
        memory_bytes / launch.memory_bytes_per_ns * rates.memory_cycles_per_ns * clock,
        (rates.load_latency + rates.memory_latency * missed_bytes / asked_bytes)
        / (tile.stages - 1),
    )
    energy = _ENERGY_WEIGHT * tile.tensor_cycles * wave.busy_share
    return wave.steps * compute_cycles, wave.steps * (load_cycles + energy)
