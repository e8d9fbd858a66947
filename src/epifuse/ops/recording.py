"""A call's epilogue, recorded and then turned into a Program."""

from collections.abc import Callable
from typing import Any

import torch

from epifuse.ops import checks
from epifuse.ops.operands import product_sizes
from epifuse.program.graph import Program
from epifuse.program.leaves import SEED_WORDS
from epifuse.program.record import Tape
from epifuse.program.steps import StepError
from epifuse.program.trace import Trace, trace

Epilogue = Callable[..., Any]


def identity(*products: Any) -> Any:
    return products if len(products) > 1 else products[0]


def record(operands: list[torch.Tensor], epilogue: Epilogue, args: tuple[Any, ...]) -> Tape:
    tape = Tape(operands, product_sizes)
    try:
        tape.run(epilogue, args)
    except StepError as error:
        tape.blame(error, epilogue, args)
    return tape


def traced(tape: Tape, epilogue: Epilogue, args: tuple[Any, ...]) -> Trace:
    try:
        return trace(tape.script(), tape.results)
    except StepError as error:
        tape.blame(error, epilogue, args)


def stored(found: Trace, default: torch.dtype, out: Any, out_dtype: Any) -> Program:
    """The Program with its results in their final dtypes."""
    natural = found.result_dtypes(default)
    chosen = checks.chosen_dtypes(out, out_dtype, [own.is_floating_point for own in natural])
    return found.program.stored_as(
        [asked or own for asked, own in zip(chosen, natural, strict=True)]
    )


def draw_seed(device: torch.device) -> torch.Tensor:
    """From PyTorch's generator, which also gives each replay of a CUDA graph a new one."""
    return torch.randint(2**62, (SEED_WORDS,), device=device)
