"""The examples in the docs run, and fuse as the docs say."""

import functools

import pytest
import torch
import torch.nn.functional as F
from doc_examples import examples_on
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import epifuse as ef

EXAMPLES = examples_on("epilogues.md")
HOPPER = ef.Config(arch="sm_90")


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_examples(target, example, monkeypatch):
    shapes = dict.fromkeys(["w", "w_gate", "w_up", "w_q", "w_k", "w_v"], (128, 40))
    shapes |= {"x": (2, 30, 40), "residual": (2, 30, 128), "weight": (128,)}
    shapes |= {"cos": (30, 1, 32), "sin": (30, 1, 32), "lora_a": (8, 40), "lora_b": (128, 8)}
    names = {name: target.grid(*shape) for name, shape in shapes.items()}
    pairs, matmul = [], ef.matmul

    def on_two_routes(*call):
        pairs.append(
            [matmul(*call, config=ef.Config(route=r)) for r in (target.route, "reference")]
        )
        return pairs[-1][0]

    monkeypatch.setattr(ef, "matmul", on_two_routes)
    exec(example, {"ef": ef, "torch": torch, "F": F, **names})
    assert pairs
    for actual, expected in pairs:
        torch.testing.assert_close(actual, expected)


def test_the_examples_of_tuning_and_blocked_weights(cpu):
    x, weight, bias = cpu.grid(8, 40), cpu.grid(128, 40), cpu.grid(128)
    for example in examples_on("tuning.md"):
        names = {"ef": ef, "F": F, "x": x, "weight": weight, "bias": bias}
        exec(example, names)
        assert torch.equal(names["y"], ef.matmul(x, weight.T, lambda acc: F.gelu(acc + bias)))


@pytest.mark.parametrize(
    ("number", "kernel"), [(0, "epifuse_swapped_cooperative_16x64"), (1, "epifuse_back_to_back")]
)
def test_the_examples_of_kernel_options(cpu, capsys, number, kernel):
    shapes = {"x": (8, 256), "weight": (128, 256), "w1": (128, 256), "b1": (128,), "w2": (64, 128)}
    names = {name: cpu.grid(*shape) for name, shape in shapes.items()}
    exec(examples_on("kernels.md")[number], {"ef": ef, "torch": torch, "F": F, **names})
    assert kernel in capsys.readouterr().out


@pytest.mark.parametrize("example", examples_on("modules.md"), ids=lambda text: text.split()[0])
def test_the_examples_of_modules(example):
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((2, 9, 64), (1000, 64)))
    target = torch.randint(1000, (2, 9))
    exec(example, {"ef": ef, "torch": torch, "x": x, "weight": weight, "target": target})
    assert (x.grad is not None) == ("backward" in example)


@pytest.mark.parametrize(
    "example", examples_on("training.md"), ids=["matmul", "chain", "Grad", "QLoRA", "fp8"]
)
def test_the_examples_of_training(cpu, example):
    shapes = {"x": (8, 40), "w1": (128, 40), "b1": (128,), "w2": (40, 128), "b2": (40,)}
    shapes |= {"lora_a": (4, 40), "lora_b": (128, 4)}
    names = {name: cpu.grid(*shape).requires_grad_() for name, shape in shapes.items()}
    names |= {"ef": ef, "torch": torch, "F": F, "main_grad": torch.zeros(128, 40)}
    exec(example, names)
    if names["x"].grad is None:
        names["y"].sum().backward()
    trained = names["lora_b" if "lora_b" in example else "w1"]
    assert (names["main_grad"] if "b_into" in example else trained.grad).any()


@pytest.mark.parametrize("example", examples_on("formats.md"), ids=lambda text: text.split()[0])
def test_the_examples_of_formats(cpu, example):
    names = {"ef": ef, "torch": torch, "F": F, "x": cpu.grid(8, 256), "weight": cpu.grid(128, 256)}
    exec(example, names)
    assert isinstance(names["q"], ef.QTensor)


@pytest.mark.parametrize("example", examples_on("operands.md"), ids=["quantised", "2:4"])
def test_the_examples_of_operands(cpu, example):
    names = {"ef": ef, "torch": torch, "F": F, "x": cpu.grid(8, 256), "weight": cpu.grid(128, 256)}
    exec(example, names)
    a, w = names.get("a", names["x"]), names["w"]
    torch.testing.assert_close(names["y"], F.silu(a.double() @ w.double().T).bfloat16())


@pytest.mark.parametrize("example", examples_on("grouped.md"), ids=["bias", "indices", "chain"])
def test_the_examples_of_grouped_products(cpu, example):
    x, w, bias = cpu.grid(12, 40), cpu.grid(4, 48, 40).requires_grad_(), cpu.grid(4, 48)
    names = {"ef": ef, "torch": torch, "F": F, "x": x, "w": w, "bias": bias}
    exec(example, names)
    names["y"].sum().backward()
    assert w.grad.flatten(1).any(1).tolist() == [True, False, True, True]


def test_the_example_of_selective_checkpointing(cpu):
    (example,) = (text for text in examples_on("guide.md") if "MATMUL_OPS" in text)
    x, weight = cpu.grid(8, 40).requires_grad_(), cpu.grid(40, 16)
    names = {"ef": ef, "functools": functools, "x": x, "checkpoint": checkpoint}
    names["create_selective_checkpoint_contexts"] = create_selective_checkpoint_contexts
    names["layer"] = lambda x: ef.matmul(x, weight).sin()
    exec(example, names)
    with FlopCounterMode(display=False) as counter:
        names["y"].sum().backward()
    assert counter.get_total_flops() == 2 * 8 * 40 * 16


def by_head(x):
    return x.unflatten(-1, (-1, 256))


@pytest.mark.parametrize(
    ("n", "view", "dim", "kernels"),
    [
        (4096, by_head, -1, (1, 1)),
        (512, torch.clone, -1, (1, 1)),
        (2048, torch.clone, -1, (2, 1)),
        (2056, torch.clone, -1, (2, 2)),
        (512, torch.clone, -2, (2, 3)),
    ],
)
def test_the_table_of_reductions(n, view, dim, kernels):
    a, b = (torch.empty(s, dtype=torch.bfloat16, device="meta") for s in ((999, 64), (64, n)))
    epilogues = lambda x: view(x).amax(dim), lambda x: view(x) - view(x).amax(dim, True)
    plans = (ef.explain(ef.matmul, a, b, epilogue, config=HOPPER) for epilogue in epilogues)
    assert tuple(len(plan.kernels) for plan in plans) == kernels


@pytest.mark.parametrize("example", examples_on("convolutions.md"), ids=lambda text: text[:9])
def test_the_examples_of_convolutions(cpu, example):
    shapes = {"x": (2, 64, 6, 6), "weight": (64, 64, 3, 3), "pointwise": (64, 64, 1, 1)}
    shapes |= {"scale": (64,), "bias": (64,), "residual": (2, 64, 6, 6)}
    names = {"ef": ef, "torch": torch} | {name: cpu.grid(*own) for name, own in shapes.items()}
    exec(examples_on("convolutions.md")[0], names)
    del names["y"]
    exec(example, names)
    assert names["y" if "y" in names else "total"].any()
