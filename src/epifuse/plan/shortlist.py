"""The few kernels that serve one layer at every M, so that a changing M seldom compiles."""

import math
from collections.abc import Sequence

import numpy as np

from epifuse.plan.config import Config
from epifuse.plan.cost import estimate_cycles, load_of
from epifuse.plan.hardware import Gpu
from epifuse.plan.kernel import GemmSpec
from epifuse.plan.problem import Extent
from epifuse.plan.slicing import slicings
from epifuse.plan.tiling import SLAB_ROWS

_SUMMING_KERNELS = 2  # that follow a "global" split: for few slices, and for many
_AVERSION = 3  # one M that loses much is worse than several that lose a little
_LEAST_GAIN = 0.03
_MOST_WAVES = (
    8  # of a tile with few products to each byte, beyond which it is not worth an estimate
)
_SMALL_TILE_ELEMENTS = 128 * 96


def shortlist(
    specs: Sequence[GemmSpec],
    samples: Sequence[Extent],
    compilations: int,
    config: Config,
    gpu: Gpu,
    kept: Sequence[GemmSpec] = (),
) -> list[GemmSpec]:
    """Add whichever kernel helps the samples most, while there is room for it."""
    summed = np.array([spec.schedule.split == "global" for spec in specs])
    if len(specs) + _SUMMING_KERNELS * summed.any() <= compilations:
        return list(specs)
    cycles = np.array([[_cycles(own, spec, config, gpu) for own in samples] for spec in specs])
    cycles = cycles[:, np.isfinite(cycles).any(0)]
    losses = np.minimum(cycles / cycles.min(0), 4) ** _AVERSION
    designs = {(spec.tiling, spec.schedule) for spec in kept}
    chosen = [i for i, spec in enumerate(specs) if (spec.tiling, spec.schedule) in designs]
    while True:
        now = losses[chosen].min(0, initial=5**_AVERSION)
        costs = 1 + _SUMMING_KERNELS * (summed & ~summed[chosen].any())
        room = compilations - len(chosen) - _SUMMING_KERNELS * summed[chosen].any()
        gains = (now - np.minimum(now, losses)).sum(1) * (costs <= room)
        if gains.max() < _LEAST_GAIN:
            return [specs[index] for index in sorted(chosen)] or list(specs)
        chosen.append(int((gains / costs).argmax()))


def _cycles(extent: Extent, spec: GemmSpec, config: Config, gpu: Gpu) -> float:
    tiling = spec.tiling
    elements = tiling.m * tiling.n
    too_tall = tiling.m * tiling.cluster_m > max(1.6 * extent.m, SLAB_ROWS)
    too_small = extent.m > tiling.m and elements < min(
        _SMALL_TILE_ELEMENTS, extent.elements / gpu.sm_count / _MOST_WAVES
    )
    if too_tall or too_small:
        return math.inf
    loads = (load_of(extent, spec, grid, gpu) for grid in slicings(extent, spec, config, gpu))
    return float(min(map(estimate_cycles, loads), default=math.inf))
