"""Each replay of a CUDA graph from `torch.compile` sees the current Python and CPU scalars."""

import functools

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from helpers import Target, in_cuda_graph
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import epifuse as ef
from epifuse.dispatch import chain_op
from epifuse.dispatch.run import matmul_op

# The first value is compiled as a constant. The next two warm up a CUDA graph and record it.
VALUES = (0.5, 0.25, 2.0, -1.0, 0.75, 1.5)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


def scaled(acc, alpha, scale):
    return (acc * alpha).relu() * scale + (1 - alpha)


def matmul(x, w, alpha, scale):
    return ef.matmul(x, w.T, scaled, alpha, scale)


def beside_pytorch(x, w, alpha, scale):
    """Capture the scalars in the epilogue, and read them in PyTorch's own operations too."""
    y = ef.matmul(x, w.T, lambda acc: scaled(acc, alpha, scale))
    return y.float() * alpha + scale


def chain(x, w, alpha, scale):
    return ef.chain(x, ef.Stage(w.T, scaled, alpha, scale), ef.Stage(w, scaled, alpha * 2, scale))


def grouped(x, w, alpha, scale):
    offsets = torch.arange(1, 3, device=x.device) * 24
    gather = torch.arange(len(x), device=x.device).flip(0)
    return ef.grouped_matmul(x, w.view(2, 32, 64).mT, offsets, scaled, alpha, scale, gather=gather)


def convolution(x, w, alpha, scale):
    return ef.conv2d(x.view(1, 16, 16, 16), w.view(64, 16, 2, 2), scaled, alpha, scale)


def quantized(x, w, alpha, scale):
    return ef.matmul(x, ef.quantize(w, "int8", 32).T, scaled, alpha, scale)


def checkpointed(x, w, alpha, scale):
    return checkpoint(chain, x, w, alpha, scale, use_reentrant=False)


def selectively_checkpointed(x, w, alpha, scale):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(chain, x, w, alpha, scale, use_reentrant=False, context_fn=contexts)


def loss(x, w, alpha, scale):
    hidden, labels = ef.matmul(x, w, torch.div, scale), torch.arange(len(x), device=x.device)
    return ef.linear_cross_entropy(hidden, w, labels, label_smoothing=alpha)


TRAINED = [matmul, beside_pytorch, chain, grouped, convolution, checkpointed]
CASES = [(layer, True) for layer in [*TRAINED, selectively_checkpointed]]
CASES += [(layer, False) for layer in (matmul, chain, quantized)]
every_case = pytest.mark.parametrize(("layer", "trains"), CASES)


def step(layer, tensors, value, *, trains):
    """Return the result and any gradients, copied out of the CUDA graph's memory."""
    x, w = (tensor.detach().requires_grad_(trains) for tensor in tensors)
    y = layer(x, w, value, torch.tensor(value + 2))
    gradients = torch.autograd.grad(y, (x, w), torch.ones_like(y)) if trains else ()
    return [tensor.detach().clone() for tensor in (y, *gradients)]


def assert_follows_values(compiled, layer, target, *, trains):
    tensors = target.grid(64, 64), target.grid(64, 64)
    for value in VALUES:
        actual, expected = (step(f, tensors, value, trains=trains) for f in (compiled, layer))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_was_replayed(graphs=2):
    assert not counters["inductor"]["cudagraph_skips"]
    assert counters["stats"]["unique_graphs"] <= graphs
    assert any(get_manager(0, create_if_none_exists=False).roots.values())


def with_setting(backend, *, captures):
    """Wrap `backend` so that it runs with Inductor's CUDA graph setting equal to `captures`.

    This imitates `mode="reduce-overhead"`, which changes the setting for the backend alone, and not
    for Dynamo.
    """

    def compile_graph(graph, inputs):
        with torch._inductor.config.patch({"triton.cudagraphs": captures}):
            return backend(graph, inputs)

    return compile_graph


def scalar_devices(graph_modules):
    """Return the device types of the 0-d tensors that epifuse's operators take."""
    nodes = [node for module in graph_modules for node in module.graph.nodes]
    inputs = [
        argument.meta["val"]
        for node in nodes
        if node.target in ef.MATMUL_OPS
        for argument in node.all_input_nodes
    ]
    return {tensor.device.type for tensor in inputs if tensor.dim() == 0}


@pytest.mark.gpu
@every_case
def test_every_replay_has_the_new_values(hopper, layer, trains):
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    assert_follows_values(compiled, layer, hopper, trains=trains)
    assert_was_replayed()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config", [ef.Config(back_to_back=True), ef.Config(route="library")], ids=["b2b", "library"]
)
def test_other_kernels_have_the_new_values_in_inference_mode(hopper, config):
    def layer(x, w, alpha, scale):
        stages = ef.Stage(w.T, scaled, alpha, scale), ef.Stage(w, scaled, alpha * 2, scale)
        return ef.chain(x, *stages, config=config)

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.inference_mode():
        assert_follows_values(compiled, layer, hopper, trains=False)
    assert_was_replayed()


@pytest.mark.gpu
def test_a_replay_follows_an_integer_and_the_gradient_of_a_cpu_scalar(hopper):
    def layer(x, w, count, scale):
        return ef.matmul(x, w.T, lambda acc: acc * scale + count)

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    x, w = hopper.grid(64, 64), hopper.grid(64, 64)
    for count, value in zip((2, 3, 3, 3, 4, 3), VALUES, strict=True):
        scale, outcomes = torch.tensor(value, requires_grad=True), []
        for function in (compiled, layer):
            y = function(x, w, count, scale)
            outcomes.append([y.clone(), *torch.autograd.grad(y, scale, torch.ones_like(y))])
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert_was_replayed()


@pytest.mark.gpu
def test_a_replay_of_the_loss_follows_its_options(hopper):
    compiled = torch.compile(loss, fullgraph=True, mode="reduce-overhead")
    tensors = hopper.grid(64, 64), hopper.grid(64, 64)
    for value in (0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125, 0.125, 0.125, 0.5):
        actual, expected = (step(f, tensors, value, trains=True) for f in (compiled, loss))
        torch.testing.assert_close(actual, expected)
    assert_was_replayed(graphs=3)  # each value is a constant, as it is for `F.cross_entropy`


@pytest.mark.gpu
def test_a_plain_capture_freezes_a_cpu_scalar_as_pytorch_does(hopper):
    (a, b), scale = hopper.operands(), torch.tensor(2.0)
    graph, (ours, theirs) = in_cuda_graph(
        lambda: (ef.matmul(a, b, torch.mul, scale), (a @ b) * scale)
    )
    scale.fill_(4.0)
    graph.replay()
    assert torch.equal(ours, theirs)


@every_case
@pytest.mark.parametrize("captures", [False, True])
def test_scalars_leave_the_host_only_for_a_cuda_graph(layer, trains, captures):
    backend = AotEagerAndRecordGraphs()
    compiled = torch.compile(
        layer, fullgraph=True, backend=with_setting(backend, captures=captures)
    )
    tensors = [torch.empty(64, 64, dtype=torch.bfloat16, device="meta") for _ in range(2)]
    for value in VALUES[:3]:
        step(compiled, tensors, value, trains=trains)
    assert len(backend.fw_graphs) == 2
    assert scalar_devices(backend.fw_graphs + backend.bw_graphs) == {"meta" if captures else "cpu"}
    if captures and trains and layer is not beside_pytorch:
        saved = backend.bw_graphs[-1].graph.find_nodes(op="placeholder")
        assert not any(node.meta["val"].is_cpu for node in saved)


def test_the_scalars_of_an_exported_graph_leave_the_host_when_it_is_compiled():
    class Layer(torch.nn.Module):
        def forward(self, x, w, scale):
            return chain(x, w, 0.5, scale)

    meta, backend = Target("reference", "meta"), AotEagerAndRecordGraphs()
    inputs = meta.normal(64, 64), meta.normal(64, 64), torch.tensor(2.0)
    exported = torch.export.export(Layer(), inputs).module()
    torch.compile(exported, fullgraph=True, backend=with_setting(backend, captures=True))(*inputs)
    assert scalar_devices(backend.fw_graphs) == {"meta"}


@every_case
def test_a_scalar_read_from_memory_gives_the_same_bits(cpu, monkeypatch, layer, trains):
    def has_tensors(scalars):
        return any(number is not None for number in scalars)

    for module in (matmul_op, chain_op):
        monkeypatch.setattr(module, "has_device_scalars", has_tensors)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    assert_follows_values(compiled, layer, cpu, trains=trains)
    assert counter.frame_count == 2


def test_a_compiled_loss_follows_its_options(cpu):
    def layer(x, w, labels, smoothing, cap):
        return ef.linear_cross_entropy(x, w, labels, label_smoothing=smoothing, softcap=cap)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, w, labels = cpu.grid(8, 64), cpu.grid(64, 64), torch.arange(8)
    for smoothing, cap in [(0.1, 2.0), (0.2, 3.0), (0.3, 4.0), (0.1, 3.0)]:
        logits = cap * torch.tanh(x.float() @ w.float().T / cap)
        expected = F.cross_entropy(logits, labels, label_smoothing=smoothing)
        torch.testing.assert_close(compiled(x, w, labels, smoothing, cap), expected)
