"""Matmuls that an epilogue only adds up share one accumulator."""

import pytest
import torch
from builds import meta, route_of
from cases.kernel_families import (
    BY_REQUEST,
    SPLIT,
    operands_with_majors,
    takes_transposed_a,
    tile_label,
)
from cases.sums import SUMS
from helpers import assert_rounded, in_float64

import epifuse as ef


@pytest.mark.parametrize("name", SUMS)
def test_which_matmuls_share_an_accumulator(name):
    route = route_of(*SUMS[name].call(meta))
    assert set(route.problem.sums) == set(SUMS[name].sums)
    assert len(route.spec.traits.phases) == SUMS[name].phases


@pytest.mark.parametrize("majors", ["KK", "KM", "MM"])
@pytest.mark.parametrize(("m", "n"), [(8192, 2048), (768, 768), (16, 4096)])
def test_a_sum_has_the_plan_of_one_matmul(majors, m, n):
    a, b = zip(
        *(operands_with_majors(meta, m, n, k, majors) for k in (2048, 512, 512)), strict=True
    )
    summed = route_of(a, b, lambda p, q, r: p + q + r)
    single = route_of(*operands_with_majors(meta, m, n, 3072, majors))
    assert summed.plan().config == single.plan().config
    assert summed.grid == single.grid
    assert f"{m} x {n} x 2048 + {m} x {n} x 512 + " in str(summed.plan())


def test_ctas_that_share_a_add_up_the_same_matmuls():
    route = route_of(*SUMS["one tail"].call(meta), tile=(64, 256), cluster=(1, 2))
    assert route.spec.section_ends == (2, 4)


def test_other_layouts_and_batch_invariance_keep_their_accumulators():
    a, b = (meta(64, 256), meta(64, 16)), (meta(256, 128), meta(16, 128))
    assert route_of(a, b, torch.add).problem.sums
    assert not route_of(a, (b[0], meta(128, 16).T), torch.add).problem.sums
    assert not route_of(a, b, torch.add, batch_invariant=True).problem.sums


@pytest.mark.parametrize("majors", ["KK", "MM"])
@pytest.mark.parametrize("name", SUMS)
def test_results(target, name, majors):
    target.check(*SUMS[name].call(target.grid, majors=majors))


@pytest.mark.parametrize("choice", BY_REQUEST + SPLIT, ids=tile_label)
def test_tiles_and_slices_of_k(hopper, choice):
    for name, majors in (
        ("three", "KM"),
        ("one tail", "MK" if takes_transposed_a(choice) else "KK"),
    ):
        hopper.check(*SUMS[name].call(hopper.grid, majors=majors), config=hopper.config(**choice))


def test_batches_that_only_one_matmul_has(target):
    a = target.grid(3, 70, 136), target.grid(3, 70, 8)
    target.check(a, (target.grid(136, 88), target.grid(3, 8, 88)), torch.add)


def test_a_k_blocked_weight_with_a_plain_tail(target):
    a, b = zip(target.operands(k=200), target.operands(k=8), strict=True)
    actual = target.matmul(a, (ef.block_k(b[0].T).T, b[1]), torch.add)
    assert_rounded(actual, in_float64(a, b, torch.add))
