"""Pick a Hopper kernel for a problem, with no tuning run."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from epifuse.plan.addressing import is_k_major
from epifuse.plan.config import Config
from epifuse.plan.cost import estimate_cycles
from epifuse.plan.epilogue import EpilogueSpec, batch_mask
from epifuse.plan.hardware import Gpu
from epifuse.plan.kernel import (
    LINE_BYTES,
    SHARED_LIMIT_BYTES,
    GemmSpec,
    Operand,
    Product,
    Staging,
    Tiling,
)
from epifuse.plan.problem import Problem

# Few enough that a model compiles only a handful, and spread so that one fills the last wave.
TILINGS = (
    Tiling(128, 192, True, 2, 1),
    Tiling(128, 192, True, 1, 2),
    Tiling(128, 176, True, 2, 1),
    Tiling(128, 160, True, 2, 1),
    Tiling(128, 128, True, 1, 2),
    Tiling(128, 224, False, 2, 1),
    Tiling(128, 128, False),
    Tiling(128, 96, False, 1, 2),
    Tiling(128, 64, False, 1, 2),
    Tiling(64, 128, False),
    Tiling(64, 64, False),
    Tiling(64, 32, False),
)
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_USEFUL_STAGES = 6


def plan_gemm(problem: Problem, config: Config, gpu: Gpu) -> GemmSpec:
    a, b = (
        Operand(is_k_major(view), batch_mask(problem.batch, view.batch_strides))
        for view in (problem.a, problem.b)
    )
    product = Product(problem.a.dtype, a, b, len(problem.batch), EpilogueSpec.of(problem))
    return min(candidates(product, config), key=lambda spec: estimate_cycles(spec, problem, gpu))


@functools.lru_cache(maxsize=1024)
def candidates(product: Product, config: Config) -> list[GemmSpec]:
    sound = allowed_tilings(config)
    specs = fitted(product, sound, config.stages)
    if not specs:
        smallest = min(
            GemmSpec(product, tiling, config.stages or 2, Staging(16, 1, 1)).shared.total_bytes
            for tiling in sound
        )
        raise ValueError(
            f"{config} is impossible with this epilogue: it needs {smallest:,} bytes of shared "
            f"memory, and a CTA has {SHARED_LIMIT_BYTES:,}. Use a smaller tile or fewer stages."
        )
    return specs


def fitted(
    product: Product, tilings: Sequence[Tiling], stages: int | None = None
) -> list[GemmSpec]:
    """A kernel for each tiling that has room. Those that would spill are a last resort."""
    specs = [spec for tiling in tilings if (spec := _fit(product, tiling, stages))]
    return [spec for spec in specs if not _spills(spec)] or specs


def allowed_tilings(config: Config) -> list[Tiling]:
    """The usual tilings, with whatever the caller has fixed. Raises if that leaves none."""
    if config.stages == 1:
        raise ValueError(f"{config} is impossible: the ring needs at least 2 stages.")
    tilings = list(TILINGS)
    if config.tile:
        modes = itertools.product((False, True), _CLUSTERS)
        tilings = [Tiling(*config.tile, pingpong, *cluster) for pingpong, cluster in modes]
    if config.consumers:
        tilings = [tiling._replace(pingpong=config.consumers == "pingpong") for tiling in tilings]
    if config.cluster:
        down, across = config.cluster
        tilings = [tiling._replace(cluster_m=down, cluster_n=across) for tiling in tilings]
    sound = [tiling for tiling in dict.fromkeys(tilings) if tiling.flaw() is None]
    if not sound:
        raise ValueError(f"{config} is impossible: {tilings[0].flaw()}.")
    return sound


def _spills(spec: GemmSpec) -> bool:
    return spec.registers > spec.tiling.register_limit


def _fit(product: Product, tiling: Tiling, stages: int | None) -> GemmSpec | None:
    """Share out shared memory: the operands' stages first, then the epilogue's buffers."""
    epilogue = product.epilogue
    widest = LINE_BYTES // max(*epilogue.source_bytes, *epilogue.sink_bytes, 2)
    widths = [cols for cols in (64, 32, 16) if cols <= widest and tiling.n % cols == 0]
    # A second load slot halves the time spent waiting for L2, so it is worth a narrower block.
    stagings = [Staging(cols, 2 if epilogue.source_bytes else 0, 1) for cols in widths]
    # Rows of 16 elements waste most of each TMA request: they are not worth another stage.
    for choices in (
        [s for s in stagings if s.block_cols > 16],
        [Staging(16, 2, 1), Staging(16, 1, 1)],
    ):
        for count, staging in itertools.product(
            [stages] if stages else range(_USEFUL_STAGES, 1, -1), choices
        ):
            spec = GemmSpec(product, tiling, count, staging)
            if spec.fits and (staging.block_cols == 16 or not _spills(spec)):
                return _with_spare_buffers(spec)
    return None


def _with_spare_buffers(spec: GemmSpec) -> GemmSpec:
    most_loads = spec.blocks if spec.product.epilogue.source_bytes else 0
    spec = replace(
        spec, staging=spec.staging._replace(load_slots=min(spec.staging.load_slots, most_loads))
    )
    for loads, stores in ((2, 2), (3, 2), (4, 2), (4, 4), (8, 4)):
        staging = Staging(spec.staging.block_cols, min(loads, most_loads), stores)
        if replace(spec, staging=staging).fits:
            spec = replace(spec, staging=staging)
    return spec
