"""The order of a plan's steps, which must follow what they read and write. Needs no GPU."""

import random

import pytest
import torch
from cases.random_calls import possible_program
from helpers import Target

import epifuse as ef
from epifuse.api.recorders import RECORDERS
from epifuse.routes.bind.steps import FillStep, in_dependency_order


def assert_sound(steps, route, call):
    """Assert that every slot is written before it is read, and is never written after a read."""
    first_result = len(call.layouts) - len(call.program.results)
    unwritten = {*range(first_result, len(call.layouts))}
    workspaces = route.workspaces
    unwritten |= {*range(workspaces.first_slot, workspaces.first_slot + len(workspaces.taken))}
    read = set()
    for step in steps:
        assert not step.reads & unwritten, f"{step.kernel} reads what nothing has written"
        assert not step.writes & read, f"{step.kernel} writes what an earlier step has read"
        assert min(step.writes, default=first_result) >= first_result
        if isinstance(step, FillStep):
            assert step.slot in unwritten
        unwritten -= step.writes
        read |= step.reads
    stored = enumerate(call.program.results, first_result)
    assert not unwritten & {slot for slot, result in stored if result.pieces}


@pytest.mark.parametrize("seed", range(40))
def test_random_plans(seed):
    route_name = "library" if seed % 5 == 0 else "hopper"
    program, config = possible_program(Target(route_name, "cpu"), seed, arch="sm_90")
    function, args, options = program.draw(0)
    call = RECORDERS[function](*args, **options, config=config).call
    steps = call.route.steps
    assert_sound(steps, call.route, call)
    # The order must come from the dependencies, and not from how the route lists its steps.
    rng = random.Random(seed)
    for _ in range(20):
        assert_sound(in_dependency_order(rng.sample(steps, len(steps))), call.route, call)


def banned(acc, tokens):
    columns = torch.arange(acc.shape[-1], device=acc.device)
    return torch.where((columns == tokens.unsqueeze(-1)).any(1), 0, acc)


def test_the_copy_of_a_reduction_follows_its_kernel(cpu):
    call = *cpu.operands(10, 5), banned, torch.randint(5, (10, 5))
    plan = ef.explain(ef.matmul, *call, config=ef.Config(arch="sm_90"))
    assert [kernel.name for kernel in plan.kernels[:2]] == ["epifuse_standalone", "copy"]


@pytest.mark.parametrize("n", [5, 8, 10, 16, 1003])
def test_banned_tokens_of_an_odd_vocabulary(target, n):
    a, b = target.operands(10, n)
    for _ in range(3):  # a stale workspace would hold the previous call's mask
        target.check(a, b, banned, torch.randint(2 * n, (10, n), device=target.device))
