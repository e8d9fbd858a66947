"""Benchmarks of QLoRA steps in NF4, against the same LoRA steps on 16-bit weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import epifuse as ef
from epifuse.bench.layers.backend import compiled
from epifuse.bench.layers.comparison import OURS, Row, cases_of
from epifuse.bench.layers.contestants import Side
from epifuse.bench.layers.workloads import WORKLOADS, Instance, Workload
from epifuse.bench.report import Measurement, Options

TITLE = "Speed of a QLoRA step of 4 layers relative to LoRA in 16 bits, and peak memory"
SUMMARISED = True
FLAGS = ()

_LORA = WORKLOADS["lora"]


def _with_rounded_weights(workload: Workload, dtype: torch.dtype) -> Instance:
    """Every side starts from weights that NF4 can hold, so that their gradients can be compared."""
    instance = _LORA.build(workload, dtype)
    for name, weight in instance.model.named_parameters():
        if name.endswith("base_layer.weight"):
            weight.data = ef.quantize(weight.data, "nf4", 64, scale_dtype=dtype).dequantize()
    return instance


_3B = replace(_LORA, title="Llama-3.2-3B, 4 x 2,048 tokens", build=_with_rounded_weights)
MODELS = {
    "llama3b": _3B,
    "llama8b": replace(_3B, title="Llama-3-8B, 4 x 2,048 tokens", sizes=WORKLOADS["llama8b"].sizes),
}


def in_nf4(instance: Instance) -> Callable[..., Any]:
    ef.accelerate(instance.model, weights="nf4")
    return instance.function


def compiled_in_nf4(instance: Instance) -> Callable[..., Any]:
    in_nf4(instance)
    return compiled(instance)


SIDES: dict[str, Side] = {OURS: in_nf4, "torch.compile": compiled}


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """A model's second line has the user's own `torch.compile` around `ef.accelerate`."""
    rows = [Row(model, SIDES, also_ours={"compiled": compiled_in_nf4}) for model in MODELS.values()]
    return cases_of(rows, options.dtype)
