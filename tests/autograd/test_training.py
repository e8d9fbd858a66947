"""Gradients together with the rest of PyTorch: compilation, autocast, checkpoints and graphs."""

import functools

import pytest
import torch
import torch.nn.functional as F
from cases.chains import CHAINS, bias_gelu, fused_chain
from gradients import (
    Rounded,
    assert_gradients,
    backpropagate,
    cotangents_for,
    leaves_of,
    recorded_saves,
    without_grad,
)
from helpers import as_tuple
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import epifuse as ef


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def stepped(function, *items):
    """Run a forward and a backward pass. Return the results and each floating tensor's gradient."""
    copies, leaves = leaves_of(*items)
    torch.manual_seed(1)
    results = function(*copies)
    torch.manual_seed(2)
    return *as_tuple(results), *backpropagate(results, cotangents_for(results), leaves)


def assert_same_step(function, other, *items):
    torch.testing.assert_close(stepped(function, *items), stepped(other, *items), rtol=0, atol=0)


def mlp(x, w1, b1, w2, b2):
    def up(acc, bias):
        return F.dropout(bias_gelu(acc, bias), 0.25)

    return ef.chain(x, ef.Stage(w1.T, up, b1), ef.Stage(w2.T, lambda acc: acc + b2))


def mlp_tensors(make, rows=(2, 70), dtype=torch.bfloat16):
    shapes = (*rows, 40), (136, 40), (136,), (48, 136), (48,)
    return [make.grid(*shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("name", ["one_stage", "relu", "two_weights_twice", "other_results"])
def test_a_compiled_chain_has_the_same_bits(target, name):
    call = fused_chain(target)
    assert_same_step(compiled(call), call, target.grid(2, 70, 40), CHAINS[name](target))


def test_a_compiled_residual_takes_the_cotangent_itself(target):
    def layer(x, w, residual):
        return target.matmul(x, w, torch.add, residual)

    assert_same_step(compiled(layer), layer, *target.operands(), target.grid(70, 88))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_closures_tables_and_dropout(target, backend):
    def layer(x, w, scale, table, index):
        def epilogue(acc, table):
            return F.dropout(without_grad(acc) * scale.exp(), 0.5) + table[index[:, None], 0]

        return ef.matmul(x, w.T, epilogue, table, grad=ef.Grad(recompute=True))

    index = torch.randperm(70, device=target.device)
    tensors = target.grid(70, 40), target.grid(88, 40), target.grid(88), target.grid(70, 2), index
    assert_same_step(compiled(layer, backend), layer, *tensors)


def test_one_graph_serves_every_batch_and_scalar(target):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def layer(x, w1, w2, alpha):
        return ef.chain(x, ef.Stage(w1, lambda acc: F.silu(alpha * acc)), ef.Stage(w2))

    function = compiled(layer, backend, dynamic=True)
    for rows, alpha in (((3, 70), 0.5), ((5, 33), 0.25), ((2, 128), 2.0)):
        tensors = target.grid(*rows, 40), target.grid(40, 88), target.grid(88, 48)
        assert_same_step(function, layer, *tensors, alpha)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_inductor(hopper):
    def layer(x, w1, b1, w2, b2):
        return x[..., :1] + ef.chain(
            x * 2, ef.Stage(w1.T, bias_gelu, b1), ef.Stage(w2.T, torch.add, b2)
        )

    tensors = mlp_tensors(hopper)
    actual, expected = (
        stepped(function, *tensors) for function in (compiled(layer, "inductor"), layer)
    )
    assert_gradients(actual, [tensor.double() for tensor in expected], torch.bfloat16)


def test_b_into_under_compile(target):
    def layer(x, w, total):
        return ef.matmul(x, w.T, torch.relu, grad=ef.Grad(b_into=total.T))

    x, w = target.grid(70, 40).requires_grad_(), target.grid(88, 40).requires_grad_()
    totals = [torch.ones(88, 40, device=target.device) for _ in range(2)]
    for function, total in zip((layer, compiled(layer)), totals, strict=True):
        for y in [function(x, w, total) for _ in range(2)]:
            y.sum().backward()
    assert torch.equal(*totals)
    assert (totals[0] != 1).any()
    assert w.grad is None


def test_a_blocked_weight_under_compile(target):
    blocked = ef.block_k(target.grid(88, 64))

    def layer(x, w):
        return ef.chain(x, ef.Stage(blocked.T, torch.relu), ef.Stage(w))

    tensors = target.grid(70, 64), target.grid(88, 48)
    assert_same_step(compiled(layer), layer, *tensors)
    with torch.no_grad():
        assert torch.equal(compiled(layer)(*tensors), layer(*tensors))


def test_compiled_refusals(cpu):
    a, b = cpu.operands()
    with pytest.raises(Exception, match=r"autograd\.Function"):
        compiled(lambda a: ef.matmul(a, b, lambda acc: Rounded.apply(acc)))(a.requires_grad_())
    with pytest.raises(Exception, match="`out` was given"):
        compiled(lambda a, out: ef.matmul(a, b, out=out))(a, cpu.grid(70, 88))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "epifuse":
            self.calls.append((func, args))
        return func(*args, **kwargs or {})


def test_opcheck(target):
    tensors = mlp_tensors(target)
    with Operators() as mode:
        stepped(mlp, *tensors)
        mlp(*tensors)
    assert [func.name() for func, _ in mode.calls] == ["epifuse::matmul"] * 7 + ["epifuse::chain"]
    for func, args in mode.calls[1::2]:
        torch.library.opcheck(func, args)

    with torch.device(target.device):
        module = Layer()
    graph = torch.export.export(module, (target.grid(70, 40),)).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.epifuse.chain.default)
    examples = [argument.meta["val"] for argument in node.args[0]]
    inputs = [target.grid(*example.shape).requires_grad_() for example in examples]
    torch.library.opcheck(node.target, (inputs, *node.args[1:]))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(40, 88, dtype=torch.bfloat16)
        self.down = torch.nn.Linear(88, 48, dtype=torch.bfloat16)

    def forward(self, x):
        up = ef.Stage(self.up.weight.T, bias_gelu, self.up.bias)
        return ef.chain(x, up, ef.Stage(self.down.weight.T, torch.add, self.down.bias))


def test_an_exported_module_trains(cpu):
    module, x = Layer(), cpu.grid(70, 40)
    assert_same_step(torch.export.export(module, (x,)).module(), module, x)


def test_a_graph_exported_without_gradients_runs_and_says_so(cpu):
    module, x = ef.nn.Linear(40, 88, dtype=torch.bfloat16), cpu.grid(70, 40)
    with torch.no_grad():
        exported = torch.export.export(module, (x,)).module()
    y = exported(x)
    assert torch.equal(y, module(x))
    with pytest.raises(NotImplementedError, match="Export the model again"):
        y.sum().backward()


def test_compiled_autograd(cpu):
    def step(*tensors):
        copies, leaves = leaves_of(*tensors)
        torch.manual_seed(1)
        loss = mlp(*copies).sum()
        return loss, leaves

    tensors = mlp_tensors(cpu)
    (loss, leaves), (eager, expected) = step(*tensors), step(*tensors)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    eager.backward()
    assert all(
        torch.equal(leaf.grad, other.grad) for leaf, other in zip(leaves, expected, strict=True)
    )


@pytest.mark.parametrize(
    "prepare", [lambda function: function, compiled], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_fp32_master_weights(target, dtype, prepare):
    def mixed(x, w1, b1, w2, b2):
        with torch.autocast(target.device, dtype):
            return mlp(x, w1, b1, w2, b2)

    def by_hand(x, w1, b1, w2, b2):
        return mlp(x.to(dtype), w1.to(dtype), b1, w2.to(dtype), b2)

    tensors = mlp_tensors(target, dtype=torch.float32)
    assert_same_step(prepare(mixed), by_hand, *tensors)
    assert [tensor.dtype for tensor in stepped(mixed, *tensors)] == [dtype] + [torch.float32] * 5


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing(target, selective):
    kept = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.epifuse.matmul.default]
    )
    options = {"context_fn": kept} if selective else {}
    checkpointed = functools.partial(checkpoint, mlp, use_reentrant=False, **options)
    tensors, _ = leaves_of(*mlp_tensors(target))
    assert_same_step(checkpointed, mlp, *tensors)
    with recorded_saves(*tensors) as saved:
        checkpointed(*tensors)
    assert sum(tensor.nbytes for tensor in saved) == 0


def test_inference_mode_between_training_steps(target):
    tensors = mlp_tensors(target)
    with torch.inference_mode():
        torch.manual_seed(1)
        inferred = mlp(*leaves_of(*tensors)[0])
    assert not inferred.requires_grad
    torch.testing.assert_close(stepped(mlp, *tensors)[0], inferred)


@pytest.mark.gpu
def test_a_whole_step_in_a_cuda_graph(hopper):
    def step(x, *weights):
        def layer(x, w1, b1, w2, b2):
            return ef.chain(x, ef.Stage(w1.T, bias_gelu, b1), ef.Stage(w2.T, torch.add, b2))

        gradients = torch.autograd.grad(layer(x, *weights).square().mean(), weights)
        with torch.no_grad():
            torch._foreach_sub_(weights, gradients, alpha=0.125)

    x, *weights = mlp_tensors(hopper, rows=(4096,))
    eager, graphed = ([weight.clone().requires_grad_() for weight in weights] for _ in range(2))
    for _ in range(3):
        step(x, *eager)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(x, *graphed)
    for _ in range(3):
        graph.replay()
    assert all(map(torch.equal, eager, graphed))
    assert not any(map(torch.equal, eager, weights))
