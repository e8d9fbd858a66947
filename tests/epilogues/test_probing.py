"""Finding which scalars are run-time values takes few lowerings, however many scalars there are."""

import torch

from epifuse.api.recorders import unbound_call


def powers(acc, count, scale):
    """Sum `count` terms whose exponents must be constants and whose scales are run-time values."""
    total = acc
    for term in range(count):
        total = total + acc.cos() ** float(term % 3 + 1) * (scale / count)
    return total


def test_the_lowerings_do_not_grow_with_the_constants(cpu, replays):
    counts = []
    for count in (20, 100):
        replays.clear()
        cpu.check(*cpu.operands(8, 8), powers, count, 0.5)
        counts.append(len(replays))
    assert counts[0] == counts[1] <= 16
    replays.clear()
    cpu.check(*cpu.operands(8, 8), powers, 100, 0.25)
    assert replays == []


def test_one_constant_among_its_like_leaves_the_others_run_time_values(cpu):
    def epilogue(acc):
        for term in range(40):
            # An integer tensor takes a float only as a constant.
            acc = (acc.int() if term == 25 else acc).masked_fill(acc > 1, 1.0).float()
        return acc

    program = unbound_call(*cpu.operands(), epilogue).route.program
    assert sum(node.dtype == torch.float32 for _, node in program.find("number")) == 40 + 39
