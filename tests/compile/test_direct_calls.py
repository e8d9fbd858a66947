"""Inductor's code calls epifuse without the dispatcher, and allocates the results of matmuls."""

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from fake_driver import FakeDriver
from indexed_rows import on_each_device
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import epifuse as ef
from epifuse.dispatch.graph_calls import GraphMatmul


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    # Code from Inductor's cache would not show what epifuse has it write now.
    options = {"fx_graph_cache": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with (
        torch._inductor.config.patch(options),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def layers(x, w, v):
    for weight in (w, v, w, v):
        x = ef.matmul(x, weight.T, lambda acc: (acc * 0.125).relu())
    return x


def unused_result(x, w, v):
    return ef.matmul(x, w.T, lambda acc: (acc, acc.sum(-1), acc > 0))[1:]


def shared_view(x, w, v):
    return ef.matmul(x[:32], (w.T, v.T), lambda gate, up: F.silu(gate) * up)


def quantized_result(x, w, v):
    return ef.matmul(ef.matmul(x, w.T, lambda acc: ef.quantize(acc, "int8", 32)), v.T)


def chain(x, w, v):
    return ef.chain(x, ef.Stage(w.T, torch.relu), ef.Stage(v.T))


def experts(x, w, v):
    routing = ef.moe.sort(x[:, :2].gt(0).long(), 2)
    y = ef.grouped_matmul(x, w.view(2, 32, 64).mT, routing.offsets, gather=routing.gather)
    return ef.moe.combine(y, routing.slots)


def new_inputs(target, rows=64):
    return target.grid(rows, 64), target.grid(64, 64), target.grid(64, 64)


def assert_same(compiled, function, *inputs):
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function", [layers, unused_result, shared_view, quantized_result, chain, experts]
)
@on_each_device
def test_the_generated_code_calls_no_operator(on, function):
    compiled = torch.compile(function, fullgraph=True)
    _, (code,) = run_and_get_code(compiled, *new_inputs(on))
    assert ".run(" in code
    assert "= torch.ops.epifuse" not in code
    for _ in range(2):
        assert_same(compiled, function, *new_inputs(on))


@pytest.mark.parametrize("options", [{}, {"memory_planning": True}, {"allow_buffer_reuse": False}])
@on_each_device
def test_results_outlive_later_calls_of_any_size(on, options):
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, options=options)
    calls = [new_inputs(on, rows) for rows in (48, 48, 70, 48)]
    results = [compiled(*inputs) for inputs in calls]
    torch.testing.assert_close(results, [layers(*inputs) for inputs in calls], rtol=0, atol=0)


@on_each_device
def test_gradients(on):
    def step(function, *inputs):
        y = function(*inputs)
        return y, *torch.autograd.grad(y, inputs, torch.ones_like(y))

    compiled = torch.compile(layers, fullgraph=True)
    for _ in range(2):
        inputs = [tensor.requires_grad_() for tensor in new_inputs(on)]
        torch.testing.assert_close(step(compiled, *inputs)[:2], step(layers, *inputs)[:2])


def joined(x, w, v):
    return torch.cat([ef.matmul(x, w), ef.matmul(x, v)])


def combined(x, w, v):
    return ef.moe.combine(x, torch.arange(64, device=x.device).view(32, 2))


@pytest.mark.parametrize("function", [joined, combined])
def test_a_cotangent_may_be_lazily_zero_or_negated(cpu, function):
    x, w, v = new_inputs(cpu)
    compiled = torch.compile(function, fullgraph=True)
    cotangent = cpu.grid(*function(x.requires_grad_(), w, v).shape)
    zeros = torch._efficientzerotensor(cotangent.shape, dtype=cotangent.dtype)
    for lazy in (cotangent, zeros, torch._neg_view(cotangent)):
        (actual,), (expected,) = (
            torch.autograd.grad(run(x, w, v), x, lazy) for run in (compiled, function)
        )
        torch.testing.assert_close(actual, expected)


@on_each_device
def test_a_branch(on):
    def function(x, w, v, flag):
        return torch.cond(flag, lambda: ef.matmul(x, w, torch.relu), lambda: ef.matmul(x, v))

    compiled = torch.compile(function, fullgraph=True)
    x, w, v = new_inputs(on)
    for flag, expected in ((True, ef.matmul(x, w, torch.relu)), (False, ef.matmul(x, v))):
        assert torch.equal(compiled(x, w, v, torch.tensor(flag)), expected)


@on_each_device
def test_a_misaligned_input_is_planned_anew(on):
    compiled, (x, w, v) = torch.compile(layers, fullgraph=True), new_inputs(on)
    misaligned = on.grid(64 * 64 + 1)[1:].view(64, 64)
    for a in (x, misaligned, x):
        assert_same(compiled, layers, a, w, v)


@pytest.mark.parametrize("function", [layers, shared_view])
def test_a_graph_launches_an_eager_calls_kernels_into_its_own_buffers(cpu, function):
    with FakeDriver() as driver:
        compiled, inputs = torch.compile(function, fullgraph=True), new_inputs(cpu)
        compiled(*inputs)
        driver.launches.clear()
        driver.allocated.clear()
        y = compiled(*inputs)
        in_graph = [*driver.launches]
        assert not driver.allocated
        assert y.data_ptr() in in_graph[-1].addresses.values()
        driver.launches.clear()
        function(*inputs)
    assert [launch.text for launch in in_graph] == [launch.text for launch in driver.launches]


@pytest.fixture
def graph_matmul(cpu):
    """The object that a graph would hold for a plain matmul."""
    graph = make_fx(lambda a, b: ef.matmul(a, b))(*cpu.operands()).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.epifuse.matmul.default)
    return GraphMatmul(node.args[-3:], (), 2, 2)


def test_a_buffer_with_another_layout_is_left_alone(cpu, graph_matmul):
    a, b = cpu.operands()
    for buffer, fits in ((cpu.grid(70, 88), True), (cpu.grid(88, 70).T, False), (None, False)) * 2:
        (y,) = graph_matmul.run([a, b, buffer], [])
        assert (y is buffer) == fits
        assert torch.equal(y, ef.matmul(a, b))


def test_a_dispatch_mode_sees_the_operator(cpu, graph_matmul):
    with FlopCounterMode(display=False) as counter:
        graph_matmul.run([*cpu.operands(), cpu.grid(70, 88)], [])
    assert counter.get_total_flops() == 2 * 70 * 88 * 40
