"""The ways in which one kernel may be launched: with K whole, or in slices."""

from collections.abc import Iterator

from epifuse.arch import Gpu
from epifuse.plan.config import Config
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.problem.addressing import MAP_BATCH_AXES
from epifuse.plan.problem.layout import ceil_div
from epifuse.plan.problem.problem import Extent
from epifuse.plan.tile.grid import LEAVING_STEPS, Grid

MAX_SLICES = 256
_USEFUL_STREAM_SLICES = 8  # each doubling adds a trip through L2
_USEFUL_STREAM_WAVES = 16


def slicings(extent: Extent, spec: GemmSpec, config: Config, gpu: Gpu) -> Iterator[Grid]:
    tiling, split = spec.tiling, spec.schedule.split
    whole = Grid(
        spec.schedule,
        extent.batch[-MAP_BATCH_AXES:],
        extent.m,
        _phase_steps(extent, spec),
        ceil_div(extent.m, tiling.m * tiling.cluster_m),
        ceil_div(spec.section_ends[-1], tiling.cluster_n),
        gpu.resident_clusters(tiling.cluster, config.max_sms, spec.resident),
    )
    if not whole.room:  # the GPU has fewer SMs than one cluster takes
        return
    if extent.grouped_rows:
        whole = _for_groups(whole, extent, spec)
    if split != "global" and (config.split_k == 1 or not (config.split_k or config.split_k_mode)):
        yield whole
    if split is None or config.split_k == 1:
        return
    counts = [config.split_k] if config.split_k else _useful_counts(whole, tiling.cluster, gpu)
    counts = [count for count in counts if not slicing_obstacle(extent, spec, count)]
    if config.split_k_mode and not (counts or config.split_k or slicing_obstacle(extent, spec, 2)):
        counts = [2]
    for slices in counts:
        if split == "global":
            yield whole._replace(slices=slices, batch=(*extent.batch, slices)[-MAP_BATCH_AXES:])
        elif split == "stream":
            yield _with_split_tail(whole, slices)
        elif room := gpu.resident_clusters(tiling.cluster * slices, config.max_sms, spec.resident):
            yield whole._replace(slices=slices, room=room)


def _for_groups(even: Grid, extent: Extent, spec: GemmSpec) -> Grid:
    """Groups end anywhere, so each wastes half of the fewest rows that can be left out."""
    assert spec.traits.groups
    rows, height = extent.grouped_rows, spec.tiling.m * spec.tiling.cluster_m
    most = min(rows // height + spec.traits.groups.capacity, rows)
    down = max((extent.m + spec.row_granule / 2) / height, 1)
    return even._replace(down=down, rows=rows, most_units=most * even.across)


def _phase_steps(extent: Extent, spec: GemmSpec) -> tuple[int, ...]:
    return tuple(
        ceil_div(max(extent.depths[phase.sources[0]], 1), shape.step)
        for phase, shape in zip(spec.traits.phases, spec.shapes, strict=True)
    )


def _useful_counts(whole: Grid, team_size: int, gpu: Gpu) -> list[int]:
    """Those that fill one wave, or come near it."""
    tiles, room, steps = whole.tiles, whole.room, max(whole.phase_steps)
    if whole.schedule.split == "cluster":
        most = min(gpu.architecture.max_cluster_ctas // team_size, room // tiles, steps)
        counts = {most, most - 1, most - 2, most // 2}
    elif whole.schedule.split == "global":
        most = min(room // tiles, steps)
        counts = {most, most // 2, most // 4}
    elif tiles % room and tiles < _USEFUL_STREAM_WAVES * room:
        most = min(max(room // (tiles % room), 2), _USEFUL_STREAM_SLICES, steps)
        counts = {most, 1 << (most - 1).bit_length() >> 1}  # and the most with a meeting fewer
    else:
        counts = set()
    return sorted(count for count in counts if count > 1)


def _with_split_tail(whole: Grid, slices: int) -> Grid:
    tail = (whole.tiles - 1) % whole.room + 1
    even = whole._replace(slices=slices, tail_tiles=tail)
    # If the last wave is over half full, each spare cluster takes the ends of several tiles.
    spare = whole.room - tail
    if slices == 2 and 0 < spare < tail and whole.schedule.scheduler != "per_tile":
        ends, steps = ceil_div(tail, spare), max(whole.phase_steps)
        end_steps = (steps - LEAVING_STEPS * ends) // (ends + 1)
        if end_steps > 0:
            return even._replace(lead=ceil_div(steps, end_steps) - 2)
    return even


def slicing_obstacle(extent: Extent, spec: GemmSpec, slices: int) -> str | None:
    steps = max(_phase_steps(extent, spec))
    if slices > min(steps, MAX_SLICES):
        step = spec.shapes[0].step
        return (
            f"K is {steps} steps of {step}, each slice needs one, and "
            f"the limit is {MAX_SLICES} slices. Use fewer"
        )
    received_bytes = spec.received_bytes(slices)
    if spec.schedule.split == "cluster" and received_bytes > spec.stages * spec.stage_bytes:
        return (
            f"a CTA would receive {received_bytes:,} bytes of sums, which is more than its stages "
            "hold. Use fewer slices, a smaller tile or more stages"
        )
    return None
