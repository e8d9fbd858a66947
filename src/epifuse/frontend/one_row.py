"""A grouped call with a single row, whose epilogue has a result without rows.

A trace of one row cannot tell `acc` from `acc.sum(0, keepdim=True)`. But a grouped call scatters
only the former, and leaves a spare row out of the latter. So the script is traced as if it had many
rows, and that Program is run on the one.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from epifuse.errors import StepError
from epifuse.ir.graph import ROWS, Program, TensorType
from epifuse.lowering.steps import Script, Step, step_name, with_integers


def with_many_rows(script: Script, rows: int, lower: Callable[[Script], Program]) -> Script | None:
    """None if every result has rows, or if the epilogue is valid only for one row.

    No other dimension may be a multiple of `rows`, or a view could take it for the rows.
    """

    def taller(is_per_row: Callable[[TensorType], bool]) -> tuple[TensorType, ...]:
        return tuple(
            own._replace(shape=(rows, *own.shape[1:]))
            if own.shape[:1] == (1,) and is_per_row(own) and source not in (script.per_group or ())
            else own
            for source, own in enumerate(script.tensors)
        )

    # A tensor's leading 1 may be the row or a broadcast. The likeliest reading comes first.
    for tensors in dict.fromkeys([taller(_may_be_per_row), taller(lambda _: True), script.tensors]):
        if found := _lower_taller(script._replace(rows=(rows,), tensors=tensors), lower):
            reading, program = found
            return None if all(ROWS in own.dims for own in program.results) else reading
    return None


def with_rowless_marked(program: Program) -> Program:
    results = (own._replace(rowless=ROWS not in own.dims) for own in program.results)
    return replace(program, results=tuple(results))


def _lower_taller(
    script: Script, lower: Callable[[Script], Program]
) -> tuple[Script, Program] | None:
    """A step that asks for a leading size of 1 gets the rows, unless that makes the step fail."""
    steps = [_asking_for(script.rows[0], step) for step in script.steps]
    while True:
        try:
            reading = script._replace(steps=tuple(steps))
            return reading, lower(reading)
        except StepError as error:
            if error.step < 0 or steps[error.step] == script.steps[error.step]:
                return None
            steps[error.step] = script.steps[error.step]


def _may_be_per_row(tensor: TensorType) -> bool:
    """A float of shape (1,) is more likely a scale, and an integer a row's target."""
    return len(tensor.shape) > 1 or not tensor.dtype.is_floating_point


def _asking_for(rows: int, step: Step) -> Step:
    if step_name(step) not in ("view", "reshape", "expand", "arange"):
        return step
    places = itertools.count()
    return with_integers([step], lambda size: rows if next(places) == 0 and size == 1 else size)[0]
