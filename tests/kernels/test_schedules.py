"""Schedulers and tile orders: each visits every tile once, and in the order that it names."""

import ctypes
import random
from typing import get_args

import pytest
import torch
from cases.kernel_families import SCHEDULERS, tile_options

import epifuse as ef
from epifuse.codegen.kernel_source import KernelSource, Need, ParamsStruct
from epifuse.plan.config import Raster
from epifuse.plan.tile.grid import Grid
from epifuse.plan.tile.scheduler import Schedule
from epifuse.runtime.arguments import Slot

KERNELS = {
    "lone": tile_options(64, 32, "cooperative"),
    "pingpong": tile_options(64, 64, "pingpong", (2, 1)),
    "cluster": tile_options(128, 32, "cooperative", (1, 2), split_k_mode="cluster", split_k=2),
    "unsplit": tile_options(16, 64, "cooperative", split_k_mode="cluster"),
    "stream": tile_options(64, 32, "pingpong", split_k_mode="stream", split_k=2),
    "global": tile_options(64, 32, "cooperative", split_k_mode="global", split_k=2),
}


def assert_each_tile_once(hopper, rng, **choice):
    """Accumulate in place, so that a tile that is visited twice is added twice."""
    for _ in range(8):
        batch, m, n = rng.choice([1, 1, 3]), rng.randint(2, 1500), 8 * rng.randint(1, 300)
        a, b, total = (
            hopper.grid(batch, m, 520),
            hopper.grid(batch, 520, n),
            hopper.grid(batch, m, n),
        )
        limit = None if choice.get("scheduler") == "per_tile" else rng.choice([None, 4, 7, 50])
        config = hopper.config(**choice, max_sms=limit)
        hopper.check(a, b, torch.add, total, out=total, config=config)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_each_scheduler_visits_every_tile_once(hopper, scheduler, kernel):
    assert_each_tile_once(hopper, random.Random(kernel), **KERNELS[kernel], **SCHEDULERS[scheduler])


@pytest.mark.parametrize("raster", get_args(Raster))
def test_each_order_visits_every_tile_once(hopper, raster):
    assert_each_tile_once(hopper, random.Random(raster), **KERNELS["pingpong"], raster=raster)


def expected_order(raster, down, across):
    """Return the (m, n) position of each tile, in the order that `raster` names."""
    if "_n" in raster:
        return [place[::-1] for place in expected_order(raster.replace("_n", "_m"), across, down)]
    width = 1 if raster == "along_m" else int(raster.removeprefix("zigzag_m"))
    return [
        (m, n)
        for band, first in enumerate(range(0, across, width))
        for m in range(down)[:: -1 if width > 1 and band % 2 else 1]
        for n in range(first, min(first + width, across))
    ]


PROBE = """#include "gemm/grid.cuh"
using Tile = TileShape<64, 64, 1, false, MulticastGroup<1, 1, false>, 1, 1>;
using Grid = TileGrid<Tile, Raster<%d, %d>, Split::NONE>;
%s
extern "C" __global__ void probe(const __grid_constant__ Params params) {
  const auto work = params.grid.locate(blockIdx.x);
  params.places[blockIdx.x] = {work.row / Tile::M, work.col};
}
"""


@pytest.mark.gpu
@pytest.mark.parametrize("raster", get_args(Raster))
def test_each_order_is_the_one_it_names(raster):
    from epifuse.runtime.launch import Launch

    schedule, params = (
        Schedule(split=None, raster=raster, scheduler="per_tile", host=None),
        ParamsStruct(1),
    )
    params.schedule("grid", "Grid", ctypes.c_uint32, Grid.word_count(1, 1))
    params.add("places", "int2*", ctypes.c_uint64, Need.ADDRESS)
    text = PROBE % (schedule.along_m, schedule.band_width, params.declaration())
    source, rng = KernelSource("probe", "sm_90a", text, params, threads=1), random.Random(0)
    for down, across in [(1, 1), *((rng.randint(1, 70), rng.randint(1, 70)) for _ in range(30))]:
        grid = Grid(schedule, (1,), 64 * down, (1,), down, across, clusters_per_wave=1)
        places = torch.full((grid.units, 2), -1, dtype=torch.int32, device="cuda")
        arguments = {"grid": grid.words(), "places": Slot(0)}
        Launch(source, 0, grid.units, 0, arguments).run([places.data_ptr()])
        assert list(map(tuple, places.tolist())) == expected_order(raster, down, across)


@pytest.mark.parametrize("limit", [2, 9, 100])
def test_no_plan_takes_more_sms_than_its_limit(limit):
    for m, n, k in [(1, 4096, 4096), (256, 256, 65536), (8192, 8192, 512)]:
        a, b = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
        plan = ef.explain(ef.matmul, a, b.T, config=ef.Config(arch="sm_90", max_sms=limit))
        ctas = int(plan.kernels[0].summary.partition(" on ")[2].split()[0])
        assert limit / 4 < ctas <= limit
