"""The main loop for block-scaled 8-bit operands: its tiles, its sums and its column scales."""

import pytest
import torch
from builds import assert_all_clean, meta, route_of
from cases.low_precision import (
    BF16,
    BLOCK_FP8,
    E4M3,
    E5M2,
    F32,
    FP8_ROW_BLOCKS,
    FP8_TILES,
    I8,
    NATIVE,
    ROW,
    for_each_pairing,
    operand,
    operands,
)
from helpers import Target

import epifuse as ef
from epifuse.autodiff.specialize import matmul_program
from epifuse.dispatch.args.group_indices import grouped
from epifuse.dispatch.run.prepared_call import Call
from epifuse.plan.search import planner

META = Target("hopper", "meta")
TRAINING = [BLOCK_FP8, FP8_TILES, FP8_ROW_BLOCKS]
# Few SMs give each CTA many tiles in turn.
CHOICES = [
    {"tile": (128, 256), "cluster": (2, 1), "split_k": 1, "max_sms": 4},
    {"tile": (128, 256), "split_k": 3, "split_k_mode": "stream", "max_sms": 8},
    {"tile": (256, 128), "cluster": (1, 2), "split_k": 1, "max_sms": 4},
    {"tile": (128, 80), "split_k": 2, "split_k_mode": "cluster"},
    {"tile": (128, 192), "split_k": 2, "split_k_mode": "global"},
    {"tile": (192, 128), "scheduler_host": "own_warp", "max_sms": 4},
    {"tile": (64, 128), "consumers": "pingpong", "max_sms": 2},
    {"tile": (96, 128), "swap_operands": True, "max_sms": 2},
]
for_each_choice = pytest.mark.parametrize("choice", CHOICES, ids=lambda c: str([*c.values()]))


def total(*products):
    return sum(products[1:], products[0])


def sum_call(target, kinds, depths=(640, 200, 384), m=333, n=400):
    a, b = zip(*(operands(target, *kinds, m, n, k) for k in depths), strict=True)
    return a, b, total


def assert_exact(target, a, b, epilogue=None, **choice):
    terms = zip(a, b, strict=True) if epilogue else [(a, b)]
    expected = total(*(left.double() @ right.double() for left, right in terms))
    target.poison_free_memory(expected)
    actual = target.matmul(a, b, epilogue, out_dtype=F32, config=target.config(**choice))
    assert torch.equal(actual.double(), expected)


@for_each_pairing(TRAINING)
@for_each_choice
def test_any_number_of_steps(hopper, kinds, choice):
    for steps in (3, 4, 5, 8, 9, 22):
        assert_exact(hopper, *operands(hopper, *kinds, 700, 1000, 128 * steps - 16), **choice)


@for_each_pairing([*TRAINING, (E4M3, E5M2), NATIVE[4]])
def test_sums(target, kinds):
    assert_exact(target, *sum_call(target, kinds))


@for_each_pairing([BLOCK_FP8, FP8_ROW_BLOCKS])
@for_each_choice
def test_sums_in_tiles_and_slices_of_k(hopper, kinds, choice):
    assert_exact(hopper, *sum_call(hopper, kinds), **choice)


def test_a_sum_in_a_gated_epilogue_beside_a_plain_tail(target):
    (a, b, _), (low, tail) = sum_call(target, BLOCK_FP8, n=512), target.operands(333, 512, 16)

    def gated(*products):
        return torch.maximum(*total(*products).chunk(2, -1))

    target.check((*a, low), (*b, tail), gated, out_dtype=F32)


@for_each_pairing([*TRAINING, (E4M3, E5M2), (BF16, E4M3)])
def test_a_sum_has_the_plan_of_one_matmul(kinds):
    summed = route_of(*sum_call(META, kinds, (4096, 1024, 1024), 8192, 4096))
    single = route_of(*operands(META, *kinds, 8192, 4096, 6144))
    assert summed.problem.sums == ((0, 1, 2),)
    assert summed.plan().config == single.plan().config
    assert_all_clean(summed)


@for_each_pairing([(I8, I8), (("e4m3", ROW), ("e4m3", ROW)), (BF16, ("e4m3", ROW))])
def test_other_8_bit_sums_keep_their_accumulators(kinds):
    assert not route_of(*sum_call(META, kinds, (256, 256))).problem.sums


def test_unlike_blocks_and_a_shared_a_keep_their_accumulators():
    (a, other), (b, last), _ = sum_call(META, BLOCK_FP8, (256, 256))
    assert route_of((a, other), (b, last), total).problem.sums
    assert not route_of((a, a), (b, last), total).problem.sums
    rows = operand(META, (400, 256), FP8_ROW_BLOCKS[1]).T
    assert not route_of((a, other), (b, rows), total).problem.sums


@for_each_pairing(TRAINING)
@for_each_choice
def test_kernels_are_clean(kinds, choice):
    assert_all_clean(route_of(*operands(META, *kinds, 700, 1000, 1024), **choice))


@for_each_pairing(TRAINING)
def test_a_kernel_for_groups_along_k_is_clean(kinds):
    program = matmul_program(2, 2048, BF16, adds=False)
    program, tensors = grouped(program, [], meta(64, dtype=torch.int32), along_k=True)
    tensors = [*operands(META, *kinds, 2048, 2048, 65536), *tensors]
    route = Call(program, tensors, [None], ef.Config(arch="sm_90")).route
    assert [kernel.name for kernel in route.plan().kernels] == [route.source.name]
    assert_all_clean(route)


def test_a_block_of_many_rows_has_one_scale_in_a_stage():
    def kinds_of_scales(kinds):
        route = route_of(*operands(META, *kinds, 4096, 4096, 4096), tile=(128, 256))
        return [(scales.kind, scales.length) for scales in route.spec.stage_scales[0].values()]

    assert kinds_of_scales(BLOCK_FP8) == [("rows", 128), ("granules", 2)]
    assert kinds_of_scales(FP8_TILES) == [("granules", 1), ("granules", 2)]
    assert kinds_of_scales(FP8_ROW_BLOCKS) == [("rows", 128), ("columns", 256)]
    assert kinds_of_scales((E4M3, E4M3)) == []


def test_only_sums_that_are_stored_unchanged_are_repacked():
    def repacks(epilogue=None, **choice):
        call = operands(META, *BLOCK_FP8, 4096, 4096, 4096)
        return "Repacking" in route_of(*call, epilogue, tile=(128, 256), **choice).source.text

    assert not repacks(split_k=1)
    assert repacks(split_k=2, split_k_mode="stream")
    assert repacks(lambda acc: acc.float(), split_k=1)


@pytest.mark.parametrize(("m", "n"), [(4096, 14336), (1536, 1536), (512, 2048)])
def test_a_weight_gradient_takes_few_kernels_for_any_number_of_tokens(m, n):
    routes = [route_of(*operands(META, *FP8_TILES, m, n, k)) for k in range(4096, 16385, 1024)]
    foreseen = planner.specs_at_any_length(routes[0].problem, ef.Config(), routes[0].gpu)
    specs = {route.spec for route in routes}
    assert len(specs) <= 3
    assert specs <= set(foreseen)


@pytest.mark.parametrize(("m", "n"), [(256, 1536), (1536, 8960)])
def test_a_weight_gradient_whose_tiles_leave_sms_idle_splits_k(m, n):
    assert route_of(*operands(META, *FP8_TILES, m, n, 8192)).grid.slices > 1
