"""Rows that several clusters share, whose reductions are exchanged through global memory."""

import pytest
import torch
import torch.nn.functional as F
from builds import assert_all_clean, meta, route_of
from cases.kernel_families import SHARED_ROWS, tile_label
from cases.structures import CASES, Case, columns, full
from helpers import Target, faults_on_two_streams

import epifuse as ef
from epifuse.plan.search.planner import every_choice


def _with_two_sums(acc, x, residual):
    """Return results of the form of a norm's backward pass, whose arithmetic is exact in fp32."""
    row_sums = acc.sum(-1, keepdim=True), (acc * x).sum(-1, keepdim=True)
    out = acc - row_sums[0] / 64 - 2 * x * row_sums[1] / 64 + residual
    return out, (acc * x).sum(0), acc.sum(0)


def _with_a_position(acc):
    """Reduce to states of different sizes in one loop."""
    position = acc.argmax(-1, keepdim=True)
    return acc - acc.amin(-1, keepdim=True) + position, position


EPILOGUES = {
    "softmax": Case(500, lambda x: x.softmax(-1)),
    "layer norm": Case(504, lambda x, w, b: F.layer_norm(x, (504,), w, b), columns(504, 504)),
    "two sums": Case(392, _with_two_sums, full(392, 392)),
    "position": Case(264, _with_a_position),
}
META = Target("hopper", "meta")


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("choice", SHARED_ROWS, ids=tile_label)
def test_results(hopper, choice, name):
    call = EPILOGUES[name].call(hopper, (1333,))
    for max_sms in (None, 9):  # with few SMs, each warp exchanges many times
        config = hopper.config(**choice, max_sms=max_sms)
        assert "GlobalRowExchange" in ef.explain(ef.matmul, *call, config=config).source
        for _ in range(2):
            hopper.check(*call, config=config)


def test_batches_and_eight_tiles(hopper):
    call = CASES["log_softmax_in_a_large_cluster"].call(hopper, (3, 700))
    b = hopper.grid(3, *call[1].shape)
    hopper.check(call[0], b, call[2], config=hopper.config(tile=(128, 256), cluster=(1, 2)))


def test_two_graphs_on_two_streams_give_the_same_bits(hopper):
    a, b = hopper.normal(20000, 256), hopper.normal(768, 256).T

    def run():
        return ef.matmul(a, b, lambda x: x.softmax(-1), config=hopper.config(**SHARED_ROWS[0]))

    assert faults_on_two_streams(run, run(), 100, run) == [0, 0]


@pytest.mark.parametrize("name", EPILOGUES)
def test_builds(name):
    assert_all_clean(route_of(*EPILOGUES[name].call(META), **SHARED_ROWS[0]))


def _layer_norm_backward(acc, x, mean, scale, gain, residual):
    normed, scaled = (x - mean) * scale, acc * gain
    means = (terms.mean(-1, keepdim=True) for terms in (scaled, scaled * normed))
    grad = (scaled - next(means) - normed * next(means)) * scale + residual
    return grad, (acc * normed).sum(0), acc.sum(0), grad.sum(0)


@pytest.mark.parametrize("n", [768, 1152, 2048])
def test_a_norms_backward_pass_takes_wide_tiles_without_spills(n):
    x, residual = meta(8192, n), meta(8192, n)
    statistics = (meta(8192, 1, dtype=torch.float32) for _ in range(2))
    arguments = x, *statistics, meta(n), residual
    route = route_of(meta(8192, 4 * n), meta(4 * n, n), _layer_norm_backward, *arguments)
    assert route.spec.tiling.m == 128
    assert len(route.sources) == 2  # the second kernel finishes the column sums
    assert_all_clean(route)


@pytest.mark.parametrize("max_sms", [None, 6, 7, 100])
def test_the_tiles_of_a_row_run_together(max_sms):
    route = route_of(*CASES["layer_norm"].call(META, (16384,)), **SHARED_ROWS[0], max_sms=max_sms)
    assert route.grid.across == route.source.waiting_clusters == 3
    assert route.grid.clusters % 3 == 0
    assert route.spec.schedule.raster == "along_n"


@pytest.mark.parametrize(
    "options",
    [
        {"max_sms": 4},
        {"scheduler": "dynamic"},
        {"scheduler": "per_tile"},
        {"raster": "along_m"},
        {"batch_invariant": True},
        {"tile": (128, 64)},
    ],
    ids=str,
)
def test_no_cta_waits_for_one_that_may_not_be_running(options):
    route = route_of(*CASES["layer_norm"].call(META, (16384,)), **SHARED_ROWS[0] | options)
    assert route.source.waiting_clusters == 1


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("n", [768, 1536, 2048])
def test_no_large_cluster_exchanges_between_pingpong_consumers(n, batch_invariant):
    route = route_of(
        meta(8192, 4 * n), meta(4 * n, n), lambda x: x.softmax(-1), batch_invariant=batch_invariant
    )
    tilings = [spec.tiling for spec, _ in every_choice(route.problem, route.config, route.gpu)]
    assert tilings
    assert all(
        tiling.m * tiling.cluster <= 256
        for tiling in tilings
        if tiling.pingpong and tiling.cluster > 2
    )
    assert len(route.sources) == 1


def test_not_even_a_config_makes_pingpong_consumers_exchange_in_a_cluster_of_eight():
    options = {"tile": (128, 192), "cluster": (1, 8), "consumers": "pingpong"}
    route = route_of(meta(8192, 6144), meta(6144, 1536), lambda x: x.softmax(-1), **options)
    assert not route.spec.exchanges
    assert len(route.sources) == 2


def test_a_plans_config_gives_the_same_plan():
    call = meta(16384, 3072), meta(768, 3072).T, lambda x: F.layer_norm(x, (768,))
    route = route_of(*call)
    assert route.source.waiting_clusters > 1
    assert ef.explain(ef.matmul, *call, config=route.plan().config).source == route.plan().source
