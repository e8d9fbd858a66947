"""A call's epilogue, recorded and then turned into a Program."""

from collections.abc import Callable
from typing import Any

import torch

from epifuse.ops import checks
from epifuse.program.graph import Program
from epifuse.program.lower import Script
from epifuse.program.record import Tape, blame
from epifuse.program.steps import StepError
from epifuse.program.trace import Trace, trace

Epilogue = Callable[..., Any]


def record(
    a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue | None, args: tuple[Any, ...]
) -> Tape:
    tape = Tape(lambda: checks.product_shape(a, b), lambda: a.device)
    try:
        tape.run(_identity if epilogue is None else epilogue, args)
    except StepError as error:
        blame(error, tape, _identity if epilogue is None else epilogue, args)
    return tape


def traced(tape: Tape, script: Script, epilogue: Epilogue | None, args: tuple[Any, ...]) -> Trace:
    try:
        return trace(script, tape.results)
    except StepError as error:
        blame(error, tape, _identity if epilogue is None else epilogue, args)


def stored(found: Trace, default: torch.dtype, out: Any, out_dtype: Any) -> Program:
    """The Program with its results in their final dtypes."""
    natural = found.result_dtypes(default)
    chosen = checks.chosen_dtypes(out, out_dtype, len(natural))
    return found.program.stored_as(
        [asked or own for asked, own in zip(chosen, natural, strict=True)]
    )


def _identity(acc: Any) -> Any:
    return acc
