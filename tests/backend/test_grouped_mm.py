"""The backend's grouped matmuls, as a mixture of experts has them."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_without_codegen
from torch._inductor.utils import run_and_get_code

import epifuse as ef
from epifuse.backend.entry import compile_graph

EXPERTS, D, H = 4, 64, 48


def grouped_mm(a, b, offsets):
    """PyTorch's grouped matmul, which takes no float64. There, dead rows are zero."""
    if a.dtype != torch.float64:
        return F.grouped_mm(a, b, offs=offsets)
    ends = [0, *offsets.tolist()]
    parts = [a[start:end] @ w for (start, end), w in zip(itertools.pairwise(ends), b, strict=True)]
    return F.pad(torch.cat(parts), (0, 0, 0, len(a) - ends[-1]))


def experts(x, choices, routing, gate_up, bias, down):
    """Two experts for each token. A choice of `EXPERTS` is no expert, and leaves a dead row."""
    chosen, order = choices.flatten().sort(stable=True)
    offsets = (chosen[:, None] <= torch.arange(EXPERTS, device=x.device)).sum(0, dtype=torch.int32)
    is_dead = chosen[:, None] == EXPERTS
    hidden = grouped_mm(x[order // 2].masked_fill(is_dead, 0), gate_up.mT, offsets)
    hidden = (hidden + bias[chosen.clamp(max=EXPERTS - 1)]).masked_fill(is_dead, 0)
    gate, up = hidden.chunk(2, -1)
    y = grouped_mm(F.silu(gate) * up, down.mT, offsets).masked_fill(is_dead, 0)
    return y * routing.flatten()[order, None]


def experts_inputs(target, tokens=40):
    choices = torch.tensor([0, 2, 3, EXPERTS], device=target.device)  # expert 1 gets no token
    choices = choices[torch.randint(4, (tokens, 2))]
    weights = target.normal(EXPERTS, 2 * H, D) / 8, target.normal(EXPERTS, 2 * H)
    down = target.normal(EXPERTS, D, H) / 7
    return [target.normal(tokens, D), choices, target.normal(tokens, 2), *weights, down]


def plain_inputs(target, ends=(8, 8, 21, 30)):
    offsets = torch.tensor(ends, dtype=torch.int32, device=target.device)
    return [target.normal(40, D), target.normal(EXPERTS, D, D) / 8, offsets]


def test_inference_takes_in_the_gather_the_bias_and_swiglu(target):
    torch.compiler.reset()
    compiled = torch.compile(experts, backend=compile_graph, options={"config": target.config()})
    inputs = experts_inputs(target)
    _, (code,) = run_and_get_code(assert_as_accurate, compiled, experts, inputs, trains=False)
    assert code.count("= epifuse_call") == 2
    # Nothing has the size of the gathered rows but the result, or that of the gates and ups.
    assert code.count(f"((80, {D}), ({D}, 1), torch.bfloat16)") == 1
    assert f"(80, {2 * H})" not in code


def test_training_fuses_swiglus_gradient(target):
    compiled = compiled_without_codegen(experts, target.config())
    assert_as_accurate(compiled, experts, experts_inputs(target))
    assert len(compiled.fused) == 6
    assert {"aten.index.Tensor", "aten.silu.default"} <= {*compiled.fused[0]}
    assert any({"aten.silu_backward.default", "aten.cat.default"} <= {*f} for f in compiled.fused)


def test_inductor_trains_experts_whose_weights_are_cast(target):
    def cast(x, choices, routing, *weights):
        return experts(x, choices, routing, *(w.to(x.dtype) for w in weights))

    torch.compiler.reset()
    compiled = torch.compile(cast, backend=compile_graph, options={"config": target.config()})
    inputs = experts_inputs(target)
    assert_as_accurate(compiled, cast, [*inputs[:3], *(w.float() for w in inputs[3:])])


@pytest.mark.parametrize("trains", [False, True])
def test_one_graph_serves_any_number_of_tokens(target, trains):
    compiled, counts = compiled_without_codegen(experts, target.config()), []
    for tokens in 20, 33, 50:
        assert_as_accurate(compiled, experts, experts_inputs(target, tokens), trains)
        counts.append(len(compiled.fused))
    assert counts[1] == counts[2] == 2 * counts[0] > 0


def test_separate_gates_and_ups_share_a_gather_of_negative_indices(target):
    def gated(x, w, offsets, v, index):
        rows = x[index]
        return F.silu(grouped_mm(rows, w, offsets)) * grouped_mm(rows, v, offsets)

    index = torch.arange(-15, 15, device=target.device)
    inputs = [*plain_inputs(target), target.normal(EXPERTS, D, D) / 8, index]
    compiled = compiled_without_codegen(gated, target.config())
    assert_as_accurate(compiled, gated, inputs, trains=False)
    assert len(compiled.fused) == 1


@pytest.mark.parametrize(
    "after",
    [
        lambda y, x, is_dead: y.masked_fill(is_dead, 1),
        lambda y, x, is_dead: y.masked_fill(is_dead, 0) + x,
        lambda y, x, is_dead: y.masked_fill(is_dead, 0).sigmoid(),
        lambda y, x, is_dead: torch.where(is_dead, x, y),
        lambda y, x, is_dead: torch.cat([y[:, 8:].masked_fill(is_dead, 0), x[:, :8]], 1),
        lambda y, x, is_dead: y.masked_fill(is_dead, 0).mean(0),
        lambda y, x, is_dead: y.masked_fill(is_dead, 0).sum(0),
        lambda y, x, is_dead: (-y.abs()).masked_fill(is_dead, 0).amax(0) + 1,
    ],
    ids=["one", "residual", "sigmoid", "where", "cat", "mean", "sum", "amax"],
)
def test_masked_dead_rows_keep_their_values(target, after):
    def layer(x, w, offsets):
        is_dead = torch.arange(len(x), device=x.device)[:, None] >= offsets[-1]
        return after(grouped_mm(x, w, offsets), x, is_dead)

    compiled = compiled_without_codegen(layer, target.config())
    assert_as_accurate(compiled, layer, plain_inputs(target), trains=False)
    assert len(compiled.fused) == 1


def test_groups_of_columns_are_left():
    def by_columns(a, b, offsets):
        return F.grouped_mm(a, b, offs=offsets).relu()

    a, b = torch.ones(2, D, D).bfloat16(), torch.ones(D, D).bfloat16()
    offsets = torch.tensor([16, D], dtype=torch.int32)
    (entry,) = ef.explain(by_columns, a, b, offsets, config=ef.Config(arch="sm_90")).matmuls
    assert "neither the rows nor K" in entry.reason
