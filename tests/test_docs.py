"""The examples in the docs run, and fuse as the docs say."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import epifuse as ef


def examples_on(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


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


def test_the_example_of_kernel_options(cpu, capsys):
    (example,) = examples_on("kernels.md")
    exec(example, {"ef": ef, "torch": torch, "x": cpu.grid(8, 256), "weight": cpu.grid(128, 256)})
    assert "epifuse_swapped_cooperative_16x64" in capsys.readouterr().out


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
