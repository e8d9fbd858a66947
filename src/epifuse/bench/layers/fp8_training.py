"""Benchmarks of training steps in fp8, against `torchao.float8` 0.17.0 and against 16 bits."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import epifuse as ef
from epifuse.bench.layers.backend import compiled
from epifuse.bench.layers.comparison import OURS, Row, cases_of
from epifuse.bench.layers.contestants import Side
from epifuse.bench.layers.fine_tuning import FINE_TUNED
from epifuse.bench.layers.workloads import TRAINED_TOKENS, Instance, Workload
from epifuse.bench.report import Measurement, Options

TITLE = "Speed of a step of 4 layers in fp8, peak memory, and the gradients' error from 16 bits"
SUMMARISED = True
FLAGS = ()

# Untrained layers magnify fp8's rounding, to a third of the gradients' norm in the widest model. So
# this bound only catches a broken step, and the table has each side's error.
_TOLERANCE = 2**-1
_MLP_TOLERANCE = 2**-3  # a gradient passes through three matmuls, each with an error of 4%


class GatedMlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return result


def _gated_mlp(workload: Workload, dtype: torch.dtype) -> Instance:
    """The input has a gradient too, as it has within a model."""
    model = nn.ModuleDict({"mlp": GatedMlp(**workload.sizes)}).to(dtype)
    model.x = nn.Parameter(torch.randn(*workload.batch, workload.sizes["width"], dtype=dtype))
    return Instance(model, model["mlp"], (model.x,), torch.randn_like(model.x))


MODELS = {
    name: replace(FINE_TUNED[name], tolerance=_TOLERANCE) for name in ("llama8b", "llama1b", "qwen")
}
# The head stays in 16 bits. The model has 4 of its 32 layers, so its head is cut to an eighth too.
MODELS["llama8b_in_proportion"] = replace(
    MODELS["llama8b"],
    title="Llama-3-8B with an eighth of its head, 4 x 2,048 tokens",
    sizes={**MODELS["llama8b"].sizes, "vocab_size": 16000},
)
MLPS = {
    f"mlp{width}": Workload(
        f"A gated MLP, {width:,} x {hidden:,}, 8,192 tokens",
        _gated_mlp,
        {"width": width, "hidden": hidden},
        TRAINED_TOKENS,
        tolerance=_MLP_TOLERANCE,
    )
    for width, hidden in ((2048, 8192), (4096, 14336))
}


def accelerated(instance: Instance) -> Callable[..., Any]:
    ef.accelerate(instance.model, precision="fp8")
    return instance.function


def with_torchao(instance: Instance) -> Callable[..., Any]:
    """Its default recipe has a scale for each tensor, and is its fastest."""
    importlib.import_module("torchao.float8").convert_to_float8_training(
        instance.model, module_filter_fn=lambda _, name: name != "lm_head"
    )
    return compiled(instance)


through_the_backend = partial(compiled, backend="epifuse", options={"precision": "fp8"})


def rows() -> list[Row]:
    """A model's second line has `ef.accelerate` in place of the backend."""
    peers: dict[str, Side] = {"torch.compile": compiled}
    if importlib.util.find_spec("torchao"):
        peers["torchao"] = with_torchao
    also = {"accelerate": accelerated}
    sides: dict[str, Side] = {OURS: through_the_backend, **peers}
    return [
        *(Row(model, sides, also_ours=also, shows_errors=True) for model in MODELS.values()),
        *(Row(mlp, sides, shows_errors=True) for mlp in MLPS.values()),
    ]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    return cases_of(rows(), options.dtype)
