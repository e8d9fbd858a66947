"""What is part of a traced Program, and which changes to a call do not need a new trace."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from cases.elementwise import ACTIVATIONS, ARITHMETIC
from cases.structures import CASES

import epifuse as ef
from epifuse.api.recorders import unbound_call
from epifuse.ir.graph import Program
from epifuse.ir.op_table import OPS


def program_of(a, b, *rest):
    return unbound_call(a, b, *rest).route.program


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, x: acc * x + (1 - x),
        lambda acc, x: acc / x,
        lambda acc, x: acc * int(x * 8),
        lambda acc, x: F.leaky_relu(acc, x),
        lambda acc, x: acc.clamp(-x, x),
        lambda acc, x: torch.where(acc > x, acc, x),
        lambda acc, x: torch.add(acc, acc, alpha=x),
        lambda acc, x: acc**2.0 * x,
    ],
)
def test_a_new_scalar_is_not_traced_again(cpu, replays, epilogue):
    a, b = cpu.operands()
    cpu.check(a, b, epilogue, 1.0)
    replays.clear()
    for number in (0.25, 3.0):
        cpu.check(a, b, epilogue, number)
    assert replays == []


def test_a_new_m_or_batch_size_is_not_traced_again(cpu, replays):
    for index, (batch, m) in enumerate([(2, 70), (3, 88), (88, 2), (5, 5)]):
        a, b, scale = cpu.grid(batch, m, 8), cpu.grid(8, 88), cpu.grid(m)
        cpu.check(a, b, lambda acc, scale: acc * scale[:, None] / acc.shape[-2], scale)
        assert bool(replays) == (index == 0)
        replays.clear()


def test_a_remembered_trace_still_checks_shapes(cpu):
    cpu.check(*cpu.operands(), torch.mul, cpu.grid(70, 88))
    with pytest.raises(ValueError, match="do not broadcast"):
        cpu.matmul(*cpu.operands(), torch.mul, cpu.grid(60, 88))


@pytest.mark.parametrize("name", ["attention_of_one", "causal_mask", "columns", "router"])
def test_structured_epilogues_are_not_traced_again_either(cpu, replays, name):
    for index, rows in enumerate([(3, 70), (5, 90), (7, 11)]):
        cpu.check(*CASES[name].call(cpu, rows))
        assert bool(replays) == (index == 0)
        replays.clear()


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, row: acc + row.expand(8, 88),
        lambda acc, row: acc + acc.new_ones(8, 88),
        lambda acc, row: acc + row[:8],
        lambda acc, row: acc + row[:9],
    ],
)
def test_a_size_in_the_epilogue_is_not_forgotten(cpu, epilogue):
    cpu.check(*cpu.operands(8), epilogue, cpu.grid(8, 1))
    with pytest.raises(ValueError, match="Cannot fuse"):
        cpu.matmul(*cpu.operands(12), epilogue, cpu.grid(12, 1))


@pytest.mark.parametrize(
    ("epilogue", "shapes"),
    [
        (lambda x: x[:, :128] * 3, [(128, 100), (128, 200)]),
        (lambda x: x[:, : x.shape[0]], [(70, 64), (20, 64)]),
        (lambda x: x * x[:, : x.shape[0]].shape[1], [(70, 64), (20, 64)]),
        (lambda x: x.roll(x.shape[0], -1), [(17, 16), (19, 16)]),
        (lambda x: x[..., :5000], [(2, 2, 3, 100), (2, 2, 3, 6000)]),
    ],
)
def test_a_clamped_or_wrapped_position_is_traced_again(cpu, epilogue, shapes):
    for *rows, n in shapes:
        cpu.check(cpu.grid(*rows, 8), cpu.grid(8, n), epilogue)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda x, at: x.tril(at),
        lambda x, at: x * (torch.arange(88, device=x.device) >= at),
        lambda x, at: x.argmax(-1) * 3 + at,
    ],
)
def test_a_new_integer_offset_needs_no_new_kernel(target, epilogue):
    a, b = target.operands()
    programs = set()
    for at in (0, 1, -3, 41, 2**24 + 1):
        target.check(a, b, epilogue, at)
        programs.add(program_of(a.cpu(), b.cpu(), epilogue, at))
    assert len(programs) == 1


def test_repeated_and_unused_work_is_dropped(cpu):
    def epilogue(acc):
        acc.sin()
        return acc.exp() + acc.exp()

    assert [node.op for node in program_of(*cpu.operands(), epilogue).nodes] == [
        "acc",
        "exp",
        "add",
        "cast",
    ]


def test_the_test_epilogues_reach_every_op_and_survive_as_text(cpu):
    a, b = cpu.operands()
    programs = [program_of(a, b, f) for f in ACTIVATIONS.values()]
    programs += [program_of(a, b, f, cpu.grid(70, 88)) for f in ARITHMETIC.values()]
    programs += [program_of(*case.call(cpu)) for case in CASES.values()]
    programs += [
        program_of(a, b, F.dropout),
        program_of(a, b, lambda x: ef.cast(x, a.dtype, "toward_zero")),
        program_of(a, b, lambda x: ef.quantize(F.silu(x), "e4m3", 8)),
    ]
    assert {node.op for program in programs for node in program.nodes} >= set(OPS)
    assert all(Program.from_text(program.text) == program for program in programs)


def test_a_long_chain(cpu):
    def epilogue(acc):
        for _ in range(400):
            acc = -acc + 0.5
        return acc

    cpu.check(*cpu.operands(8, 8), epilogue)


def test_the_default_device_and_dtype_do_not_leak_in(cpu):
    a, b = cpu.operands()
    expected = (a.float() @ b.float() * 0.3).relu().bfloat16()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = ef.matmul(a, b, lambda acc: acc * torch.where(acc > 0, 0.3, 0.0))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(actual, expected)


def test_a_first_call_does_not_import_the_compiler_stack():
    code = (
        f"import sys; sys.path[:0] = {sys.path!r}; import torch, epifuse; x = torch.ones(8, 8);"
        "epifuse.matmul(x, x, lambda acc, y: torch.nn.functional.gelu(acc + y), x[0]);"
        "print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("disabled", ["DisableTorchFunctionSubclass", "DisableTorchFunction"])
def test_a_call_from_within_a_subclasss_handler(cpu, disabled):
    with getattr(torch._C, disabled)():
        cpu.check(*cpu.operands(), lambda acc: torch.where(acc > 0, acc, 0.5))
