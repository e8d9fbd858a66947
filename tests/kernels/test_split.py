"""Small M and split-K: every epilogue, however the sum over K is divided between CTAs."""

import pytest
import torch
from builds import route_of
from cases.kernel_families import (
    EVERY_TILE_CANDIDATE,
    SPLIT,
    check_epilogue,
    operands_with_majors,
    takes_transposed_a,
    tile_label,
    tile_options,
)
from cases.structures import CASES
from helpers import assert_rounded, faults_on_two_streams, guarded, in_float64

import epifuse as ef

MODES = ["cluster", "global", "stream"]


@pytest.mark.parametrize("name", ["residual", "everything"])
@pytest.mark.parametrize("choice", SPLIT, ids=tile_label)
def test_epilogues_on_split_sums(hopper, choice, name):
    # The sizes give one ragged tile, a last wave that is over half full, and several tiles per
    # cluster.
    check_epilogue(hopper, choice, name, [(5, 24, 520), (1500, 2056, 1096), (2500, 2896, 584)])


@pytest.mark.parametrize("choice", EVERY_TILE_CANDIDATE, ids=tile_label)
def test_every_tile_candidate_that_the_planner_or_the_tuner_may_pick(hopper, choice):
    a, b = hopper.operands(700, 1000, 328)
    hopper.check(a, b, torch.add, hopper.grid(1000), config=hopper.config(**choice))


@pytest.mark.parametrize("choice", SPLIT, ids=tile_label)
def test_transposed_operands_and_guard_bands(hopper, choice):
    a, b = operands_with_majors(
        hopper.grid, 264, 328, 1001, "MM" if takes_transposed_a(choice) else "KM"
    )
    out, assert_intact = guarded((264, 328), torch.bfloat16, "cuda")
    hopper.check(a, b, out=out, config=hopper.config(**choice))
    assert_intact()


@pytest.mark.parametrize("mode", MODES)
def test_batches_and_updates_in_place(hopper, mode):
    a, b = hopper.grid(2, 3, 1, 2, 70, 200), hopper.grid(3, 2, 1, 200, 88)
    residual = hopper.grid(2, 3, 2, 2, 70, 88)
    config = hopper.config(split_k=3, split_k_mode=mode)
    hopper.check(a, b, torch.add, residual, out=residual, config=config)


@pytest.mark.parametrize("mode", MODES)
def test_a_short_tail_has_fewer_k_steps_than_splits(hopper, mode):
    (a, b), (down, up) = hopper.operands(20, 200, 1000), hopper.operands(20, 200, 16)
    hopper.check((a, down), (b, up), torch.add, config=hopper.config(split_k=4, split_k_mode=mode))


@pytest.mark.parametrize("mode", MODES)
def test_every_split_k_at_tiny_m(hopper, mode):
    for k in (4096, 8192, 8256):
        a, b = (torch.ones(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (5, 2048))
        for split_k in range(2, 9):
            config = hopper.config(tile=(16, 64), split_k=split_k, split_k_mode=mode)
            assert (ef.matmul(a, b.T, out_dtype=torch.float32, config=config) == k).all()


@pytest.mark.parametrize("mode", MODES)
def test_partial_sums_keep_fp32(hopper, mode):
    a = torch.ones(16, 512, dtype=torch.bfloat16, device="cuda")
    a[:, 0], a[:, -1] = 2.0**20, -(2.0**20)
    config = hopper.config(split_k=4, split_k_mode=mode)
    assert (ef.matmul(a, torch.ones_like(a).T, config=config) == 510).all()


@pytest.mark.parametrize("name", CASES)
def test_structured_epilogues_with_swapped_operands(hopper, name):
    a, *rest = CASES[name].call(hopper, (37,), k=136)
    config = hopper.config(swap_operands=True, split_k=2, split_k_mode="cluster")
    hopper.check(a / 2, *rest, config=config)


@pytest.mark.parametrize("tile", [(48, 128), (160, 128), (224, 64)], ids=str)
@pytest.mark.parametrize("name", ["rows_over_tiles", "columns", "everything", "causal_mask"])
def test_rows_that_do_not_fill_an_mma_tile_stay_out_of_reductions(hopper, name, tile):
    hopper.check(*CASES[name].call(hopper, (2, 500)), config=hopper.config(tile=tile, split_k=1))


@pytest.mark.parametrize("mode", ["global", "stream"])
@pytest.mark.parametrize("name", list(CASES)[::4])
def test_structured_epilogues_after_a_split(hopper, name, mode):
    a, *rest = CASES[name].call(hopper, k=136)
    hopper.check(a / 2, *rest, config=hopper.config(split_k=3, split_k_mode=mode))


@pytest.mark.parametrize(
    "options",
    [*({"split_k": 5, "split_k_mode": mode} for mode in MODES), {"scheduler": "dynamic"}],
    ids=[*MODES, "dynamic"],
)
def test_two_graphs_on_two_streams_give_the_same_bits(hopper, options):
    config = hopper.config(tile=(16, 64), max_sms=40, **options)
    a, b = hopper.normal(34, 16384), hopper.normal(1024, 16384).T
    expected = ef.matmul(a, b, out_dtype=torch.float32, config=config)
    torch.testing.assert_close(expected.double(), in_float64(a, b), rtol=0, atol=0.05)

    def run():
        return ef.matmul(a, b, out_dtype=torch.float32, config=config)

    faults = faults_on_two_streams(run, expected, 200, lambda: assert_rounded(run(), expected))
    assert faults == [0, 0]


@pytest.mark.parametrize("host", [None, "own_warp"])
@pytest.mark.parametrize("mode", MODES)
def test_blocked_weights_in_two_phases_over_many_waves(hopper, mode, host):
    (a, b), (down, up) = hopper.operands(900, 1000, 1000), hopper.operands(900, 1000, 16)
    kernel = {"tile": (96, 64), "cluster": (2, 1), "scheduler_host": host, "max_sms": 18}
    config = hopper.config(**kernel, split_k=3, split_k_mode=mode)
    weights = tuple(ef.block_k(weight.T).T for weight in (b, up))
    actual = ef.matmul((a, down), weights, torch.add, config=config)
    assert_rounded(actual, in_float64((a, down), (b, up), torch.add))


@pytest.mark.parametrize("host", [None, "loader"])
def test_a_cluster_both_splits_k_and_shares_a_row(hopper, host):
    a, *rest = CASES["softmax_in_a_cluster"].call(hopper, (2, 700), k=264)
    kernel = {"tile": (96, 128), "cluster": (1, 4), "scheduler_host": host, "max_sms": 24}
    hopper.check(a / 4, *rest, config=hopper.config(**kernel, split_k=2, split_k_mode="cluster"))


@pytest.mark.parametrize("resident", [131, 125, 92])
def test_unequal_splits_on_fewer_sms_than_planned(hopper, monkeypatch, resident):
    monkeypatch.setattr("epifuse.runtime.launch.resident_clusters", lambda *_: resident)
    a, b = hopper.operands(128 * 22 + resident - 32, 1280, 4096)
    kernel = {"tile": (128, 128), "cluster": (1, 1), "consumers": "cooperative"}
    hopper.check(a / 8, b, config=hopper.config(**kernel, split_k=2, split_k_mode="stream"))


@pytest.mark.parametrize("scheduler", ["static", "dynamic"])
@pytest.mark.parametrize(("tail_tiles", "slices"), [(17, 2), (9, 3), (7, 4), (5, 5)])
def test_spare_sms_take_short_last_slices(hopper, tail_tiles, slices, scheduler):
    m = 128 * (23 + tail_tiles) - 5
    (a, b), (down, up) = hopper.operands(m, 120, 8200), hopper.operands(m, 120, 72)
    kernel = tile_options(128, 128, "cooperative", split_k=slices, split_k_mode="stream")
    kernel |= {"max_sms": 23, "scheduler": scheduler}
    assert route_of(a, b, **kernel).grid.short_steps
    config = hopper.config(**kernel)
    hopper.check(a / 8, b, config=config)
    actual = ef.matmul((a / 8, down), (b, up), torch.add, config=config)
    assert_rounded(actual, in_float64((a / 8, down), (b, up), torch.add))


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)], ids=str)
def test_staggered_consumers_at_every_short_k(hopper, cluster, stages):
    """Staggering starts where K has as many steps as the pipeline has stages."""
    kernel = tile_options(128, 256, "cooperative", cluster, stages=stages, max_sms=4)
    for steps in range(1, 2 * stages + 2):
        a, b = hopper.operands(1100, 1000, 64 * steps)
        assert route_of(a, b, **kernel).spec.stagger_steps == stages - 1
        hopper.check(a, b, torch.add, hopper.grid(1100, 1000), config=hopper.config(**kernel))


@pytest.mark.parametrize("rows", [8, 256])
def test_a_weight_that_l2_evicts_first(hopper, rows):
    a, b = hopper.operands(rows, 8192, 4096)
    assert route_of(a, b).grid.streams_b
    hopper.check(a / 8, b)
