"""Compile kernels without a GPU, and check what ptxas reports about them."""

import re

import pytest
import torch

import epifuse as ef
from epifuse.api.recorders import unbound_call

nvrtc = pytest.importorskip("epifuse.runtime.nvrtc", reason="needs cuda-bindings")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def route_of(a, b, epilogue=None, *args, **options):
    """Plan a matmul without running it. `options` are fields of `ef.Config`."""
    config = ef.Config(**{"arch": "sm_90", **options})
    return unbound_call(a, b, epilogue, *args, config=config).route


def assert_all_clean(route):
    for source in route.sources:
        assert_clean(source)


def assert_clean(source):
    """Assert that a kernel compiles with no spills, no warnings and no serialized wgmma."""
    log = nvrtc.build(source).log
    assert re.findall(r"(\d+) bytes spill stores", log)[0] == "0"
    assert not re.search("warning|serialized|Performance Loss|ignored", log)
    if traded := re.search(r"Registers=\*/[1-9]\d*, /\*Resident=\*/(\d)", source.text):
        # `setmaxnreg` would wait forever for registers that the launch did not allocate.
        assert f"Used {65536 // source.threads // int(traded[1]) // 8 * 8} registers" in log
