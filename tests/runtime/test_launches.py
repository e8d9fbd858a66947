"""What reaches the driver: a cached call launches what a first call does, at its own addresses."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fake_driver import PRIMARY_CONTEXT, FakeDriver

import epifuse as ef
from epifuse.dispatch.run import call_cache, prepared_call


@pytest.fixture
def driver():
    with FakeDriver() as fake:
        yield fake


def bias_gelu(acc, bias):
    return F.gelu(acc + bias)


def swiglu(gate, up):
    return F.silu(gate) * up


def linear(x, w, v, bias):
    return ef.matmul(x, w.T, bias_gelu, bias)


def two_results(x, w, v, bias):
    return ef.matmul(x, w.T, lambda acc: (acc * 0.5 + bias, acc.square().sum(-1)))


def shared_a(x, w, v, bias):
    return ef.matmul(x, (w.T, v.T), swiglu)


def split_k(x, w, v, bias):
    return ef.matmul(x, w.T, config=ef.Config(split_k=2, split_k_mode="global"))


def chain(x, w, v, bias):
    return ef.chain(x, ef.Stage((w.T, v.T), swiglu), ef.Stage(w, torch.add, x))


def back_to_back(x, w, v, bias):
    stages = ef.Stage(w.T, bias_gelu, bias), ef.Stage(v)
    return ef.chain(x, *stages, config=ef.Config(back_to_back=True))


def convolution(x, w, v, bias):
    image, taps = x.view(2, 8, 16, 64), w.view(64, 2, 2, 64)
    return ef.conv2d(image.permute(0, 3, 1, 2), taps.permute(0, 3, 1, 2), torch.relu)


LAYERS = [linear, two_results, shared_a, split_k, chain, back_to_back, convolution]


def new_inputs(cpu, *, trains=False):
    shapes = (128, 128), (128, 128), (128, 128), (128,)
    return [cpu.grid(*shape).requires_grad_(trains) for shape in shapes]


def results_of(layer):
    """Return a function that gives the results of `layer`, and then any gradients."""

    def step(*inputs):
        results = layer(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        if not inputs[0].requires_grad:
            return results
        cotangents = [torch.empty_strided(y.shape, y.stride(), dtype=y.dtype) for y in results]
        gradients = torch.autograd.grad(results, inputs, cotangents, allow_unused=True)
        return *results, *(gradient for gradient in gradients if gradient is not None)

    return step


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("trains", [False, True])
def test_a_later_call_plans_nothing_and_launches_the_same(cpu, driver, monkeypatch, layer, trains):
    inputs = [new_inputs(cpu, trains=trains) for _ in range(3)]
    first = driver.run(results_of(layer), *inputs[0])
    assert driver.launches
    monkeypatch.delattr(prepared_call.Footprint, "__init__")
    for later_inputs in inputs[1:]:
        assert driver.run(results_of(layer), *later_inputs) == first


@pytest.mark.parametrize("layer", [linear, shared_a, chain, back_to_back])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("alias", [lambda tensor: tensor, lambda tensor: tensor.view(128, 128)])
def test_inputs_may_start_or_stop_sharing_memory(cpu, driver, layer, trains, alias):
    apart = new_inputs(cpu, trains=trains)
    x, _, _, bias = new_inputs(cpu, trains=trains)
    shared, step = [x, alias(x), alias(x), bias], results_of(layer)
    expected = []
    for inputs in (apart, shared):
        call_cache.forget_all()
        expected.append(driver.run(step, *inputs))
    assert driver.run(step, *apart) == expected[0]
    assert driver.run(step, *shared) == expected[1]


def test_a_quantized_weight_has_all_its_parts_patched(cpu, driver):
    def step(x, weight):
        return [ef.chain(x, ef.Stage(weight.T, torch.relu), ef.Stage(weight.T))]

    calls = [(cpu.grid(16, 256), ef.quantize(cpu.grid(256, 256), "int4", 128)) for _ in range(2)]
    assert driver.run(step, *calls[0]) == driver.run(step, *calls[1])


def test_workspaces_share_one_allocation(cpu, driver):
    def moments(x, w):
        return ef.matmul(x, w.T, lambda acc: (acc, acc.sum(0), acc.square().sum(0)))

    *launches, results = driver.run(moments, cpu.grid(1000, 64), cpu.grid(72, 64))
    assert len(driver.allocated) == len(results) + 1
    given = {name for _, names, _ in launches for name in names.values() if name}
    results_memory = {name[0] for name, *_ in results}
    offsets = sorted(offset for memory, offset in given if memory not in {0, 1, *results_memory})
    assert len(offsets) == 2
    assert offsets[1] % 512 == 0
    assert 2 * offsets[1] == driver.allocated[-1].nbytes()


def test_a_replay_takes_the_new_scalars(cpu, driver):
    x, w, *_ = new_inputs(cpu, trains=True)
    for alpha in (0.5, 0.75, 3.0):
        driver.run(results_of(lambda x, w: ef.matmul(x, w.T, torch.mul, alpha)), x, w)  # noqa: B023
        scalars = [launch.others.get("number0") for launch in driver.launches]
        assert [scalar for scalar in scalars if scalar] == [struct.pack("f", alpha)] * 2


def test_each_launch_goes_to_the_current_stream(cpu, driver):
    inputs = new_inputs(cpu, trains=True)
    for stream in (0, 8, 0):
        driver.stream = stream
        driver.run(results_of(chain), *inputs)
        assert {launch.stream for launch in driver.launches} == {stream}


def test_a_new_thread_gets_the_primary_context_and_a_green_context_stays(cpu, driver):
    inputs, green_context = new_inputs(cpu), 2
    linear(*inputs)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(linear, *inputs).result()
    driver.thread.context = green_context
    linear(*inputs)
    contexts = [launch.context for launch in driver.launches]
    assert contexts == [PRIMARY_CONTEXT, PRIMARY_CONTEXT, green_context]
