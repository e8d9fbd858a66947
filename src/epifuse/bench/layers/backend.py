"""Benchmarks of whole models under `backend="epifuse"`, against plain `torch.compile`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from epifuse.bench.layers.comparison import OURS, Row, cases_of
from epifuse.bench.layers.contestants import Side
from epifuse.bench.layers.workloads import WORKLOADS, Instance
from epifuse.bench.report import Measurement, Options

TITLE = "Speed of a step of 4 layers relative to torch.compile, peak memory, and compile time"
SUMMARISED = True
FLAGS = ("--compile",)


def compiled(instance: Instance, **keywords: Any) -> Callable[..., Any]:
    return torch.compile(instance.function, dynamic=False, **keywords)


# No side uses CUDA graphs.
SIDES: dict[str, Side] = {OURS: partial(compiled, backend="epifuse"), "torch.compile": compiled}
AUTOTUNED = {"max-autotune": partial(compiled, mode="max-autotune-no-cudagraphs")}
_AUTOTUNED_WORKLOADS = "vit", "dit"


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    autotuned = _AUTOTUNED_WORKLOADS if options.torch_compile else ()
    rows = [
        Row(workload, SIDES, AUTOTUNED if name in autotuned else {})
        for name, workload in WORKLOADS.items()
    ]
    return cases_of(rows, options.dtype)
