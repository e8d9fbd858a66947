"""Compile kernels without a GPU, and check what ptxas reports of them."""

import re

import pytest
import torch

import epifuse as ef
from epifuse.api.explain import unbound_call

nvrtc = pytest.importorskip("epifuse.runtime.nvrtc", reason="needs cuda-bindings")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def route_of(a, b, epilogue=None, *args, **options):
    config = ef.Config(**{"arch": "sm_90", **options})
    return unbound_call(a, b, epilogue, *args, config=config).route


def assert_all_clean(route):
    for source in route.sources:
        assert_clean(source)


def assert_clean(source):
    log = nvrtc.build(source).log
    assert re.findall(r"(\d+) bytes spill stores", log)[0] == "0"
    assert not re.search("warning|serialized|Performance Loss|ignored", log)
    if traded := re.search(r"Registers=\*/[1-9]\d*, /\*Resident=\*/(\d)", source.text):
        # setmaxnreg would wait for ever for registers that the launch never had.
        assert f"Used {65536 // source.threads // int(traded[1]) // 8 * 8} registers" in log
