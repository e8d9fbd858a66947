"""Plans follow the description of the architecture that they are made for."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

import epifuse as ef
from epifuse import arch
from epifuse.api.recorders import unbound_call
from epifuse.arch import HOPPER, Architecture, Gpu
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.search.planner import plan_gemm
from epifuse.routes import fused


@pytest.fixture
def plan_with(monkeypatch):
    """Return a function that plans one large matmul for Hopper with some of its facts changed."""
    problems = []

    def record(problem, config, gpu):
        problems.append(problem)
        return plan_gemm(problem, config, gpu)

    monkeypatch.setattr(fused, "plan_gemm", record)
    x = torch.empty(4104, 4104, dtype=torch.bfloat16, device="meta")
    unbound_call(x, x.T, config=ef.Config(arch="sm_90")).route.plan()

    def plan(**changes):
        architecture = dataclasses.replace(HOPPER, **changes)
        gpu = dataclasses.replace(Gpu.named("sm_90"), architecture=architecture)
        return plan_gemm(problems[0], ef.Config(), gpu).spec

    return plan


def test_a_plan_keeps_to_the_described_limits(plan_with):
    usual = plan_with()
    less_smem = plan_with(smem_bytes_per_sm=100 * 1024)
    assert SharedLayout(less_smem).total_bytes <= 99 * 1024 < SharedLayout(usual).total_bytes
    assert plan_with(max_cluster_ctas=1).tiling.cluster == 1 < usual.tiling.cluster
    fewer_registers = plan_with(max_registers_per_thread=160)
    assert fewer_registers.tiling.accumulator_registers < 160 == fewer_registers.register_limit


def test_consumers_get_the_registers_that_the_producer_gives_up():
    assert [HOPPER.consumer_registers(consumers) for consumers in (1, 2, 3)] == [255, 240, 160]
    assert HOPPER.consumer_registers(1, ctas_per_sm=2) == 232


def test_every_fact_is_read():
    source = "".join(path.read_text("utf-8") for path in Path(arch.__file__).parent.rglob("*.py"))
    names = (field.name for field in dataclasses.fields(Architecture))
    assert not [name for name in names if not re.search(rf"\.{name}\b", source)]
