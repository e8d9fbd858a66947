"""Benchmarks of the kernel that makes fp8 copies, against a plain copy of as many bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epifuse.bench.operands import normal
from epifuse.bench.report import Measurement, Options
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.dispatch.run.quantized_copies import empty_operands, quantized_copies
from epifuse.dispatch.run.trace_call import record, traced
from epifuse.ir.graph import QuantizedCopy
from epifuse.ir.passes.quantized_copies import (
    BY_ROWS,
    BY_SQUARES,
    TRANSPOSED,
    with_quantized_copies,
)
from epifuse.plan.config import Config
from epifuse.runtime.timing import Benchmark

TITLE = "Bandwidth relative to that of a plain copy"
SUMMARISED = True
FLAGS = ()
_BOTH = (BY_ROWS, TRANSPOSED)
# Each of these is larger than L2.
_ACTIVATIONS = [(16384, 4096), (30000, 1536)]
_WEIGHT = (14336, 4096)


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    plain = [
        *(("both orientations", shape, options.dtype, _BOTH) for shape in _ACTIVATIONS),
        ("a weight", _WEIGHT, options.dtype, (BY_SQUARES,)),
        ("a weight, transposed", _WEIGHT, options.dtype, (TRANSPOSED,)),
        ("an fp32 weight", _WEIGHT, torch.float32, (BY_SQUARES,)),
    ]
    norms = (partial(_normalized, shape, options) for shape in _ACTIVATIONS)
    return [*(partial(_plain, *case, options) for case in plain), *norms]


def _plain(
    name: str,
    shape: tuple[int, int],
    dtype: torch.dtype,
    copies: tuple[QuantizedCopy, ...],
    options: Options,
) -> list[Measurement]:
    x = normal(options, *shape).to(dtype)
    return _measure(
        name, x, lambda: [part for parts in quantized_copies(x, copies, Config()) for part in parts]
    )


def _normalized(shape: tuple[int, int], options: Options) -> list[Measurement]:
    """Time RMSNorm's scaling as the prologue. An earlier kernel has found each row's factor."""

    def prologue(acc: Tensor, x: Tensor, factor: Tensor, gain: Tensor) -> Any:
        return torch.broadcast_tensors(x * factor * gain, acc)[0]

    x, gain = normal(options, *shape), normal(options, shape[1])
    tensors = x, x.float().square().mean(-1, keepdim=True).rsqrt(), gain
    operands = empty_operands(shape[:1], shape[1], x.device)
    program = traced(record(operands, prologue, tensors), prologue, tensors).program
    program = with_quantized_copies(program, 0, _BOTH, keeps_result=False)
    return _measure(
        "RMSNorm, in both orientations",
        x,
        lambda: run_program(program, operands, [*tensors], [], Config())[1:],
    )


def _measure(name: str, x: Tensor, quantize: Callable[[], Sequence[Tensor]]) -> list[Measurement]:
    moved_bytes = x.nbytes + sum(part.nbytes for part in quantize())
    source = torch.randint(256, (moved_bytes // 2,), dtype=torch.uint8, device=x.device)
    times = Benchmark({"ours": quantize, "copy": source.clone}).sustained()
    case = f"{x.shape[0]} x {x.shape[1]}, {name}"
    return [Measurement(case, "quantizer / copy", times["ours"], times["copy"])]
