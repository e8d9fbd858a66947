"""Every kernel family builds without a GPU, with no spills and no serialised wgmma."""

import re

import narrow
import pytest
import torch
from epilogues import ARITHMETIC
from families import BY_REQUEST, EPILOGUES, PLANNED, SPLIT, label, operands, takes_transposed_a
from helpers import Target
from structures import CASES

import epifuse as ef
from epifuse.codegen.gemm import generate_gemm
from epifuse.ops.explain import recorded_grouped, unbound_call
from epifuse.plan import planner

compiler = pytest.importorskip("epifuse.runtime.compiler", reason="needs cuda-bindings")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def route_of(a, b, epilogue=None, *args, **options):
    config = ef.Config(**{"arch": "sm_90", **options})
    return unbound_call(a, b, epilogue, *args, config=config).route


def assert_all_clean(route):
    for source in route.sources:
        assert_clean(source)


def assert_clean(source):
    log = compiler.build(source).log
    assert re.findall(r"(\d+) bytes spill stores", log)[0] == "0"
    assert not re.search("warning|serialized|Performance Loss|ignored", log)
    if traded := re.search(r"Registers=\*/[1-9]\d*, /\*Resident=\*/(\d)", source.text):
        # setmaxnreg would wait for ever for registers that the launch never had.
        assert f"Used {65536 // source.threads // int(traded[1]) // 8 * 8} registers" in log


@pytest.mark.parametrize("name", EPILOGUES)
def test_whatever_the_planner_may_pick(name):
    epilogue, shapes = EPILOGUES[name]
    route = route_of(
        *operands(meta, 4096, 4096, 4096, "KK"), epilogue, *(meta(*s) for s in shapes(4096, 4096))
    )
    for spec in planner.candidates(route.problem, ef.Config(), route.gpu):
        assert_clean(generate_gemm(spec))


@pytest.mark.parametrize("choice", PLANNED + BY_REQUEST + SPLIT, ids=label)
def test_transposed_fp16_batches_with_direct_stores(choice):
    a, b = (
        meta(2, 1, 3, 576, 512, dtype=torch.float16).mT,
        meta(1, 2, 1, 576, 512, dtype=torch.float16),
    )
    a = a if takes_transposed_a(choice) else a.contiguous()
    assert_all_clean(route_of(a, b[..., :509], **choice))


@pytest.mark.parametrize("host", ["loader", "own_warp"])
@pytest.mark.parametrize("choice", [PLANNED[-1], SPLIT[2]], ids=label)
def test_dynamic_schedulers(choice, host):
    assert_all_clean(route_of(*operands(meta, 512, 512, 512, "KK"), **choice, scheduler_host=host))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_every_op_on_both_routes(name):
    call = (meta(70, 40), meta(40, 88), ARITHMETIC[name], meta(70, 88))
    assert_all_clean(route_of(*call))
    assert_all_clean(route_of(*call, arch="sm_80"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_the_library_route_on_other_gpus(arch):
    scale = meta(88, dtype=torch.float8_e4m3fn)
    route = route_of(
        meta(70, 40), meta(40, 88), lambda acc, s: (acc * s).to(torch.float8_e5m2), scale, arch=arch
    )
    assert_all_clean(route)


@pytest.mark.parametrize("name", CASES)
def test_structured_epilogues_on_large_tiles(name):
    assert_all_clean(route_of(*CASES[name].call(Target("hopper", "meta"), (4, 8192), k=2048)))


@pytest.mark.parametrize("name", ["columns", "layer_norm", "router", "rope_by_position"])
def test_structured_epilogues_on_the_library_route(name):
    assert_all_clean(route_of(*CASES[name].call(Target("library", "meta")), arch="sm_80"))


@narrow.pairings([*narrow.LOOPS, narrow.NATIVE[4], *narrow.DECODED[1:6:4], *narrow.EXPANDED[2::6]])
@pytest.mark.parametrize("m", [16, 4096])
def test_narrow_operands(kinds, m):
    call = narrow.operands(Target("hopper", "meta"), *kinds, m, 4096, 4096)
    assert_all_clean(route_of(*call, EPILOGUES["bias_gelu"][0], meta(4096)))


@pytest.mark.parametrize(
    "kinds", [(narrow.BF16,) * 2, (narrow.BF16, "mxfp4"), narrow.BLOCK_FP8], ids=str
)
@pytest.mark.parametrize("rows", [64, 32768])
@pytest.mark.parametrize("gathers", [False, True])
def test_grouped_products(kinds, rows, gathers):
    target, offsets = Target("hopper", "meta"), meta(32, dtype=torch.int32)
    a, b = (
        narrow.operand(target, (rows, 3072), kinds[0]),
        narrow.operand(target, (32, 3072, 3072), kinds[1]),
    )
    options = {"gather": meta(rows, dtype=torch.int32)} if gathers else {}
    call = a, b.mT, offsets, EPILOGUES["bias_gelu"][0], ef.per_group(meta(32, 3072))
    assert_all_clean(recorded_grouped(*call, config=ef.Config(arch="sm_90"), **options).call.route)
