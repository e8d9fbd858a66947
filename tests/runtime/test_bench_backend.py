"""`epifuse bench backend`, with tiny models on the CPU."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

import epifuse as ef
from epifuse.bench.layers import backend, comparison, fp8_training, qlora
from epifuse.bench.layers.contestants import Contestant, FirstStep, Step
from epifuse.bench.layers.workloads import WORKLOADS
from epifuse.bench.report import table

GPT = dataclasses.replace(
    WORKLOADS["gpt"], sizes={"width": 32, "heads": 2, "vocabulary": 64}, batch=(2, 8), layers=1
)
EAGER = functools.partial(backend.compiled, backend="eager")


def test_a_failure_loses_only_its_own_row(monkeypatch, capsys):
    broken = dataclasses.replace(GPT, title="A broken model", sizes={})
    monkeypatch.setattr(comparison, "Contestant", lambda *args, **_: Contestant(*args, "cpu"))
    monkeypatch.setattr(Step, "peak_bytes", id)  # any integer, since the CPU keeps no statistics
    measurements = comparison.compare(
        [comparison.Row(each, dict.fromkeys(backend.SIDES, EAGER)) for each in (broken, GPT)],
        torch.bfloat16,
    )
    assert [(item.case, item.comparison, item.has_failed) for item in measurements] == [
        (broken.title, "torch.compile", True),
        (GPT.title, "torch.compile", False),
        (GPT.title, "first step", False),
    ]
    assert next(table("", measurements, summarised=True).columns[1].cells) == "failed"
    assert "A broken model failed" in capsys.readouterr().err


def test_each_of_our_sides_has_a_line_with_its_error(monkeypatch):
    mlp = dataclasses.replace(
        fp8_training.MLPS["mlp2048"], sizes={"width": 512, "hidden": 512}, batch=(2, 8)
    )
    monkeypatch.setattr(comparison, "Contestant", lambda *args, **_: Contestant(*args, "cpu"))
    monkeypatch.setattr(Step, "peak_bytes", id)
    sides = {comparison.OURS: fp8_training.through_the_backend, "eager": EAGER}
    row = comparison.Row(mlp, sides, also_ours={"again": EAGER}, shows_errors=True)
    ours, _, again, _ = measurements = comparison.compare([row], torch.bfloat16)
    assert 0.02 < ours.ours_error < 0.1
    assert (again.case, again.ours_error) == (f"{mlp.title}, again", 0)
    assert f"error {ours.ours_error:.1%}" in next(table("", measurements, True).columns[1].cells)


def test_both_sides_of_qlora_compute_the_same_step():
    pytest.importorskip("peft")
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "model_type": "llama"}
    model = dataclasses.replace(
        qlora.MODELS["llama8b"], sizes=sizes | heads, batch=(2, 8), layers=1
    )
    ours, peer = (
        Step(model, side, torch.bfloat16, "cpu")
        for side in (qlora.in_nf4, lambda instance: instance.function)
    )
    assert sum(isinstance(weight, ef.QTensor) for weight in ours.model.parameters()) == 7
    comparison.check(model, ours.first(), peer.first())


@pytest.mark.parametrize("fault", ["loss", "gradient", "nan", "missing"])
def test_the_check_finds_a_wrong_step(fault):
    peer = Step(GPT, EAGER, torch.bfloat16, "cpu").first()
    comparison.check(GPT, peer, peer)
    output, gradients = dict(peer.output), dict(peer.gradients)
    name = "tokens.weight"
    if fault == "loss":
        output["output"] = output["output"] * 1.02
    elif fault == "missing":
        del gradients[name]
    else:
        gradients[name] = gradients[name] * (np.nan if fault == "nan" else -1)
    with pytest.raises(AssertionError, match="differ"):
        comparison.check(GPT, FirstStep(0, output, gradients), peer)
