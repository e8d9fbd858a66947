"""An epilogue is recorded only once if its steps cannot change, and otherwise on every call."""

import functools
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import epifuse as ef
from epifuse.caching import Memo
from epifuse.dispatch.run.trace_call import record
from epifuse.frontend import self_contained
from epifuse.frontend.recorder import Tape

activation, ALPHA, SHIFT = torch.relu, 0.5, torch.ones(88)
settings = types.ModuleType("settings")
settings.activation = torch.relu
options = types.SimpleNamespace(activation=torch.relu)


@pytest.fixture(autouse=True)
def _nothing_recorded(monkeypatch):
    monkeypatch.setattr(self_contained, "_recordings", Memo(64))


def several_lines(acc, bias):
    """A docstring changes nothing."""
    shifted = acc + bias
    shifted *= 2
    return shifted.relu().half(), shifted.sum(-1, keepdim=True, dtype=torch.float32)


def helper(x):
    return x.relu()


def seeds(acc, bias):
    torch.manual_seed(0)
    return acc + bias


def with_a_default(acc, bias, alpha=0.5):
    return acc * alpha + bias


def with_a_keyword(acc, bias, *, alpha=0.5):
    return acc * alpha + bias


def closure_over(alpha):
    return lambda acc, bias: acc * alpha + bias


RECORDED_ONCE = {
    "a function of PyTorch": torch.add,
    "a method": torch.Tensor.mul,
    "gelu": lambda acc, bias: F.gelu(acc + bias, approximate="tanh"),
    "a Python function of PyTorch": lambda acc, bias: F.silu(acc) * bias,
    "literals": lambda acc, bias: (1 - acc * 0.25).clamp(min=-1.5) / -bias.exp(),
    "a comparison": lambda acc, bias: torch.where(acc > bias, acc, 0.0),
    "a submodule": lambda acc, bias: torch.special.expit(acc + bias),
    "two results": several_lines,
}
RECORDED_ALWAYS = {
    "a closure": closure_over(0.5),
    "a partial": functools.partial(with_a_keyword, alpha=2.0),
    "a default": with_a_default,
    "a keyword's default": with_a_keyword,
    "a global scalar": lambda acc, bias: acc * ALPHA + bias,
    "a global tensor": lambda acc, bias: acc + bias + SHIFT,
    "an object's attribute": lambda acc, bias: options.activation(acc + bias),
    "a helper": lambda acc, bias: helper(acc + bias),
    "a builtin": lambda acc, bias: abs(acc + bias),
    "a side effect": seeds,
    "a new tensor": lambda acc, bias: acc + bias + torch.rand(88),
    "a shape": lambda acc, bias: acc / acc.shape[0] + bias,
    "a size": lambda acc, bias: acc / acc.size(0) + bias,
    "a size by a function": lambda acc, bias: acc / torch.numel(bias),
    "a dtype": lambda acc, bias: (acc + bias).type(bias.dtype),
    "a setting": lambda acc, bias: acc * torch.is_grad_enabled() + bias,
    "a branch": lambda acc, bias: acc + bias if acc.requires_grad else acc,
    "several outputs": lambda acc, bias: torch.cat((acc + bias).split(8, -1), -1),
    "a rewritten call": lambda acc, bias: F.dropout(acc + bias, 0.25),
    "a move": lambda acc, bias: (acc + bias).to("cpu"),
}


def tapes_and_runs(cpu, epilogue):
    """Record `epilogue` three times. Return the tapes, and how often it really ran."""
    with mock.patch.object(Tape, "run", autospec=True, side_effect=Tape.run) as run:
        tapes = [record([*cpu.operands()], epilogue, (cpu.grid(88),)) for _ in range(3)]
    return tapes, run.call_count


@pytest.mark.parametrize("name", RECORDED_ONCE)
def test_recorded_once(cpu, name):
    epilogue = RECORDED_ONCE[name]
    (first, _, last), runs = tapes_and_runs(cpu, epilogue)
    assert runs == 1
    assert last.script() == first.script()
    for rows in (70, 9):
        cpu.check(*cpu.operands(m=rows), epilogue, cpu.grid(88))


@pytest.mark.parametrize("name", RECORDED_ALWAYS)
def test_recorded_on_every_call(cpu, name):
    assert tapes_and_runs(cpu, RECORDED_ALWAYS[name])[1] == 3


@pytest.mark.parametrize(
    ("owner", "name", "epilogue"),
    [
        (sys.modules[__name__], "activation", lambda acc: activation(acc)),
        (settings, "activation", lambda acc: settings.activation(acc)),
        (F, "relu", lambda acc: F.relu(acc)),
    ],
)
def test_a_name_may_be_bound_anew(cpu, monkeypatch, owner, name, epilogue):
    a, b = cpu.operands()
    for function in (torch.relu, torch.relu, torch.neg, torch.relu):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, function)
            actual = ef.matmul(a, b, epilogue)
        assert torch.equal(actual, function(ef.matmul(a, b)))


def test_one_code_object_with_other_globals(cpu):
    (a, b), code = cpu.operands(), (lambda acc: activation(acc)).__code__
    for function in (torch.relu, torch.relu, torch.neg):
        epilogue = types.FunctionType(code, {"activation": function})
        assert torch.equal(ef.matmul(a, b, epilogue), function(ef.matmul(a, b)))


def test_a_scalar_may_take_a_tensors_place(cpu):
    for bias in (cpu.grid(88), cpu.grid(88), 0.5, 2.0, cpu.grid(88)):
        cpu.check(*cpu.operands(), torch.add, bias)


def test_one_function_with_other_numbers_of_inputs(cpu):
    (a, b), bias = cpu.operands(), cpu.grid(88)
    for _ in range(2):
        cpu.check(a, b, torch.mul, bias)
        cpu.check(a, (b, b), torch.mul)
        cpu.check(a, b)
        cpu.check(a, (b, b))


def test_a_bound_methods_tensor_is_not_kept(cpu):
    a, b = cpu.operands()
    for _ in range(2):
        residual = cpu.grid(70, 88)
        reference = weakref.ref(residual)
        assert torch.equal(ef.matmul(a, b, residual.add), ef.matmul(a, b, torch.add, residual))
        del residual
        assert reference() is None


def test_a_function_mode_sees_every_call(cpu):
    class Negating(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.neg if func is torch.relu else func)(*args, **kwargs or {})

    a, b = cpu.operands()
    for _ in range(2):
        assert torch.equal(ef.matmul(a, b, torch.relu), ef.matmul(a, b).relu())
        with Negating():
            assert torch.equal(ef.matmul(a, b, torch.relu), -ef.matmul(a, b))


def test_an_error_still_quotes_its_line(cpu):
    def epilogue(acc, bias):
        return acc + bias

    cpu.check(*cpu.operands(), epilogue, cpu.grid(88))
    with pytest.raises(ValueError, match=r"return acc \+ bias"):
        ef.matmul(*cpu.operands(), epilogue, cpu.grid(87))
