"""The FLOP counter and selective checkpointing treat fused matmuls as they treat PyTorch's."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import epifuse as ef

aten = torch.ops.aten


def bias_gelu(acc, bias):
    return F.gelu(acc + bias)


def linear(x, w, bias):
    return ef.matmul(x, w.T, bias_gelu, bias)


def mlp(x, w1, bias, w2):
    return ef.chain(x, ef.Stage(w1.T, bias_gelu, bias), ef.Stage(w2.T))


def convolutions(**options):
    return (
        lambda x, w: ef.conv2d(x, w, torch.relu, **options),
        lambda x, w: F.conv2d(x, w, **options).relu(),
    )


def losses(reduction):
    return (
        lambda x, w: ef.linear_cross_entropy(x, w, torch.arange(12), reduction=reduction),
        lambda x, w: F.cross_entropy(x @ w.T, torch.arange(12), reduction=reduction),
    )


def gated(gate, up):
    return F.silu(gate) * up


# Each entry has the fused layer, the same layer in PyTorch, and the shapes of their inputs.
LAYERS = {
    "linear": (linear, lambda *args: F.gelu(F.linear(*args)), [(3, 4, 16), (24, 16), (24,)]),
    "batched": (ef.matmul, torch.matmul, [(3, 4, 16), (3, 16, 24)]),
    "gated": (
        lambda x, w1, w2: ef.matmul(x, (w1, w2), gated),
        lambda x, w1, w2: gated(x @ w1, x @ w2),
        [(12, 16), (16, 24), (16, 24)],
    ),
    "chain": (
        mlp,
        lambda x, w1, bias, w2: F.gelu(F.linear(x, w1, bias)) @ w2.T,
        [(12, 16), (24, 16), (24,), (8, 24)],
    ),
    "grouped": (
        lambda x, w: ef.grouped_matmul(x, w, torch.tensor([5, 12]), torch.relu),
        lambda x, w: torch.cat([x[:5] @ w[0], x[5:] @ w[1]]).relu(),
        [(12, 16), (2, 16, 24)],
    ),
    "convolution": (*convolutions(), [(2, 8, 7, 7), (16, 8, 3, 3)]),
    "strided": (*convolutions(stride=2, padding=1), [(2, 8, 7, 7), (16, 8, 3, 3)]),
    "pointwise": (*convolutions(), [(2, 8, 7, 7), (16, 8, 1, 1)]),
    "quantized": (
        lambda x, w: ef.matmul(x, ef.quantize(w, "int4", 32).T),
        F.linear,
        [(12, 64), (24, 64)],
    ),
    "loss": (*losses("mean"), [(12, 16), (70, 16)]),
}


def inputs_of(cpu, name, *, requires_grad=True):
    return [cpu.grid(*shape).requires_grad_(requires_grad) for shape in LAYERS[name][2]]


def flops(function, *args):
    with FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


def train(layer, *inputs):
    return torch.autograd.grad(layer(*inputs).sum(), inputs)


@pytest.mark.parametrize("name", LAYERS)
def test_flops_equal_those_of_pytorch(cpu, name):
    ours, theirs, _ = LAYERS[name]
    frozen, trained = inputs_of(cpu, name, requires_grad=False), inputs_of(cpu, name)
    assert flops(ours, *frozen) == flops(theirs, *frozen) > 0
    assert flops(train, ours, *trained) == flops(train, theirs, *trained)


def test_flops_of_convolution_groups(cpu):
    x, w = cpu.grid(2, 8, 7, 7).requires_grad_(), cpu.grid(16, 2, 3, 3).requires_grad_()
    ours, theirs = convolutions(groups=4)
    # PyTorch's formula for the weight's gradient ignores the groups.
    assert flops(train, ours, x, w) == 3 * flops(theirs, x, w)


def test_flops_include_a_matmul_that_the_backward_pass_repeats(cpu):
    ours, theirs = losses("none")
    inputs = inputs_of(cpu, "loss")
    assert flops(train, ours, *inputs) == 4 * flops(theirs, *inputs)


def test_flops_of_a_mixture_of_experts(cpu):
    layer, x = ef.nn.MoE(16, 24, 4, 2, dtype=torch.bfloat16), cpu.grid(12, 16).requires_grad_()
    forward = 2 * 12 * 16 * (4 + 2 * 3 * 24)
    assert flops(layer, x) == forward
    assert flops(lambda: layer(x).sum().backward()) == 3 * forward


@pytest.mark.parametrize("counter_first", [False, True])
def test_the_counter_is_not_imported_for_its_formulas(counter_first):
    script = f"""
import sys, torch
if {counter_first}:
    import torch.utils.flop_counter
import epifuse as ef
assert ("torch.utils.flop_counter" in sys.modules) == {counter_first}
from torch.utils.flop_counter import FlopCounterMode
assert torch.ops.epifuse.matmul in FlopCounterMode().flop_registry
"""
    environment = os.environ | {"PYTHONPATH": str(Path(ef.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def checkpointed(layer, policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    # `sin` saves the layer's result, so the backward pass needs every matmul.
    return lambda *inputs: checkpoint(
        lambda *inputs: layer(*inputs).sin(), *inputs, use_reentrant=False, context_fn=contexts
    )


def compiled(function):
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graph, partition_fn=min_cut_rematerialization_partition
    )
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def backward_flops(layer, inputs):
    return flops(layer(*inputs).sum().backward)


def save_mm(context, op, *args, **kwargs):
    saves = op == aten.mm.default
    return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@pytest.mark.parametrize("prepare", [lambda layer: layer, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "policy", "saves"),
    [
        ("linear", save_mm, True),
        ("linear", [aten.addmm.default], True),
        ("linear", [aten.bmm.default], False),
        ("linear", [], False),
        ("batched", [aten.bmm.default], True),
        ("batched", save_mm, False),
        ("gated", save_mm, True),
        ("chain", [aten.mm.default], True),
        ("chain", [*ef.MATMUL_OPS], True),
        ("grouped", save_mm, True),
        ("grouped", [aten._grouped_mm.default], True),
        ("convolution", [aten.convolution.default], True),
        ("convolution", save_mm, False),
        ("pointwise", [aten.convolution.default], True),
        ("quantized", save_mm, True),
        ("loss", save_mm, True),
        ("loss", [*ef.MATMUL_OPS], True),
        ("loss", [], False),
    ],
)
def test_a_policy_saves_what_it_would_save_unfused(cpu, prepare, name, policy, saves):
    layer, inputs = LAYERS[name][0], inputs_of(cpu, name)
    selective = prepare(checkpointed(layer, policy))
    repeated = backward_flops(selective, inputs) - backward_flops(layer, inputs)
    assert repeated == (0 if saves else flops(layer, *inputs))
    expected = train(lambda *inputs: layer(*inputs).sin(), *inputs)
    torch.testing.assert_close(train(selective, *inputs), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_a_policy_leaves_the_rows_of_a_graph_dynamic(cpu):
    selective, (_, *weights) = compiled(checkpointed(mlp, save_mm)), inputs_of(cpu, "chain")
    for rows, stance in [(10, "default"), (20, "default"), (30, "fail_on_recompile")]:
        inputs = [cpu.grid(rows, 16).requires_grad_(), *weights]
        with torch.compiler.set_stance(stance):
            total = selective(*inputs).sum()
        assert flops(total.backward) == backward_flops(mlp, inputs)


def test_a_policy_saves_a_frozen_chain(cpu):
    frozen, scale = inputs_of(cpu, "chain", requires_grad=False), cpu.grid(8).requires_grad_()
    for policy, repeated in [(save_mm, 0), ([], flops(mlp, *frozen))]:
        selective = checkpointed(lambda scale: mlp(*frozen) * scale, policy)
        assert backward_flops(selective, [scale]) == repeated


def test_a_policy_may_count_matmuls_and_read_their_shapes(cpu):
    shapes = {False: [], True: []}

    def every_second(context, op, *args, **kwargs):
        if op != aten.mm.default:
            return False
        if hasattr(context, "op_output"):
            assert context.op_output.shape == (args[0] @ args[1]).shape
        shapes[context.is_recompute].append([tuple(tensor.shape) for tensor in args])
        return len(shapes[context.is_recompute]) % 2 == 0

    inputs = inputs_of(cpu, "chain")
    repeated = backward_flops(checkpointed(mlp, every_second), inputs) - backward_flops(mlp, inputs)
    assert shapes[False] == [[(12, 16), (16, 24)], [(12, 24), (24, 8)]]
    assert repeated == 2 * 12 * 16 * 24


def test_a_policy_saves_the_experts_of_a_mixture(cpu):
    layer, x = ef.nn.MoE(16, 24, 4, 2, dtype=torch.bfloat16), cpu.grid(12, 16).requires_grad_()
    assert flops(lambda: checkpointed(layer, save_mm)(x).sum().backward()) == 3 * flops(layer, x)
