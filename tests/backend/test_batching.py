"""Small casts and updates run as a few `_foreach_` calls, and nothing that callers see changes."""

import copy

import pytest
import torch
from backend import compiled_without_codegen
from torch import nn
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import run_and_get_code

from epifuse.backend import passes
from epifuse.backend.entry import compile_graph

aten = torch.ops.aten
VALUES, UPDATES = aten._foreach_copy.default, aten._foreach_copy_.default


@pytest.fixture
def batches(monkeypatch):
    """The length of each batch, by its operator. Inductor's caches would skip the pass."""
    found, rewrite = {VALUES: [], UPDATES: []}, passes.batch_small_kernels

    def noting(graph, config):
        rewrite(graph, config)
        graph.lint()
        for operator, lengths in found.items():
            nodes = graph.find_nodes(op="call_function", target=operator)
            lengths += [len(node.args[0]) for node in nodes]

    monkeypatch.setattr(passes, "batch_small_kernels", noting)
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield found


def through_inductor(function, target, **keywords):
    options = {"config": target.config()}
    return torch.compile(function, backend=compile_graph, options=options, **keywords)


@pytest.fixture
def lowered_as_on_a_gpu(monkeypatch):
    """Have Inductor order the reads and writes of a `_foreach_` call as it does for Triton.

    Its C++ backend cannot generate one kernel for a list, so there the list is dropped.
    """
    has_feature, register = GraphLowering.has_feature, GraphLowering.register_operation_list
    monkeypatch.setattr(
        GraphLowering,
        "has_feature",
        lambda graph, device, kind: (
            kind is BackendFeature.FOREACH or has_feature(graph, device, kind)
        ),
    )
    monkeypatch.setattr(
        GraphLowering,
        "register_operation_list",
        lambda graph, names: "cuda" in graph.device_types and register(graph, names),
    )


def convolutional(target, memory_format):
    torch.manual_seed(0)
    layers = [
        layer
        for size in (3, 1, 3, 1)
        for layer in (nn.Conv2d(64, 64, size, padding=size // 2, bias=False), nn.BatchNorm2d(64))
    ]
    return nn.Sequential(*layers).to(target.device, memory_format=memory_format)


def assert_trains_as_eager(target, model, compile_model, batch_sizes):
    ours = copy.deepcopy(model)
    compiled = compile_model(ours)
    for batch_size in batch_sizes:
        x = target.normal(batch_size, 64, 12, 12).float()
        x, cotangent = x.contiguous(memory_format=torch.channels_last), target.normal(*x.shape)
        gradients = []
        for module, function in ((ours, compiled), (model, model)):
            with torch.autocast(target.device, torch.bfloat16):
                y = function(x)
            gradients.append(torch.autograd.grad(y, module[::2].parameters(), cotangent))
        states = [*ours.buffers(), *gradients[0]], [*model.buffers(), *gradients[1]]
        for actual, expected in zip(*states, strict=True):
            assert actual.dtype == expected.dtype
            assert (actual - expected).float().norm() <= 2**-5 * expected.float().norm() + 2**-7


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_training_step_has_one_batch_of_each_kind(target, batches, memory_format):
    def compile_model(model):
        return compiled_without_codegen(model, target.config())

    assert_trains_as_eager(target, convolutional(target, memory_format), compile_model, [8, 8])
    assert batches[UPDATES] == [12]
    assert len(batches[VALUES]) == 2


@pytest.mark.usefixtures("lowered_as_on_a_gpu")
def test_inductor_runs_the_batches_for_any_batch_size(target, batches):
    def compile_model(model):
        return through_inductor(model, target, dynamic=True)

    model = convolutional(target, torch.channels_last)
    _, sources = run_and_get_code(assert_trains_as_eager, target, model, compile_model, [8, 5, 16])
    assert len(sources) == 2
    assert batches[UPDATES] == [12]
    assert len(batches[VALUES]) == 2
    assert target.device == "cpu" or all("triton_for_fused" in source for source in sources)


@pytest.mark.usefixtures("lowered_as_on_a_gpu")
def test_batched_results_keep_their_values_and_strides(target, batches):
    def casts(a, b, c, d):
        copy = c.contiguous(memory_format=torch.channels_last)
        return a.bfloat16(), b.T.half().T, copy.bfloat16(), d.bfloat16(), a.clone()

    sizes = [(5, 1031), (7, 9), (4, 3, 2, 5), ()]
    inputs = [target.normal(1, *size).float()[0].clone() / 3 for size in sizes]
    results = through_inductor(casts, target)(*inputs)
    assert batches[VALUES] == [5]
    torch.testing.assert_close(results, casts(*inputs), rtol=0, atol=0, check_stride=True)
    assert len({tensor.data_ptr() for tensor in (*results, *inputs)}) == 9


# Each of these writes `a` in a way that must stay out of a batch.
ENTANGLED = {
    "read_before": lambda a, b, x: (a[0, 0] * 2, a.add_(x))[0],
    "read_after": lambda a, b, x: a.add_(x) * 2,
    "returned": lambda a, b, x: a.add_(x),
    "transposed": lambda a, b, x: (a.copy_(a.T + x), None)[1],
    "broadcast": lambda a, b, x: (a.copy_(a[0] + x), None)[1],
    "chained": lambda a, b, x: (a.add_(b), b.add_(a), None)[2],
    "copied": lambda a, b, x: (a.copy_(b), b.add_(x), None)[2],
    "partial": lambda a, b, x: (a[1:].add_(x[1:]), None)[1],
}


@pytest.mark.usefixtures("lowered_as_on_a_gpu")
@pytest.mark.parametrize("name", ENTANGLED)
def test_only_an_update_that_nothing_else_reads_is_batched(target, batches, name):
    def step(first, a, b, x, second, count):
        first.mul_(2).add_(x)
        result = ENTANGLED[name](a, b, x)
        second.copy_(x)
        count.add_(1)
        return result

    ours = [target.normal(16, 16).float() for _ in range(5)]
    ours.append(torch.tensor(3, device=target.device))
    theirs = [tensor.clone() for tensor in ours]
    torch.testing.assert_close(through_inductor(step, target)(*ours), step(*theirs))
    torch.testing.assert_close(ours, theirs)
    assert batches[UPDATES] == [3]


def test_an_update_does_not_keep_a_large_tensor_alive(target, batches):
    def step(x, weight, states):
        for state in states:
            x = x @ weight
            state.copy_(x[-1])
        return x

    states = [target.normal(64) for _ in range(4)]
    compiled = compiled_without_codegen(step, target.config())
    compiled(target.normal(1024, 64), target.normal(64, 64) / 8, states)
    assert not batches[UPDATES]


def test_casts_that_are_not_saved_stay_apart(target, batches):
    def layers(x, weights):
        for weight in weights:
            x = x @ weight.bfloat16()
        return x

    weights = [target.normal(256, 256).float() / 16 for _ in range(4)]
    compiled_without_codegen(layers, target.config())(target.normal(8, 256), weights)
    assert not batches[VALUES]


@pytest.mark.parametrize(("wide", "lengths"), [(0, [6]), (2, [3, 3]), (5, [6])])
def test_no_cast_moves_ahead_of_the_peak(target, batches, wide, lengths):
    def layers(x, up, weights):
        casts = []
        for index, weight in enumerate(weights):
            casts.append(weight.bfloat16())
            x = x @ casts[-1]
            if index == wide and index:
                x = (x @ up) @ up.T
        return x, casts

    weights = [target.normal(64, 64).float() / 8 for _ in range(6)]
    rows = 512 if wide else 8
    compiled = compiled_without_codegen(layers, target.config())
    compiled(target.normal(rows, 64), target.normal(64, 1024) / 16, weights)
    assert batches[VALUES] == lengths
