"""Device-side assertions on offsets and indices.

A failed assertion destroys its process's CUDA context, so each failing call runs in a process of
its own.
"""

import os
import subprocess
import sys

import pytest
import torch
from builds import assert_all_clean
from cases.groups import gather_of, grouped_operands, scatter_of

import epifuse as ef
from epifuse.api.recorders import recorded_grouped

SETUP = """
import torch
import epifuse as ef
torch.set_default_device("cuda")
x, w = torch.ones(2500, 64, dtype=torch.bfloat16), torch.ones(3, 64, 72, dtype=torch.bfloat16)
ends, table = torch.tensor([100, 196, 2500]), torch.ones(64)
def rows_ending_in(last):
    return torch.cat([torch.arange(2499), torch.tensor([last])])
def picks_ending_in(last):
    return torch.cat([torch.arange(2499) % 64, torch.tensor([last])])[:, None]
"""
FAULTS = {
    "counts": ("ef.grouped_matmul(x, w, torch.tensor([100, 96, 60]))", "`offsets` falls"),
    "overrun": ("ef.grouped_matmul(x.float(), w.float(), ends + 1)", "ends past the last row"),
    "gather": ("ef.grouped_matmul(x, w, ends, gather=rows_ending_in(2500))", "a `gather` index"),
    "scatter": ("ef.grouped_matmul(x, w, ends, scatter=rows_ending_in(-2))", "a `scatter` index"),
    "expert": ("ef.moe.sort(picks_ending_in(65), 64)", "a choice in `experts`"),
    "slot": ("ef.moe.combine(x, picks_ending_in(2500))", "a slot in `slots`"),
    "negative slot": ("ef.moe.combine(x, picks_ending_in(-2))", "a slot in `slots`"),
    "target": ("ef.linear_cross_entropy(x, w[0].T, picks_ending_in(72)[:, 0])", "a `target` is"),
    "column": (
        "ef.matmul(x, w[0], lambda acc, i: acc.gather(-1, i), picks_ending_in(72))",
        "an index in the epilogue",
    ),
    "computed": (
        "ef.matmul(x, w[0], lambda acc, table: table[acc.long()], table)",
        "an index in the epilogue",
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_stops_the_gpu_and_names_its_cause(name):
    call, cause = FAULTS[name]
    program = f"{SETUP}{call}\ntorch.cuda.synchronize()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    outcome = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment
    )
    assert "device-side assert triggered" in outcome.stderr
    assert cause in outcome.stdout + outcome.stderr


def test_rows_past_the_last_group_may_hold_any_index(target):
    a, b, offsets = grouped_operands(target, (3, 70), spare=5)
    rows = torch.arange(78, device=target.device).masked_fill(
        torch.arange(78).to(a.device) > 72, 999
    )
    table = target.grid(78, dtype=torch.float32)
    y = ef.grouped_matmul(
        *(a, b, offsets, lambda acc, rows, table: acc * 0 + table[rows], rows[:, None], table),
        gather=rows,
        scatter=rows,
        config=target.config(),
    )
    assert torch.equal(y[:, 0].float(), table.masked_fill(rows > 72, 0))


def test_values_past_the_edge_of_a_tile_are_not_checked(target):
    """Past the edge, shared memory and the accumulators may hold any value."""
    target.matmul(*(operand * 1000 for operand in target.operands(256, 256)))
    a, b = target.operands(67, 9)
    target.check(a, b, lambda acc, table: table[acc.abs().long()], target.grid(32))


def _kernel_count(cpu, epilogue, *args, **options):
    config = ef.Config(arch="sm_90", **options)
    return len(ef.explain(ef.matmul, *cpu.operands(), epilogue, *args, config=config).kernels)


@pytest.mark.parametrize(
    ("epilogue", "needed_rows"),
    [
        (lambda acc, table: acc * table[acc.argmax(-1, keepdim=True)], 88),
        (lambda acc, table: acc + table[torch.arange(acc.shape[-1])], 88),
        (lambda acc, table: acc + table[torch.arange(acc.shape[0])].unsqueeze(-1), 70),
    ],
)
def test_only_an_index_that_may_be_out_of_range_costs_a_kernel(cpu, epilogue, needed_rows):
    assert _kernel_count(cpu, epilogue, cpu.grid(needed_rows)) == 1
    assert _kernel_count(cpu, epilogue, cpu.grid(needed_rows - 1)) == 2
    assert _kernel_count(cpu, epilogue, cpu.grid(needed_rows - 1), checked=False) == 1


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_checks_build(cpu, arch):
    a, b, offsets = grouped_operands(cpu)
    indices = {"gather": gather_of(cpu, len(a), len(a)), "scatter": scatter_of(cpu, len(a), len(a))}
    call = a, b, offsets, lambda acc, table: table[acc.long()], cpu.grid(8)
    route = recorded_grouped(*call, **indices, config=ef.Config(arch=arch)).call.route
    assert_all_clean(route)
    assert sum("assert(" in source.text for source in route.sources) == 1
